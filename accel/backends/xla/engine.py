"""XLA's engine: all-reduce, with what XLA's autograd and optimizers need. It does not import torch_xla."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from accel import torch_private
from accel.backends.base.engine import BackwardPass, Engine
from accel.backends.base.optimizer_step import OptimizerStep
from accel.backends.xla.step import XLAStep
from accel.errors import AccelError
from accel.tensors import Scalar


class XLAEngine(Engine):
    has_step_if = True

    def __init__(self, *arguments: Any) -> None:
        self._xla_steps: list[XLAStep] = []
        super().__init__(*arguments)

    def begin_backward(self, loss: Tensor, backward_pass: BackwardPass, scope: ExitStack) -> Tensor:
        scope.enter_context(_explaining_a_late_import())
        return super().begin_backward(loss, backward_pass, scope)

    def can_step_if(self) -> bool:
        # Without the barrier, nothing says that an update's graph has been started by the time its result is read.
        return self.config.xla_barrier and all(each.can_step_if() for each in self._xla_steps)

    def step_if(self, condition: Tensor, factor: Scalar) -> list[Callable[[], None]]:
        self.scale(factor)
        for optimizer in self.optimizers:
            torch_private.mark_as_stepped(optimizer)
        return [each.step_if(condition) for each in self._xla_steps]

    @torch.no_grad()
    def scale(self, factor: Scalar) -> None:
        if isinstance(factor, Tensor) or factor != 1:
            for gradient in self.gradients():
                gradient.copy_(gradient * factor)  # several times quicker to record than a multiplication in place

    def _create_optimizer_step(self, optimizer: Optimizer) -> OptimizerStep:
        self._xla_steps.append(XLAStep(optimizer, may_fuse=self.config.fused))
        return OptimizerStep(optimizer, self._xla_steps[-1].step, self.runtime.device, may_fuse=False)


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
