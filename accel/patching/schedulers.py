"""Makes a `scheduler.step()` in the loop's body count once per update, however many micro-batches that has."""

import copy
import gc
import inspect
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from accel import torch_private
from accel.errors import AccelError
from accel.patching.registry import MethodPatch, patches
from accel.tensors import map_tensors


class SchedulerGate:
    """The schedulers of some optimizers, and how far the script has come since their last update.

    Until the first micro-batch after an update has ended, every call of `step` goes through, as in PyTorch: one after
    the update, one before the next, or several that wind the schedule forward. Later ones are the same lines again.
    """

    def __init__(self, optimizers: Sequence[Optimizer], schedulers: Sequence[Any], turn: Callable[[], object]) -> None:
        self.turn = turn  # tells the loader's current batch from every other
        self.turn_of_update: object = None
        self.made_by_load: list[_StepPatch] = []  # whose last step `load` has made, and the script has not confirmed
        self.updates = 0
        self.micro_batches = 0  # that have ended since then, also in windows that were skipped
        self.all_micro_batches = 0
        self.is_in_micro_batch = False
        self.unchecked: list[Any] = []  # schedulers that have just shown that they advance at every update
        self.expects_new_scheduler = True
        self.is_built_after_len = False  # whether the script had called len() on its loader by the newest scheduler
        self._undecided: tuple[Callable[[], bool], int, int] | None = None  # from `end_window_if`
        self._optimizers = optimizers
        self._given = schedulers  # these are kept alive; those found later are not
        self._schedulers: list[weakref.ref[Any]] = []
        self._patches: list[weakref.ref[MethodPatch]] = []
        for scheduler in schedulers:
            self._patch(scheduler)

    def note_new_scheduler(self, is_length_read: bool) -> None:
        self.expects_new_scheduler, self.is_built_after_len = True, is_length_read

    def per_update(self) -> list[Any]:
        """The schedulers that have advanced with each of the latest updates."""
        found = ((each, patches.find(each, _StepPatch)) for each in self.with_own_state())
        return [each for each, patch in found if patch is not None and patch.streak > 1]

    def begin_micro_batch(self) -> None:
        self.is_in_micro_batch = True
        for patch in [*self.made_by_load]:
            patch.take_back_if_unwanted()

    def end_micro_batch(self) -> None:
        self.micro_batches, self.is_in_micro_batch = self.micro_batches + 1, False
        self.all_micro_batches += 1

    def end_window(self, updates: int) -> None:
        """Lets the schedulers advance again. `updates` counts those applied so far."""
        self.updates, self.micro_batches, self.is_in_micro_batch = updates, 0, False
        self._undecided, self.turn_of_update = None, self.turn()

    def end_window_if(self, is_applied: Callable[[], bool], updates: int) -> None:
        """Is `end_window` if `is_applied()`, which waits for the device, and so is asked only when that matters."""
        self.catch_up()
        self._undecided, self.turn_of_update = (is_applied, updates, self.all_micro_batches), self.turn()

    def catch_up(self) -> None:
        """Makes `updates` and `micro_batches` right after an `end_window_if`."""
        if self._undecided is not None:
            is_applied, updates, micro_batches_then = self._undecided
            if is_applied():
                self.updates, self.micro_batches = updates, self.all_micro_batches - micro_batches_then
            self._undecided = None

    def take_unchecked(self) -> list[Any]:
        """Empties `unchecked`, and returns those of its schedulers that are not part of another."""
        unchecked, self.unchecked = self.unchecked, []
        return [each for each in self.with_own_state() if each in unchecked]

    def discover(self) -> None:
        """Patches the schedulers that `set_up` was not given. They register nowhere, so the collector finds them."""
        with _visible_to_collector(self._optimizers[0]):
            referrers = gc.get_referrers(*self._optimizers)
            attributes = [each for each in referrers if type(each) is dict and "optimizer" in each]
            referrers += gc.get_referrers(*attributes) if attributes else ()
        for referrer in referrers:
            if issubclass(type(referrer), LRScheduler) and referrer.optimizer in self._optimizers:
                self._patch(referrer)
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

    def state_dict(self, *, is_batch_to_come: bool) -> list[dict[str, Any]]:
        """`is_batch_to_come` says that a resume runs the loop's body for the current batch again."""
        self.catch_up()
        paces = [(scheduler, _step_patch_of(scheduler)) for scheduler in self.with_own_state()]
        has_advanced = any(pace.advanced_at == self.updates for _, pace in paces)
        return [
            {
                "class": type(scheduler).__name__,
                "state": scheduler.state_dict(),
                "pace": pace.state_dict(is_batch_to_come=is_batch_to_come, has_any_advanced=has_advanced),
            }
            for scheduler, pace in paces
        ]

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        self.made_by_load = []
        for scheduler, saved in zip(self.with_own_state(), state, strict=True):
            scheduler.load_state_dict(saved["state"])
            _step_patch_of(scheduler).load_state_dict(saved["pace"])

    def make_missed_steps(self) -> None:
        """After a load, steps each per-update scheduler that was saved between the update and its step."""
        for scheduler in self.with_own_state():
            _step_patch_of(scheduler).make_missed_step()

    def rates(self) -> list[tuple[dict[str, Any], Any]]:
        """Each parameter group, with a copy of its learning rate."""
        param_groups = (param_group for optimizer in self._optimizers for param_group in optimizer.param_groups)
        return [(param_group, copy.deepcopy(param_group.get("lr"))) for param_group in param_groups]

    def _patch(self, scheduler: Any) -> None:
        if getattr(scheduler.step, "gate", None) is self:
            return
        self.catch_up()
        self._schedulers.append(weakref.ref(scheduler))
        self._patches.append(weakref.ref(patches.install(_StepPatch(scheduler, self))))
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


@contextmanager
def _visible_to_collector(optimizer: Optimizer) -> Iterator[None]:
    """Undoes a `gc.freeze()` inside the block, if that came after the optimizer and so may hide its schedulers."""
    if not gc.get_freeze_count() or id(optimizer) in map(id, gc.get_objects()):
        yield
        return
    gc.unfreeze()
    try:
        yield
    finally:
        gc.freeze()


def copy_of_state(scheduler: Any) -> dict[str, Any]:
    """A scheduler's state, which its later steps leave as it is."""
    state: dict[str, Any] = map_tensors(Tensor.clone, scheduler.state_dict())
    return state


def _callers() -> tuple[object, ...]:
    """What tells the call that is running from any other in the script."""
    return tuple((frame.f_code, frame.f_lasti) for frame, _ in traceback.walk_stack(inspect.currentframe()))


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
        self.advanced_at = gate.updates
        self._advanced_after: int | None = None  # the gate's `micro_batches` then
        self.streak = 0  # advances, without arguments, that each came one update after the last
        self._turn: object = None  # the gate's, at the latest advance
        self._follows_update = True  # the latest of those came before the loader's next batch
        self._later_saves: set[object] = set()  # the script's calls of `save` that have come after such an advance
        self._way_back: tuple[dict[str, Any], list[Any], list[Any]] | None = None  # its state, and the rates, and after
        self._may_be_behind = False  # it was saved at the first update, before it had shown its pace
        self._mid_window_at: int | None = None  # the gate's `all_micro_batches`, if the latest came inside a window
        self._is_ahead = False  # `load` has made the script's next call for it

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_active:
            return self.original(*args, **kwargs)
        gate = self.gate
        gate.catch_up()  # a step that was taken back later would already have shown the script a wrong rate
        if not torch_private.is_initialising(self.owner):
            updates, is_made, self._is_ahead = gate.updates - self.advanced_at, self._is_ahead, False
            self._check_mid_window_advance()
            gate.made_by_load = [patch for patch in gate.made_by_load if patch is not self]
            if not updates and (is_made or self._is_repeat()):
                return None
            self.advanced_at, self._advanced_after = gate.updates, gate.micro_batches
            self._turn = gate.turn()
            if updates:
                self._mid_window_at = gate.all_micro_batches if gate.micro_batches else None
                self.streak = self.streak + 1 if updates == 1 and not (args or kwargs) else 0
                self._follows_update = self._turn == gate.turn_of_update
                self._check_not_behind(updates)
                if self.streak == 1:
                    gate.unchecked.append(self.owner)
        before = gate.expects_new_scheduler, gate.is_built_after_len
        result = self.original(*args, **kwargs)
        # This one is not new, even if it looked for its optimizer's mark.
        gate.expects_new_scheduler, gate.is_built_after_len = before
        return result

    def state_dict(self, *, is_batch_to_come: bool, has_any_advanced: bool) -> dict[str, Any]:
        gate, callers = self.gate, _callers()
        is_with_update, has_advanced = gate.turn() == gate.turn_of_update, self.advanced_at == gate.updates
        if has_advanced and is_with_update and self.streak:
            self._later_saves.add(callers)
        # Otherwise the script has left its call out on purpose, as after a warm-up, or makes it for the next batch.
        may_be_due = is_with_update and self._follows_update and not (has_any_advanced or callers in self._later_saves)
        optional = {
            "advanced_after": self._advanced_after,
            "micro_batches": gate.micro_batches,
            "is_ahead": self._is_ahead or (is_batch_to_come and self._turn is not None and self._turn == gate.turn()),
            "may_be_behind": may_be_due and gate.updates == 1,
        }
        own = {"advanced_at": self.advanced_at, "streak": self.streak if has_advanced or may_be_due else 0}
        return own | {key: value for key, value in optional.items() if value != 0}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.advanced_at, self.streak, self._turn = state["advanced_at"], state["streak"], None
        self._advanced_after, self.gate.micro_batches = state.get("advanced_after", 0), state.get("micro_batches", 0)
        self._is_ahead, self._may_be_behind = state.get("is_ahead", False), state.get("may_be_behind", False)

    def make_missed_step(self) -> None:
        if self.advanced_at == self.gate.updates - 1 and self.streak >= max(1, min(2, self.advanced_at)):
            state, rates = copy_of_state(self.owner), self.gate.rates()
            self()
            self._is_ahead, self._way_back = True, (state, rates, self.gate.rates())
            self.gate.made_by_load.append(self)

    def take_back_if_unwanted(self) -> None:
        """Undoes `make_missed_step` once an update has gone by with no call: the script had stopped making them."""
        self.gate.catch_up()
        if self._way_back is not None and self.gate.updates > self.advanced_at:
            state, before, after = self._way_back
            self.gate.made_by_load.remove(self)
            self.owner.load_state_dict(state)
            for (param_group, earlier), (_, made) in zip(before, after, strict=True):
                if param_group.get("lr") == made:
                    param_group["lr"] = earlier
            self.streak, self._is_ahead = 0, False

    def _check_not_behind(self, updates: int) -> None:
        if self._may_be_behind and (self.gate.updates, updates) == (3, 1):
            raise AccelError(
                "This run resumed from a checkpoint that was saved between its first update and scheduler.step(), so "
                "its schedule is one step behind. Save after scheduler.step(), and start afresh."
            )
        self._may_be_behind &= (self.gate.updates, updates) == (2, 2)

    def _check_mid_window_advance(self) -> None:
        """A call inside a window is taken for a rare one, as at an epoch's end. Raises if it comes again at once."""
        if self._mid_window_at == self.gate.all_micro_batches - 1:
            self._mid_window_at = None
            raise AccelError(
                "scheduler.step() began to come after every micro-batch in the middle of a window, so the schedule "
                "would be one step ahead. Call it only when optimizer_step() returns true."
            )

    def _is_repeat(self) -> bool:
        """Whether a call with no update since the last is only the loop's body, running for another micro-batch."""
        if self._advanced_after is None and self.gate.is_in_micro_batch:
            return False  # the very first, from a script that calls it before its last micro-batch's optimizer_step
        return self.gate.micro_batches not in (0, self._advanced_after)


class _StateDictPatch(MethodPatch):
    """Leaves the patches out of a scheduler's state, which is a copy of its `__dict__`."""

    method = "state_dict"

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        state = self.original(*args, **kwargs)
        return {key: value for key, value in state.items() if not isinstance(value, MethodPatch)}
