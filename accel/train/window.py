"""The micro-batches that make one update, and what `optimizer_step` says about them."""

import dataclasses
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from torch import Tensor

from accel.data.batch_state import BatchState
from accel.data.position import Cursor, Position
from accel.randomness import Seeding
from accel.tensors import Scalar
from accel.tools.record import Fingerprint, MicroBatch, Share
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


class Phase(Enum):
    """Where a window stands. Closing it, from any phase, starts a new, empty one."""

    EMPTY = auto()
    IN_MICRO_BATCH = auto()  # after a backward_step, and before its optimizer_step
    BETWEEN_MICRO_BATCHES = auto()
    FINISHED = auto()  # the gradients are reduced; after finish_gradients, the script may edit them
    DROPPED = auto()  # in a micro-batch, in which zero_grad or an exception has thrown the gradients so far away


class Counted(Enum):
    """What a loss's weight counts."""

    BY_SCRIPT = auto()  # whatever `weight=` does
    SAMPLES = auto()  # the batch's, for want of anything better
    LABELS = auto()  # those of a cross-entropy that has one for each sample
    TOKENS = auto()  # the targets of any other cross-entropy, or their classes' weights
    WITH_FIRST = auto()  # nothing: the loss adds to an earlier one of its micro-batch

    @property
    def bit(self) -> int:
        return 1 << self.value


class Report(NamedTuple):
    """What one process tells the others about its window, as that closes."""

    weight: float | None  # None when it is on the device
    weighted_loss: float | None  # None when it is on the device
    micro_batches: int
    reduction: str | None  # None if it has had no loss
    counted: int  # a bit for each `Counted` among its losses' weights
    drops: tuple[int, ...] | None  # None if the update is given up
    has_dropped_overflow: bool
    sizes: tuple[int, int]  # of all its parameters, and of the frozen ones
    gradient_kinds: bytes  # from `Engine.finish_local`
    metadata: Any  # from `Engine.finish_local`
    learning_rates: tuple[float, ...]
    buffers: tuple[int, int]  # from `Buffers.offer`, and the window's samples
    place: tuple[int, int] | None  # the driving loader's epoch and turn
    orders: dict[object, object]  # each training loader's shuffle, which must be alike on all
    seeding: Seeding | None  # a torch.manual_seed of the script's since the last update
    wants_to_stop: bool
    wants_check: bool  # of the replicas' weights
    by_batch: list[tuple[float | None, float | None]]  # with `bitwise`: the first two fields, for each batch
    shares: list[Share]  # of earlier updates, for the record


class LeftOut(NamedTuple):
    """How the script has left an update out."""

    dropped_by: list[int]  # the ranks that dropped gradients; none, if all its batches were skipped
    has_overflowed: bool  # in any of the gradients that were dropped


@dataclass
class Totals:
    """A window over all processes. Its reduced gradients are final once they are multiplied by `factor`."""

    weight: Scalar
    loss: Scalar  # the weighted mean, or the sum
    micro_batches: int
    factor: Scalar
    left_out: LeftOut | None
    needs_weight: bool  # if not, it is made at a weight of 0 too, as PyTorch does when all targets are ignored
    norm_before_edits: Scalar | None = None  # if the script has had the gradients


@dataclass
class Window:
    """This process's sums since the last update."""

    phase: Phase = Phase.EMPTY
    start: dict[Cursor, Position] = field(default_factory=dict)  # where the loaders were as it opened
    micro_batches: int = 0  # those that have ended
    turn: int | None = None  # the driving loader's, at the latest pass
    reduction: str | None = None  # of its losses
    unit: float | None = None  # the weight of a loss that goes into backward as it is
    are_gradients_exact: bool = True  # whether `.grad` holds what it would in one plain process
    counted: int = 0  # as in its report
    samples: int = 0  # of the passes that were not left out
    weight: Scalar = 0.0
    weighted_loss: Scalar = 0.0  # over the group's `expected_weight`, so that it is usually the mean as it is
    passes: int = 0  # of backward, in the micro-batch that is running
    weighed_passes: int = 0  # those that have a weight of their own
    weight_of_passes: Scalar = 0.0
    default_weight: Scalar | None = None  # of the current batch's first loss that the script gave none
    first_turn_weight: Scalar = 0.0  # the same for the micro-batch's first batch, if it has several
    loss_of_passes: Scalar = 0.0  # weighted
    is_on_filler: bool = False
    by_batch: list[tuple[Scalar, Scalar]] = field(default_factory=list)  # weights and weighted losses; no filler's
    totals: Totals | None = None  # once it is FINISHED
    recorded: list[MicroBatch] = field(default_factory=list)  # since any drop
    fingerprint: Fingerprint | None = None  # for the record, as it closes
    held: dict[int, HeldBatch] = field(default_factory=dict)  # by backward_joint, with their places in the window
    has_joined: bool = False  # the processes have met for the joint loss

    # The processes must have dropped the same passes, or the update is given up.
    passes_begun: int = 0  # also those that were skipped, raised or dropped
    drops: tuple[int, ...] = ()  # `passes_begun` at each drop
    is_given_up: bool = False  # a micro-batch has ended, or been skipped, with its gradients dropped
    has_dropped_overflow: bool = False  # the loss scale must hear of it, or would never shrink

    def begin_pass(self, batch_state: BatchState) -> None:
        """Notes that a backward pass, or a skip in its place, begins."""
        if self.phase is Phase.EMPTY:
            self.start = batch_state.cursors.positions(after=False)
        self.phase, self.turn, self.passes_begun = Phase.IN_MICRO_BATCH, batch_state.turn, self.passes_begun + 1
        self.is_on_filler = batch_state.batch is not None and batch_state.batch.is_filler

    def add(self, weighted_loss: Scalar, weight: Scalar, counted: Counted) -> None:
        """Counts one backward pass."""
        if counted is Counted.WITH_FIRST:
            self.passes += 1
        else:
            self.add_weight(weight)
        if counted is not Counted.BY_SCRIPT:
            self.default_weight = weight
        if counted not in (Counted.BY_SCRIPT, Counted.WITH_FIRST):
            self.first_turn_weight = weight
        self.counted |= 0 if self.is_on_filler else counted.bit
        self.loss_of_passes = _plus(self.loss_of_passes, weighted_loss)
        self.weighted_loss = _plus(self.weighted_loss, weighted_loss)

    def add_weight(self, weight: Scalar) -> None:
        """Counts one pass, without its loss."""
        self.passes, self.weighed_passes = self.passes + 1, self.weighed_passes + 1
        self.weight_of_passes = _plus(self.weight_of_passes, weight)

    def take_as_first_turn(self, weight: Scalar) -> None:
        """Gives the micro-batch a later turn's weight. That is 0 unless its earlier turns had none on any process."""
        self.first_turn_weight = _plus(weight, self.first_turn_weight)
        self.weight_of_passes = _plus(weight, self.weight_of_passes)

    def add_joint_loss(self, loss: Scalar) -> None:
        """Counts the one loss of a window of `backward_joint`, which belongs to no batch."""
        self.weighted_loss = loss
        self.by_batch.append((0.0, loss))

    def end_micro_batch(self) -> None:
        """Counts the running micro-batch once, with its passes' mean weight, so that their losses add up."""
        if self.phase in (Phase.IN_MICRO_BATCH, Phase.DROPPED):
            self.is_given_up |= self.phase is Phase.DROPPED
            weight = self.weight_of_passes / self.weighed_passes if self.weighed_passes > 1 else self.weight_of_passes
            self.weight = _plus(self.weight, weight)
            if not self.is_on_filler:
                self.by_batch.append((weight, self.loss_of_passes))
            self.phase, self.micro_batches = Phase.BETWEEN_MICRO_BATCHES, self.micro_batches + 1
            self.passes, self.weighed_passes, self.weight_of_passes, self.loss_of_passes = 0, 0, 0.0, 0.0
            self.default_weight, self.first_turn_weight = None, 0.0

    def finish(self, totals: Totals) -> Totals:
        """Notes that the gradients have been reduced, and returns `totals`."""
        self.phase, self.totals = Phase.FINISHED, totals
        return totals

    def dropped(self) -> "Window":
        """This window with nothing in it, at the same micro-batch."""
        if self.phase is Phase.FINISHED:  # the processes have just agreed, and start to count anew
            return Window(Phase.DROPPED, self.start, self.micro_batches - 1, self.turn)
        window = Window(Phase.DROPPED, self.start, self.micro_batches, self.turn, is_given_up=self.is_given_up)
        window.passes_begun, window.drops = self.passes_begun, (*self.drops, self.passes_begun)
        window.has_dropped_overflow, window.has_joined = self.has_dropped_overflow, self.has_joined
        return window

    def restarted(self) -> "Window":
        """An empty window in place of this dropped one, for a script that has gone on to another batch."""
        return dataclasses.replace(self, phase=Phase.EMPTY, micro_batches=0, has_joined=False)

    def is_on_same_batch(self, batch_state: BatchState) -> bool:
        """Whether the current batch is known to be that of the latest pass, which takes a driving loader."""
        return self.turn is not None and self.turn == batch_state.turn


def _plus(total: Scalar, term: Scalar) -> Scalar:
    """Adds with no launch where the total is still the number 0. The result may be `term` itself."""
    return total + term if isinstance(total, Tensor) or total else term
