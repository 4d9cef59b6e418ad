"""Runs backward, the reduction and the step for one group. Backends subclass it; the policy is in `group`."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from accel import torch_private
from accel.comm.communicator import Communicator, differ
from accel.strategies import gradients as clipping
from accel.strategies.fp32_step import Fp32Step, needs_fp32
from accel.strategies.guard import UnfinishedGradient
from accel.strategies.optimizer_step import OptimizerStep, scale
from accel.tensors import Scalar

CALL = "optimizer_step()"
# What a parameter's gradient is on one process. Over all processes, the largest wins.
UNUSED, SPARSE, DENSE = range(3)


class BackwardPass(NamedTuple):
    """One backward pass."""

    closing: bool  # it is in a window's last micro-batch
    counts: bool | Tensor  # if not, its gradients are zeros; a tensor where the weight is on the device
    retain_graph: bool

    @property
    def weightless(self) -> bool:
        """Known not to count, so it does not count as using a parameter either."""
        return self.counts is False


class Engine:
    """Gradients pile up in `.grad`, and are summed over the processes once, when the window closes."""

    unfinished_types: Mapping[type, type] = {Tensor: UnfinishedGradient}  # by a gradient's own class

    def __init__(self, comm: Communicator, models: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> None:
        self.comm = comm
        self.runtime = comm.runtime
        self.models = models
        self.optimizers = optimizers
        self.parameters: list[Tensor] = []  # those that backward gives gradients to, in the optimizers' order
        self.rewrote_gradients: Callable[[], None] = lambda: None  # to call after doing so outside `backward`
        self._listed: list[Tensor] = []
        self.optimizer_steps = [self.optimizer_step(optimizer) for optimizer in optimizers]

    def optimizer_step(self, optimizer: Optimizer) -> OptimizerStep:
        runtime = self.runtime
        if needs_fp32(optimizer):
            return Fp32Step(optimizer, optimizer.step, runtime.device)
        may_fuse = runtime.config.fused and runtime.fused_updates
        return OptimizerStep(optimizer, optimizer.step, runtime.device, may_fuse=may_fuse)

    def refresh(self) -> bool:
        """Follows the optimizers, which may gain parameters at any time. Returns whether they changed."""
        listed = self.listed_parameters()
        if len(listed) == len(self._listed) and all(map(operator.is_, listed, self._listed)):
            return False
        self._listed, self.parameters = listed, list(dict.fromkeys(listed))
        return True

    def listed_parameters(self) -> list[Tensor]:
        return [parameter for each in self.optimizers for group in each.param_groups for parameter in group["params"]]

    def backward(self, loss: Tensor, how: BackwardPass) -> None:
        unused = [parameter for parameter in self.parameters if parameter.grad is None] if how.weightless else ()
        loss.backward(retain_graph=how.retain_graph)
        for parameter in unused:
            parameter.grad = None

    def has_gradients(self) -> bool:
        """Whether a loss has reached any parameter in this window."""
        return any(parameter.grad is not None for parameter in self.parameters)

    def usage(self) -> bytes:
        """The kind of each parameter's gradient, once the window's last backward has run."""
        gradients = (parameter.grad for parameter in self.parameters)
        return bytes(UNUSED if each is None else SPARSE if each.is_sparse else DENSE for each in gradients)

    def metadata(self) -> Any:
        """Anything else that `reduce` must know of every process."""
        return None

    def reduce(self, usages: Sequence[bytes], metadata: Sequence[Any]) -> float:
        """Leaves the same gradients on all processes. Returns what to multiply them by to get their sum."""
        self.sum(self.merge(usages))
        return 1.0

    def merge(self, usages: Sequence[bytes]) -> list[tuple[Tensor, int]]:
        merged = bytes(map(max, *set(usages))) if differ(usages) else usages[0]
        return list(zip(self.parameters, merged, strict=True))

    def sum(self, parameters: Sequence[tuple[Tensor, int]]) -> None:
        sparse = [parameter for parameter, kind in parameters if kind == SPARSE]
        if self.comm.world_size > 1:
            self.sum_dense({parameter: _dense_gradient(parameter) for parameter, kind in parameters if kind == DENSE})
            if sparse:
                shares = self.comm.all_gather_nested(CALL, [parameter.grad for parameter in sparse])
                for parameter, parts in zip(sparse, zip(*shares, strict=True), strict=True):
                    first, *rest = (part for part in parts if part is not None)
                    parameter.grad = sum(rest, first)
        for parameter in sparse:
            assert parameter.grad is not None
            parameter.grad = parameter.grad.coalesce()

    def sum_dense(self, gradients: dict[Tensor, Tensor]) -> None:
        """`gradients` is keyed by parameter, and has the same keys on every process."""
        self.runtime.all_sum(CALL, list(gradients.values()))

    def gradients(self) -> list[Tensor]:
        """The reduced gradients that the optimizers will read."""
        return [gradient for parameter in self.parameters if (gradient := parameter.grad) is not None]

    def norm(self) -> Scalar:
        return clipping.total_norm([clipping.elements(gradient) for gradient in self.gradients()])

    def scale(self, factor: Scalar) -> None:
        scale(self.gradients(), factor)

    def show_gradients(self) -> None:
        """The script is about to read or edit the final gradients, in its model's `.grad`."""

    def take_edits(self) -> None:
        """It has done so."""

    def clamp(self, limit: float) -> None:
        for gradient in self.gradients():
            clipping.elements(gradient).clamp_(-limit, limit)

    def step(self, factor: Scalar) -> None:
        """Steps every optimizer on the gradients times `factor`."""
        folds = [optimizer_step.can_fold() for optimizer_step in self.optimizer_steps]
        # A fused kernel writes the scaled gradient back, so a parameter in two optimizers would be scaled twice.
        if not all(folds) or len(self._listed) != len(self.parameters):
            self.scale(factor)
            factor = 1.0
        for optimizer_step, can_fold in zip(self.optimizer_steps, folds, strict=True):
            optimizer_step.step_folded(factor) if can_fold else optimizer_step.step_plainly()
            torch_private.mark_as_stepped(optimizer_step.optimizer)

    def masters(self) -> dict[Tensor, Tensor]:
        """The more exact copies, if any, that the optimizers step in place of parameters."""
        return {}

    def state(self) -> dict[str, Any]:
        """Whatever a resume on this layout needs, to round exactly as the unbroken run does."""
        return {}

    def before_loading(self) -> None:
        """A checkpoint's weights are about to be assigned."""

    def restore(self, state: dict[str, Any]) -> None:
        """They have been. `state` may be empty, or another backend's."""

    def close(self) -> None:
        """The accelerator is closing."""

    def clear(self) -> None:
        """Ends the window."""
        for parameter in self.parameters:
            parameter.grad = None


def _dense_gradient(parameter: Tensor) -> Tensor:
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    elif parameter.grad.is_sparse:
        parameter.grad = parameter.grad.to_dense()
    return parameter.grad
