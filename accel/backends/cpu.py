"""The `cpu` backend: one process or many, with gradients summed once per update."""

from accel.accelerator import Accelerator
from accel.backends.runtime import DistributedRuntime
from accel.comm.topology import Topology
from accel.config import Config
from accel.devices.base import Runtime


class CPUAccelerator(Accelerator):
    backend = "cpu"

    def open_runtime(self, config: Config, ranks: Topology) -> Runtime:
        return DistributedRuntime(config, ranks)
