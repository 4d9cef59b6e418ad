"""The micro-batches that make one update, and what `optimizer_step` says about them."""

from dataclasses import dataclass, field

from torch import Tensor

from accel.data.position import Cursor, Position
from accel.tensors import Scalar


@dataclass(frozen=True)
class Step:
    """What `optimizer_step` did. `loss` and `grad_norm` are None while the window is still open."""

    updated: bool
    skipped: bool
    index: int  # updates applied so far
    loss: Tensor | None = None  # the weighted mean over the window and all processes
    grad_norm: Tensor | None = None  # before clipping
    loss_scale: float = 1.0  # for the next window

    def __bool__(self) -> bool:
        return self.updated

    def __float__(self) -> float:
        return float("nan") if self.grad_norm is None else float(self.grad_norm)


@dataclass
class Window:
    """This process's sums since the last update."""

    start: dict[Cursor, Position] = field(default_factory=dict)  # where the loaders were as it opened
    micro_batches: int = 0  # those that have ended
    weight: Scalar = 0.0
    weighted_loss: Scalar = 0.0
    calls: int = 0  # to backward_step, in the micro-batch that is running
    _weight_of_calls: Scalar = 0.0

    @property
    def is_open(self) -> bool:
        return bool(self.micro_batches or self.calls)

    def add(self, weight: Scalar, weighted_loss: Scalar) -> None:
        self.calls += 1
        self._weight_of_calls = self._weight_of_calls + weight
        self.weighted_loss = self.weighted_loss + weighted_loss

    def end_micro_batch(self) -> None:
        """Several calls count once, with their mean weight, so that their losses add up."""
        if self.calls:
            self.weight = self.weight + self._weight_of_calls / self.calls
            self.micro_batches += 1
            self.calls, self._weight_of_calls = 0, 0.0
