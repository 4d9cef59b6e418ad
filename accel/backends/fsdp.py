"""The `fsdp` backend. It has run over gloo on a CPU, and never on a GPU."""

from accel.backend import Runtime
from accel.backends.composed import ComposedRuntime
from accel.backends.gpu import GPUAccelerator
from accel.comm.topology import Topology
from accel.config import Config
from accel.devices.choice import choose_device
from accel.strategies.all_reduce import AllReduceStrategy
from accel.strategies.ddp.strategy import DDPStrategy
from accel.strategies.fsdp.layout import on_mesh
from accel.strategies.partitioned import partitioned_or


class FSDPAccelerator(GPUAccelerator):
    """Trains with torch's `fully_shard`, so that each process holds a part of the weights and the optimizer's state."""

    backend = "fsdp"
    _processes_to_check = 4  # for a mesh of 2 x 2

    def open_runtime(self, config: Config, ranks: Topology) -> Runtime:
        device = choose_device(config, ranks)
        if not on_mesh(ranks, config).is_sharded:
            usual = AllReduceStrategy if ranks.world_size == 1 else DDPStrategy
            return ComposedRuntime(config, ranks, device, partitioned_or(usual, config))
        from accel.strategies.fsdp.strategy import FSDPStrategy  # torch's part of it takes a second to import

        return ComposedRuntime(config, ranks, device, FSDPStrategy)
