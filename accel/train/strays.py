"""Training that goes past accel: an optimizer that is not set up, or the gradients of the script's own `backward()`."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakTensorKeyDictionary

from accel.backends.base.engine import optimizer_parameters
from accel.backends.base.guard import StrayGradient
from accel.errors import AccelError, warn
from accel.train.group import UpdateGroup
from accel.train.optimizer_calls import needs_closure
from accel.train.optimizer_patches import is_set_up
from accel.train.window import Phase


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
    """Objects when an optimizer that is not set up steps on gradients from `backward_step` that are not final."""

    def __init__(self, groups: Sequence[UpdateGroup]) -> None:
        self.groups = groups  # all, now or later
        self._seen: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._searched: weakref.WeakSet[UpdateGroup] = weakref.WeakSet()  # since an optimizer was last new
        self._outside: WeakTensorKeyDictionary = WeakTensorKeyDictionary()  # by tensor, any gradient that is partial
        self._discarded: Sequence[Tensor] = ()  # the parameters whose gradients the latest pass has thrown away
        handle = register_optimizer_step_pre_hook(_StepHook(weakref.ref(self)))
        self.close = weakref.finalize(self, handle.remove)

    def note_backward(self, group: UpdateGroup, loss: Tensor, discarded: Sequence[Tensor]) -> None:
        """Notes which gradients outside the group the pass has left scaled or partial, or has thrown away."""
        if group not in self._searched:  # a search of the graph takes too long for every pass
            self._searched.add(group)
            known = {*group.engine.parameters, *group.other_parameters}
            self._outside.update({leaf: None for leaf in _leaves_of(loss) if leaf not in known})
        is_exact = group.window.are_gradients_exact
        for tensor in list(self._outside) if self._outside else ():
            self._outside[tensor] = None if is_exact or tensor.grad is None else weakref.ref(tensor.grad)
        self._discarded = discarded

    def _check_outside(self, optimizer: Optimizer) -> None:
        if optimizer not in self._seen:
            self._seen.add(optimizer)
            self._searched.clear()
        trained = {parameter for group in self.groups for parameter in group.engine.parameters}
        lost = set(self._discarded) - trained
        for tensor in optimizer_parameters([optimizer]):
            partial = self._outside.get(tensor)
            is_partial = tensor.grad is not None and partial is not None and partial() is tensor.grad
            if is_partial or (tensor.grad is None and tensor in lost):
                raise AccelError(
                    f"{type(optimizer).__name__} has not been set up, so backward_step() has not left it the update's "
                    "gradient. Pass every optimizer that trains on one loss to one call: "
                    "set_up(model, [optimizer, other]). It may hold tensors that are in no model."
                )

    def check(self, optimizer: Optimizer) -> None:
        if is_set_up(optimizer):
            return
        self._check_outside(optimizer)
        if any(group.window.phase is Phase.FINISHED for group in self.groups):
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


def _leaves_of(loss: Tensor) -> list[Tensor]:
    """The tensors that a loss's backward gives a gradient to."""
    found, seen, waiting = [], set(), [loss.grad_fn]
    while waiting:
        node: Any = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
            found += [node.variable] if type(node).__name__ == "AccumulateGrad" else []
    return found


class _StepHook:
    ignores_gradients = True  # so that the fused step stays on

    def __init__(self, watcher: "weakref.ref[ForeignOptimizers]") -> None:
        self._watcher = watcher

    def __call__(self, optimizer: Optimizer, *_: object) -> None:
        if (watcher := self._watcher()) is not None:
            watcher.check(optimizer)
