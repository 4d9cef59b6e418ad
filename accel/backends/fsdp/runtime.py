"""The runtime of a sharded job: the mesh, the collectives and the sharded models."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from accel.backends.base.engine import Engine, EngineContext
from accel.backends.base.sharding import Sharding, WholeOptimizerState
from accel.backends.fsdp import by_hand, loans, whole_model
from accel.backends.fsdp.bitwise import BitwiseFSDPEngine, check_shardable
from accel.backends.fsdp.collectives import CollectiveScheduler
from accel.backends.fsdp.engine import FSDPEngine, OffloadedEngine
from accel.backends.fsdp.guarded import ShardProxy
from accel.backends.fsdp.mesh import Mesh, as_shard, gather_shard, local, slices_of
from accel.backends.fsdp.owners import Owners, needs_owners
from accel.backends.fsdp.sharder import Sharder
from accel.backends.gpu import GPURuntime
from accel.backends.zero import StateShard
from accel.comm.communicator import Communicator
from accel.comm.fetching import Fetching
from accel.comm.stream import Destination, stream
from accel.comm.topology import Topology
from accel.config import Config
from accel.errors import AccelError, is_failing, warn
from accel.model.precision import Precision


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
        self._fetching = fetching = Fetching(self._accel_survival, config.timeout)
        self._collectives = CollectiveScheduler(fetching, self._accel_survival, self._mesh, config, device)
        self._accel_transport, self._owners = self._collectives, dict[Optimizer, Owners]()
        self.accel_sharding = _MeshSharding(self._mesh, fetching, self._owners)
        self._sharder: Sharder | None = None

    def describe(self) -> list[str]:
        topology = self.ranks
        if topology.shard_size == topology.world_size:
            return super().describe()
        sizes = topology.replica_count, topology.shard_size, topology.tensor_size
        return [*super().describe(), "replicas x shards x tensor_parallel {} x {} x {}".format(*sizes)]

    def _accel_own_engine(self, context: EngineContext) -> Engine:
        assert self._sharder is not None
        usual = OffloadedEngine if self.ranks.is_offloaded else FSDPEngine
        return (BitwiseFSDPEngine if self.config.bitwise else usual)(context, self._sharder, self._owners)

    def accel_place_parameter(self, parameter: Tensor) -> None:
        if not self.accel_comm.is_shard(parameter):
            super().accel_place_parameter(parameter)

    def place(self, model: nn.Module) -> None:
        """Ordinary weights may not fit, and so go to the device as they are sharded. Others may quantise now."""
        for parameter in (param for param in model.parameters() if type(param) is not nn.Parameter):
            self.accel_place_parameter(parameter)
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
        comm = self.accel_comm
        if self._sharder is None:
            weights = whole_model.WholeWeights(self._fetching, self.accel_sharding, comm)
            self._sharder = Sharder(self.config, self, comm, self._mesh, self._collectives, weights)
        self._sharder.shard(models, precision)
        for optimizer in optimizers:
            self._sharder.point_at_shards(optimizer)
            if needs_owners(optimizer):
                self._owners[optimizer] = Owners(optimizer, comm, self._mesh)
            else:
                by_hand.guard_optimizer(optimizer, torch.device("cpu") if self.accel_offloads else None)
            WholeOptimizerState(optimizer, self.accel_sharding, self._fetching)
            whole_model.patch_optimizer(optimizer, self._sharder.whole_weights)

    def close(self) -> None:
        if self._sharder is not None and not is_failing():
            with suppress(AccelError):
                self._collectives.serve_until_all_close()
        self._sharder = None
        self._fetching.forget_sources()
        self._owners.clear()
        loans.forget()
        self._collectives.units.clear()
        self._mesh.close()
        super().close()


class _MeshSharding(Sharding):
    """The weights and their optimizers' state, as DTensors, or where that has `Owners`, as theirs."""

    types = (DTensor, ShardProxy, StateShard)

    def __init__(self, mesh: Mesh, fetching: Fetching, owners: Mapping[Optimizer, Owners]) -> None:
        self._mesh, self._timeout, self._owners = mesh, fetching.timeout, owners
        self._transport = fetching.inner
        self._survivors: Communicator | None = None

    def full_tensor(self, call: str, tensor: Tensor) -> Tensor:
        if isinstance(tensor, StateShard):
            return tensor.assemble(self._transport, self._mesh.topology.rank, call)
        if not isinstance(tensor, DTensor):
            return tensor
        loans.collect([tensor])
        if self._survivors is not None:  # the mesh's process groups have been cut
            parts = self._survivors.gather_nested(call, local(tensor).detach())
            return torch.cat(parts) if parts else tensor
        with self._transport.watch(call), torch.no_grad():
            return gather_shard(tensor)

    @contextmanager
    def among(self, comm: Communicator) -> Iterator[None]:
        whole = self._mesh.topology, self._transport
        self._mesh.topology, self._transport, self._survivors = comm.topology, comm.transport, comm
        try:
            yield
        finally:
            (self._mesh.topology, self._transport), self._survivors = whole, None

    def empty_shard_like(self, parameter: Tensor, dtype: torch.dtype) -> Tensor | None:
        return self._empty_like(_shard_of(parameter), dtype, parameter.device)

    def empty_state_like(self, parameter: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor | None:
        for owners in self._owners.values():
            if parameter in owners.partition:
                return owners.state.empty_like(parameter, dtype, device)
        return self._empty_like(parameter, dtype, device)

    def _empty_like(self, shard: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor | None:
        if not isinstance(shard, DTensor):
            return None
        return as_shard(torch.empty(local(shard).shape, dtype=dtype, device=device), shard)

    def destination(self, tensor: Tensor) -> Destination:
        tensor, topology = _shard_of(tensor), self._mesh.topology
        loans.collect([tensor])
        if isinstance(tensor, StateShard):
            return tensor.destination(topology.rank % (topology.shard_size * topology.tensor_size))
        if not isinstance(tensor, DTensor):
            return super().destination(tensor)
        return Destination(local(tensor).data, *(span.start for span in slices_of(tensor)[:2]))

    def is_first_copy(self, shard: Tensor) -> bool:
        if isinstance(shard, StateShard):
            return self._mesh.topology.rank in shard.shares
        return self._mesh.is_first_copy(_shard_of(shard))

    def optimizer_state(self, call: str, optimizer: Optimizer) -> dict[str, Any]:
        saved = super().optimizer_state(call, optimizer)
        if (owners := self._owners.get(optimizer)) is None:
            return saved
        return owners.state.as_shards(call, saved, self._transport, self._timeout)


def _shard_of(tensor: Tensor) -> Tensor:
    return tensor.shard if isinstance(tensor, ShardProxy) else tensor
