"""What an inf or NaN gradient does: to fp16's loss scale, to the script's own, and to its update."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.amp import GradScaler

from accel import torch_private
from accel.config import Config
from accel.errors import AccelError
from accel.model.precision import Precision

_ADVICE = "Look for a NaN in the data or the loss, lower the learning rate, or use bf16 in place of fp16."


class LossScale:
    """Keeps fp16 gradients in range: halves on an overflow, and doubles after a run of updates without one."""

    def __init__(self, config: Config, precision: Precision) -> None:
        self._config = config
        needed = precision.dtype == torch.float16
        self.is_dynamic = needed and config.loss_scale == "dynamic"
        self.value = 1.0
        self.good_updates = 0
        if needed:
            self.value = self._bounded(2.0**16) if config.loss_scale == "dynamic" else config.loss_scale

    @property
    def can_shrink(self) -> bool:
        return self.is_dynamic and self.value > self._config.min_loss_scale

    def update(self, is_finite: bool) -> None:
        if not self.is_dynamic:
            return
        self.good_updates = self.good_updates + 1 if is_finite else 0
        if not is_finite:
            self.value = self._bounded(self.value / 2)
        elif self.good_updates >= self._config.loss_scale_growth_interval:
            self.value, self.good_updates = self._bounded(self.value * 2), 0

    def state_dict(self) -> dict[str, Any]:
        return {"value": self.value if self.is_dynamic else None, "good_updates": self.good_updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.is_dynamic and state["value"] is not None:
            self.value, self.good_updates = self._bounded(state["value"]), state["good_updates"]

    def as_grad_scaler(self) -> dict[str, Any]:
        """Its state in the format of torch's `GradScaler`."""
        interval = self._config.loss_scale_growth_interval
        rule = {"growth_factor": 2.0, "backoff_factor": 0.5, "growth_interval": interval}
        return {"scale": self.value, **rule, torch_private.GROWTH_TRACKER: self.good_updates}

    def load_grad_scaler(self, state: Mapping[str, Any]) -> None:
        value, count = state.get("scale"), state.get(torch_private.GROWTH_TRACKER, 0)
        if not (isinstance(value, int | float) and 0 < value < math.inf and isinstance(count, int)):
            raise AccelError("This is no loss scale's state. Pass what an enabled GradScaler's state_dict() has given.")
        self.load_state_dict({"value": float(value), "good_updates": count})

    def _bounded(self, value: float) -> float:
        return min(max(value, self._config.min_loss_scale), self._config.max_loss_scale)


class OverflowPolicy:
    """Applies `on_nonfinite` and `max_skipped_steps`, and keeps the loss scale informed."""

    def __init__(self, config: Config, loss_scale: LossScale) -> None:
        self._config, self._loss_scale = config, loss_scale
        # A dynamic loss scale finds its range by overflowing, so it needs the check whatever the config says.
        self.must_check = config.on_nonfinite != "ignore" or loss_scale.is_dynamic
        self.skipped_in_a_row = 0  # above 0 if the update last recorded is to be skipped

    def may_raise(self) -> bool:
        """Whether the next inf or NaN gradient may be an error."""
        return self._config.on_nonfinite == "raise" or self.skipped_in_a_row + 1 >= self._config.max_skipped_steps

    def record(self, update: int, *, is_finite: bool) -> None:
        """Counts one update's gradient as finite or not, and raises where the config makes that an error."""
        policy = "skip" if self._loss_scale.can_shrink else self._config.on_nonfinite
        self._loss_scale.update(is_finite)
        if is_finite or policy == "ignore":
            self.skipped_in_a_row = 0
            return
        self.skipped_in_a_row += 1
        if policy == "raise":
            raise AccelError(f"Update {update} has an inf or NaN gradient (on_nonfinite: raise). {_ADVICE}")
        if self.skipped_in_a_row >= self._config.max_skipped_steps:
            raise AccelError(
                f"{self.skipped_in_a_row} updates in a row had inf or NaN gradients (max_skipped_steps). {_ADVICE}"
            )

    def describe(self) -> str:
        """Why the update last recorded is skipped, for the log."""
        scale = f" (the loss scale is now {self._loss_scale.value:g})" if self._loss_scale.is_dynamic else ""
        return f"its gradient has an inf or NaN{scale}, and the schedule waits"

    def state_dict(self) -> dict[str, Any]:
        return {"skipped_in_a_row": self.skipped_in_a_row}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.skipped_in_a_row = state["skipped_in_a_row"]


class ScriptScalers:
    """The script's own GradScalers, in the order of their first use, so that a resume goes on with their scales."""

    def __init__(self) -> None:
        self._scalers: list[GradScaler] = []
        self._loaded: list[dict[str, Any]] = []  # for those that have yet to be used

    def note(self, scaler: GradScaler) -> None:
        if scaler not in self._scalers:
            self._scalers.append(scaler)
            if self._loaded:
                scaler.load_state_dict(self._loaded.pop(0))

    def state_dict(self) -> list[dict[str, Any]]:
        return [*(scaler.state_dict() for scaler in self._scalers), *self._loaded]

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        for scaler, state in zip(self._scalers, states, strict=False):
            scaler.load_state_dict(state)
        self._loaded = states[len(self._scalers) :]
