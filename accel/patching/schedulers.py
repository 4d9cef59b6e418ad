"""Makes `scheduler.step()` advance once per update, however often the script calls it."""

import gc
import weakref
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from accel import torch_private
from accel.errors import AccelError, warn
from accel.patching.registry import MethodPatch, patches


class SchedulerGate:
    """The schedulers of some optimizers. Each advances only if `updates` has changed since it last did."""

    def __init__(self, optimizers: Sequence[Optimizer], schedulers: Sequence[Any]) -> None:
        self.updates = 0
        self.expects_new_scheduler = True
        self._optimizers = optimizers
        self._given = schedulers  # these are kept alive; those found later are not
        self._schedulers: list[weakref.ref[Any]] = []
        self._patches: list[weakref.ref[MethodPatch]] = []
        for scheduler in schedulers:
            self._patch(scheduler)

    def discover(self) -> None:
        """Patches the schedulers built since `set_up`. They register nowhere, so the garbage collector finds them."""
        referrers = gc.get_referrers(*self._optimizers)
        attributes = [each for each in referrers if type(each) is dict and "optimizer" in each]
        for referrer in [*referrers, *(gc.get_referrers(*attributes) if attributes else ())]:
            if issubclass(type(referrer), LRScheduler) and referrer.optimizer in self._optimizers:
                self._patch(referrer)
        self.expects_new_scheduler = False

    def refresh(self) -> None:
        """Finds new schedulers, and forgets those that the script has replaced, before a save or a load."""
        if self.expects_new_scheduler:
            self.discover()
        if len(self._alive()) > max(1, len(self._given)):
            gc.collect()  # a replaced one lingers until then

    def release(self) -> None:
        """Makes the schedulers ordinary again."""
        for reference in reversed(self._patches):
            if (patch := reference()) is not None:
                patches.undo(patch)

    def class_names(self) -> list[str]:
        """The classes of the schedulers in `state_dict`, in its order."""
        return [type(scheduler).__name__ for scheduler in self._with_own_state()]

    def state_dict(self) -> list[dict[str, Any]]:
        return [
            {"class": type(each).__name__, "state": each.state_dict(), "pace": _step_patch_of(each).state_dict()}
            for each in self._with_own_state()
        ]

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        for scheduler, saved in zip(self._with_own_state(), state, strict=True):
            scheduler.load_state_dict(saved["state"])
            _step_patch_of(scheduler).load_state_dict(saved["pace"])

    def _patch(self, scheduler: Any) -> None:
        if getattr(scheduler.step, "gate", None) is self:
            return
        self._schedulers.append(weakref.ref(scheduler))
        self._patches.append(weakref.ref(patches.install(_StepPatch(scheduler, self))))
        if hasattr(scheduler, "state_dict"):
            self._patches.append(weakref.ref(patches.install(_StateDictPatch(scheduler))))

    def _alive(self) -> list[Any]:
        return [scheduler for reference in self._schedulers if (scheduler := reference()) is not None]

    def _with_own_state(self) -> list[Any]:
        """The schedulers to save. That leaves out the parts of a SequentialLR, say, whose state is within its own."""
        schedulers = self._alive()
        held = (value for each in schedulers for value in vars(each).values())
        parts = {id(part) for value in held for part in (value if isinstance(value, list | tuple) else [value])}
        outermost = [each for each in schedulers if id(each) not in parts and hasattr(each, "state_dict")]
        places = {id(optimizer): place for place, optimizer in enumerate(self._optimizers)}
        # Late ones are found in no set order.
        return sorted(
            outermost, key=lambda each: (places.get(id(getattr(each, "optimizer", None)), 0), type(each).__name__)
        )


def _step_patch_of(scheduler: object) -> "_StepPatch":
    patch = patches.find(scheduler, _StepPatch)
    if patch is None:
        raise AccelError(
            f"{type(scheduler).__name__}.step was replaced after set_up(), so its pace cannot be saved or loaded. "
            "Replace it before set_up()."
        )
    return patch


class _StepPatch(MethodPatch):
    method = "step"

    def __init__(self, scheduler: Any, gate: SchedulerGate) -> None:
        super().__init__(scheduler)
        self.gate = gate
        self._advanced_at = gate.updates
        self._streak = 0  # advances, without arguments, that each came one update after the last

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_active:
            return self.original(*args, **kwargs)
        gate = self.gate
        updates, self._advanced_at = gate.updates - self._advanced_at, gate.updates
        if updates:
            self._streak = self._streak + 1 if updates == 1 and not (args or kwargs) else 0
        if not (updates or torch_private.is_initialising(self.owner)):
            return None
        expected = gate.expects_new_scheduler
        result = self.original(*args, **kwargs)
        gate.expects_new_scheduler = expected  # this one is not new, even if it looked for its optimizer's mark
        return result

    def state_dict(self) -> dict[str, int]:
        return {"advanced_at": self._advanced_at, "streak": self._streak}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """Restores the pace, and steps a per-update scheduler that was saved between the update and its step."""
        self._advanced_at, self._streak = state["advanced_at"], state["streak"]
        if self._advanced_at == self.gate.updates - 1 and self._streak >= max(1, min(2, self._advanced_at)):
            warn(
                "This checkpoint was saved between optimizer_step() and scheduler.step(), so load() makes that step. "
                "Save after scheduler.step() to leave no doubt."
            )
            self()


class _StateDictPatch(MethodPatch):
    """Leaves the patches out of a scheduler's state, which is a copy of its `__dict__`."""

    method = "state_dict"

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        state = self.original(*args, **kwargs)
        return {key: value for key, value in state.items() if not isinstance(value, MethodPatch)}
