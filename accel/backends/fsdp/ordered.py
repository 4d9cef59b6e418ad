"""Adds the ranks' terms to each shard's gradient in rank order, in whatever order they come."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from accel.backends.base.gradients import copies
from accel.torch_private import foreach

Key = tuple[Tensor, int]  # a shard, and how often its window has been dropped
Sums = dict[Tensor, dict[int, Tensor | None]]  # by those two


class OrderedTerms:
    """Holds a term back until those of all lower ranks have come, or the turn ends without them.

    Processes that run the same layers send their terms together, so nothing waits.
    """

    def __init__(self, sums: Sums, count: int) -> None:
        self.has_repeat = False  # in this turn, a rank has sent two terms for one shard
        self._sums = sums
        self._waiting: list[dict[Key, Tensor]] = [{} for _ in range(count)]  # by rank
        self._next_rank: dict[Key, int] = {}

    def add(self, terms_by_rank: Sequence[Mapping[Key, Tensor]]) -> None:
        for rank, (terms, waiting) in enumerate(zip(terms_by_rank, self._waiting, strict=True)):
            self.has_repeat |= any(key in waiting or self._next_rank.get(key, 0) > rank for key in terms)
            waiting.update(terms)
            self._add_up(rank, [key for key in waiting if self._next_rank.get(key, 0) == rank])

    def end_turn(self) -> None:
        """Adds the terms that are still waiting."""
        for rank, waiting in enumerate(self._waiting):
            self._add_up(rank, list(waiting))
        self._next_rank, self.has_repeat = {}, False

    def _add_up(self, rank: int, keys: Sequence[Key]) -> None:
        terms = {key: self._waiting[rank].pop(key) for key in keys}
        sums = {(shard, drops): self._sums.setdefault(shard, {}).get(drops) for shard, drops in keys}
        if later := [key for key in keys if sums[key] is not None]:
            foreach.add_([sums[key] for key in later], [terms[key] for key in later])
        first = [key for key in keys if sums[key] is None]
        for (shard, drops), copy in zip(first, copies([terms[key] for key in first]), strict=True):
            self._sums[shard][drops] = copy
        self._next_rank |= dict.fromkeys(keys, rank + 1)
