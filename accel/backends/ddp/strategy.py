"""What the DDP engines of one job share."""

import weakref
from collections.abc import Sequence

from torch import nn
from torch.optim import Optimizer

from accel.backends.base.device import Device
from accel.backends.base.engine import Engine
from accel.backends.base.strategy import Strategy
from accel.backends.ddp.engine import DDPEngine
from accel.backends.ddp.reducer import Reducer, catch_up
from accel.comm.communicator import Communicator
from accel.comm.process_group import GradientProcessGroup
from accel.comm.topology import Topology
from accel.comm.transport import Transport, TransportWrapper
from accel.config import Config


class DDPStrategy(Strategy):
    """Keeps a whole copy of the weights on every process, and reduces gradients during backward."""

    transport: "_CatchUpTransport"

    def __init__(self, config: Config, topology: Topology, device: Device, transport: Transport) -> None:
        super().__init__(config, topology, device, _CatchUpTransport(transport))
        self._process_group = GradientProcessGroup(topology, device.torch_device, config.timeout)

    def create_engine(self, comm: Communicator, models: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> Engine:
        if comm.topology.data_size == 1:
            return Engine(self.config, self.device, comm, models, optimizers)
        direct = Communicator(self.transport.inner, self.topology, self.device.torch_device, self.config.timeout, ())
        shared = self._process_group, direct, self.transport.reducers
        return DDPEngine(self.config, self.device, comm, models, optimizers, *shared)

    def describe(self) -> list[str]:
        compression = self.config.gradient_compression
        return [f"{phrase} as {compression}" if compression else phrase for phrase in super().describe()]

    def close(self) -> None:
        self._process_group.close()


class _CatchUpTransport(TransportWrapper):
    """Makes any DDP reduction that is due before each message, since other processes may be waiting in it."""

    def __init__(self, inner: Transport) -> None:
        super().__init__(inner)
        self.reducers: list[weakref.ref[Reducer]] = []  # weak, as an open transport lives until exit

    def all_gather_bytes(self, call: str, message: bytes, timeout: float) -> list[bytes]:
        catch_up(self.reducers)
        return self.inner.all_gather_bytes(call, message, timeout)
