"""What a script does to a sharded model by hand.

Loading a whole state works. Saving, copying, casting, moving and resizing are refused, since shards cannot follow.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from accel import torch_private
from accel.backends.base.engine import with_wrapped
from accel.backends.fsdp.mesh import shard_like
from accel.backends.fsdp.whole import ShardError
from accel.errors import AccelError, warn
from accel.patching import MethodPatch, patches


def refuse(what: str) -> NoReturn:
    raise AccelError(
        f"{what} would give only this process's shards, as the backend is fsdp. On every process, call "
        "acc.state_dict(model) or acc.state_dict(optimizer) for the whole state, acc.save(directory) for a checkpoint, "
        "or acc.save_weights(model, folder) in place of save_pretrained()."
    )


def refuse_direct_use(_: object = None) -> NoReturn:
    raise AccelError(
        "The loss uses a sharded parameter outside the forward of its layer or block. Move that use into a forward; "
        "for a penalty on the weights, use the optimizer's weight_decay."
    )


def guard_module(module: nn.Module) -> None:
    patches.install(_RefuseCopy(module))
    patches.install(_ConversionPatch(module))
    if hasattr(type(module), _ResizePatch.method):
        patches.install(_ResizePatch(module))
    module.register_state_dict_pre_hook(_before_state_dict)
    module.register_load_state_dict_pre_hook(_shard_weights)


def guard_optimizer(optimizer: Optimizer) -> None:
    patches.install(_RefuseStateDict(optimizer))
    for owner in with_wrapped([optimizer]):
        with suppress(AttributeError):  # a wrapper may skip Optimizer.__init__, and then runs no hooks
            owner.register_load_state_dict_pre_hook(_shard_state)


class _RefuseCopy(MethodPatch):
    method = "__reduce_ex__"
    bypasses_setattr = True

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        refuse("A copy or pickle of the model")


class _RefuseStateDict(MethodPatch):
    method = "state_dict"
    bypasses_setattr = True

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_active:
            refuse("optimizer.state_dict()")
        return self.original(*args, **kwargs)


def _before_state_dict(module: nn.Module, prefix: str, keep_vars: bool) -> None:
    if not keep_vars:  # with it, the caller asks for the parameters themselves
        refuse("model.state_dict()")


def _shard_weights(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        if _is_full_tensor_of(state.get(prefix + name), parameter):
            state[prefix + name] = shard_like(state[prefix + name], parameter)


def _shard_state(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    numbers, parameters = (
        [param for param_group in param_groups for param in param_group["params"]]
        for param_groups in (saved["param_groups"], optimizer.param_groups)
    )
    owners = dict(zip(numbers, parameters, strict=False))  # torch says so if they do not match
    state = {
        number: {
            key: shard_like(value, owners[number]) if _is_full_tensor_of(value, owners[number]) else value
            for key, value in entries.items()
        }
        for number, entries in saved["state"].items()
        if number in owners
    }
    return saved | {"state": saved["state"] | state}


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
        for kind in dict.fromkeys((shard.ndim, shard.dtype, shard.device) for shard in shards.values()):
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
            "Build another model there, and load acc.state_dict(model) into it."
        )
    if not converted.is_contiguous():
        warn(
            "fsdp keeps sharded weights contiguous, so this memory_format does not apply to them. The results are "
            "the same. Convert the inputs instead, which convolutions then follow."
        )
