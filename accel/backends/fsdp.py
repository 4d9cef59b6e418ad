"""The `fsdp` backend, on torch's `fully_shard`. It has run over gloo on a CPU, and never on a GPU."""

from accel.comm.topology import Topology
from accel.config import Config
from accel.devices.base import Runtime
from accel.devices.gpu import GPUAccelerator, GPURuntime


class FSDPAccelerator(GPUAccelerator):
    backend = "fsdp"

    def open_runtime(self, config: Config, ranks: Topology) -> Runtime:
        if ranks.world_size == 1:
            return GPURuntime(config, ranks)
        from accel.strategies.fsdp.strategy import FSDPRuntime  # torch's part of it takes a second to import

        return FSDPRuntime(config, ranks)
