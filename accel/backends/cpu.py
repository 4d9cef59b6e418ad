"""The `cpu` backend."""

from accel.accelerator import Accelerator
from accel.backends.base.all_reduce import AllReduceStrategy
from accel.backends.base.backend import Runtime
from accel.backends.base.composed import ComposedRuntime
from accel.backends.base.device import Device
from accel.backends.base.partitioned import partitioned_or
from accel.comm.topology import Topology
from accel.config import Config


class CPUAccelerator(Accelerator):
    """Trains on the CPU, on one process or many. Gradients are summed once per update, in shared memory if it can."""

    backend = "cpu"

    def open_runtime(self, config: Config, ranks: Topology) -> Runtime:
        return ComposedRuntime(config, ranks, Device(), partitioned_or(AllReduceStrategy, config))
