"""Gives `optimizer.step()`, `optimizer.zero_grad()` and `scheduler.step()` their meaning after `set_up`."""

import gc
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from accel import torch_private
from accel.errors import AccelError, warn
from accel.patching.registry import MethodPatch


class Owner(Protocol):
    index: int

    def on_optimizer_step(self) -> None: ...
    def on_zero_grad(self) -> None: ...
    def on_new_parameters(self, parameters: Sequence[Tensor]) -> None: ...


class Interceptor:
    """One group's hold on its optimizers and schedulers."""

    def __init__(self, owner: Owner, optimizers: Sequence[Optimizer], schedulers: Sequence[Any]) -> None:
        self.owner = owner
        self.may_have_new_schedulers = True
        self.passes_through = False  # while the optimizers' own steps run, which may call these methods
        self._optimizers = optimizers
        self._given = schedulers  # these are kept alive; those found later are not
        self._schedulers: list[weakref.ref[Any]] = []
        for optimizer in optimizers:
            # Bound methods, since a scheduler that is built later takes `step` apart.
            vars(optimizer)["step"] = types.MethodType(_StepPatch(self, optimizer.step), optimizer)
            vars(optimizer)["zero_grad"] = _ZeroGrad(self, optimizer.zero_grad)
            vars(optimizer)["add_param_group"] = _AddParamGroup(self, optimizer.add_param_group)
        for scheduler in schedulers:
            self._gate(scheduler)

    def find_new_schedulers(self) -> None:
        """A scheduler built after `set_up` registers nowhere, so it is found by its reference to the optimizer."""
        if not self.may_have_new_schedulers:
            return
        holders = gc.get_referrers(*self._optimizers)
        attributes = [holder for holder in holders if type(holder) is dict and "optimizer" in holder]
        for holder in [*holders, *(gc.get_referrers(*attributes) if attributes else ())]:
            if issubclass(type(holder), LRScheduler) and holder.optimizer in self._optimizers:
                self._gate(holder)
        self.may_have_new_schedulers = False

    def schedulers(self) -> list[Any]:
        return [scheduler for reference in self._schedulers if (scheduler := reference()) is not None]

    def outermost_schedulers(self) -> list[Any]:
        """Those with a state of their own to save: not the parts of a SequentialLR, say."""
        self.find_new_schedulers()
        if len(self.schedulers()) > max(1, len(self._given)):
            gc.collect()  # one that the script has replaced lingers until then
        schedulers = self.schedulers()
        held = (value for each in schedulers for value in vars(each).values())
        parts = {id(part) for value in held for part in (value if isinstance(value, list | tuple) else [value])}
        outermost = [each for each in schedulers if id(each) not in parts and hasattr(each, "state_dict")]
        places = {id(optimizer): place for place, optimizer in enumerate(self._optimizers)}
        # Late ones are found in no set order.
        return sorted(
            outermost, key=lambda each: (places.get(id(getattr(each, "optimizer", None)), 0), type(each).__name__)
        )

    def undo(self) -> None:
        for optimizer in self._optimizers:
            if self is getattr(getattr(optimizer.step, "__func__", None), "interceptor", None):
                release(optimizer)

    def _gate(self, scheduler: Any) -> None:
        if getattr(scheduler.step, "interceptor", None) is self:
            return
        self._schedulers.append(weakref.ref(scheduler))
        scheduler.step = _SchedulerStep(self, scheduler)
        if hasattr(scheduler, "state_dict"):
            scheduler.state_dict = _SchedulerState(scheduler.state_dict)


def release(optimizer: Optimizer) -> None:
    """Makes an optimizer and its schedulers ordinary again, if an accelerator holds them."""
    step = getattr(optimizer.step, "__func__", None)
    if not isinstance(step, _StepPatch):
        return
    vars(optimizer).update({name: holder.original for name, holder in _holders(optimizer).items()})
    for scheduler in step.interceptor.schedulers():
        for name in ("step", "state_dict"):
            if isinstance(vars(scheduler).get(name), MethodPatch):
                delattr(scheduler, name)


@contextmanager
def lifted(optimizer: Optimizer) -> Iterator[None]:
    """Lets another library wrap the optimizer's own methods, underneath accel's."""
    holders = _holders(optimizer)
    ours = {name: getattr(optimizer, name) for name in holders}
    vars(optimizer).update({name: holder.original for name, holder in holders.items()})
    try:
        yield
    finally:
        for name, holder in holders.items():
            holder.original = getattr(optimizer, name)
        vars(optimizer).update(ours)


def _holders(optimizer: Any) -> dict[str, Any]:
    """By method, what holds the original."""
    found = {
        "step": optimizer.step.__func__,
        "zero_grad": optimizer.zero_grad,
        "add_param_group": optimizer.add_param_group,
    }
    return {name: holder for name, holder in found.items() if isinstance(holder, MethodPatch | _StepPatch)}


class _StepPatch:
    def __init__(self, interceptor: Interceptor, original: Callable[..., Any]) -> None:
        self.interceptor, self.original = interceptor, original
        self.__name__ = self.__qualname__ = "step"

    def __call__(self, optimizer: Optimizer, closure: object = None) -> Any:
        if self.interceptor.passes_through:
            return self.original()
        if closure is not None:
            raise AccelError(
                "optimizer.step(closure) cannot work after set_up(), as one update spans micro-batches and processes. "
                "Run the closure's lines in the loop, with acc.backward_step(loss), and then call optimizer.step()."
            )
        return self.interceptor.owner.on_optimizer_step()

    def __get__(self, optimizer: Optimizer, owner: object = None) -> types.MethodType:
        return types.MethodType(self, optimizer)

    def __getattr__(self, name: str) -> bool:
        if name != torch_private.SCHEDULER_MARK:
            raise AttributeError(name)
        self.interceptor.may_have_new_schedulers = True  # only a scheduler asks this, as it starts
        return True


class _ZeroGrad(MethodPatch):
    def __init__(self, interceptor: Interceptor, original: Callable[..., Any]) -> None:
        super().__init__(original)
        self._interceptor = interceptor

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        if self._interceptor.passes_through:
            self.original(*args, **kwargs)
        else:
            self._interceptor.owner.on_zero_grad()


class _AddParamGroup(MethodPatch):
    def __init__(self, interceptor: Interceptor, original: Callable[..., Any]) -> None:
        super().__init__(original)
        self._interceptor = interceptor

    def __call__(self, param_group: dict[str, Any]) -> None:
        listed = param_group["params"]
        if not isinstance(listed, set):  # which torch refuses
            listed = param_group["params"] = [listed] if isinstance(listed, Tensor) else list(listed)
            self._interceptor.owner.on_new_parameters([each[1] if isinstance(each, tuple) else each for each in listed])
        self.original(param_group)


class _SchedulerStep(MethodPatch):
    def __init__(self, interceptor: Interceptor, scheduler: Any) -> None:
        super().__init__(scheduler.step)
        self.interceptor, self._scheduler = interceptor, scheduler
        self._advanced_at = interceptor.owner.index
        self._streak = 0  # advances, without arguments, that each came one update after the last

    def pace(self) -> dict[str, int]:
        return {"advanced_at": self._advanced_at, "streak": self._streak}

    def resume(self, advanced_at: int, streak: int) -> None:
        """A save between optimizer_step() and a per-update scheduler.step() has cut that step off: it is made now."""
        self._advanced_at, self._streak, index = advanced_at, streak, self.interceptor.owner.index
        if advanced_at == index - 1 and streak >= max(1, min(2, advanced_at)):
            warn(
                "This checkpoint was saved between optimizer_step() and scheduler.step(), so load() makes that step. "
                "Save after scheduler.step() to leave no doubt."
            )
            self()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        interceptor = self.interceptor
        updates = interceptor.owner.index - self._advanced_at
        if updates:
            self._streak = self._streak + 1 if updates == 1 and not (args or kwargs) else 0
        self._advanced_at = interceptor.owner.index
        if not (updates or torch_private.is_initialising(self._scheduler)):
            return None
        expected = interceptor.may_have_new_schedulers
        result = self.original(*args, **kwargs)
        interceptor.may_have_new_schedulers = expected  # this one is not new, even if it asked for the mark
        return result


class _SchedulerState(MethodPatch):
    """A scheduler's state is its `__dict__`, which now holds the stand-ins too."""

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {
            key: value for key, value in self.original(*args, **kwargs).items() if not isinstance(value, MethodPatch)
        }
