"""The default x-axis of metrics."""

import itertools
from collections.abc import Callable, Sequence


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
