"""Running figures that wait for no device and no other process until they are read."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from accel.accelerator import Accelerator
from accel.errors import AccelError
from accel.tensors import Scalar, read_scalars

_WARM_UP_UPDATES = 3


@dataclass
class Outputs:
    """What one `step` returned."""

    values: dict[str, Scalar]
    weight: Scalar
    states_weight: bool = False  # if not, `weight` is the samples, and `backward_step` may know better


class Means:
    """Weighted means by name, over all processes."""

    def __init__(self) -> None:
        self.shared: dict[str, list[float]] = {}  # (weighted sum, weight), the same on every process
        self._own: dict[str, tuple[Scalar, Scalar]] = {}

    def add(self, outputs: Outputs, *, finite_only: bool = False) -> None:
        """Adds one batch. `finite_only` is for training, where a NaN batch is skipped and must not spoil the mean."""
        for name, value in outputs.values.items():
            weight = outputs.weight
            if finite_only:
                weight = weight * (value.isfinite() if isinstance(value, Tensor) else math.isfinite(value))
            if isinstance(weight, Tensor):
                share: Scalar = torch.where(weight > 0, value * weight, 0)
            else:
                share = value * weight if weight else 0.0
            total, total_weight = self._own.get(name, (0.0, 0.0))
            self._own[name] = total + share, total_weight + weight

    def share(self, acc: Accelerator) -> None:
        """Moves every process's own sums into `shared`."""
        numbers = read_scalars([scalar for pair in self._own.values() for scalar in pair])
        for name, total, weight in acc.gather(list(zip(self._own, numbers[::2], numbers[1::2], strict=True))):
            sums = self.shared.setdefault(name, [0.0, 0.0])
            sums[:] = sums[0] + total, sums[1] + weight
        self._own = {}

    def take(self, acc: Accelerator) -> dict[str, float]:
        """Returns the means over all processes, and starts anew. Every process must call it."""
        self.share(acc)
        return self.take_shared()

    def take_shared(self) -> dict[str, float]:
        sums, self.shared = self.shared, {}
        return {name: total / weight if weight else math.nan for name, (total, weight) in sums.items()}


class Throughput:
    """This process's samples per second of training: not of the first updates, which warm up, nor of evaluation."""

    def __init__(self) -> None:
        self._updates = self._samples = 0
        self._seconds = 0.0
        self._since: float | None = None

    def count(self, samples: int, *, updated: bool) -> None:
        now = time.perf_counter()
        if self._since is not None and self._updates >= _WARM_UP_UPDATES:
            self._samples, self._seconds = self._samples + samples, self._seconds + now - self._since
        self._since, self._updates = now, self._updates + updated

    def restart_clock(self) -> None:
        """Leaves out the time since the last batch, which was not spent training."""
        self._since = time.perf_counter()

    def take(self) -> float | None:
        """Returns the rate, or None if nothing has been timed, and starts anew."""
        rate = self._samples / self._seconds if self._seconds else None
        self._samples, self._seconds = 0, 0.0
        return rate


class Best:
    """The best value so far of one metric in the history."""

    def __init__(self, metric: str, mode: str, min_delta: float = 0.0) -> None:
        if mode not in ("min", "max"):
            raise AccelError(f"mode={mode!r} is not known. Use 'min' or 'max'.")
        self.metric, self._sign, self._min_delta = metric, 1 if mode == "min" else -1, min_delta
        self.value = self._sign * math.inf

    def update(self, record: Mapping[str, Any]) -> bool:
        """Takes a row of the history into account, and returns whether it is the new best."""
        if self.metric not in record:
            raise AccelError(f"There is no metric '{self.metric}' to go by. Choose from {', '.join(record)}.")
        if not self._sign * (self.value - record[self.metric]) > self._min_delta:
            return False
        self.value = record[self.metric]
        return True
