"""Runs an op on full tensors, where DTensor cannot run it on shards, or would give another answer."""

import inspect
import math
import re
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from accel import torch_private
from accel.backends.fsdp.mesh import gather_shard, local, slices_of, split_axis
from accel.comm.communicator import Communicator
from accel.errors import AccelError
from accel.tensors import leaves, map_tensors

_NEEDS_WHOLE = re.compile(
    # DTensor would round each process's part of the product before adding them.
    r"(__r?matmul__|matmul|(add|badd|addb|b)?mm_?|(add)?mv_?|v?dot|inner|tensordot|einsum|linear"
    # It would gather with no message first, so that a process that asks alone hangs.
    r"|linalg_(?!(vector_)?norm)\w+|svd|qr|(arg)?sort|arg(max|min)|topk|kthvalue|(nan)?(median|quantile)|cum(sum|prod)|flip|roll"
    # It would give copies for views, and drop what is written to them.
    r"|chunk|(tensor_)?split|diagonal|unbind|select|narrow|__getitem__"
    # It would count indices within each shard.
    r"|index_(add|copy|fill|put|reduce)_?|scatter(_add|_reduce)?_?|put_?"
    # It would give this process's numbers.
    r"|item|tolist|numpy|__(array|float|int|bool)__)"
)
_ARITHMETIC = re.compile(r"(__r?)?(add|sub|mul|div|truediv|lerp)(__)?")
_REGROUPS = re.compile(r"(view|reshape)(_as)?|(un)?flatten|ravel")
_RESHAPES = re.compile(r"(set|resize|resize_as|t|transpose|squeeze|unsqueeze)_")
_IN_PLACE = re.compile(r"\w*[^_]_|__i(add|sub|mul|truediv|pow|and|or)__|__setitem__")
_WRITES_UNCOUNTED = re.compile(r"_fused|(batch|instance)_norm")
_DTENSOR_ERROR = re.compile(r"DTensor|sharding|sharded|device mesh", re.IGNORECASE)


class ShardError(AccelError):
    """An op cannot work on a sharded tensor."""


def needs_whole(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether an op with a shard among its arguments must not even be tried on DTensors."""
    name = getattr(func, "__name__", "")
    if _NEEDS_WHOLE.fullmatch(name) or name == "__setitem__":
        return True
    if args and isinstance(args[0], DTensor) and _misleads_dtensor(name, func, args, kwargs):
        return True
    # DTensor takes a lone number for a scalar, so an average of a one-number bias would turn into a shard.
    operands = [arg for arg in args if isinstance(arg, Tensor)]
    is_mixed = any(operand.ndim and not isinstance(operand, DTensor) for operand in operands)
    if is_mixed and _ARITHMETIC.fullmatch(name) and all(operand.numel() == 1 for operand in operands):
        return True
    if (out := kwargs.get("out")) is not None:
        return not (_has_shard(out) and _has_shard(args))
    if not (args and _IN_PLACE.fullmatch(name)):
        return False
    return not _has_shard(args[0]) or bool(_RESHAPES.fullmatch(name) and isinstance(args[0], nn.Parameter))


def _misleads_dtensor(name: str, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether DTensor may get this op wrong, for the way in which its first argument is split."""
    shard = args[0]
    if name == "t":  # the oldest torch would split a vector along a second axis
        return bool(shard.ndim < 2)
    if name == "squeeze":  # and would drop an axis along which only this process's part has one row
        return len(args) == 1 and not kwargs
    split = [axis for axis in map(split_axis, shard.placements) if axis is not None]
    # On a mesh, sizes that divide are no help: the parts lie in another order than the processes.
    is_irregular = shard.device_mesh.ndim > 1 or any(shard.shape[axis] % shard.device_mesh.size() for axis in split)
    if _REGROUPS.fullmatch(name):  # it may put numbers in the wrong places
        return any(_regroups(axis, func, args, kwargs) for axis in split if is_irregular or axis)
    # The oldest torch takes a mean of the processes' means, and gives the index of a maximum within its shard.
    if name in ("max", "min") or (name == "mean" and is_irregular):
        axes = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))
        is_across = any(isinstance(axis, int) and axis % shard.ndim in split for axis in leaves(axes))
        return is_across or (name == "mean" and axes is None)
    return False


def is_dtensor_error(error: Exception) -> bool:
    """Whether `error` says that DTensor cannot run an op, which PyTorch may be able to."""
    if isinstance(error, AccelError | torch.OutOfMemoryError | torch.distributed.DistError):
        return False
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    is_inside = any(module.startswith("torch.distributed.tensor") for module in modules)
    return is_inside or _DTENSOR_ERROR.search(str(error)) is not None


def run_whole(comm: Communicator, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Gathers an op's DTensors, runs it, and gives each shard its part of what was written. All processes must."""
    name = getattr(func, "__name__", "")
    if re.match(r"_foreach_\w", name) and len(args[0]) > 1:  # one at a time, since a list may hold the whole model
        results = [
            run_whole(comm, func, [arg[i : i + 1] if isinstance(arg, list | tuple) else arg for arg in args], kwargs)
            for i in range(len(args[0]))
        ]
        return args[0] if name.endswith("_") else [value for result in results for value in result]

    shards = list(dict.fromkeys(leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, DTensor)))
    fulls: dict[Any, Tensor] = dict(zip(shards, gather(comm, f"{name}()", shards) if shards else (), strict=True))
    versions = {shard: torch_private.version(full) for shard, full in fulls.items()}
    whole_args, whole_kwargs = map_tensors(lambda tensor: fulls.get(tensor, tensor), (args, kwargs))
    result = func(*whole_args, **whole_kwargs)
    targets = set(leaves(args[0])) if args and _IN_PLACE.fullmatch(name) else set()
    written = {shard for shard in shards if shard in targets or torch_private.version(fulls[shard]) != versions[shard]}
    sources = {shard: _Source(shard, full) for shard, full in fulls.items()}
    for shard, source in sources.items():
        if shard in written or not _counts_its_writes(func):
            check_fits(f"{name}()", source.full, shard)
            source.write_back(is_counted=shard in written)

    def hand_over(tensor: Tensor) -> Any:
        for shard, full in fulls.items():
            if tensor is full and shard in written:
                return shard
            if _shares_memory(tensor, full):
                return _mark_as_view(tensor, sources[shard])
        return tensor

    return map_tensors(hand_over, result, _read_only)


def _counts_its_writes(func: Callable[..., Any]) -> bool:
    """Whether it is one of torch's own ops. Any other may write through `.data`, or through a pointer."""
    is_native = inspect.isbuiltin(func) or inspect.ismethoddescriptor(func) or inspect.ismethodwrapper(func)
    return is_native and not _WRITES_UNCOUNTED.match(getattr(func, "__name__", ""))


def _read_only(value: Any) -> Any:
    if isinstance(value, numpy.ndarray):
        value.flags.writeable = False
    return value


def gather(comm: Communicator, call: str, shards: Sequence[Any]) -> list[Tensor]:
    """The full tensors of these shards, with their strides and devices. All processes must ask."""
    if comm.open_evaluations:
        raise ShardError(
            f"{call} needs the whole of a sharded tensor, which it cannot gather inside a loop over a train=False "
            "loader. Use the parameter in its own layer's forward, or take the model's state_dict()."
        )
    has_graph, fulls = torch.is_grad_enabled(), []
    # Outside inference mode, so that the full tensors count their writes.
    with torch_private.outside_transforms(), torch.inference_mode(False), torch.set_grad_enabled(has_graph):
        shapes = " and ".join(str(tuple(shard.shape)) for shard in shards[:2])
        comm.barrier(f"{call} on a sharded tensor of shape {shapes}, which needs every process")
        for shard in shards:
            with comm.transport.watch(call):
                full = gather_shard(shard)
            layout = torch.empty_strided(shard.shape, shard.stride(), dtype=shard.dtype, device="meta")
            fulls.append(torch.empty_like(layout, device=shard.device).copy_(full))
    return fulls


def check_fits(what: str, value: Tensor, shard: Tensor) -> None:
    """Raises unless `value` can take a shard's place: `fully_shard` has laid out its buffers for good."""
    for kind, old, new in (("shape", tuple(shard.shape), tuple(value.shape)), ("dtype", shard.dtype, value.dtype)):
        if old != new:
            raise ShardError(
                f"{what} would change a sharded tensor's {kind} from {old} to {new}, which fsdp cannot follow. "
                "Make that change before set_up()."
            )


class _Source:
    """A shard, and the gathered copy that stands for it."""

    def __init__(self, shard: Any, full: Tensor) -> None:
        self.shard, self.full, self._writes = shard, full, torch_private.version(shard)

    def is_stale(self) -> bool:
        return torch_private.version(self.shard) != self._writes

    def write_back(self, *, is_counted: bool) -> None:
        part = local(self.shard)
        if is_counted or not (part.is_inference() or 0 in part.stride()):  # which nothing could have written
            part.data.copy_(self.full.detach()[slices_of(self.shard)].reshape(part.shape))
        if is_counted:
            torch.autograd.graph.increment_version(self.shard)
            self._writes = torch_private.version(self.shard)


class GatheredView(Tensor):
    """A copy where PyTorch gives a view. A write to it reaches its shard. After any other write to that, it raises."""

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        views: Any = dict.fromkeys(leaf for leaf in leaves((args, kwargs)) if type(leaf) is cls)
        if not views:  # torch found one where accel does not look
            return torch_private.NO_TORCH_FUNCTION(func, types, args, kwargs or {})
        name = getattr(func, "__name__", "")
        if name in ("data_ptr", "__set__") and getattr(getattr(func, "__self__", None), "__name__", "data") == "data":
            raise ShardError(f"On fsdp this view of a sharded tensor is a copy, so {name} would miss it. Use copy_().")
        if any(vars(view)["source"].is_stale() for view in views):
            raise ShardError(
                "On fsdp this view of a sharded tensor is a copy, and the tensor has changed since. "
                "Take the view anew, or to keep the earlier numbers, clone() it at once."
            )
        sources = {view: vars(view).pop("source") for view in views}
        try:
            for view in views:
                view.__class__ = Tensor
            versions = [*map(torch_private.version, views)]
            result = func(*args, **(kwargs or {}))
            for view, version in zip(views, versions, strict=True):
                is_counted = version != torch_private.version(view) or (
                    view is args[0] and bool(_IN_PLACE.fullmatch(name))
                )
                if (is_counted or not _counts_its_writes(func)) and not sources[view].is_stale():
                    sources[view].write_back(is_counted=is_counted)
            for leaf in map(_read_only, leaves(result)):
                if type(leaf) is not Tensor or leaf in views:
                    continue
                for view in views:
                    if _shares_memory(leaf, view):
                        _mark_as_view(leaf, sources[view])
                        break
        finally:
            for view, source in sources.items():
                _mark_as_view(view, source)
        return result


def _regroups(axis: int, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether a reshape merges or splits this axis of its tensor."""
    shard = args[0]
    outlines = map_tensors(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"), (args, kwargs))
    shape, before = func(*outlines[0], **outlines[1]).shape, math.prod(shard.shape[:axis])
    return not any(size == shard.shape[axis] and math.prod(shape[:i]) == before for i, size in enumerate(shape))


def _mark_as_view(tensor: Tensor, source: _Source) -> Tensor:
    vars(tensor)["source"] = source
    tensor.__class__ = GatheredView
    return tensor


def _shares_memory(tensor: Tensor, other: Tensor) -> bool:
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not torch_private.is_in_transform()
    return is_plain and tensor.numel() > 0 and tensor.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()


def _has_shard(value: Any) -> bool:
    return any(isinstance(leaf, DTensor) for leaf in leaves(value))
