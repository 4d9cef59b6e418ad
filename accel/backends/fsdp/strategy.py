"""What the FSDP engines of one job share: the mesh, the collectives and the sharded models."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from accel.backends.base.device import Device
from accel.backends.base.engine import Engine, optimizer_parameters
from accel.backends.base.strategy import Strategy
from accel.backends.fsdp import state_hooks
from accel.backends.fsdp.bitwise import BitwiseFSDPEngine, check_shardable
from accel.backends.fsdp.collectives import CollectiveScheduler
from accel.backends.fsdp.engine import FSDPEngine
from accel.backends.fsdp.guarded import ShardProxy
from accel.backends.fsdp.layout import on_mesh
from accel.backends.fsdp.mesh import Mesh
from accel.backends.fsdp.sharder import Sharder
from accel.backends.fsdp.shards import as_shard, gather_shard, local, slices_of
from accel.comm.communicator import Communicator
from accel.comm.stream import Destination, stream
from accel.comm.topology import Topology
from accel.comm.transport import Transport
from accel.config import Config
from accel.errors import AccelError, is_failing, warn
from accel.model.precision import Precision
from accel.patching import patches


class FSDPStrategy(Strategy):
    """Shards the weights, gradients and optimizer state over a mesh of processes, which must not all be replicas."""

    transport: CollectiveScheduler
    shard_types = (DTensor, ShardProxy)
    compiles_blocks = can_partition = True

    def __init__(self, config: Config, topology: Topology, device: Device, transport: Transport) -> None:
        topology = on_mesh(topology, config)
        if config.shard_optimizer and topology.replica_count > 1:
            warn("On fsdp, the optimizer's state is sharded as the weights are. Raise shard_size to shard it further.")
        self._mesh = Mesh(topology, device.torch_device, config.timeout)
        self._sharder: Sharder | None = None
        super().__init__(config, topology, device, CollectiveScheduler(transport, self._mesh, config))

    def describe(self) -> list[str]:
        topology = self.topology
        if topology.shard_size == topology.world_size:
            return super().describe()
        sizes = topology.replica_count, topology.shard_size, topology.tensor_size
        return [*super().describe(), "replicas x shards x tensor_parallel {} x {} x {}".format(*sizes)]

    def create_engine(self, comm: Communicator, models: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> Engine:
        assert self._sharder is not None
        kind = BitwiseFSDPEngine if self.config.bitwise else FSDPEngine
        return kind(self.config, self.device, comm, models, optimizers, self._sharder)

    def place(self, model: nn.Module) -> None:
        """Moves only the buffers. The weights may not fit, and so go to the device as they are sharded."""
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(self.device.torch_device))

    @contextmanager
    def weights_of_rank_0(self, comm: Communicator, tensors: Mapping[str, Tensor]) -> Iterator[None]:
        """Shards first. Then rank 0's weights cross the devices a piece at a time, and each process keeps its rows."""
        comm.check_layout("set_up()", tensors)
        dense = [each for each in tensors.values() if each.layout == torch.strided and not comm.is_shard(each)]
        # Sharding lets go of the full tensors, so rank 0 holds on to them, on the host.
        sent = [each.detach().to("meta" if comm.rank else "cpu") for each in dense]
        yield
        destinations = [self.destination(each) if comm.rank else None for each in dense]
        stream(comm, "set_up()", [*zip(sent, destinations, strict=True)], 0, self.device.torch_device)

    def distribute(
        self, comm: Communicator, precision: Precision, models: Sequence[nn.Module], optimizers: Sequence[Optimizer]
    ) -> None:
        if self.config.bitwise:
            check_shardable(models, optimizers)
        self._sharder = self._sharder or Sharder(self.config, self.device, comm, self._mesh, self.transport)
        self._sharder.shard(models, precision)
        for optimizer in optimizers:
            self._sharder.point_at_shards(optimizer)
            if any(map(comm.is_shard, optimizer_parameters([optimizer]))):
                state_hooks.guard_optimizer(optimizer)

    def full_tensor(self, call: str, tensor: Tensor) -> Tensor:
        with self.transport.watch(call), torch.no_grad():
            return gather_shard(tensor) if isinstance(tensor, DTensor) else tensor

    def empty_shard_like(self, parameter: Tensor, dtype: torch.dtype) -> Tensor | None:
        if not isinstance(parameter, self.shard_types):
            return None
        shard = parameter.shard if isinstance(parameter, ShardProxy) else parameter
        return as_shard(torch.empty(local(shard).shape, dtype=dtype, device=shard.device), shard)

    def destination(self, tensor: Tensor) -> Destination:
        tensor = tensor.shard if isinstance(tensor, ShardProxy) else tensor
        if not isinstance(tensor, DTensor):
            return super().destination(tensor)
        return Destination(local(tensor).data, *(each.start for each in slices_of(tensor)[:2]))

    def is_first_copy(self, shard: Tensor) -> bool:
        return self._mesh.is_first_copy(shard.shard if isinstance(shard, ShardProxy) else shard)

    def optimizer_state(self, call: str, optimizer: Optimizer) -> dict[str, Any]:
        with patches.suspended([optimizer], "state_dict"):
            return optimizer.state_dict()

    def close(self) -> None:
        if self._sharder is not None and not is_failing():
            with suppress(AccelError):
                self.transport.serve_until_all_close()
        self._sharder = None
        self.transport.units.clear()
        self._mesh.close()
