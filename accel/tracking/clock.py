"""The x-axis of metrics: the step that the script gives, or else the count of updates."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from accel.errors import AccelError


def step_of(argument: object, value: object) -> int | None:
    """The step that a call of `log` gives, as its argument or as its value named step, or else None."""
    steps = [_whole_number(step) for step in (argument, value) if step is not None]
    return next(iter(steps), None)


def _whole_number(step: Any) -> int:
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if (whole := int(step)) == step:
            return whole
    raise AccelError(
        f"log() got {step!r:.60} as the step. Give a whole number, or none, and log a part of an epoch as a value."
    )


class Clock:
    """Counts a run's updates. Optimizers that step side by side count once, and those that follow each other add up."""

    def __init__(self, count_updates: Callable[[], Sequence[int]]) -> None:
        self._count_updates = count_updates  # of each update group
        self._step = 0
        self._counts: Sequence[int] = ()

    def read(self) -> int:
        earlier, self._counts = self._counts, self._count_updates()
        pairs = itertools.zip_longest(self._counts, earlier, fillvalue=0)
        self._step += max((now - then for now, then in pairs), default=0)
        return self._step

    def set(self, step: int | None) -> None:
        """Goes on from a checkpoint's `step`, or with None, from the highest count of any update group."""
        self._counts = self._count_updates()
        self._step = max(self._counts, default=0) if step is None else step
