"""What a script does to a sharded model by hand.

Loading a whole state works. Casting, moving and resizing are refused, since shards cannot follow.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from accel import torch_private
from accel.backends.base.engine import with_wrapped
from accel.backends.fsdp.guarded import guard_dtensor
from accel.backends.fsdp.mesh import shard_like
from accel.backends.fsdp.whole import ShardError
from accel.errors import AccelError, warn
from accel.patching import MethodPatch, patches
from accel.tensors import leaves, map_tensors


def refuse_direct_use(_: object = None) -> NoReturn:
    raise AccelError(
        "The loss uses a sharded parameter outside the forward of its layer or block. Move that use into a forward; "
        "for a penalty on the weights, use the optimizer's weight_decay."
    )


def guard_module(module: nn.Module) -> None:
    patches.install(_ConversionPatch(module))
    if hasattr(type(module), _ResizePatch.method):
        patches.install(_ResizePatch(module))
    module.register_load_state_dict_pre_hook(_shard_weights)


def guard_optimizer(optimizer: Optimizer, device: torch.device | None) -> None:
    """Lets it load a whole state, which it is to keep on `device`, or else beside its parameters."""
    for owner in with_wrapped([optimizer]):
        patches.install(_LoadShards(owner, device))


def _shard_weights(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        if _is_full_tensor_of(state.get(prefix + name), parameter):
            state[prefix + name] = shard_like(state[prefix + name], parameter)


class _LoadShards(MethodPatch):
    method = "load_state_dict"
    bypasses_setattr = True

    def __init__(self, optimizer: Optimizer, device: torch.device | None) -> None:
        super().__init__(optimizer)
        self._device = device

    def __call__(self, /, state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        numbers, parameters = (
            [param for param_group in param_groups for param in param_group["params"]]
            for param_groups in (state_dict.get("param_groups", ()), self.owner.param_groups)
        )
        owners = dict(zip(numbers, parameters, strict=False))  # torch says so if they do not match
        saved = state_dict.get("state", {})
        state = {number: self._as_shards(saved[number], owners[number]) for number in saved.keys() & owners.keys()}
        result = self.original(state_dict | {"state": saved | state} if state else state_dict, *args, **kwargs)
        for value in leaves([*self.owner.state.values()]):
            guard_dtensor(value)
        return result

    def _as_shards(self, entry: Any, parameter: Tensor) -> Any:
        def shard(value: Tensor) -> Tensor:
            return shard_like(value, parameter, self._device) if _is_full_tensor_of(value, parameter) else value

        return map_tensors(shard, entry)


def _is_full_tensor_of(value: object, parameter: Tensor) -> bool:
    is_full = isinstance(value, Tensor) and not isinstance(value, DTensor) and value.shape == parameter.shape
    return is_full and isinstance(parameter, DTensor)


class _ConversionPatch(MethodPatch):
    """Converts all but the shards. torch would swap those for tensors that `fully_shard` knows nothing of."""

    method = torch_private.CONVERT_MODULE
    bypasses_setattr = True

    def __call__(self, /, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        shards = {
            (module, name): parameter
            for module in self.owner.modules()
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
            if isinstance(parameter, DTensor)
        }
        for kind in dict.fromkeys((shard.ndim, shard.dtype, _computing_device(shard)) for shard in shards.values()):
            _check_conversion(fn, *kind)
        hidden: Any = None
        try:
            for place in shards:
                torch_private.put_parameter(*place, hidden)
            return self.original(fn, *args, **kwargs)
        finally:
            for place, shard in shards.items():
                torch_private.put_parameter(*place, shard)


class _ResizePatch(MethodPatch):
    """Names the script's own line where transformers fails at resizing a sharded layer."""

    method = "resize_token_embeddings"
    bypasses_setattr = True

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.original(*args, **kwargs)
        except ShardError as error:
            raise AccelError(
                "resize_token_embeddings() cannot resize what fsdp has sharded. Call it before set_up(), and before "
                "building the optimizer."
            ) from error


def _computing_device(shard: Any) -> torch.device:
    """An offloaded model is where the script wants it if that is its mesh's device."""
    device_type = shard.device_mesh.device_type
    return shard.device if shard.device.type == device_type else torch.empty(0, device=device_type).device


def _check_conversion(fn: Callable[[Tensor], Tensor], ndim: int, dtype: torch.dtype, device: torch.device) -> None:
    """Finds out what `fn` would do to a shard, by giving it a small tensor of the same kind."""
    sample = torch.empty((2,) * ndim, dtype=dtype, device=device)
    was_shared, converted = sample.is_shared(), fn(sample)
    if converted.dtype != dtype:
        raise AccelError(
            f"A sharded model cannot be cast from {dtype} to {converted.dtype}. Cast it before set_up(), "
            "or set the config key precision."
        )
    if converted.device != device or converted.is_shared() != was_shared:
        target = converted.device if converted.device != device else "shared memory"
        raise AccelError(
            f"A sharded model cannot move from {device} to {target}. "
            "Move a copy.deepcopy() of it, which is whole and on the host."
        )
    if not converted.is_contiguous():
        warn(
            "fsdp keeps sharded weights contiguous, so this memory_format does not apply to them. The results are "
            "the same. Convert the inputs instead, which convolutions then follow."
        )
