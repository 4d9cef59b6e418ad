"""Gives an optimizer's `step`, `zero_grad` and `add_param_group` their meaning after `set_up`."""

import functools
import inspect
import types
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from accel import torch_private
from accel.backends.base.engine import optimizer_parameters
from accel.errors import REMOVE_GRAD_SCALER, AccelError
from accel.introspection import has_two_passes
from accel.patching import MethodPatch, patches
from accel.train import closures, misuse, passes, step
from accel.train.group import UpdateGroup
from accel.train.window import Phase


def patch_optimizers(group: UpdateGroup) -> None:
    torch_private.never_compile(_StepPatch.__call__, _ZeroGradPatch.__call__)
    settling = (_StateDictPatch, _LoadStateDictPatch, _GetStatePatch) if group.engine.has_step_if else ()
    for optimizer in group.optimizers:
        two_passes = (_FirstStepPatch, _SecondStepPatch) if has_two_passes(optimizer) else ()
        for kind in (_StepPatch, _ZeroGradPatch, _AddParamGroupPatch, *settling, *two_passes):
            group.optimizer_patches.append(patches.install(kind(optimizer, group)))


def is_set_up(optimizer: Optimizer) -> bool:
    return patches.find(optimizer, _StepPatch) is not None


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

    A batch with no backward counts for nothing, as in PyTorch. The patch is installed as a bound method, since a
    scheduler that is built later may take `step` apart.
    """

    method = "step"

    def __call__(self, /, optimizer: Optimizer, closure: Any = None) -> Any:
        if not self.is_active:
            return self.original() if closure is None else self.original(closure)
        if hasattr(optimizer, "found_inf"):  # which GradScaler sets, for a fused optimizer to unscale by itself
            del optimizer.found_inf
            raise AccelError(f"A GradScaler cannot step a fused optimizer after set_up(). {REMOVE_GRAD_SCALER}")
        group, batches, result = self.group, self.group.batch_state, None
        ends_micro_batch = closure is not None or self._open_micro_batch()
        if closure is not None:
            result = closures.step_with(group, optimizer, self.original, closure)
        elif ends_micro_batch:
            step.end_micro_batch(group)
        torch_private.mark_as_stepped(optimizer)
        moment = batches.turn, batches.backward_count
        group.optimizer_calls.note_step(optimizer, moment, ends_micro_batch=ends_micro_batch)
        return result

    def _open_micro_batch(self) -> bool:
        """Skips a batch that has had no backward. Returns whether this call then has a micro-batch to end."""
        group = self.group
        if group.window.phase not in (Phase.EMPTY, Phase.BETWEEN_MICRO_BATCHES):
            return True
        misuse.check_gradients(group, "optimizer.step()")
        is_first = group.unit_weight is None
        # A first step with no backward is an error where the script's loss may have been meant for another group too.
        may_skip = not (is_first and group.other_parameters) and not group.optimizer_calls.has_optimizer_step
        if may_skip and group.window_end.is_batch_new():
            group.catch_up_with_script()
            passes.skip_batch(group)
            return True
        return is_first  # ending it then says what is missing

    def imitate_original(self) -> None:
        self.__name__ = self.__qualname__ = "step"
        self.__signature__ = inspect.signature(type(self.owner).step)

    def attributes(self) -> dict[str, Any]:
        return {"step": types.MethodType(self, self.owner)}

    def __get__(self, optimizer: Optimizer, owner: object = None) -> types.MethodType:
        return types.MethodType(self, optimizer)

    def __getattr__(self, name: str) -> bool:
        if name != torch_private.SCHEDULER_MARK:
            raise AttributeError(name)
        # Only a scheduler looks for the mark, as it is built. That is the one sign of it that torch gives.
        self.group.schedulers.note_new_scheduler(self.group.batch_state.is_length_read)
        return True


class _FirstStepPatch(_OptimizerPatch):
    """SAM's `first_step` gets the finished gradients of all processes."""

    method = "first_step"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(self.original, *args, **kwargs)
        return closures.first_step(self.group, self.owner, run) if self.is_active else run()


class _SecondStepPatch(_OptimizerPatch):
    """So does its `second_step`, which ends the update."""

    method = "second_step"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(self.original, *args, **kwargs)
        if not self.is_active:
            return run()
        torch_private.mark_as_stepped(self.owner)
        return closures.second_step(self.group, self.owner, run)


class _ZeroGradPatch(_OptimizerPatch):
    """`optimizer.zero_grad()` drops the update inside a micro-batch, and elsewhere leaves an open window alone."""

    method = "zero_grad"

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        if not self.is_active:
            self.original(*args, **kwargs)
            return
        group, calls = self.group, self.group.optimizer_calls
        calls.note_zero_grad(self.owner, set_to_none=args[0] if args else kwargs.get("set_to_none", True))
        if group.window.phase in (Phase.EMPTY, Phase.DROPPED):
            group.engine.zero_grad()
        elif group.window.phase in (Phase.IN_MICRO_BATCH, Phase.FINISHED):
            has_gradients = any(each.grad is not None for each in optimizer_parameters([self.owner]))
            if calls.vote_to_drop(self.owner, has_gradients=has_gradients or bool(group.engine.master_weights())):
                passes.zero_grad(group)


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
        self.group.script_settings.note_set_up()


class _SettlingPatch(_OptimizerPatch):
    """Reads the verdict on the latest update first, since until then its step is counted even if it was skipped."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self.group.settle()
        return self.original(*args, **kwargs)


class _StateDictPatch(_SettlingPatch):
    method = "state_dict"


class _LoadStateDictPatch(_SettlingPatch):
    method = "load_state_dict"


class _GetStatePatch(_SettlingPatch):
    method = "__getstate__"  # for a copy or a pickle
