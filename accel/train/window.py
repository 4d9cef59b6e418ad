"""The micro-batches that make one update, and what `optimizer_step` says about them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from accel.data.batch_state import BatchState, Mark
from accel.data.position import Cursor, Position
from accel.errors import AccelError, warn
from accel.tensors import Scalar
from accel.tools.record import Fingerprint
from accel.tools.record import MicroBatch as RecordedBatch
from accel.train.held import HeldBatch

JOINT = "joint"  # the reduction of a window of backward_joint, beside "mean" and "sum"


@dataclass(frozen=True)
class Step:
    """What `optimizer_step` did. `bool(step)` is `updated`, and `float(step)` is `grad_norm`, or NaN if that is None.

    Attributes:
        updated: Whether the weights changed.
        skipped: Whether the window closed with no update: it was dropped, or had no weight, or an inf or NaN gradient.
        index: The number of updates applied so far.
        loss: The weighted mean, or the sum, over the window and all processes, or None while the window is open.
        grad_norm: The gradient's norm before clipping, or None while the window is open.
        loss_scale: The loss scale for the next window.
    """

    updated: bool
    skipped: bool
    index: int
    loss: Tensor | None = None
    grad_norm: Tensor | None = None
    loss_scale: float = 1.0

    def __bool__(self) -> bool:
        return self.updated

    def __float__(self) -> float:
        return float("nan") if self.grad_norm is None else float(self.grad_norm)


@dataclass(frozen=True)
class WindowState:
    """Where an update group stands, as `acc.window` gives it.

    Attributes:
        is_last: Whether the micro-batch that is running, or is to come on the current batch, ends the window.
        awaits_step: Whether that micro-batch has had a backward, and no step yet.
        step: The `Step` of the latest window, from its end until the next backward.
    """

    is_last: bool
    awaits_step: bool
    step: Step | None


class Verdict:
    """Whether an update's gradient is finite and has weight, as an output of that update's graph.

    Until it is read, the host counts the update as applied. The first read passes both answers to `settle`. It sends
    nothing and runs no graph, so each process may read at another moment.
    """

    def __init__(self, is_finite: Tensor, has_weight: Tensor, settle: Callable[[bool, bool], None]) -> None:
        self._unread: tuple[Tensor, Callable[[bool, bool], None]] | None = torch.stack([is_finite, has_weight]), settle
        self._is_applied = False

    def read(self) -> bool:
        """Returns whether the update was applied. The first call waits for the device, which must have had a `sync`."""
        if self._unread is not None:
            answers, settle = self._unread
            is_finite, has_weight = answers.cpu().tolist()
            self._unread, self._is_applied = None, is_finite and has_weight
            settle(is_finite, has_weight)
        return self._is_applied

    def defer(self, step: Step) -> Step:
        """Takes a `Step` that counts this update as applied, and returns one that reads the verdict when it is used."""
        deferred = object.__new__(_DeferredStep)
        object.__setattr__(deferred, "__dict__", vars(step) | {"verdict": self})
        return deferred


class _DeferredStep(Step):
    """Turns into a plain `Step` at the first use that depends on the verdict, such as `bool`, `==` or a pickle."""

    def __getattribute__(self, name: str) -> Any:
        if name not in ("loss", "grad_norm", "loss_scale"):
            fields = object.__getattribute__(self, "__dict__")
            if not fields["verdict"].read():
                fields.update(updated=False, skipped=fields["updated"], index=fields["index"] - 1)
            del fields["verdict"]
            object.__setattr__(self, "__class__", Step)
        return object.__getattribute__(self, name)


class Phase(Enum):
    """Where a window stands. Closing it, from any phase, starts a new, empty one."""

    EMPTY = auto()
    IN_MICRO_BATCH = auto()  # after a backward pass, and before its step. The sums so far are hidden
    BETWEEN_MICRO_BATCHES = auto()
    FINAL = auto()  # after a pass of its last micro-batch: `.grad` is the script's to read or edit
    DROPPED = auto()  # in a micro-batch, in which zero_grad or an exception has thrown the gradients so far away


_RUNNING = (Phase.IN_MICRO_BATCH, Phase.DROPPED)  # a micro-batch has begun, and is not in the window's sums yet


class Counted(IntEnum):
    """What a loss's weight counts. Each is a bit, so that a number can stand for several."""

    BY_SCRIPT = 1  # whatever `weight=` does
    SAMPLES = 2  # the batch's, for want of anything better
    LABELS = 4  # those of a cross-entropy that has one for each sample
    TOKENS = 8  # the targets of any other cross-entropy, or their classes' weights
    WITH_FIRST = 16  # nothing: the loss adds to an earlier one of its micro-batch


class Tally(NamedTuple):
    """The sums of a window: one process's, or those of all."""

    weight: Scalar
    weighted_loss: Scalar
    micro_batches: int


class Scaling(NamedTuple):
    """What a window's losses are multiplied by. All processes have the same."""

    gain: float  # for each unit of a loss's weight, as it goes into backward
    expected_weight: float  # of the whole update, if all its batches are typical
    has_loss_scale: bool = False  # accel's own, which is part of the gain


@dataclass(slots=True)
class Totals:
    """A window over all processes."""

    weight: Scalar
    loss: Scalar  # the weighted mean, or the sum
    micro_batches: int
    factor: Scalar  # which has made the summed gradients final
    has_loss_scale: bool
    dropped_by: list[int] | None  # if the script has left it out: the ranks that dropped it, or none if all skipped
    needs_weight: bool  # if not, it is made at a weight of 0 too, as PyTorch does when all targets are ignored

    @classmethod
    def of_dropped(cls, rank: int) -> Self:
        return cls(0.0, math.nan, 0, 1.0, has_loss_scale=False, dropped_by=[rank], needs_weight=True)


@dataclass(slots=True)
class MicroBatch:
    """The backward passes of the micro-batch that is running. Their losses add up, and it has their mean weight."""

    passes: int = 0
    weighed_passes: int = 0  # those that have a weight of their own
    summed_weight: Scalar = 0.0
    weighted_loss: Scalar = 0.0
    default_weight: Scalar | None = None  # of the current batch's first loss that the script gave none
    first_turn_weight: Scalar = 0.0  # the same for its first batch, if the script accumulates several by itself
    is_on_filler: bool = False

    @property
    def weight(self) -> Scalar:
        return self.summed_weight / self.weighed_passes if self.weighed_passes > 1 else self.summed_weight

    def add_weight(self, weight: Scalar) -> None:
        """Counts one pass, without its loss."""
        self.passes, self.weighed_passes = self.passes + 1, self.weighed_passes + 1
        self.summed_weight = plus(self.summed_weight, weight)

    def take_as_first_turn(self, weight: Scalar) -> None:
        """Gives it a later turn's weight. That is 0 unless its earlier turns had none on any process."""
        self.first_turn_weight = plus(weight, self.first_turn_weight)
        self.summed_weight = plus(weight, self.summed_weight)


@dataclass(slots=True)
class Window:
    """This process's sums since the last update."""

    phase: Phase = Phase.EMPTY
    start: dict[Cursor, Position] = field(default_factory=dict)  # where the loaders were as it opened
    mark: Mark | None = None  # the rest of the run then
    micro_batches: int = 0  # those that have ended
    turn: int | None = None  # the driving loader's, at the latest pass
    running: MicroBatch = field(default_factory=MicroBatch)
    reduction: str | None = None  # of its losses
    scaling: Scaling | None = None
    counted: int = 0  # a bit for each `Counted` among its losses' weights
    samples: int = 0  # of the passes that were not left out
    weight: Scalar = 0.0  # of the micro-batches that have ended
    weighted_loss: Scalar = 0.0  # of all passes, over the expected weight, so that it is usually the mean as it is
    by_batch: list[tuple[Scalar, Scalar]] = field(default_factory=list)  # weights and weighted losses; no filler's

    # Once its gradients are final.
    totals: Totals | None = None  # until the next pass, also if the script has dropped them
    reductions: int = 0  # how often they have been made final on the current batch
    final_norms: list[Scalar] = field(default_factory=list)  # each time, if there is a loss scale
    is_asked_for: bool = False  # by finish_gradients()

    # What the script has done beside the usual calls.
    cleared: set[Tensor] = field(default_factory=set)  # by a zero_grad that has not dropped the window
    has_missed_step: bool = False  # it has gone on to another batch, where accel is to count the batches
    has_missed_drop: bool = False  # one of those had a zero_grad
    has_deferred_hooks: bool = False
    has_own_scaler: bool = False  # its gradients have the scale of the script's GradScaler
    is_unsent: bool = False  # its latest pass was under no_sync()
    ended_by: set[Any] = field(default_factory=set)  # the optimizers whose steps have ended its micro-batches
    most_passes: int = 0  # in any of those
    weight_norm: Scalar | None = None  # as the gradients became final, if a further pass is to be expected
    is_left_out_by_scaler: bool = False  # which is how a GradScaler finds its range, and no loss to tell of
    is_by_product: bool = False  # of a loss on which another group has been stepped
    shared_with: Sequence[Any] = ()  # the other groups that its latest pass has reached
    others_at_opening: dict[Any, int] = field(default_factory=dict)  # by group, its updates

    recorded: list[RecordedBatch] = field(default_factory=list)  # since any drop
    fingerprint: Fingerprint | None = None  # for the record, as it closes
    held: dict[int, HeldBatch] = field(default_factory=dict)  # by backward_joint, with their places in the window
    has_joined: bool = False  # the processes have met for the joint loss

    # The processes must have dropped the same passes, or the update is given up.
    passes_begun: int = 0  # also those that were skipped, raised or dropped
    drops: tuple[int, ...] = ()  # `passes_begun` at each drop
    is_given_up: bool = False  # a micro-batch has ended, or been skipped, with its gradients dropped

    def begin_pass(self, batch_state: BatchState) -> None:
        """Notes that a backward pass, or a skip in its place, begins."""
        if self.phase is Phase.EMPTY and not self.start:
            self.start, self.mark = batch_state.cursors.positions(after=False), batch_state.mark
        if self.turn != batch_state.turn:
            self.turn, self.reductions = batch_state.turn, 0
        self.phase, self.passes_begun, self.is_by_product = Phase.IN_MICRO_BATCH, self.passes_begun + 1, False
        self.running.is_on_filler = batch_state.batch is not None and batch_state.batch.is_filler

    def add(self, weighted_loss: Scalar, weight: Scalar, counted: Counted) -> None:
        """Counts one backward pass."""
        running = self.running
        if counted is Counted.WITH_FIRST:
            running.passes += 1
        else:
            running.add_weight(weight)
        if counted is not Counted.BY_SCRIPT:
            running.default_weight = weight
        if counted not in (Counted.BY_SCRIPT, Counted.WITH_FIRST):
            running.first_turn_weight = weight
        self.counted |= 0 if running.is_on_filler else counted
        running.weighted_loss = plus(running.weighted_loss, weighted_loss)
        self.weighted_loss = plus(self.weighted_loss, weighted_loss)

    def add_joint_loss(self, loss: Scalar) -> None:
        """Counts the one loss of a window of `backward_joint`, which belongs to no batch."""
        self.weighted_loss = loss
        self.by_batch.append((0.0, loss))

    def tally(self) -> Tally:
        """Its sums, as they would be if the running micro-batch ended now."""
        if self.phase not in _RUNNING:
            return Tally(self.weight, self.weighted_loss, self.micro_batches)
        return Tally(plus(self.weight, self.running.weight), self.weighted_loss, self.micro_batches + 1)

    def by_batch_so_far(self) -> list[tuple[Scalar, Scalar]]:
        """The same for `by_batch`."""
        if self.phase not in _RUNNING or self.running.is_on_filler:
            return self.by_batch
        return [*self.by_batch, (self.running.weight, self.running.weighted_loss)]

    def drops_to_agree_on(self) -> tuple[int, ...] | None:
        """Its `drops`, which must be the same on all processes, or None if the update is given up."""
        return None if self.is_given_up or self.phase is Phase.DROPPED else self.drops

    def end_micro_batch(self) -> None:
        self.is_given_up |= self.phase is Phase.DROPPED
        self.most_passes = max(self.most_passes, self.running.passes)
        self.by_batch = self.by_batch_so_far()
        self.weight, _, self.micro_batches = self.tally()
        self.phase, self.running = Phase.BETWEEN_MICRO_BATCHES, MicroBatch()

    def dropped(self) -> "Window":
        """This window with nothing in it, at the same micro-batch."""
        window = Window(Phase.DROPPED, self.start, self.mark, self.micro_batches, self.turn, totals=self.totals)
        window.final_norms, window.has_missed_step = self.final_norms, self.has_missed_step
        if self.phase is Phase.FINAL:  # the processes have just agreed, and start to count anew
            window.drops = (0,)
        else:
            window.passes_begun, window.drops = self.passes_begun, (*self.drops, self.passes_begun)
            window.is_given_up, window.has_joined = self.is_given_up, self.has_joined
        return window

    def restarted(self, mark: Mark | None) -> "Window":
        """An empty window in place of this dropped one, for a script that has gone on to another batch."""
        window = Window(passes_begun=self.passes_begun, drops=self.drops)
        if mark is not None and mark is self.mark:  # dropped after the fetch, so a save has no later place to go to
            window.start, window.mark = self.start, mark
        return window

    def is_on_same_batch(self, batch_state: BatchState) -> bool:
        """Whether the current batch is known to be that of the latest pass, which takes a driving loader."""
        return self.turn is not None and self.turn == batch_state.turn


def plus(total: Scalar, term: Scalar) -> Scalar:
    """Adds with no launch where the total is still the number 0. The result may be `term` itself."""
    return total + term if isinstance(total, Tensor) or total else term


def times(value: Scalar, factor: Scalar) -> Scalar:
    """Multiplies with no launch where the factor is the number 1."""
    return value * factor if isinstance(factor, Tensor) or factor != 1 else value


def snapped(factor: float) -> float:
    """1 where only rounding keeps a factor from it, which saves a pass over the gradients."""
    return 1.0 if abs(factor - 1) < 1e-14 else factor


def divide(number: float, divisor: Scalar) -> Scalar:
    """0 where the divisor is."""
    if isinstance(divisor, Tensor):
        return times(torch.where(divisor > 0, divisor.reciprocal(), 0), number)
    return number / divisor if divisor else 0.0


class WindowEnd:
    """A window ends when it is full, or with the last micro-batch that is made of the driving loader's last batch.

    A script may make several of one batch, as PPO does. The last batch is taken to serve for as many as the one
    before it, and where that proves wrong, there is a warning.
    """

    def __init__(self, batch_state: BatchState) -> None:
        self._batch_state = batch_state
        self._turn: int | None = None  # of the latest micro-batch
        self._uses = 0  # the micro-batches that have been made of that turn's batch
        self._earlier_uses = 1  # and of the batch before it
        self._has_closed_early = False  # that turn's batch has ended a window that was not full

    def is_next(self, micro_batches_done: int) -> bool:
        """Whether the current micro-batch ends its window."""
        return micro_batches_done + 1 >= self._batch_state.accumulation_steps or self._ends_the_pass()

    def is_batch_new(self) -> bool:
        """Whether the driving loader has handed over a batch since the latest micro-batch ended."""
        return self._batch_state.turn not in (None, self._turn)

    def has_ended_on_batch(self) -> bool:
        return self._batch_state.turn is not None and self._batch_state.turn == self._turn

    def has_missed_batch(self) -> bool:
        """Whether a micro-batch has ended on the batch before the current one, and none on this."""
        return self._turn is not None and self._batch_state.turn == self._turn + 1

    def count_micro_batch(self, number: int) -> None:
        """Notes that the current micro-batch ends. `number` is its place in the window, from 1."""
        batch_state, ends_the_pass = self._batch_state, self._ends_the_pass()
        if batch_state.turn != self._turn:
            self._earlier_uses = self._uses or self._earlier_uses
            self._turn, self._uses, self._has_closed_early = batch_state.turn, 0, False
        elif self._uses and batch_state.accumulation_steps > 1 and batch_state.update_size_key != "accumulation_steps":
            raise AccelError(
                f"One batch has served for two micro-batches, so {batch_state.update_size_key} would count it twice, "
                "and the run would depend on the process count. Raise the loader's batch size until an update needs no "
                "accumulation. For inner epochs, as in PPO, the loader can repeat each update's batches instead."
            )
        elif self._has_closed_early:
            warn(
                "The loader's last batch has ended a window early, and is now trained on again, more often than the "
                "batch before it was. Pass drives=False to set_up_loader, and call acc.flush() after the loop."
            )
        self._uses += batch_state.batch is not None
        is_short = number < batch_state.accumulation_steps
        self._has_closed_early = is_short and ends_the_pass
        is_on_last_batch = batch_state.batch is not None and batch_state.batch.is_last
        batch_state.note_reuse(self, is_expected=is_short and is_on_last_batch and self._uses < self._earlier_uses)

    def note_flush(self) -> None:
        self._batch_state.note_reuse(self, is_expected=False)

    def state_dict(self) -> dict[str, Any]:
        uses = self._uses or self._earlier_uses
        return {} if uses == 1 else {"uses_of_a_batch": uses}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._turn, self._uses, self._earlier_uses = self._batch_state.turn, 0, state.get("uses_of_a_batch", 1)
        self._has_closed_early = False

    def _ends_the_pass(self) -> bool:
        batch = self._batch_state.batch
        if batch is None or not batch.is_last:
            return False
        if self._batch_state.turn != self._turn:
            return (self._uses or self._earlier_uses) == 1
        return self._uses + 1 == self._earlier_uses
