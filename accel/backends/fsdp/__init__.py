"""The `fsdp` backend, on torch's `fully_shard`. It has run over gloo on a CPU, and never on a GPU."""

from accel.backends.gpu import GPUAccelerator, GPURuntime
from accel.config import Config
from accel.ranks import Topology
from accel.runtime import Runtime


class FSDPAccelerator(GPUAccelerator):
    backend = "fsdp"

    def open_runtime(self, config: Config, ranks: Topology) -> Runtime:
        if ranks.world_size == 1:
            return GPURuntime(config, ranks)
        from accel.backends.fsdp.runtime import FSDPRuntime  # torch's part of it takes a second to import

        return FSDPRuntime(config, ranks)
