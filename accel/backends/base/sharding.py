"""The way to tensors of which a process holds only a part."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from accel import torch_private
from accel.backends.base.subclasses import flattened, unflattened
from accel.comm.communicator import Communicator, digest_of
from accel.comm.fetching import Fetching
from accel.comm.stream import Destination
from accel.errors import AccelError, differ
from accel.patching import MethodPatch, Suspension, patches
from accel.tensors import copy_to_cpu, leaves, map_tensors


class Sharding:
    """How checkpoints and weight files read and write a job's tensors. As it stands here, all of them are whole."""

    types: tuple[type, ...] = ()  # the classes of the tensors of which a process holds only a part

    def full_tensor(self, call: str, tensor: Tensor) -> Tensor:
        """Gathers a shard, for which every process must ask. Any other tensor is returned as it is."""
        return tensor

    def empty_shard_like(self, parameter: Tensor, dtype: torch.dtype) -> Tensor | None:
        """A shard to load a tensor of the parameter's shape into, or None where this process would keep all of it."""
        return None

    def empty_state_like(self, parameter: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor | None:
        """The same for a tensor of its optimizer's state, which is to be kept on `device`."""
        return None

    def destination(self, tensor: Tensor) -> Destination:
        """The memory of a tensor or a shard, for writing to it with no collective."""
        return Destination(tensor.data)

    def is_first_copy(self, shard: Tensor) -> bool:
        """Whether this is the first of the processes that hold the same part of a shard, and so the one to save it."""
        return True

    def among(self, comm: Communicator) -> AbstractContextManager[None]:
        """Inside the block, the job is the one replica that `comm` now joins, and only rank 0 gets full tensors."""
        return nullcontext()

    def optimizer_state(self, call: str, optimizer: Optimizer) -> dict[str, Any]:
        """The optimizer's `state_dict`, `flattened`, whose tensors may be shards. With any `types`, all must ask."""
        own = patches.find(optimizer, _StateDictPatch)
        with Suspension([own] if own else []):
            return flattened(optimizer.state_dict())

    def close(self) -> None:
        """Helps the other processes until they have no more need of this one's shards."""


class WholeOptimizerState:
    """Makes an optimizer's `state_dict`, copies and pickles whole and on the host, even if one process asks alone."""

    def __init__(self, optimizer: Optimizer, sharding: Sharding, fetching: Fetching) -> None:
        self._optimizer, self._sharding, self._fetching = optimizer, sharding, fetching
        self._source = fetching.add(self._gather)
        self.loads = 0
        self._handed_out: list[tuple[Tensor, int]] = []  # since the last step or load, each with its count of writes
        kinds = _StateDictPatch, _GetStatePatch, _CountLoads
        self.patches = [patches.install(kind(optimizer, self)) for kind in kinds]

    def fetch(self, call: str) -> dict[str, Any]:
        state: dict[str, Any] = unflattened(self._fetching.fetch(call, self._source))
        return state

    def watch(self, state: dict[str, Any]) -> dict[str, Any]:
        """Notes the tensors of a `state_dict`, without holding their memory."""
        for tensor in leaves(state["state"]):
            if type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_inference():
                alias = tensor.detach()
                alias.data = tensor.new_empty(0)
                self._handed_out.append((alias, torch_private.version(alias)))
        return state

    def stop_watching(self) -> bool:
        """Returns whether the script has written to any of them."""
        watched, self._handed_out = self._handed_out, []
        return any(torch_private.version(alias) != version for alias, version in watched)

    def _gather(self, call: str, _: None, is_wanted: bool) -> Any:
        def whole(tensor: Tensor) -> Tensor | None:
            full = self._sharding.full_tensor(call, tensor)
            return copy_to_cpu(full) if is_wanted else None

        values = leaves([*self._optimizer.state.values()])
        writes = [torch_private.version(value) for value in values if hasattr(value, "device_mesh")]
        check_unchanged(self._fetching, call, "the optimizer's state", (self.loads, writes))
        return map_tensors(whole, self._sharding.optimizer_state(call, self._optimizer))


def refuse_lost_writes(optimizers: Iterable[Optimizer]) -> None:
    """Before a step, raises if the script has edited an optimizer's `state_dict` in place and has not loaded it."""
    for optimizer in optimizers:
        if (patch := patches.find(optimizer, _StateDictPatch)) and patch.whole.stop_watching():
            raise AccelError(
                "The script has written to a tensor of optimizer.state_dict(). In PyTorch that is the optimizer's "
                "own, and with sharded state a copy. Pass the dict to optimizer.load_state_dict(), on every process."
            )


def check_unchanged(fetching: Fetching, call: str, what: str, writes: object) -> None:
    """Raises on all processes if those that serve a fetch have gone on to change what it is for."""
    if differ(fetching.inner.poll(call, digest_of(writes), fetching.timeout).values):
        raise AccelError(
            f"{call} found that some processes have changed {what} more often than others, and each holds only a "
            "part. Make every change on all. If a change follows a call that one process makes alone, put "
            "acc.barrier() between them."
        )


class _StateDictPatch(MethodPatch):
    method = "state_dict"
    bypasses_setattr = True

    def __init__(self, optimizer: Optimizer, whole: WholeOptimizerState) -> None:
        super().__init__(optimizer)
        self.whole = whole

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_active:
            return self.original(*args, **kwargs)
        return self.whole.watch(self.whole.fetch("optimizer.state_dict()"))


class _GetStatePatch(_StateDictPatch):
    method = "__getstate__"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        attributes = self.original(*args, **kwargs)
        if not self.is_active:
            return attributes
        saved = self.whole.fetch("A copy of the optimizer")
        numbers, listed = (
            [param for group in groups for param in group["params"]]
            for groups in (saved["param_groups"], self.owner.param_groups)
        )
        owners = dict(zip(numbers, listed, strict=True))
        return attributes | {
            "state": defaultdict(dict, {owners.get(key, key): own for key, own in saved["state"].items()})
        }


class _CountLoads(_StateDictPatch):
    method = "load_state_dict"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self.whole.loads += 1
        self.whole.stop_watching()
        return self.original(*args, **kwargs)
