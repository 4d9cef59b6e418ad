"""Finds an update group's schedulers, gives each its pace, and saves and loads them."""

import functools
import gc
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from accel.data.batch_state import Place
from accel.errors import AccelError
from accel.patching import MethodPatch, patches
from accel.train.pace import Progress, StepPatch


class SchedulerGate(Progress):
    """The schedulers of some optimizers, each of which advances with their updates."""

    def __init__(self, optimizers: Sequence[Optimizer], schedulers: Sequence[Any], place: Callable[[], Place]) -> None:
        super().__init__(optimizers, place)
        self._rewound_to: object = None
        self._given = schedulers  # these are kept alive; those found later are not
        self._schedulers: list[weakref.ref[Any]] = []
        self._patches: list[weakref.ref[MethodPatch]] = []
        for scheduler in schedulers:
            self._patch(scheduler)

    def note_new_scheduler(self, is_length_read: bool) -> None:
        self.expects_new_scheduler, self.is_built_after_len = True, is_length_read

    def per_update(self) -> list[Any]:
        """The schedulers that have advanced with each of the latest updates."""
        found = ((each, patches.find(each, StepPatch)) for each in self.with_own_state())
        return [each for each, patch in found if patch is not None and patch.streak > 1]

    def take_unchecked(self) -> list[Any]:
        """Empties `unchecked`, and returns those of its schedulers that are not part of another."""
        unchecked, self.unchecked = self.unchecked, []
        return [each for each in self.with_own_state() if each in unchecked]

    def discover(self) -> None:
        """Patches the schedulers that `set_up` was not given."""
        known = [] if self.expects_new_scheduler else self._alive()
        for found in list(_all_schedulers().values()):
            if getattr(found, "optimizer", None) in self._optimizers and found not in known:
                self._patch(found)
        self.expects_new_scheduler = False

    def refresh(self) -> None:
        """Finds new schedulers, and forgets those that the script has replaced, before a save or a load."""
        self.discover()  # whether or not one is expected: a ReduceLROnPlateau gives no sign as it is built
        if len(self._alive()) > max(1, len(self._given)):
            gc.collect()  # a replaced one lingers until then

    def release(self) -> None:
        """Makes the schedulers ordinary again."""
        for reference in reversed(self._patches):
            if (patch := reference()) is not None:
                patches.undo(patch)

    def class_names(self) -> list[str]:
        """The classes of the schedulers in `state_dict`, in its order."""
        return [type(scheduler).__name__ for scheduler in self.with_own_state()]

    def suspended(self) -> AbstractContextManager[None]:
        """Inside the block, every call of a scheduler's `step` goes through."""
        return patches.suspended(self._alive(), "step")

    @contextmanager
    def rewound(self, to: object) -> Iterator[None]:
        """Inside the block, the rates and `state_dict` are as the window `to` began."""
        (window, earlier), own = self.rates_at_start, []
        if window is to:
            self._rewound_to, own = window, [(param_group, param_group.get("lr")) for param_group, _ in earlier]
        try:
            for param_group, rate in earlier if own else ():
                param_group["lr"] = rate
            yield
        finally:
            self._rewound_to = None
            for param_group, rate in own:
                param_group["lr"] = rate

    def state_dict(self) -> list[dict[str, Any]]:
        self.catch_up()
        paces = [_step_patch_of(scheduler) for scheduler in self.with_own_state()]
        has_advanced = any(pace.advanced_at == self.updates for pace in paces)
        return [pace.saved(self._rewound_to, has_any_advanced=has_advanced) for pace in paces]

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        self.made_by_load, self.deferred, counted = [], {}, self.left_out
        self.left_out = state[0]["pace"].get("left_out", 0) if state else 0
        self.updates += self.left_out - counted
        for scheduler, saved in zip(self.with_own_state(), state, strict=True):
            scheduler.load_state_dict(saved["state"])
            _step_patch_of(scheduler).load_state_dict(saved["pace"])

    def make_missed_steps(self) -> None:
        """After a load, steps each per-update scheduler that was saved between the update and its step."""
        for scheduler in self.with_own_state():
            _step_patch_of(scheduler).make_missed_step()

    def _patch(self, scheduler: Any) -> None:
        if getattr(scheduler.step, "gate", None) is self:
            return
        self.catch_up()
        self._schedulers.append(weakref.ref(scheduler))
        self._patches.append(weakref.ref(patches.install(StepPatch(scheduler, self))))
        if hasattr(scheduler, "state_dict"):
            self._patches.append(weakref.ref(patches.install(_StateDictPatch(scheduler))))

    def _alive(self) -> list[Any]:
        return [scheduler for reference in self._schedulers if (scheduler := reference()) is not None]

    def with_own_state(self) -> list[Any]:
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


@functools.cache
def _all_schedulers() -> Mapping[int, LRScheduler]:
    """Every one of torch's schedulers that is alive, now or later. An optimizer does not know its own."""
    alive: weakref.WeakValueDictionary[int, LRScheduler] = weakref.WeakValueDictionary()

    def new(cls: type[LRScheduler], *_: object, **__: object) -> LRScheduler:
        scheduler = object.__new__(cls)
        alive[id(scheduler)] = scheduler
        return scheduler

    LRScheduler.__new__ = staticmethod(new)  # type: ignore[assignment]
    was_frozen = gc.get_freeze_count()
    gc.unfreeze()
    alive.update({id(found): found for found in gc.get_objects() if issubclass(type(found), LRScheduler)})
    if was_frozen:
        gc.freeze()
    return alive


def _step_patch_of(scheduler: object) -> StepPatch:
    patch = patches.find(scheduler, StepPatch)
    if patch is None:
        raise AccelError(
            f"{type(scheduler).__name__}.step was replaced after set_up(), so its pace cannot be saved or loaded. "
            "Replace it before set_up()."
        )
    return patch


class _StateDictPatch(MethodPatch):
    """Leaves the patches out of a scheduler's state, which is a copy of its `__dict__`."""

    method = "state_dict"

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        state = self.original(*args, **kwargs)
        return {key: value for key, value in state.items() if not isinstance(value, MethodPatch)}
