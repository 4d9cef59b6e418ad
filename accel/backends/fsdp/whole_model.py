"""A sharded model's `state_dict`, copies and pickles. They are whole, ordinary and on the host, and one process can
ask for them alone.
"""

import copy
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from accel.backends.base.engine import optimizer_parameters
from accel.backends.base.sharding import Sharding, check_unchanged
from accel.backends.fsdp import loans
from accel.comm.communicator import Communicator
from accel.comm.fetching import Fetching
from accel.patching import MethodPatch, patches
from accel.tensors import copy_to_cpu

_open: "weakref.WeakSet[WholeWeights]" = weakref.WeakSet()


class WholeWeights:
    """Numbers a job's sharded parameters alike on all processes, so that one can name them to the others."""

    def __init__(self, fetching: Fetching, sharding: Sharding, comm: Communicator) -> None:
        self._fetching, self._sharding, self._comm = fetching, sharding, comm
        self.is_on_device = comm.device.type != "cpu"
        self._shards: list[Tensor] = []
        self._numbers: dict[Tensor, int] = {}
        self._source = fetching.add(self._gather)
        _open.add(self)

    def add(self, shard: Tensor) -> None:
        self._numbers[shard] = len(self._shards)
        self._shards.append(shard)

    def __contains__(self, tensor: object) -> bool:
        return isinstance(tensor, Tensor) and tensor in self._numbers

    def fetch(self, call: str, tensors: Sequence[object]) -> dict[Tensor, Tensor]:
        """A whole copy on the host of each of these that is a sharded parameter."""
        shards: list[Any] = [*dict.fromkeys(tensor for tensor in tensors if tensor in self)]
        numbers = [self._numbers[shard] for shard in shards]
        return dict(zip(shards, self._fetching.fetch(call, self._source, numbers), strict=True)) if shards else {}

    def _gather(self, call: str, numbers: list[int], is_wanted: bool) -> list[Tensor]:
        shards = [self._shards[number] for number in numbers]
        loans.collect(shards)
        check_unchanged(self._fetching, call, "the weights", [*map(self._comm.count_writes, shards)])
        with torch.inference_mode(False):
            wholes = (self._sharding.full_tensor(call, shard) for shard in shards)
            return [copy_to_cpu(whole) for whole in wholes if is_wanted]


def as_parameter(shard: Tensor) -> Tensor | None:
    """For a pickle, the whole of a sharded parameter. None for any other tensor."""
    for weights in (weights for weights in _open if shard in weights):
        return nn.Parameter(weights.fetch("Pickling a parameter", [shard])[shard], shard.requires_grad)
    return None


def patch_module(module: nn.Module, weights: WholeWeights, own_hooks: range) -> None:
    """`own_hooks` has the ids of the hooks that sharding has added, which a copy must not have."""
    patches.install(_StateDictPatch(module, weights))
    patches.install(_ReducePatch(module, weights, own_hooks))


def patch_optimizer(optimizer: Optimizer, weights: WholeWeights) -> None:
    patches.install(_ReducePatch(optimizer, weights, range(0)))


class _StateDictPatch(MethodPatch):
    method = "state_dict"
    bypasses_setattr = True

    def __init__(self, module: nn.Module, weights: WholeWeights) -> None:
        super().__init__(module)
        self._weights = weights

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("keep_vars", args[2:] and args[2]):  # the caller asks for the parameters themselves
            return self.original(*args, **kwargs)
        earlier = {*(kwargs.get("destination", args and args[0]) or ())}
        state = self.original(*args[:2], **kwargs | {"keep_vars": True})
        own = {key: value for key, value in state.items() if key not in earlier and isinstance(value, Tensor)}
        loans.collect(own.values())
        copies = self._weights.fetch("model.state_dict()", [*own.values()])
        with torch.inference_mode(False):
            copies |= {tensor: copy_to_cpu(tensor) for tensor in own.values() if tensor not in copies}
        for tensor, whole in copies.items():
            loans.lend(tensor, whole, is_from_device=self._weights.is_on_device)
        state.update({key: copies[tensor] for key, tensor in own.items()})
        return state


class _State(dict[str, Any]):
    """An object's attributes. It hands `copy.deepcopy` whole tensors on the host, as copies that are made already.

    A `__deepcopy__` on the object would also answer for any wrapper that forwards attributes to it, as peft's do.
    """

    owner: nn.Module | Optimizer
    weights: WholeWeights

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        owner = self.owner
        held = (
            [*owner.parameters(), *owner.buffers()] if isinstance(owner, nn.Module) else optimizer_parameters([owner])
        )
        listed = [tensor for tensor in held if id(tensor) not in memo]
        copies = self.weights.fetch("deepcopy()", listed)
        copies |= {own: copy_to_cpu(own) for own in listed if type(own) in (Tensor, nn.Parameter) and not own.is_cpu}
        for own, whole in copies.items():
            memo[id(own)] = nn.Parameter(whole, own.requires_grad) if isinstance(own, nn.Parameter) else whole
        return copy.deepcopy(dict(self), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (dict(self),)


class _ReducePatch(MethodPatch):
    """Leaves out of a copy or a pickle what sharding has added to a module, beside its patches."""

    method = "__reduce_ex__"
    bypasses_setattr = True

    def __init__(self, owner: nn.Module | Optimizer, weights: WholeWeights, own_hooks: range) -> None:
        super().__init__(owner)
        self._weights, self._own_hooks = weights, own_hooks

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        reduced = self.original(*args, **kwargs)
        return tuple(self._plain(part) if type(part) is dict else part for part in reduced)

    def _plain(self, attributes: dict[str, Any]) -> dict[str, Any]:
        left_out = ("_accel_gathering", "forward") if "_accel_gathering" in attributes else ()
        state = _State(
            {
                name: type(value)((key, value[key]) for key in value if key not in self._own_hooks)
                if "_hooks" in name and isinstance(value, dict)
                else value
                for name, value in attributes.items()
                if name not in left_out
            }
        )
        state.owner, state.weights = self.owner, self._weights
        return state
