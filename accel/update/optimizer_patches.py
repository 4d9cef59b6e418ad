"""Gives an optimizer's `step`, `zero_grad` and `add_param_group` their meaning after `set_up`."""

import types
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from accel import torch_private
from accel.errors import AccelError
from accel.patching import MethodPatch, patches
from accel.update import misuse, step
from accel.update.group import UpdateGroup
from accel.update.window import Phase


def patch_optimizers(group: UpdateGroup) -> None:
    for optimizer in group.optimizers:
        for kind in (_StepPatch, _ZeroGradPatch, _AddParamGroupPatch):
            group.optimizer_patches.append(patches.install(kind(optimizer, group)))


def release_from_earlier_accelerators(optimizers: Sequence[Optimizer]) -> None:
    """Makes optimizers ordinary again if an accelerator that was never closed still holds them."""
    for optimizer in optimizers:
        if patch := patches.find(optimizer, _StepPatch):
            patch.group.release([optimizer])


class _OptimizerPatch(MethodPatch):
    bypasses_setattr = True

    def __init__(self, optimizer: Optimizer, group: UpdateGroup) -> None:
        super().__init__(optimizer)
        self.group = group


class _StepPatch(_OptimizerPatch):
    """`optimizer.step()` is `optimizer_step`, unless that has already ended the micro-batch.

    It is installed as a bound method, since a scheduler that is built later may take `step` apart.
    """

    method = "step"

    def __call__(self, /, optimizer: Optimizer, closure: object = None) -> Any:
        if not self.is_active:
            return self.original() if closure is None else self.original(closure)
        if closure is not None:
            raise AccelError(
                "optimizer.step(closure) cannot work after set_up(), as one update spans micro-batches and processes. "
                "Run the closure's lines in the loop, with acc.backward_step(loss), and then call optimizer.step()."
            )
        group = self.group
        has_had_backward = group.unit_weight is not None
        if group.window.phase in (Phase.EMPTY, Phase.BETWEEN_MICRO_BATCHES) and has_had_backward:
            misuse.check_gradients(group, "optimizer.step()")
        else:
            step.end_micro_batch(group)
        return None

    def imitate_original(self) -> None:
        self.__name__ = self.__qualname__ = "step"

    def attributes(self) -> dict[str, Any]:
        return {"step": types.MethodType(self, self.owner)}

    def __get__(self, optimizer: Optimizer, owner: object = None) -> types.MethodType:
        return types.MethodType(self, optimizer)

    def __getattr__(self, name: str) -> bool:
        if name != torch_private.SCHEDULER_MARK:
            raise AttributeError(name)
        # Only a scheduler looks for the mark, as it is built. That is the one sign of it that torch gives.
        self.group.schedulers.expects_new_scheduler = True
        return True


class _ZeroGradPatch(_OptimizerPatch):
    """`optimizer.zero_grad()` leaves an open window's gradients alone."""

    method = "zero_grad"

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        if not self.is_active:
            self.original(*args, **kwargs)
        elif self.group.window.phase is Phase.EMPTY:
            self.group.engine.zero_grad()


class _AddParamGroupPatch(_OptimizerPatch):
    """New parameters go to the device with rank 0's values: torch's generator differs between processes by now."""

    method = "add_param_group"

    def __call__(self, /, param_group: dict[str, Any]) -> None:
        listed = param_group["params"]
        if self.is_active and not isinstance(listed, set):  # which torch refuses
            listed = param_group["params"] = [listed] if isinstance(listed, Tensor) else list(listed)
            parameters = [each[1] if isinstance(each, tuple) else each for each in listed]
            for parameter in parameters:
                self.group.device.place_parameter(parameter)
            named = {f"parameter {number}": each for number, each in enumerate(parameters)}
            self.group.comm.broadcast_tensors("add_param_group()", named)
        self.original(param_group)
