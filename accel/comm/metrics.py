"""Metrics and results over the processes."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy
import torch
from torch import Tensor

from accel import torch_private
from accel.comm.communicator import Communicator, digest_of
from accel.errors import AccelError, by_rank, differ
from accel.tensors import as_bytes, from_bytes, join, leaves

# A collective's result has lost its gradient. That is harmless in a metric, and wrong in a loss.

T = TypeVar("T")


def mark_if_cut(result: T, value: object) -> T:
    """Returns `result`, a collective's new tensors, marked if `value` went into it with a graph."""
    if torch.is_grad_enabled() and any(isinstance(leaf, Tensor) and leaf.grad_fn is not None for leaf in leaves(value)):
        _mark(result)
    return result


class CutFromGraph(Tensor):
    """A tensor that stems from such a result. A backward that it has joined raises, and `detach` makes it ordinary."""

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if torch.compiler.is_compiling():
            with torch_private.without_torch_function():
                return func(*args, **kwargs)
        if name in ("detach", "__reduce_ex__", "__deepcopy__", "__repr__", "__format__"):  # these go by its class
            args[0].__class__ = Tensor
            try:
                return func(*args, **kwargs)
            finally:
                if name != "detach":  # nn.Parameter wants a tensor and its detach() to have one class
                    args[0].__class__ = cls
        result = torch_private.NO_TORCH_FUNCTION(func, types, args, kwargs)
        if isinstance(result, Tensor | tuple | list):
            with torch_private.without_torch_function():
                if joined := [leaf for leaf in leaves(result) if isinstance(leaf, Tensor) and leaf.grad_fn is not None]:
                    for leaf in joined:
                        leaf.register_hook(_refuse)
                elif not any(result is arg for arg in args):  # in place, it is the script's own tensor
                    _mark(result)
        return result


def _refuse(_: Tensor) -> None:
    raise AccelError(
        "The result of acc.gather() or acc.reduce() carries no gradient, so this loss would not train what went into "
        "it. Use acc.gather(tensor, grad=True); if that is not meant, detach() it first."
    )


def _mark(value: object) -> None:
    for leaf in leaves(value):
        if type(leaf) is Tensor and leaf.is_floating_point():
            leaf.__class__ = CutFromGraph


# `acc.reduce` and `acc.gather`: metrics and results over the processes, in which each batch counts once.

_MOST_GATHERED = 16 * 2**20  # bytes of one tensor from all processes. Beyond that, a sum of them is an all-reduce
_COMMON_DTYPES = {
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool),
}


def gather(comm: Communicator, value: object) -> Any:
    return mark_if_cut(join(comm.topology.per_data_rank(comm.all_gather_nested("gather()", value))), value)


def reduce(comm: Communicator, value: object, op: str, weight: float | Tensor | None) -> Any:
    if op not in ("sum", "mean", "min", "max"):
        raise AccelError(f"reduce() has no op {op!r}. Choose from sum, mean, min, max.")
    if weight is not None and (op in ("min", "max") or not float(weight) >= 0):
        raise AccelError(f"reduce() got weight={weight} for {op}. A weight is 0 or more, and for sum or mean.")
    call, own_weight = f"reduce({op})", None if weight is None else float(weight)
    # Nearly always all have the same form, and then only the numbers travel, to be combined a tensor at a time.
    own: list[Any] = []
    form = _form_of(comm, value, own)
    is_gathered = [op in ("min", "max") or not _is_large(comm, leaf) for leaf in own]
    numbers = [_numbers_of(leaf) if gathered else None for leaf, gathered in zip(own, is_gathered, strict=True)]
    digest = None if form is None else digest_of((form, weight is None))
    digests, given, rows = zip(*comm.all_gather_object(call, (digest, own_weight, numbers)), strict=True)
    weights = [1 if share is None else share for share in comm.topology.per_data_rank(given)]
    if digest is None or differ(digests):
        result = _combine([*comm.topology.per_data_rank(comm.all_gather_nested(call, value))], op, weights)
    else:
        columns = zip(own, zip(*comm.topology.per_data_rank(rows), strict=True), strict=True)
        combined = (_combine_alike(comm, call, leaf, column, op=op, weights=weights) for leaf, column in columns)
        result = _rebuild(value, combined)
    return mark_if_cut(result, value)


def _form_of(comm: Communicator, value: object, leaves: list[Any]) -> object:
    """The keys, shapes and types in `value`, whose leaves are added to `leaves`. None if it has anything unusual."""
    if isinstance(value, Mapping):
        forms = [(key, _form_of(comm, item, leaves)) for key, item in value.items()]
        return forms if all(type(key) in (str, int) and form is not None for key, form in forms) else None
    if isinstance(value, int | float | numpy.number):
        leaves.append(value)
        return "a number"
    if not isinstance(value, Tensor) or comm.is_shard(value) or type(tensor := value.detach()) is not Tensor:
        return None
    if tensor.layout != torch.strided or tensor.is_nested or tensor.dtype not in _COMMON_DTYPES or not tensor.numel():
        return None
    leaves.append(tensor)
    return tensor.dtype, tuple(tensor.shape), tensor.is_cpu


def _is_large(comm: Communicator, leaf: object) -> bool:
    return isinstance(leaf, Tensor) and comm.world_size > 1 and leaf.nbytes * comm.world_size > _MOST_GATHERED


def _numbers_of(leaf: object) -> object:
    return as_bytes(leaf.cpu().resolve_neg()).numpy().tobytes() if isinstance(leaf, Tensor) else leaf


def _rebuild(value: object, leaves: Iterator[Any]) -> Any:
    return {key: _rebuild(item, leaves) for key, item in value.items()} if isinstance(value, Mapping) else next(leaves)


def _combine_alike(comm: Communicator, call: str, own: Any, column: Any, op: str, weights: list[float]) -> Any:
    """What `_combine` gives for one leaf, from each process's `_numbers_of` it. Only the result goes to the device."""
    if not isinstance(own, Tensor):
        return _combine_numbers(column, op, weights)
    device = own.device if own.is_cpu else comm.device
    if op in ("sum", "mean") and not any(weights):
        return 0 if op == "sum" else own.to(device) * math.nan
    if column[0] is None:  # too large to gather
        weight = weights[comm.topology.data_rank]
        total = (own.cpu() if weight else torch.zeros_like(own, device="cpu")) * weight
        comm.sum_over_data_ranks(call, [total])
    else:
        stacked = from_bytes(b"".join(column), own.dtype, (len(column), *own.shape))
        if op in ("min", "max"):
            return (stacked.amin(0) if op == "min" else stacked.amax(0)).to(device)
        total = _weighted_sum(stacked, weights)
    return total.to(device) if op == "sum" else total.to(device) / sum(weights)


def _weighted_sum(stacked: Tensor, weights: list[float]) -> Tensor:
    """Rounds as `sum(row * weight)` does, which adds in rank order. `Tensor.sum` has an order of its own."""
    dtype = torch.result_type(stacked, weights[0])
    if isinstance(weights[0], float):
        factors = torch.from_numpy(numpy.array(weights)).view(-1, *[1] * (stacked.ndim - 1))
        exact = torch.promote_types(dtype, torch.float32)
        stacked = (stacked.to(exact) * factors.to(exact))[factors.flatten() != 0]
    terms = stacked.to(dtype)
    if dtype == torch.bfloat16:  # which NumPy lacks
        return sum(terms.unbind(), torch.zeros_like(terms[0]))
    with numpy.errstate(all="ignore"):
        sums = numpy.add.accumulate(terms.numpy(), dtype=terms.numpy().dtype)
    return 0 + torch.from_numpy(sums)[-1]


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
    if tensors and op in ("min", "max"):
        stacked = torch.stack(torch.broadcast_tensors(*(torch.as_tensor(v, device=tensors[0].device) for v in values)))
        return stacked.amin(0) if op == "min" else stacked.amax(0)
    return _combine_numbers(values, op, weights)


def _combine_numbers(values: list[Any], op: str, weights: list[float]) -> Any:
    """Python's own arithmetic, which for a sum or a mean serves tensors too."""
    if op in ("min", "max"):  # NaN wins, as it does among tensors
        return next((value for value in values if value != value), (min if op == "min" else max)(values))
    # A weight of zero leaves a process out, even if its value is the NaN of an empty mean.
    total = sum(value * weight for value, weight in zip(values, weights, strict=True) if weight)
    if op == "sum":
        return total
    return total / sum(weights) if sum(weights) else values[0] * math.nan
