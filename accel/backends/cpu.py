"""The `cpu` backend: one process or many, with gradients summed once per update."""

from accel.accelerator import Accelerator
from accel.backends.distributed import DistributedRuntime
from accel.config import Config
from accel.ranks import Topology
from accel.runtime import Runtime


class CPUAccelerator(Accelerator):
    backend = "cpu"

    def open_runtime(self, config: Config, ranks: Topology) -> Runtime:
        return DistributedRuntime(config, ranks)
