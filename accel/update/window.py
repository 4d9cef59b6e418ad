"""The micro-batches that make one update, and what `optimizer_step` says about them."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel.data.batch_state import BatchState
from accel.data.position import Cursor, Position
from accel.devices.base import Device
from accel.tensors import Scalar


@dataclass(frozen=True)
class Step:
    """What `optimizer_step` did. `bool(step)` is `updated`, and `float(step)` is `grad_norm`, or NaN if that is None.

    Attributes:
        updated: Whether the weights changed.
        skipped: Whether the window closed with no update, for having no weight or an inf or NaN gradient.
        index: The number of updates applied so far.
        loss: The weighted mean over the window and all processes, or None while the window is open.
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
    FINISHED = auto()  # finish_gradients has made the gradients final, and the script may edit them


class Report(NamedTuple):
    """What one process tells the others about its window, as that closes."""

    weight: float | None  # None when it is on the device
    weighted_loss: float | None  # None when it is on the device
    micro_batches: int
    gradient_kinds: bytes  # from `Engine.finish_local`
    metadata: Any  # from `Engine.finish_local`
    learning_rates: tuple[float, ...]
    changed_buffers: list[str]
    orders: dict[object, object]  # each training loader's place and shuffle, which must be alike on all
    wants_to_stop: bool


@dataclass
class Totals:
    """A window over all processes. Its reduced gradients are final once they are multiplied by `factor`."""

    weight: Scalar
    loss: Scalar  # the weighted mean
    micro_batches: int
    factor: Scalar
    norm_before_edits: Scalar | None = None  # if the script has had the gradients


@dataclass
class Window:
    """This process's sums since the last update."""

    phase: Phase = Phase.EMPTY
    start: dict[Cursor, Position] = field(default_factory=dict)  # where the loaders were as it opened
    micro_batches: int = 0  # those that have ended
    weight: Scalar = 0.0
    weighted_loss: Scalar = 0.0
    passes: int = 0  # of backward, in the micro-batch that is running
    weight_of_passes: Scalar = 0.0
    totals: Totals | None = None  # once it is FINISHED

    def add(self, loss: Tensor, weight: Scalar, device: Device, batch_state: BatchState) -> None:
        """Counts one backward pass. At a weight of 0 its loss counts for nothing, even if it is NaN."""
        if self.phase is Phase.EMPTY:
            self.start = batch_state.cursors.positions(after=False)
        if isinstance(weight, Tensor):
            weighted_loss: Scalar = torch.where(weight > 0, device.scalar(loss.detach()) * device.scalar(weight), 0)
        else:
            weighted_loss = device.scalar(loss.detach()) * device.scalar(weight) if weight else 0.0
        self.phase, self.passes = Phase.IN_MICRO_BATCH, self.passes + 1
        self.weight_of_passes = self.weight_of_passes + weight
        self.weighted_loss = self.weighted_loss + weighted_loss

    def end_micro_batch(self) -> None:
        """Counts the running micro-batch once, with its passes' mean weight, so that their losses add up."""
        if self.phase is Phase.IN_MICRO_BATCH:
            self.weight = self.weight + self.weight_of_passes / self.passes
            self.phase, self.micro_batches = Phase.BETWEEN_MICRO_BATCHES, self.micro_batches + 1
            self.passes, self.weight_of_passes = 0, 0.0

    def finish(self, totals: Totals) -> Totals:
        """Notes that the gradients have been reduced before the window closes, and returns `totals`."""
        self.phase, self.totals = Phase.FINISHED, totals
        return totals
