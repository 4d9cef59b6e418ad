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
from torch.distributed.tensor import DTensor, Shard
from torch.utils.weak import WeakIdKeyDictionary

from accel import torch_private
from accel.backends.fsdp import loans, whole, whole_model
from accel.backends.fsdp.mesh import local, shard_like, slices_of, split_axis, sum_over
from accel.comm.communicator import Communicator
from accel.tensors import leaves, map_tensors
from accel.torch_private import foreach

# By the names of their mesh's axes, which is all that a DTensor knows of its job.
COMMUNICATORS: "weakref.WeakValueDictionary[Any, Communicator]" = weakref.WeakValueDictionary()

_METADATA = {"__get__", "__set__", "__len__", "numel", "size", "dim", "is_inference", "is_complex", "is_floating_point"}
_aliases = WeakIdKeyDictionary()  # by shard, what its `.data` and `detach` have given out
_REDUCTION = "a sum, norm or maximum of a sharded tensor"
_SUMS = re.compile(r"(nan)?(sum|mean)|var|std|(linalg_|linalg_vector_|_foreach_)?norm")
_DRAWS = re.compile(r"\w*(uniform|normal|bernoulli|orthogonal|random|exponential)_")
_HOOK = "A hook on a sharded parameter", "Register it before set_up(), which then leaves that parameter whole"
_REFUSED = {
    "share_memory_": ("share_memory_() of a sharded tensor", "Share a copy.deepcopy() of the model"),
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
        whole.check_fits("Assigning .data", value, self)
        if isinstance(value, DTensor) and value.device != self.device:
            raise whole.ShardError(f"A sharded tensor cannot move to {value.device}. Take the model's state_dict().")
        source: Any = value if isinstance(value, DTensor) else shard_like(value, self)
        is_alike = source.placements == self.placements
        if not isinstance(self, nn.Parameter):
            with torch.no_grad():
                local(self).data = local(source if is_alike else self.clone().copy_(source)).detach()
            torch.autograd.graph.increment_version(self)
            return
        # A weight must stay in its memory, so the aliases that PyTorch would leave behind move out, and `value` in.
        part = local(self).detach()
        if left := [local(alias) for alias in _aliases.pop(self, {}).values() if local(alias).is_set_to(part)]:
            earlier = part.clone()
            for alias in left:
                alias.data = earlier
        with torch.no_grad():
            self.copy_(source)
        if is_alike and not isinstance(source, nn.Parameter):
            local(source).data = part
            _aliases[self] = weakref.WeakValueDictionary({id(source): source})

    def detach(self) -> Any:
        alias = super().detach()
        _aliases.setdefault(self, weakref.WeakValueDictionary())[id(alias)] = alias
        return alias

    def set_(self, *args: Any, **kwargs: Any) -> Any:  # torch does not pass this one to __torch_function__
        raise whole.ShardError("set_() cannot give a sharded tensor other memory. Use copy_().")

    def __reduce_ex__(self, protocol: Any) -> Any:
        if (parameter := whole_model.as_parameter(self)) is not None:
            return parameter.__reduce_ex__(protocol)
        return _whole(self, "Pickling").cpu().__reduce_ex__(protocol)

    def own_part(self) -> tuple[tuple[int, ...], Tensor]:
        """Where this process's numbers begin in the full tensor, and those numbers."""
        return tuple(span.start for span in slices_of(self)), local(self)

    def full_tensor(self, **options: Any) -> Tensor:
        with _as_plain([self]):
            return DTensor.full_tensor(self, **options)

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        attribute = getattr(getattr(func, "__self__", None), "__name__", "")
        if (name, attribute) == ("__set__", "grad") and args[1] is not None and not isinstance(args[1], DTensor):
            whole.check_fits("Assigning .grad", args[1], args[0])
            args = args[0], _guard_or_reduce(shard_like(args[1], args[0]))
        if name in _METADATA and attribute not in ("T", "mT"):
            return torch_private.NO_TORCH_FUNCTION(func, types, args, kwargs)
        guarded = [leaf for leaf in leaves((args, kwargs)) if type(leaf) is cls]
        if not guarded:  # torch found one where accel does not look
            return torch_private.NO_TORCH_FUNCTION(func, types, args, kwargs)
        loans.collect(guarded)
        if name in _REFUSED:
            raise whole.ShardError("{} cannot work on fsdp. {}.".format(*_REFUSED[name]))
        if name == torch_private.GRAD_SCALER_UNSCALE:
            return _unscale(func, _communicator(guarded[0], name), *args)
        if re.fullmatch(r"_foreach_\w+_", name):  # these do not count their writes, and clipping uses them
            torch.autograd.graph.increment_version(args[0])
        if not kwargs and (result := _clip_on_parts(func, name, guarded, args)) is not NotImplemented:
            return result
        with _as_plain(guarded):
            if _DRAWS.fullmatch(name):
                return _draw(func, guarded[0], args, kwargs)
            if not whole.needs_whole(func, args, kwargs):
                try:
                    return _run_on_shards(func, name, guarded[0].dtype, args, kwargs)
                except Exception as error:
                    if not whole.is_dtensor_error(error):
                        raise
            return whole.run_whole(_communicator(guarded[0], name), func, args, kwargs)


torch_private.allow_foreach(GuardedDTensor)


def _whole(shard: Any, call: str) -> Tensor:
    with torch.no_grad(), _as_plain([shard]):
        return whole.gather(_communicator(shard, call), call, [shard])[0]


_DATA = vars(Tensor.__base__)["data"]


def _set_data(tensor: Tensor, value: Any) -> None:
    """torch shows no subclass this assignment, and would leave a plain tensor with no memory."""
    value = value.shard if type(value) is ShardProxy else value
    is_whole_wanted = type(value) is GuardedDTensor and not isinstance(tensor, DTensor)
    _DATA.__set__(tensor, _whole(value, "Assigning .data") if is_whole_wanted else value)


def _get_data(tensor: Tensor) -> Any:
    """A write through `.data` leaves no trace, so a copy that stands for a shard gives what does."""
    return tensor.detach() if loans.is_lent(tensor) else _DATA.__get__(tensor)


def guard_data_assignment() -> None:
    """For good, since shards outlive their accelerator."""
    torch_private.never_compile(_get_data, _set_data)
    Tensor.data = property(_get_data, _set_data, doc=_DATA.__doc__)  # type: ignore[assignment]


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
            lambda tensor: tensor.shard if isinstance(tensor, ShardProxy) else tensor, (args, kwargs or {})
        )
        return func(*args, **kwargs)


def guard_dtensor(tensor: Any) -> None:
    """Turns a plain DTensor into a GuardedDTensor, in place. Anything else is left as it is."""
    if type(tensor) is DTensor:
        tensor.__class__ = GuardedDTensor


@contextmanager
def _as_plain(tensors: list[Any]) -> Iterator[None]:
    """Makes guarded shards plain DTensors inside the block, since DTensor's dispatch takes no subclass."""
    for tensor in tensors:
        tensor.__class__ = DTensor
    try:
        yield
    finally:
        for tensor in tensors:
            tensor.__class__ = GuardedDTensor


def _communicator(shard: Any, name: str) -> Communicator:
    if (comm := COMMUNICATORS.get(shard.device_mesh.mesh_dim_names[0])) is None or comm.is_closed:
        raise whole.ShardError(f"{name} cannot read a sharded tensor after close(). Take the state_dict() first.")
    return comm


def _run_on_shards(func: Callable[..., Any], name: str, dtype: torch.dtype, args: Any, kwargs: Any) -> Any:
    """Runs an op through DTensor. A sum of 16-bit numbers is rounded once, as in PyTorch, not on each process."""
    if torch.is_inference_mode_enabled() and not any(tensor.is_inference() for tensor in _tensors((args, kwargs))):
        with torch.inference_mode(False), torch.no_grad():  # in which DTensor can make a view, as `.data` is
            return _run_on_shards(func, name, dtype, args, kwargs)
    if dtype in (torch.float16, torch.bfloat16) and _SUMS.fullmatch(name) and args:
        is_alike = all(tensor.dtype == dtype for tensor in _tensors(args[0]))
        if is_alike and kwargs.get("dtype") is None and kwargs.get("out") is None:
            wide = func(map_tensors(Tensor.float, args[0]), *args[1:], **kwargs)
            return map_tensors(lambda tensor: _guard_or_reduce(tensor).to(dtype), wide)
    result = func(*args, **kwargs)
    return map_tensors(_guard_or_reduce, result) if isinstance(result, Tensor | list | tuple) else result


def _clip_on_parts(func: Callable[..., Any], name: str, shards: list[Any], args: Any) -> Any:
    """The two ops of `clip_grad_norm_`, for which DTensor would make a collective or a dispatch for each tensor."""
    if name not in (foreach.norm.__name__, foreach.mul_.__name__) or len(args) != 2:
        return NotImplemented
    tensors, number = args
    with torch_private.without_torch_function():
        is_one_number = isinstance(number, int | float) or (type(number) is Tensor and not number.ndim)
        if not is_one_number or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
            return NotImplemented
        parts, mesh = [*map(local, tensors)], shards[0].device_mesh
        if name == foreach.mul_.__name__:
            func(parts, number)
            return tensors
        is_by_rows = all(shard.device_mesh is mesh and shard.placements == (Shard(0),) for shard in shards)
        if number != 2 or not is_by_rows or len({part.dtype for part in parts}) > 1 or parts[0].is_complex():
            return NotImplemented
        # A tensor that every process has whole counts once.
        if mesh.get_local_rank():
            parts = [local(tensor) if isinstance(tensor, DTensor) else tensor.new_empty(0) for tensor in tensors]
        squares = torch.stack(func(parts, 2, dtype=torch.promote_types(parts[0].dtype, torch.float32))).square_()
        comm = _communicator(shards[0], _REDUCTION)
        comm.barrier(_REDUCTION)
        with comm.survival.outliving(), comm.transport.watch(_REDUCTION):
            sum_over(mesh.device_type, mesh.get_group(), squares)
        return squares.sqrt_().to(parts[0].dtype).unbind()


def _unscale(func: Callable[..., Any], comm: Communicator, grads: list[Tensor], found_inf: Tensor, factor: Any) -> None:
    """A GradScaler's op, on this process's parts. All learn of an overflow in any."""
    func([*map(local, grads)], found_inf, factor)
    comm.transport.all_reduce("GradScaler.unscale_()", [found_inf])
    found_inf.clamp_(max=1)


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def _guard_or_reduce(result: Tensor) -> Tensor:
    """Guards a result that is a shard. Any other, such as a norm, is reduced over the processes to a plain tensor."""
    if not isinstance(result, DTensor):
        return result
    if not any(placement.is_partial() for placement in result.placements):
        if all(split_axis(placement) is None for placement in result.placements):
            return result.to_local()
        guard_dtensor(result)
        return result
    (comm := _communicator(result, _REDUCTION)).barrier(_REDUCTION)
    with comm.transport.watch(_REDUCTION), torch.enable_grad() if result.requires_grad else torch.no_grad():
        carried: Any = result.to(result.device_mesh.device_type) if result.is_cpu else result
        total: Tensor = carried.full_tensor()
        return total.to(result.device)


@torch.no_grad()
def _draw(func: Callable[..., Any], shard: Any, args: Any, kwargs: Any) -> Any:
    """Fills a shard at random by way of the full tensor. With one seed, all shards would get the same rows."""
    full = torch.empty(shard.shape, dtype=shard.dtype, device=shard.device)
    args, kwargs = map_tensors(lambda tensor: full if tensor is shard else tensor, (args, kwargs))
    func(*args, **kwargs)
    return shard.copy_(shard_like(full, shard))
