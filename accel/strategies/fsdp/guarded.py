"""The classes of the shards that a script can get hold of.

A plain DTensor answers some ordinary lines for this process's part alone, or drops their writes, in silence. Here those
lines give the whole's answer, or an error.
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
from accel.strategies.fsdp import state_hooks as by_hand
from accel.strategies.fsdp.shards import shard_tensor
from accel.tensors import leaves, map_tensors

COMMUNICATORS: "weakref.WeakValueDictionary[Any, Communicator]" = (
    weakref.WeakValueDictionary()
)  # by the names of their mesh

_REDUCTION = "a sum, norm or maximum of a sharded tensor"
_LOOKS = {"__get__", "__set__", "__len__", "numel", "size", "dim", "is_inference", "is_complex", "is_floating_point"}
_DRAWS = re.compile(r"\w*(uniform|normal|bernoulli|orthogonal|random|exponential)_")
_READ = "Indexing or reading a sharded tensor", "Edit it whole, or take its values from acc.state_dict(model)"
_HOOK = "A hook on a sharded parameter", "Register it before set_up(), which then leaves that parameter whole"
_REFUSED = {
    **dict.fromkeys(("__getitem__", "__setitem__", "__iter__", "select", "narrow", "item", "__float__"), _READ),
    **dict.fromkeys(("register_hook", "register_post_accumulate_grad_hook"), _HOOK),
    "grad": ("torch.autograd.grad of a sharded parameter", "Use backend: ddp"),
}


class GuardedDTensor(DTensor):
    __slots__ = ()

    @property
    def data(self) -> Any:
        return self.detach()  # which shares the count of writes

    @data.setter
    def data(self, value: Tensor) -> None:
        with torch.no_grad():
            self.copy_(value if isinstance(value, DTensor) else shard_tensor(value, self.device_mesh, self.device))

    def __reduce_ex__(self, protocol: Any) -> Any:
        by_hand.refuse("Saving a parameter")

    def full_tensor(self, **options: Any) -> Tensor:
        with _as_plain([self]):
            return DTensor.full_tensor(self, **options)

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _LOOKS and getattr(getattr(func, "__self__", None), "__name__", "") not in ("T", "mT"):
            return torch_private.NO_TORCH_FUNCTION(func, types, args, kwargs)
        exposed = [each for each in leaves((args, kwargs)) if type(each) is cls]
        if not exposed:  # torch found one where accel does not look
            return torch_private.NO_TORCH_FUNCTION(func, types, args, kwargs)
        if name in _REFUSED:
            raise AccelError("{} cannot work on fsdp. {}.".format(*_REFUSED[name]))
        if re.fullmatch(r"_foreach_\w+_", name):  # these do not count their writes, and clipping uses them
            torch.autograd.graph.increment_version(args[0])
        with _as_plain(exposed):
            if _DRAWS.fullmatch(name):
                return _draw(func, exposed[0], args, kwargs)
            result = func(*args, **kwargs)
            return map_tensors(_settled, result) if isinstance(result, Tensor | list | tuple) else result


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
    if type(tensor) is DTensor:
        tensor.__class__ = GuardedDTensor


@contextmanager
def _as_plain(tensors: list[Any]) -> Iterator[None]:
    """DTensor's dispatch takes no subclass."""
    for each in tensors:
        each.__class__ = DTensor
    try:
        yield
    finally:
        for each in tensors:
            each.__class__ = GuardedDTensor


def _settled(result: Tensor) -> Tensor:
    """What is no longer split, such as a norm, becomes a plain tensor. Each process would read only its share of it."""
    if not isinstance(result, DTensor) or result.placements[0].is_shard():
        guard_dtensor(result)
        return result
    if result.placements[0].is_replicate():
        return result.to_local()
    comm = COMMUNICATORS[result.device_mesh.mesh_dim_names]
    comm.all_gather_object(_REDUCTION, None)
    with torch.enable_grad() if result.requires_grad else torch.no_grad():
        return result.full_tensor()


@torch.no_grad()
def _draw(func: Callable[..., Any], shard: Any, args: Any, kwargs: Any) -> Any:
    """Drawn for its own part alone, with one seed, every process's rows would be the same."""
    whole = torch.empty(shard.shape, dtype=shard.dtype, device=shard.device)
    args, kwargs = map_tensors(lambda each: whole if each is shard else each, (args, kwargs))
    func(*args, **kwargs)
    return shard.copy_(shard_tensor(whole, shard.device_mesh, shard.device))
