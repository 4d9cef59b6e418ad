"""The primitives for any device that stands on `torch.distributed`."""

import atexit
import sys
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from accel.comm.communicator import Communicator
from accel.comm.gloo import in_chunks
from accel.comm.rendezvous import find_store, new_session
from accel.comm.shared_memory import SharedMemoryTransport
from accel.comm.topology import Topology
from accel.config import Config
from accel.devices.base import Runtime
from accel.strategies.engine import Engine
from accel.tensors import as_bytes


class DistributedRuntime(Runtime):
    """As it is, the CPU. A subclass sets `device` and `transport`, and overrides what its device does differently.

    Messages stay on the host, so they never stall the device.
    """

    device = torch.device("cpu")
    transport = "gloo"  # the torch.distributed backend that carries the device's tensors

    def __init__(self, config: Config, ranks: Topology) -> None:
        super().__init__(config, ranks)
        self._started_group: object = None
        if ranks.source is None:
            return
        session = new_session(find_store(ranks, config.timeout), ranks, config.timeout)
        if not dist.is_initialized():
            dist.init_process_group(
                self.transport,
                store=dist.PrefixStore("default", session),
                rank=ranks.rank,
                world_size=ranks.world_size,
                timeout=timedelta(seconds=config.timeout),
            )
            self._started_group = dist.group.WORLD
        atexit.register(self.close)
        if ranks.world_size > 1:
            self.link = SharedMemoryTransport(session, ranks, config.timeout)

    def close(self) -> None:
        atexit.unregister(self.close)
        if hasattr(self, "link"):
            self.link.close()
        if self._started_group is not None and self._started_group is dist.group.WORLD:
            dist.destroy_process_group()
        self._started_group = None

    def describe(self) -> list[str]:
        return [*super().describe(), *([f"over {self.gradient_transport()}"] if self.ranks.world_size > 1 else [])]

    def gradient_transport(self) -> str:
        return "shared memory" if self.link.is_shared and self.device.type == "cpu" else self.transport

    def peak_memory(self) -> int | None:
        if sys.platform == "win32" or self.device.type != "cpu":
            return None
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def engine(self, comm: Communicator, models: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> Engine:
        return Engine(comm, models, optimizers)

    def exchange(self, call: str, message: bytes, timeout: float) -> list[bytes]:
        return self.link.exchange(call, message, timeout)

    def all_sum(self, call: str, tensors: Sequence[Tensor]) -> None:
        self.link.all_sum(call, [tensor for tensor in tensors if tensor.is_cpu])
        if on_device := [tensor for tensor in tensors if not tensor.is_cpu]:
            with self.link.watch(call):
                in_chunks(on_device, dist.all_reduce)

    def broadcast(self, call: str, tensors: Sequence[Tensor], source: int) -> None:
        self.link.broadcast(call, [tensor for tensor in tensors if tensor.is_cpu], source)
        if on_device := [tensor for tensor in tensors if not tensor.is_cpu]:
            with self.link.watch(call):
                in_chunks(on_device, lambda flat: dist.broadcast(as_bytes(flat), source))
