"""Metrics and results over the processes."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy
import torch
from torch import Tensor

from accel import torch_private
from accel.comm.by_rank import Terms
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

_MOST_POLLED = 2**20  # bytes of one tensor. Beyond that, its sum is an all-reduce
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
    # Nearly always all have the same form, and then only the numbers travel, and are combined on their way.
    own: list[Any] = []
    form = _form_of(comm, value, own)
    share = (1 if own_weight is None else own_weight) * (not comm.topology.tensor_rank)  # a batch counts once
    digest = None if form is None else digest_of((form, weight is None))
    terms = () if form is None else (share, *(_term_of(comm, leaf, op, share) for leaf in own))
    digests = comm.poll(call, digest, Terms(terms))
    if digest is None or differ(digests.values):
        values, given = zip(
            *comm.topology.per_data_rank(comm.all_gather_nested(call, (value, own_weight))), strict=True
        )
        result = _combine([*values], op, [1 if theirs is None else theirs for theirs in given])
    else:
        shares, *totals = digests.total.sums
        pairs = zip(own, totals, strict=True)
        result = _rebuild(value, (_result(comm, call, op, *pair, share=share, shares=shares) for pair in pairs))
    return mark_if_cut(result, value)


def as_unknown(result: Any) -> Any:
    """A result of `reduce` with NaN for its floating-point numbers, since a dead process's part is missing."""
    if isinstance(result, Mapping):
        return {key: as_unknown(item) for key, item in result.items()}
    is_floating = (
        result.is_floating_point() if isinstance(result, Tensor) else isinstance(result, float | numpy.floating)
    )
    return result * math.nan if is_floating else result


class _Term:
    """A number or a CPU tensor, for which + is the reduction's op. With None it changes nothing."""

    def __init__(self, op: str, value: Any) -> None:
        self.op, self.value = op, value

    def __add__(self, other: "_Term") -> "_Term":
        if self.value is None or other.value is None:
            return other if self.value is None else self
        if self.op in ("sum", "mean"):
            return _Term(self.op, self.value + other.value)
        if isinstance(self.value, Tensor):
            return _Term(self.op, (torch.minimum if self.op == "min" else torch.maximum)(self.value, other.value))
        return _Term(self.op, _combine_numbers([self.value, other.value], self.op, []))

    def __reduce__(self) -> tuple[Any, ...]:
        if not isinstance(tensor := self.value, Tensor):
            return _Term, (self.op, self.value)
        return _tensor_term, (self.op, as_bytes(tensor).numpy().tobytes(), tensor.dtype, tuple(tensor.shape))


def _tensor_term(op: str, *numbers: Any) -> _Term:
    """torch's own pickles take about ten times as long to read."""
    return _Term(op, from_bytes(*numbers))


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


def _is_large(comm: Communicator, leaf: object, op: str) -> bool:
    return isinstance(leaf, Tensor) and op in ("sum", "mean") and comm.world_size > 1 and leaf.nbytes > _MOST_POLLED


def _term_of(comm: Communicator, leaf: Any, op: str, share: float) -> _Term:
    """A weight of zero leaves a process out, even if its value is the NaN of an empty mean."""
    if not share or _is_large(comm, leaf, op):
        return _Term(op, None)
    on_host = leaf.to("cpu", copy=True).resolve_neg() if isinstance(leaf, Tensor) else leaf
    return _Term(op, on_host if op in ("min", "max") else on_host * share)


def _rebuild(value: object, leaves: Iterator[Any]) -> Any:
    return {key: _rebuild(item, leaves) for key, item in value.items()} if isinstance(value, Mapping) else next(leaves)


def _result(comm: Communicator, call: str, op: str, own: Any, total: _Term, *, share: float, shares: float) -> Any:
    """What `_combine` gives for one leaf. Only the result goes to the device."""
    value = total.value
    if not shares:
        value = 0 if op == "sum" else own * math.nan
    elif _is_large(comm, own, op):
        value = (own.cpu() if share else torch.zeros_like(own, device="cpu")) * share
        comm.sum_over_data_ranks(call, [value])
    if isinstance(value, Tensor):
        value = value.to(own.device if own.is_cpu else comm.device)
    return value / shares if op == "mean" and shares else value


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
