"""The `cpu` backend."""

from accel.accelerator import Accelerator
from accel.backend import Runtime
from accel.backends.composed import ComposedRuntime
from accel.comm.topology import Topology
from accel.config import Config
from accel.devices.base import Device
from accel.strategies.all_reduce import AllReduceStrategy
from accel.strategies.partitioned import partitioned_or


class CPUAccelerator(Accelerator):
    """Trains on the CPU, on one process or many. Gradients are summed once per update, in shared memory if it can."""

    backend = "cpu"

    def open_runtime(self, config: Config, ranks: Topology) -> Runtime:
        return ComposedRuntime(config, ranks, Device(), partitioned_or(AllReduceStrategy, config))
