"""What each precision means, and fp16's loss scale."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from accel.config import Config
from accel.runtime import Runtime

_NEAREST_TO_OPT_LEVEL = {"O0": "fp32", "O1": "fp16", "O2": "fp16", "O3": "fp16-true"}


@dataclass(frozen=True)
class Precision:
    name: str
    device_type: str
    dtype: torch.dtype | None  # None for fp32, which leaves the model's own types alone
    casts_weights: bool

    @classmethod
    def choose(cls, runtime: Runtime) -> "Precision":
        config = runtime.config
        wanted: str = config.precision
        if config.opt_level and "precision" not in config.model_fields_set:
            wanted = _NEAREST_TO_OPT_LEVEL[config.opt_level]
        name = runtime.resolve_precision(wanted)
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(name[:4])
        return cls(name, runtime.device.type, dtype, name.endswith("-true"))

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.dtype is None else torch.autocast(self.device_type, self.dtype)

    def cast(self, model: nn.Module) -> None:
        if self.casts_weights:  # model.to(dtype) would make complex buffers real
            model.half() if self.dtype == torch.float16 else model.bfloat16()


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

    def update(self, finite: bool) -> None:
        if not self.is_dynamic:
            return
        self.good_updates = self.good_updates + 1 if finite else 0
        if not finite:
            self.value = self._bounded(self.value / 2)
        elif self.good_updates >= self._config.loss_scale_growth_interval:
            self.value, self.good_updates = self._bounded(self.value * 2), 0

    def _bounded(self, value: float) -> float:
        return min(max(value, self._config.min_loss_scale), self._config.max_loss_scale)
