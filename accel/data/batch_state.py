"""What the training step knows about the data."""

from dataclasses import dataclass
from typing import Any

from accel.config import Config
from accel.data.position import Cursors
from accel.errors import AccelError, ConfigError, warn


@dataclass
class Batch:
    data: Any
    samples: int
    stream_state: Any  # the stream's own state_dict after this turn, if it has one
    number: int  # in the epoch, counted over all processes
    is_last: bool = False  # no process has a batch after this turn
    is_filler: bool = False


class BatchState:
    """The driving loader's current batch, and the length of a window."""

    def __init__(self, config: Config, world_size: int) -> None:
        self._config = config
        self._world_size = world_size
        self._derived_steps: int | None = None
        self.driver: object = None
        self.batch: Batch | None = None
        self.is_trained_on = False  # whether that batch has had a backward
        self.cursors = Cursors()
        self.orders: dict[object, object] = {}  # by training loader; equal where processes deal the same batches
        self.forward_pending = False  # set by the model: a forward is waiting for its backward
        self._fetched_since_forward = False
        self._has_run_out = False

    @property
    def accumulation_steps(self) -> int:
        if self._config.global_batch_size is None:
            return self._config.accumulation_steps
        if self._derived_steps is None:
            raise ConfigError(
                "global_batch_size needs the training loader's batch size. "
                "Call set_up_loader(loader) before training, or set accumulation_steps instead."
            )
        return self._derived_steps

    def steps_for(self, batch_size: int | None) -> int:
        """A window's length under a driving loader with this batch size."""
        wanted, given_steps = self._config.global_batch_size, self._config.accumulation_steps
        if wanted is None:
            return given_steps
        if batch_size is None:
            raise ConfigError(
                "global_batch_size is set, but the training loader has no batch_size. "
                "Give it one, or set accumulation_steps instead."
            )
        per_turn = batch_size * self._world_size
        steps, remainder = divmod(wanted, per_turn)
        sums = f"batch size {batch_size} x {self._world_size} process(es) = {per_turn}"
        if remainder:
            nearest = max(1, round(wanted / per_turn)) * per_turn
            raise ConfigError(
                f"global_batch_size {wanted} is not a multiple of {sums}. Use {nearest}, or change one of those."
            )
        if given_steps not in (1, steps):
            raise ConfigError(
                f"global_batch_size {wanted} means accumulation_steps {steps} ({sums}), not {given_steps}. Keep one."
            )
        return steps

    def drive(self, driver: object, steps: int, batch: Batch | None = None) -> None:
        """With `batch`, the driver is handing that over. Without, it is new or starting a pass."""
        self.driver, self._derived_steps, self.batch, self._has_run_out = driver, steps, batch, False
        self.is_trained_on = False
        self._fetched_since_forward, self.forward_pending = self.forward_pending and batch is not None, False

    def run_out(self) -> None:
        self.batch, self._has_run_out = None, True
        self.forward_pending = self._fetched_since_forward = False

    def start_backward(self) -> None:
        self.is_trained_on = True
        stale = self._fetched_since_forward and not self.forward_pending
        self.forward_pending = self._fetched_since_forward = False
        if stale:
            raise AccelError(
                "backward_step() got a loss whose forward came before the loader's latest fetch, so the loader's "
                "weight and last-batch signal belong to another batch. Fetch after optimizer_step(), "
                "or pass drives=False to set_up_loader and weight= to backward_step (0 for a filler)."
            )
        if self._has_run_out:
            self._has_run_out = False
            warn(
                "backward_step() came after the training loader had run out, so this batch's size, and whether it is a "
                "filler, are unknown. In place of itertools.cycle(loader), loop over the loader again and again. "
                "If the script fetches ahead, stop that, or pass drives=False and weight=."
            )
