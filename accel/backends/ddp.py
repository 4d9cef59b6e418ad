"""The `ddp` backend. It has run over gloo on a CPU, and never on a GPU."""

from accel.backend import Runtime
from accel.backends.composed import ComposedRuntime
from accel.backends.gpu import GPUAccelerator
from accel.comm.topology import Topology
from accel.config import Config
from accel.devices.choice import choose_device
from accel.strategies.ddp.strategy import DDPStrategy
from accel.strategies.partitioned import partitioned_or


class NativeDDPAccelerator(GPUAccelerator):
    """Trains with torch's DistributedDataParallel, which reduces gradients while backward is still running."""

    backend = "ddp"

    def open_runtime(self, config: Config, ranks: Topology) -> Runtime:
        return ComposedRuntime(config, ranks, choose_device(config, ranks), partitioned_or(DDPStrategy, config))
