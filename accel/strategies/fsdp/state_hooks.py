"""What a script does with sharded state by hand: loading a whole one works, and saving or copying is refused."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from accel.errors import AccelError
from accel.patching.registry import MethodPatch

ShardFunction = Callable[[Tensor], Tensor]


def refuse(what: str) -> NoReturn:
    raise AccelError(
        f"{what} would give only this process's shards, as the backend is fsdp. On every process, call "
        "acc.state_dict(model) or acc.state_dict(optimizer) for the whole state, or acc.save(directory)."
    )


def refuse_direct_use(_: object = None) -> NoReturn:
    raise AccelError(
        "The loss uses a sharded parameter outside the forward of its layer or block. Move that use into a forward; "
        "for a penalty on the weights, use the optimizer's weight_decay."
    )


def guard_module(module: nn.Module, shard_tensor: ShardFunction) -> None:
    vars(module)["__reduce_ex__"] = lambda _: refuse("A copy or pickle of the model")
    module.register_state_dict_pre_hook(_before_state_dict)
    module.register_load_state_dict_pre_hook(functools.partial(_shard_weights, shard_tensor))


def guard_optimizer(optimizer: Optimizer, shard_tensor: ShardFunction) -> None:
    vars(optimizer)["state_dict"] = RefusedState(optimizer.state_dict)
    optimizer.register_load_state_dict_pre_hook(functools.partial(_shard_state, shard_tensor))


class RefusedState(MethodPatch):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        refuse("optimizer.state_dict()")


def _before_state_dict(module: nn.Module, prefix: str, keep_vars: bool) -> None:
    if not keep_vars:  # with it, the caller asks for the parameters themselves
        refuse("model.state_dict()")


def _shard_weights(shard_tensor: ShardFunction, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        if _is_full_tensor_of(state.get(prefix + name), parameter):
            state[prefix + name] = shard_tensor(state[prefix + name])


def _shard_state(shard_tensor: ShardFunction, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    numbers, parameters = (
        [each for group in groups for each in group["params"]]
        for groups in (saved["param_groups"], optimizer.param_groups)
    )
    owners = dict(zip(numbers, parameters, strict=False))  # torch says so if they do not match
    state = {
        number: {
            key: shard_tensor(value) if _is_full_tensor_of(value, owners[number]) else value
            for key, value in entries.items()
        }
        for number, entries in saved["state"].items()
        if number in owners
    }
    return saved | {"state": saved["state"] | state}


def _is_full_tensor_of(value: object, parameter: Tensor) -> bool:
    is_whole = isinstance(value, Tensor) and not isinstance(value, DTensor) and value.shape == parameter.shape
    return is_whole and isinstance(parameter, DTensor)
