"""What the training step knows about the data."""

from dataclasses import dataclass
from typing import Any

from accel.config import Config
from accel.errors import AccelError, ConfigError


@dataclass
class Batch:
    data: Any
    samples: int
    number: int  # in the epoch, counted over all processes
    is_last: bool = False  # no process has a batch after this turn
    is_filler: bool = False


class Feed:
    """The driving loader's current batch, and the length of a window."""

    def __init__(self, config: Config, world_size: int) -> None:
        self._config = config
        self._world_size = world_size
        self._derived_steps: int | None = None
        self.driver: object = None
        self.batch: Batch | None = None
        self.orders: dict[object, object] = {}  # by training loader; equal where processes deal the same batches
        self.forward_pending = False  # set by the model: a forward is waiting for its backward
        self._fetched_since_forward = False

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

    def drive(self, driver: object, batch_size: int | None) -> None:
        wanted, given_steps = self._config.global_batch_size, self._config.accumulation_steps
        if wanted is not None:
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
                    f"global_batch_size {wanted} means accumulation_steps {steps} ({sums}), not {given_steps}. "
                    "Keep one."
                )
            self._derived_steps = steps
        self.driver = driver

    def hand_over(self, driver: object, batch: Batch) -> None:
        self.driver, self.batch = driver, batch
        self._fetched_since_forward, self.forward_pending = self.forward_pending, False

    def rest(self) -> None:
        """Between two passes over the loader."""
        self.batch = None
        self.forward_pending = self._fetched_since_forward = False

    def start_backward(self) -> None:
        stale = self._fetched_since_forward and not self.forward_pending
        self.forward_pending = self._fetched_since_forward = False
        if stale:
            raise AccelError(
                "backward_step() got a loss whose forward came before the loader's latest fetch, so the loader's "
                "weight and last-batch signal belong to another batch. Fetch after optimizer_step(), "
                "or pass drives=False to set_up_loader."
            )
