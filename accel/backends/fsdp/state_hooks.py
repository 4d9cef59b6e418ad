"""What a script does with sharded state by hand: loading a full one works, and saving or copying is refused."""

from contextlib import suppress
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from accel.backends.base.engine import with_wrapped
from accel.backends.fsdp.shards import shard_like
from accel.errors import AccelError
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
