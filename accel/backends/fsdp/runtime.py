"""The runtime of a sharded job: the mesh, the collectives and the sharded models."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from accel.backends.base.engine import Engine, EngineContext, optimizer_parameters
from accel.backends.base.sharding import Sharding
from accel.backends.fsdp import by_hand
from accel.backends.fsdp.bitwise import BitwiseFSDPEngine, check_shardable
from accel.backends.fsdp.collectives import CollectiveScheduler
from accel.backends.fsdp.engine import FSDPEngine
from accel.backends.fsdp.guarded import ShardProxy
from accel.backends.fsdp.mesh import Mesh, as_shard, gather_shard, local, slices_of
from accel.backends.fsdp.sharder import Sharder
from accel.backends.gpu import GPURuntime
from accel.comm.communicator import Communicator
from accel.comm.stream import Destination, stream
from accel.comm.topology import Topology
from accel.comm.transport import Transport
from accel.config import Config
from accel.errors import AccelError, is_failing, warn
from accel.model.precision import Precision
from accel.patching import patches


class FSDPRuntime(GPURuntime):
    """Shards the weights, gradients and optimizer state over a mesh of processes, which must not all be replicas."""

    accel_compiles_blocks = _accel_can_partition = True

    def __init__(self, config: Config, ranks: Topology, device: torch.device) -> None:
        if config.shard_optimizer and ranks.replica_count > 1:
            warn("On fsdp, the optimizer's state is sharded as the weights are. Raise shard_size to shard it further.")
        super().__init__(config, ranks, device)
        try:
            self._mesh = Mesh(ranks, device, config.timeout)
        except BaseException:
            super().close()
            raise
        self._accel_transport = self._collectives = CollectiveScheduler(self._accel_survival, self._mesh, config)
        self.accel_sharding = _MeshSharding(self._mesh, self._collectives)
        self._sharder: Sharder | None = None

    def describe(self) -> list[str]:
        topology = self.ranks
        if topology.shard_size == topology.world_size:
            return super().describe()
        sizes = topology.replica_count, topology.shard_size, topology.tensor_size
        return [*super().describe(), "replicas x shards x tensor_parallel {} x {} x {}".format(*sizes)]

    def _accel_own_engine(self, context: EngineContext) -> Engine:
        assert self._sharder is not None
        kind = BitwiseFSDPEngine if self.config.bitwise else FSDPEngine
        return kind(context, self._sharder)

    def place(self, model: nn.Module) -> None:
        """Moves only the buffers. The weights may not fit, and so go to the device as they are sharded."""
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(self.device))

    @contextmanager
    def accel_weights_of_rank_0(self, tensors: Mapping[str, Tensor]) -> Iterator[None]:
        """Shards first. Then rank 0's weights cross the devices a piece at a time, and each process keeps its rows."""
        comm = self.accel_comm
        comm.check_layout("set_up()", tensors)
        dense = [tensor for tensor in tensors.values() if tensor.layout == torch.strided and not comm.is_shard(tensor)]
        # Sharding lets go of the full tensors, so rank 0 holds on to them, on the host.
        sent = [tensor.detach().to("meta" if comm.rank else "cpu") for tensor in dense]
        yield
        destinations = [self.accel_sharding.destination(tensor) if comm.rank else None for tensor in dense]
        stream(comm, "set_up()", [*zip(sent, destinations, strict=True)], 0, self.device)

    def accel_distribute(
        self, precision: Precision, models: Sequence[nn.Module], optimizers: Sequence[Optimizer]
    ) -> None:
        if self.config.bitwise:
            check_shardable(models, optimizers)
        self._sharder = self._sharder or Sharder(self.config, self, self.accel_comm, self._mesh, self._collectives)
        self._sharder.shard(models, precision)
        for optimizer in optimizers:
            self._sharder.point_at_shards(optimizer)
            if any(map(self.accel_comm.is_shard, optimizer_parameters([optimizer]))):
                by_hand.guard_optimizer(optimizer)

    def close(self) -> None:
        if self._sharder is not None and not is_failing():
            with suppress(AccelError):
                self._collectives.serve_until_all_close()
        self._sharder = None
        self._collectives.units.clear()
        self._mesh.close()
        super().close()


class _MeshSharding(Sharding):
    """The weights and their optimizers' state, as DTensors."""

    types = (DTensor, ShardProxy)

    def __init__(self, mesh: Mesh, transport: Transport) -> None:
        self._mesh, self._transport = mesh, transport
        self._survivors: Communicator | None = None

    def full_tensor(self, call: str, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor):
            return tensor
        if self._survivors is not None:  # the mesh's process groups have been cut
            parts = self._survivors.gather_nested(call, local(tensor).detach())
            return torch.cat(parts) if parts else tensor
        with self._transport.watch(call), torch.no_grad():
            return gather_shard(tensor)

    @contextmanager
    def among(self, comm: Communicator) -> Iterator[None]:
        whole, self._mesh.topology, self._survivors = self._mesh.topology, comm.topology, comm
        try:
            yield
        finally:
            self._mesh.topology, self._survivors = whole, None

    def empty_shard_like(self, parameter: Tensor, dtype: torch.dtype) -> Tensor | None:
        if not isinstance(parameter, self.types):
            return None
        shard = parameter.shard if isinstance(parameter, ShardProxy) else parameter
        return as_shard(torch.empty(local(shard).shape, dtype=dtype, device=shard.device), shard)

    def destination(self, tensor: Tensor) -> Destination:
        tensor = tensor.shard if isinstance(tensor, ShardProxy) else tensor
        if not isinstance(tensor, DTensor):
            return super().destination(tensor)
        return Destination(local(tensor).data, *(span.start for span in slices_of(tensor)[:2]))

    def is_first_copy(self, shard: Tensor) -> bool:
        return self._mesh.is_first_copy(shard.shard if isinstance(shard, ShardProxy) else shard)

    def optimizer_state(self, call: str, optimizer: Optimizer) -> dict[str, Any]:
        with patches.suspended([optimizer], "state_dict"):
            return optimizer.state_dict()
