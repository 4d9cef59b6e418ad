"""torch.distributed's process groups: the default one, which carries a device's tensors, and a backend's own."""

import atexit
import threading
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from accel import torch_private
from accel.comm.gloo_ops import cut
from accel.comm.lifeline import Lifeline
from accel.comm.open_files import make_room_for_connections
from accel.comm.rendezvous import open_session
from accel.comm.shared_memory import SharedMemoryTransport
from accel.comm.topology import Topology
from accel.comm.transport import Exchange, SingleProcessTransport, TransportWrapper, in_chunks, share_of_chunk
from accel.errors import is_failing
from accel.tensors import as_bytes

CLOSING_SECONDS = 10.0


def dist_backend_for(device_type: str) -> str | None:
    """The backend that carries this type's tensors in the default process group, or would. None if there is none."""
    if dist.is_initialized():
        pairs = (pair.partition(":") for pair in dist.get_backend_config().split(","))
        return next((backend for carried, _, backend in pairs if carried == device_type), None)
    # torch names gloo for Apple's GPUs, which it cannot serve, and NCCL for CUDA, which Windows lacks.
    for backend in (dist.Backend.default_device_backend_map.get(device_type, "gloo"), "gloo"):
        if device_type in dist.Backend.backend_capability.get(backend, ()) and dist.is_backend_available(backend):
            return backend
    return None


class ProcessGroupTransport(TransportWrapper):
    """Sends a device's tensors over the default process group, and messages and CPU tensors on the host.

    Under a launcher it starts that process group, even for one process, unless the script already has.
    """

    def __init__(self, topology: Topology, dist_backend: str, timeout: float) -> None:
        super().__init__(SingleProcessTransport())
        self._dist_backend, self._world_size = dist_backend, topology.world_size
        self._started: object = None  # the process group, if it is this transport's to end
        if topology.source is None:
            if topology.is_sharded:  # fully_shard needs one
                dist.init_process_group(dist_backend, store=dist.HashStore(), rank=0, world_size=1)
                self._started = dist.group.WORLD
            return
        self._session = session = open_session(topology, timeout)
        if not dist.is_initialized():
            make_room_for_connections(topology.world_size)
            dist.init_process_group(
                dist_backend,
                store=dist.PrefixStore("default", session),
                rank=topology.rank,
                world_size=topology.world_size,
                timeout=timedelta(seconds=timeout),
            )
            self._started = dist.group.WORLD
        atexit.register(self.close)
        if topology.world_size > 1:
            self.inner = on_host = SharedMemoryTransport(session, topology, timeout)
            with self.watch("get_accelerator()"):
                self.lifeline = on_host.lifeline = Lifeline(session, topology, timeout)
            self.lifeline.cuts += [on_host.cut, cut_process_groups]

    def all_reduce(self, call: str, tensors: Sequence[Tensor]) -> None:
        self.inner.all_reduce(call, [tensor for tensor in tensors if tensor.is_cpu])
        if on_device := [tensor for tensor in tensors if not tensor.is_cpu]:
            with self.watch(call):
                in_chunks(on_device, dist.all_reduce)

    def broadcast(self, call: str, tensors: Sequence[Tensor], source: int) -> None:
        self.inner.broadcast(call, [tensor for tensor in tensors if tensor.is_cpu], source)
        if on_device := [tensor for tensor in tensors if not tensor.is_cpu]:
            with self.watch(call):
                in_chunks(on_device, lambda flat: dist.broadcast(as_bytes(flat), source))

    def all_to_all(self, call: str, exchange: Exchange) -> AbstractContextManager[Sequence[Tensor]]:
        if self._is_for_inner(exchange.device):
            return self.inner.all_to_all(call, exchange)
        with self.watch(call):
            return nullcontext(exchange.run(dist.all_to_all_single))

    def bytes_per_pair(self, device: torch.device) -> int:
        return self.inner.bytes_per_pair(device) if self._is_for_inner(device) else share_of_chunk(self._world_size)

    def describe(self, device: torch.device) -> str:
        return self.inner.describe(device) if device.type == "cpu" else self._dist_backend

    def close(self) -> None:
        atexit.unregister(self.close)
        is_broken = self.lifeline is not None and self.lifeline.is_broken
        if self.lifeline is not None:
            self.lifeline.close()
        self.inner.close()
        if self._started is not None and self._started is dist.group.WORLD:
            # The orderly end of NCCL and its like waits for the others, which may be waiting for this process.
            must_abort = self._dist_backend not in ("gloo", "mpi") and (
                is_broken or is_failing() or not self._wait_for_all_to_close()
            )
            (torch_private.abort_process_groups if must_abort else dist.destroy_process_group)()
        self._started = None

    def _is_for_inner(self, device: torch.device) -> bool:
        return device.type == "cpu" or self._world_size == 1

    def _wait_for_all_to_close(self) -> bool:
        """Returns whether they do so soon. An exit handler cannot tell `sys.exit(1)` from the end of the script."""
        if self._world_size == 1:
            return True
        deadline = time.monotonic() + CLOSING_SECONDS
        with suppress(RuntimeError):  # the store has gone with rank 0
            self._session.add("closing", 1)
            while time.monotonic() < deadline:
                if self._session.add("closing", 0) == self._world_size:
                    return True
                time.sleep(0.02)
            self._session.add("closing", -1)  # so that those who come later abort too
        return False


def cut_process_groups() -> None:
    """Ends the collectives that are running on any of torch.distributed's process groups. Any thread may call it."""
    for process_group in torch_private.process_groups():
        backends = {pair.partition(":")[2] for pair in dist.get_backend_config(process_group).split(",")}
        if backends - {"gloo", "mpi"}:  # all at once, since NCCL's abort of one may wait for another
            threading.Thread(target=process_group.abort, daemon=True).start()
        if "gloo" in backends:
            cut(process_group)


class GradientProcessGroup:
    """The process group that torch's DDP or FSDP runs on, as `handle`. None stands for the default one.

    On the CPU it is a new one, which has accel's timeout and is sure to be gloo. A device's backend is safest with one.
    """

    def __init__(self, topology: Topology, device: torch.device, timeout: float) -> None:
        self.handle: Any = None
        self._parent: object = None
        if topology.world_size > 1 and device.type == "cpu":
            make_room_for_connections(topology.world_size)
            self.handle = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout))
            self._parent = dist.group.WORLD

    def close(self) -> None:
        if self.handle is not None and self._parent is dist.group.WORLD:  # or it has ended with its parent
            dist.destroy_process_group(self.handle)
        self.handle = self._parent = None
