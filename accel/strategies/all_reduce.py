"""The all-reduce strategy: gradients are summed once per update, after its last backward."""

from collections.abc import Sequence

from torch import nn
from torch.optim import Optimizer

from accel.comm.communicator import Communicator
from accel.strategies.base import Strategy
from accel.strategies.engine import Engine


class AllReduceStrategy(Strategy):
    """Sums gradients over the transport, and so runs on any device."""

    def create_engine(self, comm: Communicator, models: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> Engine:
        return Engine(self.config, self.device, comm, models, optimizers)

    def describe(self) -> list[str]:
        return [f"over {self.transport.describe(self.device.torch_device)}"] if self.topology.world_size > 1 else []
