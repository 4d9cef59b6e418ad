"""The backend's primitives on several processes."""

import atexit
import itertools
import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from accel import torch_private
from accel.comm.communicator import Communicator
from accel.comm.topology import Topology
from accel.config import Config
from accel.errors import AccelError
from accel.strategies.ddp import DDPRuntime
from accel.strategies.engine import Engine
from accel.strategies.fsdp import shards
from accel.strategies.fsdp import state_hooks as by_hand
from accel.strategies.fsdp.collectives import CollectiveScheduler
from accel.strategies.fsdp.engine import ShardedEngine
from accel.strategies.fsdp.guarded import ShardProxy
from accel.strategies.fsdp.sharder import Sharder

# A sharded model keeps its group after that has ended. As garbage, it would hang a forked worker that collected it.
_groups: list[Any] = []
_mesh_numbers = itertools.count()


def _keep(group: Any) -> None:
    """Also lets go, here and now, of each earlier one that nothing else refers to."""
    earlier = [weakref.ref(each) for each in _groups]
    _groups.clear()
    _groups.extend([group, *filter(None, (reference() for reference in earlier))])


class FSDPRuntime(DDPRuntime):
    is_sharded = True

    def __init__(self, config: Config, ranks: Topology) -> None:
        super().__init__(config, ranks)
        group: Any = self.gradient_group or dist.group.WORLD
        _keep(group)
        # torch takes meshes of one name for the same, and would go on using an ended group.
        self._mesh = DeviceMesh.from_group(group, self.device.type, mesh_dim_names=(f"accel{next(_mesh_numbers)}",))
        self._collectives = CollectiveScheduler(self.link, group, config.timeout)
        self._sharder: Sharder | None = None
        atexit.unregister(self.close)
        atexit.register(self.close)  # now it runs before the link's

    def close(self) -> None:
        has_failed = sys.exc_info()[0] is not None or hasattr(sys, "last_value")
        if self._sharder is not None and not has_failed:
            with suppress(AccelError):
                self._collectives.announce_close()
        self._sharder = None
        torch_private.forget_groups(self._mesh)
        super().close()

    def gradient_transport(self) -> str:
        return self.transport

    def place(self, model: nn.Module) -> None:
        """The weights may not fit, and so go to the device as they are sharded."""
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(self.device))

    def compile(self, forward: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
        return forward  # the sharder has compiled its blocks

    def engine(self, comm: Communicator, models: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> Engine:
        assert self._sharder is not None
        return ShardedEngine(self._sharder, models, optimizers)

    def shard(self, comm: Communicator, models: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> None:
        self._sharder = self._sharder or Sharder(comm, self._mesh, self._collectives)
        self._sharder.shard(models)
        for optimizer in optimizers:
            self._sharder.adopt(optimizer)
            if any(self.is_shard(each) for group in optimizer.param_groups for each in group["params"]):
                by_hand.guard_optimizer(optimizer, self.shard_tensor)

    def is_shard(self, value: object) -> bool:
        return isinstance(value, DTensor | ShardProxy)

    def full_tensor(self, call: str, tensor: Tensor) -> Tensor:
        with self.link.watch(call), torch.no_grad():
            return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def shard_tensor(self, whole: Tensor) -> Tensor:
        return shards.shard_tensor(whole, self._mesh, self.device)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        own = optimizer.state_dict
        state: dict[str, Any] = (own.original if isinstance(own, by_hand.RefusedState) else own)()
        return state

    def exchange(self, call: str, message: bytes, timeout: float) -> list[bytes]:
        return self._collectives.exchange(call, message, timeout)
