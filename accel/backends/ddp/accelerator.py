"""The `ddp` backend. It has run over gloo on a CPU, and never on a GPU."""

from accel.backends.base.backend import Runtime
from accel.backends.base.composed import ComposedRuntime
from accel.backends.base.device_choice import choose_device
from accel.backends.base.gpu import GPUAccelerator
from accel.backends.base.partitioned import partitioned_or
from accel.backends.ddp.strategy import DDPStrategy
from accel.comm.topology import Topology
from accel.config import Config


class NativeDDPAccelerator(GPUAccelerator):
    """Trains with torch's DistributedDataParallel, which reduces gradients while backward is still running."""

    backend = "ddp"

    def open_runtime(self, config: Config, ranks: Topology) -> Runtime:
        return ComposedRuntime(config, ranks, choose_device(config, ranks), partitioned_or(DDPStrategy, config))
