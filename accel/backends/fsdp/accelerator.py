"""The `fsdp` backend. It has run over gloo on a CPU, and never on a GPU."""

from accel.backends.base.all_reduce import AllReduceStrategy
from accel.backends.base.backend import Runtime
from accel.backends.base.composed import ComposedRuntime
from accel.backends.base.device_choice import choose_device
from accel.backends.base.gpu import GPUAccelerator
from accel.backends.base.partitioned import partitioned_or
from accel.backends.ddp.strategy import DDPStrategy
from accel.backends.fsdp.layout import on_mesh
from accel.comm.topology import Topology
from accel.config import Config


class FSDPAccelerator(GPUAccelerator):
    """Trains with torch's `fully_shard`, so that each process holds a part of the weights and the optimizer's state."""

    backend = "fsdp"
    _processes_to_check = 4  # for a mesh of 2 x 2

    def open_runtime(self, config: Config, ranks: Topology) -> Runtime:
        device = choose_device(config, ranks)
        if not on_mesh(ranks, config).is_sharded:
            usual = AllReduceStrategy if ranks.world_size == 1 else DDPStrategy
            return ComposedRuntime(config, ranks, device, partitioned_or(usual, config))
        from accel.backends.fsdp.strategy import FSDPStrategy  # torch's part of it takes a second to import

        return ComposedRuntime(config, ranks, device, FSDPStrategy)
