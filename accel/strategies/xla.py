"""The XLA strategy: all-reduce, with what XLA's autograd and optimizers need. It does not import torch_xla."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn
from torch.optim import Optimizer

from accel.comm.communicator import Communicator
from accel.errors import AccelError
from accel.strategies.base import Strategy
from accel.strategies.engine import BackwardPass, Engine
from accel.strategies.optimizer_step import OptimizerStep


class XLAStrategy(Strategy):
    """Sums gradients once per update, through the XLA device's transport."""

    def create_engine(self, comm: Communicator, models: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> Engine:
        return _XLAEngine(self.config, self.device, comm, models, optimizers)

    def describe(self) -> list[str]:
        return []  # the device's phrase says how its processes are laid out


class _XLAEngine(Engine):
    def begin_backward(self, loss: Tensor, backward_pass: BackwardPass, scope: ExitStack) -> Tensor:
        scope.enter_context(_explaining_a_late_import())
        return super().begin_backward(loss, backward_pass, scope)

    def _create_optimizer_step(self, optimizer: Optimizer) -> OptimizerStep:
        own_step = optimizer.step

        def step_unfused() -> None:  # a script that asks for fused=True, for its GPU, must run here too
            fused = [param_group for param_group in optimizer.param_groups if param_group.get("fused")]
            try:
                for param_group in fused:
                    param_group["fused"] = False
                own_step()
            finally:
                for param_group in fused:
                    param_group["fused"] = True

        return OptimizerStep(optimizer, step_unfused, self.device.torch_device, may_fuse=False)


@contextmanager
def _explaining_a_late_import() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "device_ready_queues_" not in str(error):
            raise
        raise AccelError(
            "This process ran a backward pass before torch_xla was loaded, so autograd has no thread for XLA. "
            "Call get_accelerator() before the first one; in a notebook, restart the kernel."
        ) from None
