"""What an update with an inf or NaN gradient does."""

from accel.config import Config
from accel.errors import AccelError
from accel.model.precision import LossScale

_ADVICE = "Look for a NaN in the data or the loss, lower the learning rate, or use bf16 in place of fp16."


class Skipping:
    def __init__(self, config: Config, loss_scale: LossScale) -> None:
        self._config, self._loss_scale = config, loss_scale
        self.in_a_row = 0

    @property
    def must_look(self) -> bool:
        """A dynamic loss scale finds its range by overflowing, so it has to look whatever the config says."""
        return self._config.on_nonfinite != "ignore" or self._loss_scale.is_dynamic

    def skips(self, update: int, *, finite: bool) -> bool:
        policy = "skip" if self._loss_scale.can_shrink else self._config.on_nonfinite
        self._loss_scale.update(finite)
        if finite or policy == "ignore":
            self.in_a_row = 0
            return False
        self.in_a_row += 1
        if policy == "raise":
            raise AccelError(f"Update {update} has an inf or NaN gradient (on_nonfinite: raise). {_ADVICE}")
        if self.in_a_row >= self._config.max_skipped_steps:
            raise AccelError(
                f"{self.in_a_row} updates in a row had inf or NaN gradients (max_skipped_steps). {_ADVICE}"
            )
        return True
