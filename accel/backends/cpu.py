"""The `cpu` backend."""

from accel.accelerator import Accelerator
from accel.backends.base.runtime import DistributedRuntime
from accel.comm.topology import Topology
from accel.config import Config


class CPUAccelerator(Accelerator):
    """Trains on the CPU, on one process or many. Gradients are summed once per update, in shared memory if it can."""

    backend = "cpu"

    def open_runtime(self, config: Config, ranks: Topology) -> DistributedRuntime:
        return CPURuntime(config, ranks)


class CPURuntime(DistributedRuntime):
    """The runtime as it comes, with `bitwise` and `shard_optimizer`."""

    _accel_can_partition = True
