"""Training that goes past accel: an optimizer that is not set up, or the gradients of the script's own `backward()`."""

import weakref
from collections.abc import Iterable, Sequence

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from accel.errors import warn
from accel.strategies.engine import optimizer_parameters
from accel.strategies.guard import StrayGradient
from accel.update.group import UpdateGroup
from accel.update.optimizer_calls import needs_closure
from accel.update.optimizer_patches import is_set_up
from accel.update.window import Phase


class StrayGradients:
    """Marks the gradients of parameters that no `backward_step` has trained yet, so that reading one draws a warning.

    The hooks go with the first `backward_step`, and so cost a script that has been ported nothing.
    """

    def __init__(self) -> None:
        self._hooks: dict[Tensor, RemovableHandle] = {}

    def watch(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            if parameter.requires_grad and parameter.is_leaf and parameter not in self._hooks:
                self._hooks[parameter] = parameter.register_post_accumulate_grad_hook(_mark)

    def release(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            if parameter in self._hooks:
                self._hooks.pop(parameter).remove()

    def close(self) -> None:
        self.release(list(self._hooks))


def _mark(parameter: Tensor) -> None:
    if type(parameter.grad) is Tensor:
        parameter.grad.__class__ = StrayGradient


class ForeignOptimizers:
    """Warns when an optimizer that is not set up steps an update group's parameters on gradients that are not final."""

    def __init__(self, groups: Sequence[UpdateGroup]) -> None:
        self.groups = groups  # all, now or later
        handle = register_optimizer_step_pre_hook(_StepHook(weakref.ref(self)))
        self.close = weakref.finalize(self, handle.remove)

    def check(self, optimizer: Optimizer) -> None:
        if is_set_up(optimizer) or any(group.window.phase is Phase.FINISHED for group in self.groups):
            return  # it may be the inner part of one that is stepping
        has_closure = needs_closure(optimizer)  # which is yet to make the gradients
        stepped = {each for each in optimizer_parameters([optimizer]) if has_closure or each.grad is not None}
        for group in self.groups:
            if not stepped.isdisjoint(group.engine.parameters):
                group.foreign_optimizer = name = type(optimizer).__name__
                warn(
                    f"{name} is stepping parameters that accel trains, but has not been set up, so its gradients are "
                    "not summed, normalised or clipped. Pass every optimizer to set_up(), a new one too; "
                    "of one that wraps another, pass the one whose step() the script calls."
                )


class _StepHook:
    ignores_gradients = True  # so that the fused step stays on

    def __init__(self, watcher: "weakref.ref[ForeignOptimizers]") -> None:
        self._watcher = watcher

    def __call__(self, optimizer: Optimizer, *_: object) -> None:
        if (watcher := self._watcher()) is not None:
            watcher.check(optimizer)
