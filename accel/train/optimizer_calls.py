"""What the script has called on an update group's optimizers, where that is less than the group does."""

import inspect
from collections.abc import Sequence

from torch.optim import Optimizer

from accel.errors import AccelError, warn

_APART = "To treat them differently, give each its own set_up(), and its own backward_step(loss, optimizer)."


def needs_closure(optimizer: Optimizer) -> bool:
    """Whether the optimizer's `step` cannot be called without a closure."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


class OptimizerCalls:
    """The calls of `step` and `zero_grad` since the latest backward pass."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        self._stepped: dict[Optimizer, object] = {}  # and not zeroed since, with the moment of the call
        self._unstepped: list[Optimizer] = []  # those that another's `step` has ended a micro-batch for
        self._zeroed: dict[Optimizer, bool] = {}  # inside the micro-batch, and whether each had gradients
        self.needing_closure = [type(each).__name__ for each in optimizers if needs_closure(each)]
        self.has_optimizer_step = False  # whether the script calls that, so that `step` need not end a micro-batch
        self.keeps_zeros = False  # whether the latest `zero_grad` had `set_to_none=False`

    def note_step(self, optimizer: Optimizer, moment: object, *, ends_micro_batch: bool) -> None:
        """Notes a call of `optimizer.step()`. `moment` changes with each batch and each backward pass."""
        if self._stepped.get(optimizer) == moment:
            raise AccelError(
                "optimizer.step() was called twice on the same gradients, and the second call would do nothing: "
                "an update clears its gradients. Call backward_step(loss) before each."
            )
        self._stepped[optimizer] = moment
        waiting = self._optimizers if ends_micro_batch else self._unstepped
        self._unstepped = [each for each in waiting if each is not optimizer]

    def note_zero_grad(self, optimizer: Optimizer, *, set_to_none: bool) -> None:
        self._stepped.pop(optimizer, None)
        self.keeps_zeros = not set_to_none

    def vote_to_drop(self, optimizer: Optimizer, *, has_gradients: bool) -> bool:
        """Notes a `zero_grad` inside a micro-batch, and returns whether all the optimizers have now had one."""
        self._zeroed[optimizer] = has_gradients
        if len(self._zeroed) < len(self._optimizers):
            return False
        self._zeroed = {}
        return True

    def check(self) -> None:
        """Objects if `step` or `zero_grad` has been called on only some of the optimizers."""
        if self._unstepped:
            names, self._unstepped = ", ".join(type(each).__name__ for each in self._unstepped), []
            warn(f"step() was not called on {names}, but the optimizers of one set_up() all step together. {_APART}")
        if self._zeroed:
            zeroed, self._zeroed = self._zeroed, {}
            if any(zeroed.values()):
                raise AccelError(
                    "zero_grad() came after backward_step() for only some optimizers of one set_up(), whose gradients "
                    f"can only be dropped together. {_APART}"
                )
