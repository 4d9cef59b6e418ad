"""The classes of the shards that a script can get hold of.

A plain DTensor answers some ordinary lines for this process's part alone, or drops their writes, in silence. Here those
lines give the full tensor's answer, or an error.
"""

import re
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from accel import torch_private
from accel.comm.communicator import Communicator
from accel.errors import AccelError
from accel.strategies.fsdp import state_hooks
from accel.strategies.fsdp.shards import shard_like
from accel.tensors import leaves, map_tensors

# By the names of their mesh, which is all that a DTensor knows of its job.
COMMUNICATORS: "weakref.WeakValueDictionary[Any, Communicator]" = weakref.WeakValueDictionary()

_REDUCTION = "a sum, norm or maximum of a sharded tensor"
_METADATA = {"__get__", "__set__", "__len__", "numel", "size", "dim", "is_inference", "is_complex", "is_floating_point"}
_DRAWS = re.compile(r"\w*(uniform|normal|bernoulli|orthogonal|random|exponential)_")
_READ = "Indexing or reading a sharded tensor", "Edit it whole, or take its values from acc.state_dict(model)"
_HOOK = "A hook on a sharded parameter", "Register it before set_up(), which then leaves that parameter whole"
_REFUSED = {
    **dict.fromkeys(("__getitem__", "__setitem__", "__iter__", "select", "narrow", "item", "__float__"), _READ),
    **dict.fromkeys(("register_hook", "register_post_accumulate_grad_hook"), _HOOK),
    "grad": ("torch.autograd.grad of a sharded parameter", "Use backend: ddp"),
}


class GuardedDTensor(DTensor):
    """A shard on which an op gives what it would on the full tensor, or raises."""

    __slots__ = ()

    @property
    def data(self) -> Any:
        return self.detach()  # which shares the count of writes

    @data.setter
    def data(self, value: Tensor) -> None:
        with torch.no_grad():
            self.copy_(value if isinstance(value, DTensor) else shard_like(value, self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        state_hooks.refuse("Saving a parameter")

    def full_tensor(self, **options: Any) -> Tensor:
        with _as_plain([self]):
            return DTensor.full_tensor(self, **options)

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _METADATA and getattr(getattr(func, "__self__", None), "__name__", "") not in ("T", "mT"):
            return torch_private.NO_TORCH_FUNCTION(func, types, args, kwargs)
        guarded = [each for each in leaves((args, kwargs)) if type(each) is cls]
        if not guarded:  # torch found one where accel does not look
            return torch_private.NO_TORCH_FUNCTION(func, types, args, kwargs)
        if name in _REFUSED:
            raise AccelError("{} cannot work on fsdp. {}.".format(*_REFUSED[name]))
        if re.fullmatch(r"_foreach_\w+_", name):  # these do not count their writes, and clipping uses them
            torch.autograd.graph.increment_version(args[0])
        with _as_plain(guarded):
            if _DRAWS.fullmatch(name):
                return _draw(func, guarded[0], args, kwargs)
            result = func(*args, **kwargs)
            return map_tensors(_guard_or_reduce, result) if isinstance(result, Tensor | list | tuple) else result


class ShardProxy(nn.Parameter):
    """A parameter from before `set_up`, which the script may have kept. Whatever is done to it is done to its shard."""

    shard: Tensor

    @property
    def data(self) -> Any:
        return self.shard.data

    @data.setter
    def data(self, value: Tensor) -> None:
        self.shard.data = value

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_tensors(
            lambda each: each.shard if isinstance(each, ShardProxy) else each, (args, kwargs or {})
        )
        return func(*args, **kwargs)


def guard_dtensor(tensor: Any) -> None:
    """Turns a plain DTensor into a GuardedDTensor, in place. Anything else is left as it is."""
    if type(tensor) is DTensor:
        tensor.__class__ = GuardedDTensor


@contextmanager
def _as_plain(tensors: list[Any]) -> Iterator[None]:
    """Makes guarded shards plain DTensors inside the block, since DTensor's dispatch takes no subclass."""
    for each in tensors:
        each.__class__ = DTensor
    try:
        yield
    finally:
        for each in tensors:
            each.__class__ = GuardedDTensor


def _guard_or_reduce(result: Tensor) -> Tensor:
    """Guards a result that is a shard. Any other, such as a norm, is reduced over the processes to a plain tensor."""
    if not isinstance(result, DTensor) or result.placements[0].is_shard():
        guard_dtensor(result)
        return result
    if result.placements[0].is_replicate():
        return result.to_local()
    comm = COMMUNICATORS[result.device_mesh.mesh_dim_names]
    comm.barrier(_REDUCTION)
    with torch.enable_grad() if result.requires_grad else torch.no_grad():
        return result.full_tensor()


@torch.no_grad()
def _draw(func: Callable[..., Any], shard: Any, args: Any, kwargs: Any) -> Any:
    """Fills a shard at random by way of the full tensor. With one seed, all shards would get the same rows."""
    full = torch.empty(shard.shape, dtype=shard.dtype, device=shard.device)
    args, kwargs = map_tensors(lambda each: full if each is shard else each, (args, kwargs))
    func(*args, **kwargs)
    return shard.copy_(shard_like(full, shard))
