"""`acc.reduce` and `acc.gather`: metrics and results over the processes, in which each batch counts once."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from accel.comm.communicator import Communicator
from accel.comm.cut_graph import mark_if_cut
from accel.errors import AccelError, by_rank, differ
from accel.tensors import join


def gather(comm: Communicator, value: object) -> Any:
    return mark_if_cut(join(comm.topology.per_data_rank(comm.all_gather_nested("gather()", value))), value)


def reduce(comm: Communicator, value: object, op: str, weight: float | Tensor | None) -> Any:
    if op not in ("sum", "mean", "min", "max"):
        raise AccelError(f"reduce() has no op {op!r}. Choose from sum, mean, min, max.")
    if weight is not None and (op in ("min", "max") or not float(weight) >= 0):
        raise AccelError(f"reduce() got weight={weight} for {op}. A weight is 0 or more, and for sum or mean.")
    own = (value, None if weight is None else float(weight))
    sent = comm.topology.per_data_rank(comm.all_gather_nested(f"reduce({op})", own))
    weights = [1 if weight is None else weight for _, weight in sent]
    return mark_if_cut(_combine([each for each, _ in sent], op, weights), value)


def _combine(values: list[Any], op: str, weights: list[float]) -> Any:
    if any(isinstance(value, Mapping) for value in values):
        keys = [sorted(map(str, value)) if isinstance(value, Mapping) else "no mapping" for value in values]
        if differ(keys):
            raise AccelError(f"reduce() got different keys ({by_rank(keys)}). Give every process the same ones.")
        return {key: _combine([value[key] for value in values], op, weights) for key in values[0]}
    if not all(hasattr(value, "__float__") for value in values):
        raise AccelError(f"reduce() takes numbers, tensors and dicts of them, not {values[0]!r:.60}. Try gather().")
    tensors = [value for value in values if isinstance(value, Tensor)]
    if differ([tensor.shape for tensor in tensors]):
        shapes = by_rank(tuple(getattr(value, "shape", ())) for value in values)
        raise AccelError(f"reduce() got tensors of different shapes ({shapes}). Pad them, or use gather().")
    if op in ("min", "max"):
        if not tensors:  # NaN wins, as it does among tensors
            return next((value for value in values if value != value), (min if op == "min" else max)(values))
        stacked = torch.stack(torch.broadcast_tensors(*(torch.as_tensor(v, device=tensors[0].device) for v in values)))
        return stacked.amin(0) if op == "min" else stacked.amax(0)
    # A weight of zero leaves a process out, even if its value is the NaN of an empty mean.
    total = sum(value * weight for value, weight in zip(values, weights, strict=True) if weight)
    if op == "sum":
        return total
    return total / sum(weights) if sum(weights) else values[0] * float("nan")
