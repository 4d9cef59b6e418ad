"""Gives an optimizer's `step` and `add_param_group`, and any `zero_grad`, their meaning after `set_up`."""

import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from accel import torch_private
from accel.backends.base.engine import optimizer_parameters
from accel.backends.base.optimizer_step import StepCall
from accel.introspection import has_two_passes
from accel.patching import MethodPatch, patches
from accel.train import closures, dropping
from accel.train.update import Update

_TORCH_ZERO_GRAD = Optimizer.zero_grad
_TO_NONE: tuple[dict[str, bool], ...] = ({}, {"set_to_none": True})


def patch_optimizers(group: Update) -> None:
    torch_private.never_compile(_StepPatch.__call__, _ZeroGradPatch.__call__, ModelZeroGradPatch.__call__)
    settling = (_StateDictPatch, _LoadStateDictPatch, _GetStatePatch) if group.engine.has_step_if else ()
    for optimizer in group.optimizers:
        two_passes = (_FirstStepPatch, _SecondStepPatch) if has_two_passes(optimizer) else ()
        for kind in (_StepPatch, _ZeroGradPatch, _AddParamGroupPatch, *settling, *two_passes):
            group.patches.append(patches.install(kind(optimizer, group)))
    group.step_patches = [patch for patch in group.patches if isinstance(patch, _StepPatch | _ZeroGradPatch)]


def is_set_up(optimizer: Optimizer) -> bool:
    return patches.find(optimizer, _StepPatch) is not None


def release_from_earlier_accelerators(optimizers: Sequence[Optimizer]) -> None:
    """Makes optimizers ordinary again if an accelerator that was never closed still holds them."""
    for optimizer in optimizers:
        if patch := patches.find(optimizer, _StepPatch):
            patch.group.release([optimizer])


class _OptimizerPatch(MethodPatch):
    bypasses_setattr = True

    def __init__(self, optimizer: Optimizer, group: Update) -> None:
        super().__init__(optimizer)
        self.group = group


class _StepPatch(_OptimizerPatch):
    """`optimizer.step()` ends the micro-batch, and at the window's end steps that optimizer.

    The patch is installed as a bound method, since a scheduler that is built later may take `step` apart.
    """

    method = "step"

    def __call__(self, /, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if not self.is_active:
            return self.original(*args, **kwargs)
        group, closure = self.group, closures.find(args, kwargs)
        torch_private.mark_as_stepped(optimizer)
        if closure is not None:
            return closures.step_with(group, StepCall([optimizer], args, kwargs), self.original)
        if args or kwargs:
            self.__signature__.bind(optimizer, *args, **kwargs)  # a TypeError now, and not half-way through the step
        group.result = None
        group.step_for_script(StepCall([optimizer], args, kwargs))
        return group.result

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
    """Tells the update of a `zero_grad`, which cannot reach the sums that are out of sight."""

    method = "zero_grad"

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        if not self.is_active:
            self.original(*args, **kwargs)
            return
        masters, set_to_none = self.group.engine.master_weights(), _sets_to_none(args, kwargs)
        if masters:  # the optimizer holds those in place of the model's parameters, and takes no arguments
            for param in self._own_parameters():
                param.grad = None if set_to_none or param.grad is None else param.grad.zero_()
                masters.get(param, param).grad = None if param in masters else param.grad
        elif getattr(self.original, "__func__", None) is _TORCH_ZERO_GRAD and not args and kwargs in _TO_NONE:
            with torch_private.without_torch_function():  # all that torch's does, but for marking a profile
                for param in optimizer_parameters([self.owner]):
                    param.grad = None
        else:
            self.original(*args, **kwargs)
        dropping.zero_grad(self.group, self._own_parameters, set_to_none=set_to_none)

    def _own_parameters(self) -> list[Tensor]:
        originals = {master: param for param, master in self.group.engine.master_weights().items()}
        return [originals.get(param, param) for param in optimizer_parameters([self.owner])]


class ModelZeroGradPatch(MethodPatch):
    """The same for a model, whose parameters may be in several groups."""

    method = "zero_grad"

    def __init__(self, model: nn.Module, find_groups: Callable[[nn.Module], Sequence[Update]]) -> None:
        super().__init__(model)
        self._find_groups = find_groups

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        self.original(*args, **kwargs)
        if not self.is_active:
            return
        for group in self._find_groups(self.owner):
            own = functools.partial(self._own_parameters_in, group)
            dropping.zero_grad(group, own, set_to_none=_sets_to_none(args, kwargs))

    def _own_parameters_in(self, group: Update) -> list[Tensor]:
        return list(set(group.engine.parameters).intersection(self.owner.parameters()))


def _sets_to_none(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return bool(args[0] if args else kwargs.get("set_to_none", True))


class _AddParamGroupPatch(_OptimizerPatch):
    """New parameters go to the device with rank 0's values: torch's generator differs between processes by now."""

    method = "add_param_group"

    def __call__(self, /, param_group: dict[str, Any]) -> None:
        listed = param_group["params"]
        if self.is_active and not isinstance(listed, set):  # which torch refuses
            self.group.schedulers.check_new_param_group()
            listed = param_group["params"] = [listed] if isinstance(listed, Tensor) else list(listed)
            parameters = [entry[1] if isinstance(entry, tuple) else entry for entry in listed]
            for parameter in parameters:
                self.group.runtime.accel_place_parameter(parameter)
            named = {f"parameter {number}": param for number, param in enumerate(parameters)}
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
