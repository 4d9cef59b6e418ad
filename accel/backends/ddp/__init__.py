"""The `ddp` backend. It has run over gloo on a CPU, and never on a GPU."""

from accel.backends.base.engine import Engine, EngineContext
from accel.backends.base.runtime import DistributedRuntime
from accel.backends.ddp.engine import DDPEngine
from accel.backends.ddp.reducer import Reducer
from accel.backends.gpu import GPUAccelerator, GPURuntime, choose_device
from accel.comm.process_group import GradientProcessGroup
from accel.comm.topology import Topology
from accel.config import Config


class NativeDDPAccelerator(GPUAccelerator):
    """Trains with torch's DistributedDataParallel, which reduces gradients while backward is still running."""

    backend = "ddp"

    def open_runtime(self, config: Config, ranks: Topology) -> DistributedRuntime:
        return DDPRuntime(config, ranks, choose_device(config, ranks))


class DDPRuntime(GPURuntime):
    """Keeps a whole copy of the weights on every process, and reduces gradients during backward."""

    _accel_can_partition = True
    _process_group: GradientProcessGroup | None = None
    _engines = 0

    def accel_start(self) -> None:
        super().accel_start()
        if self.ranks.world_size > 1 and not self._accel_is_partitioned:
            self._process_group = GradientProcessGroup(self.ranks, self.device, self.config.timeout)
            self.accel_overlaps_reduction = True

    def close(self) -> None:
        if self._process_group is not None:
            self._process_group.close()
        super().close()

    def _accel_own_engine(self, context: EngineContext) -> Engine:
        if self._process_group is None:
            return Engine(context)
        self._engines += 1
        call = "backward_step()" if self._engines == 1 else f"backward_step() of group {self._engines}"
        reducer = Reducer(self._process_group, self.config.gradient_compression, self.accel_comm, call)
        return DDPEngine(context, reducer=reducer)

    def _accel_carrier(self) -> str:
        carrier, compression = super()._accel_carrier(), self.config.gradient_compression
        return f"{carrier} as {compression}" if compression else carrier
