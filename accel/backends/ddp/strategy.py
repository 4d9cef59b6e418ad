"""What the DDP engines of one job share."""

from collections.abc import Sequence

from torch import nn
from torch.optim import Optimizer

from accel.backends.base.device import Device
from accel.backends.base.engine import Engine
from accel.backends.base.strategy import Strategy
from accel.backends.ddp.engine import DDPEngine
from accel.backends.ddp.reducer import Reducer
from accel.comm.communicator import Communicator
from accel.comm.process_group import GradientProcessGroup
from accel.comm.topology import Topology
from accel.comm.transport import Transport
from accel.config import Config


class DDPStrategy(Strategy):
    """Keeps a whole copy of the weights on every process, and reduces gradients during backward."""

    def __init__(self, config: Config, topology: Topology, device: Device, transport: Transport) -> None:
        super().__init__(config, topology, device, transport)
        self._engines = 0
        self._process_group = GradientProcessGroup(topology, device.torch_device, config.timeout)

    def create_engine(self, comm: Communicator, models: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> Engine:
        if comm.topology.data_size == 1:
            return Engine(self.config, self.device, comm, models, optimizers)
        self._engines += 1
        call = "backward_step()" if self._engines == 1 else f"backward_step() of group {self._engines}"
        reducer = Reducer(self._process_group, self.config.gradient_compression, comm, call)
        return DDPEngine(self.config, self.device, comm, models, optimizers, reducer=reducer)

    def describe(self) -> list[str]:
        compression = self.config.gradient_compression
        return [f"{phrase} as {compression}" if compression else phrase for phrase in super().describe()]

    def close(self) -> None:
        self._process_group.close()
