"""Finds an update group's schedulers, lets each advance once per update, and keeps that pace through a save."""

import copy
import functools
import gc
import inspect
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from accel import torch_private
from accel.data.batch_state import Place
from accel.errors import AccelError
from accel.patching import MethodPatch, patches
from accel.tensors import map_tensors

Rates = list[tuple[dict[str, Any], Any]]  # each parameter group, with a copy of its learning rate


class Progress:
    """How far the script has come since some optimizers' last update.

    Until the first micro-batch after an update has ended, every call of `step` goes through, as in PyTorch: one after
    the update, one before the next, or several that wind the schedule forward. Later ones are the same lines again.
    """

    def __init__(self, optimizers: Sequence[Optimizer], place: Callable[[], Place]) -> None:
        self._optimizers, self.place = optimizers, place
        self.updates = 0  # with those that are `left_out`
        self.left_out = 0  # by the script. The schedule counts them, as in PyTorch
        self.turn_of_update: object = None
        self.micro_batches = 0  # that have ended since then, also in windows that were skipped
        self.all_micro_batches = 0
        self.is_in_micro_batch = self.is_window_open = False
        self.unchecked: list[Any] = []  # schedulers that have just shown that they advance at every update
        self.made_by_load: list[StepPatch] = []  # whose last step `load` has made, and the script has not confirmed
        self.rates_at_start: tuple[object, Rates] = None, []  # of a window inside which a scheduler has advanced
        self.turn_of_micro_batch: object = None  # the latest that has ended
        # By scheduler, its calls after a step inside this window: the latest micro-batch that had any, and how many.
        self.deferred: dict[StepPatch, tuple[int, int]] = {}
        self.is_held = False  # an update has been dropped for a dead process, and a resume makes all later calls
        self.note_metric: Callable[[], object] = list  # for a step with arguments
        self.micro_batches_at_start = 0  # of the open window: those of skipped ones
        self.paces = True  # false where the script's every call goes through
        self.expects_new_scheduler = True
        self.is_built_after_len = False  # whether the script had called len() on its loader by the newest scheduler
        self._undecided: tuple[Callable[[], bool], int, int] | None = None  # from `end_window_if`

    def begin_micro_batch(self) -> None:
        if not self.is_window_open:
            self.micro_batches_at_start = self.micro_batches
        self.is_in_micro_batch = self.is_window_open = True
        for patch in [*self.made_by_load]:
            patch.take_back_if_unwanted()

    def end_micro_batch(self) -> None:
        self.micro_batches, self.is_in_micro_batch = self.micro_batches + 1, False
        self.all_micro_batches, self.turn_of_micro_batch = self.all_micro_batches + 1, self.place().turn

    def end_window(self, updates: int) -> None:
        """Lets the schedulers advance again. `updates` counts those applied so far."""
        has_updated = updates + self.left_out > self.updates
        self.updates, self.micro_batches, self.is_in_micro_batch = updates + self.left_out, 0, False
        self._undecided, self.turn_of_update = None, self.place().turn
        if has_updated and self.deferred:
            self._make_deferred_calls()

    def _make_deferred_calls(self) -> None:
        deferred, self.deferred = self.deferred, {}
        for patch, (_, calls) in deferred.items():
            patch.advance_for_script(calls)

    def leave_out(self, updates: int) -> None:
        """Is `end_window` for an update that the script has left out."""
        self.left_out += 1
        self.end_window(updates)

    def end_window_if(self, is_applied: Callable[[], bool], updates: int) -> None:
        """Is `end_window` if `is_applied()`, which waits for the device, and so is asked only when that matters."""
        self.catch_up()
        self._undecided, self.turn_of_update = (
            (is_applied, updates + self.left_out, self.all_micro_batches),
            self.place().turn,
        )
        if self.deferred:
            self.catch_up()
            if not self.micro_batches:
                self._make_deferred_calls()

    def catch_up(self) -> None:
        """Makes `updates` and `micro_batches` right after an `end_window_if`."""
        if self._undecided is not None:
            is_applied, updates, micro_batches_then = self._undecided
            if is_applied():
                self.updates, self.micro_batches = updates, self.all_micro_batches - micro_batches_then
            self._undecided = None

    def rates(self) -> Rates:
        param_groups = (param_group for optimizer in self._optimizers for param_group in optimizer.param_groups)
        return [(param_group, copy.deepcopy(param_group.get("lr"))) for param_group in param_groups]


class StepPatch(MethodPatch):
    method = "step"

    def __init__(self, scheduler: Any, gate: Progress) -> None:
        super().__init__(scheduler)
        self.gate = gate
        self.advanced_at = gate.updates
        self._advanced_after: int | None = None  # the gate's `micro_batches` then
        self.streak = 0  # advances, without arguments, that each came one update after the last
        self._at_start: tuple[object, dict[str, Any]] = None, {}  # a window inside which it has advanced, and `saved`
        self._follows_update = True  # the latest of those came before the loader's next batch
        self._later_saves: set[object] = set()  # the script's calls of `save` that have come after such an advance
        self._way_back: tuple[dict[str, Any], Rates, Rates] | None = None  # its state, the rates before, and after
        self._may_be_behind = False  # it was saved at the first update, before it had shown its pace
        self._mid_window_at: int | None = None  # the gate's `all_micro_batches`, if the latest came inside a window
        self._made_for_script: tuple[object, int] = None, 0  # a turn, and how many of its calls have been made
        self._is_ahead = False  # `load` has made the script's next call for it

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_active:
            return self.original(*args, **kwargs)
        gate = self.gate
        if gate.is_held:
            return None
        if args or kwargs:
            gate.note_metric()
        gate.catch_up()  # a step that was taken back later would already have shown the script a wrong rate
        if not torch_private.is_initialising(self.owner):
            if gate.paces and not (args or kwargs) and self._put_off():
                return None
            updates, is_made, self._is_ahead = gate.updates - self.advanced_at, self._is_ahead, False
            self._check_mid_window_advance()
            gate.made_by_load = [patch for patch in gate.made_by_load if patch is not self]
            if not updates and (is_made or (gate.paces and self._is_repeat())):
                return None
            turn, window = gate.place()
            self._note_start_of(window)
            self.advanced_at, self._advanced_after = gate.updates, gate.micro_batches
            if updates:
                is_mid_window = gate.paces and gate.micro_batches and gate.is_window_open
                self._mid_window_at = gate.all_micro_batches if is_mid_window else None
                self.streak = self.streak + 1 if updates == 1 and not (args or kwargs) else 0
                self._follows_update = turn == gate.turn_of_update
                self._check_not_behind()
                if self.streak == 1 and gate.paces:
                    gate.unchecked.append(self.owner)
        before = gate.expects_new_scheduler, gate.is_built_after_len
        result = self.original(*args, **kwargs)
        # This one is not new, even if it looked for its optimizer's mark.
        gate.expects_new_scheduler, gate.is_built_after_len = before
        return result

    def _put_off(self) -> bool:
        """Takes a call that belongs after this window's update, as it would come there with no accumulation."""
        gate = self.gate
        turn, window = gate.place()
        if self._made_for_script[0] == turn and self._made_for_script[1]:
            self._made_for_script = turn, self._made_for_script[1] - 1
            return True
        follows_step = turn is not None and turn == gate.turn_of_micro_batch and not gate.is_in_micro_batch
        is_inside_window = window is not None and gate.is_window_open and gate.micro_batches > 0
        if not (follows_step and is_inside_window and gate.updates > self.advanced_at):
            return False
        micro_batch, calls = gate.deferred.get(self, (None, 0))
        gate.deferred[self] = gate.all_micro_batches, calls + 1 if micro_batch == gate.all_micro_batches else 1
        return True

    def advance_for_script(self, calls: int) -> None:
        """Makes the calls that were put off, in place of any that the script is about to make on this batch."""
        for _ in range(calls):
            self()
        self._made_for_script = self.gate.place().turn, calls

    def has_advanced_for_script(self) -> bool:
        """Whether a call that the script has yet to make on this batch has been made already."""
        turn, calls = self._made_for_script
        return calls > 0 and turn is not None and turn == self.gate.place().turn

    def saved(self, rewound_to: object, *, has_any_advanced: bool) -> dict[str, Any]:
        """The scheduler's entry in a checkpoint: as the window `rewound_to` began, if there is one."""
        gate, callers = self.gate, _callers()
        if rewound_to is not None and rewound_to is self._at_start[0]:
            return self._at_start[1]
        is_with_update, has_advanced = gate.place().turn == gate.turn_of_update, self.advanced_at == gate.updates
        if has_advanced and is_with_update and self.streak:
            self._later_saves.add(callers)
        # Otherwise the script has left its call out on purpose, as after a warm-up, or makes it for the next batch.
        may_be_due = is_with_update and self._follows_update and not (has_any_advanced or callers in self._later_saves)
        return self._entry(self.owner.state_dict(), may_be_due=may_be_due)

    def _note_start_of(self, window: object) -> None:
        if window is None:  # the script has gone on, as to an epoch's end after a break
            self._at_start, self.gate.rates_at_start = (None, {}), (None, [])
            return
        if self._at_start[0] is not window and hasattr(self.owner, "state_dict"):
            self._at_start = window, self._entry(copy_of_state(self.owner), may_be_due=False)
        if self.gate.rates_at_start[0] is not window:
            self.gate.rates_at_start = window, self.gate.rates()

    def _entry(self, state: dict[str, Any], *, may_be_due: bool) -> dict[str, Any]:
        gate = self.gate
        optional = {
            "advanced_after": self._advanced_after,
            "micro_batches": gate.micro_batches,
            "left_out": gate.left_out,
            "is_ahead": self._is_ahead,
            "may_be_behind": (may_be_due or self._may_be_behind) and gate.updates == 1,
        }
        streak = self.streak if may_be_due or self.advanced_at == gate.updates else 0
        pace = {"advanced_at": self.advanced_at, "streak": streak} | {key: n for key, n in optional.items() if n != 0}
        return {"class": type(self.owner).__name__, "state": state, "pace": pace}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.advanced_at, self.streak = state["advanced_at"], state["streak"]
        self._advanced_after, self.gate.micro_batches = state.get("advanced_after", 0), state.get("micro_batches", 0)
        self._is_ahead, self._may_be_behind = state.get("is_ahead", False), state.get("may_be_behind", False)

    def rewind(self, window: object) -> None:
        """Undoes the steps that came inside this window."""
        if self._at_start[0] is window:
            self.owner.load_state_dict(self._at_start[1]["state"])
            self.load_state_dict(self._at_start[1]["pace"])
        self._at_start, self._mid_window_at = (None, {}), None

    def make_missed_step(self) -> None:
        if self.advanced_at == self.gate.updates - 1 and self.streak:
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

    def _check_not_behind(self) -> None:
        is_behind, self._may_be_behind = self._may_be_behind and self._follows_update, False
        if is_behind and self.gate.updates == 2:
            raise AccelError(
                "This run resumed from a checkpoint that was saved between its first update and scheduler.step(), so "
                "its schedule is one step behind. Save after scheduler.step(), and start afresh."
            )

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


def copy_of_state(scheduler: Any) -> dict[str, Any]:
    """A scheduler's state, which its later steps leave as it is."""
    state: dict[str, Any] = map_tensors(Tensor.clone, scheduler.state_dict())
    return state


def _callers() -> tuple[object, ...]:
    """What tells the call that is running from any other in the script."""
    return tuple((frame.f_code, frame.f_lasti) for frame, _ in traceback.walk_stack(inspect.currentframe()))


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
        found = ((scheduler, patches.find(scheduler, StepPatch)) for scheduler in self.with_own_state())
        return [scheduler for scheduler, patch in found if self.paces and patch is not None and patch.streak > 1]

    def check_new_param_group(self) -> None:
        found = (patches.find(scheduler, StepPatch) for scheduler in self.alive())
        if any(patch is not None and patch.has_advanced_for_script() for patch in found):
            raise AccelError(
                "add_param_group() came between an update and its scheduler.step(), which accel has had to make with "
                "that update, so the new group would miss it. Add the group after scheduler.step()."
            )

    def take_unchecked(self) -> list[Any]:
        """Empties `unchecked`, and returns those of its schedulers that are not part of another."""
        unchecked, self.unchecked = self.unchecked, []
        return [scheduler for scheduler in self.with_own_state() if scheduler in unchecked]

    def discover(self) -> None:
        """Patches the schedulers that `set_up` was not given."""
        known = [] if self.expects_new_scheduler else self.alive()
        for found in list(_all_schedulers().values()):
            if getattr(found, "optimizer", None) in self._optimizers and found not in known:
                self._patch(found)
        self.expects_new_scheduler = False

    def refresh(self) -> None:
        """Finds new schedulers, and forgets those that the script has replaced, before a save or a load."""
        self.discover()  # whether or not one is expected: a ReduceLROnPlateau gives no sign as it is built
        if len(self.alive()) > max(1, len(self._given)):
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
        return patches.suspended(self.alive(), "step")

    @contextmanager
    def rewound(self, to: object) -> Iterator[None]:
        """Inside the block, the rates and `state_dict` are as the window `to` began."""
        window, earlier = self.rates_at_start
        if window is not to:
            yield
            return
        self._rewound_to, own = window, [(param_group, param_group.get("lr")) for param_group, _ in earlier]
        try:
            for param_group, rate in earlier:
                param_group["lr"] = rate
            yield
        finally:
            self._rewound_to = None
            for param_group, rate in own:
                param_group["lr"] = rate

    def rewind(self, to: object) -> None:
        """Takes the rates and the schedulers back to the start of the window `to`, for good."""
        if self.is_window_open:
            self.micro_batches = self.micro_batches_at_start
        self.is_in_micro_batch, self.deferred = False, {}
        for patch in filter(None, (patches.find(scheduler, StepPatch) for scheduler in self.alive())):
            patch.rewind(to)
        for param_group, rate in self.rates_at_start[1] if self.rates_at_start[0] is to else ():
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

    def alive(self) -> list[Any]:
        return [scheduler for reference in self._schedulers if (scheduler := reference()) is not None]

    def with_own_state(self) -> list[Any]:
        """The schedulers to save. That leaves out the parts of a SequentialLR, say, whose state is within its own."""
        schedulers = self.alive()
        held = (value for scheduler in schedulers for value in vars(scheduler).values())
        parts = {id(part) for value in held for part in (value if isinstance(value, list | tuple) else [value])}
        outermost = [
            scheduler for scheduler in schedulers if id(scheduler) not in parts and hasattr(scheduler, "state_dict")
        ]
        places = {id(optimizer): place for place, optimizer in enumerate(self._optimizers)}
        # Late ones are found in no set order.
        return sorted(
            outermost,
            key=lambda scheduler: (places.get(id(getattr(scheduler, "optimizer", None)), 0), type(scheduler).__name__),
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
