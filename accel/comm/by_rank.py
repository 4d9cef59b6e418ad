"""What a poll of the processes returns, in a form that stays small however many of them say the same."""

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

T = TypeVar("T")
U = TypeVar("U")
H = TypeVar("H", bound=Hashable)


class Terms(NamedTuple):
    """The part of a message that differs between processes, and is reduced on its way."""

    sums: tuple[Any, ...] = ()  # added one by one
    flags: int = 0  # a bit is set if any process has set it
    least: Any = None  # the least that is not None

    def plus(self, other: "Terms") -> "Terms":
        least = other.least if self.least is None or (other.least is not None and other.least < self.least) else None
        sums = tuple(map(operator.add, self.sums, other.sums)) if self.sums and other.sums else self.sums or other.sums
        return Terms(sums, self.flags | other.flags, self.least if least is None else least)


NO_TERMS = Terms()


class ByRank(Generic[T]):
    """A value from every process, run-length encoded. Only iterating over it takes a step for each process.

    Attributes:
        values: Those that were sent, in the order of their first ranks. One stands for all that had the same bytes.
        runs: From rank 0 on, a place in `values`, and how many ranks in a row have sent it.
        terms: For each of `values`, the terms of those who sent it.
        for_main: On rank 0, what each process has sent to it alone, if any has.
    """

    __slots__ = "for_main", "runs", "terms", "values"

    def __init__(
        self, values: list[T], runs: list[tuple[int, int]], terms: list[Terms], for_main: Sequence[Any] = ()
    ) -> None:
        self.values, self.runs, self.terms, self.for_main = values, runs, terms, for_main

    @staticmethod
    def of_one(value: U, terms: Terms = NO_TERMS, for_main: Sequence[Any] = ()) -> "ByRank[U]":
        return ByRank([value], [(0, 1)], [terms], for_main)

    @staticmethod
    def of_each(values: Sequence[H], terms: Sequence[Terms]) -> "ByRank[H]":
        """From every rank's value and terms."""
        if values.count(values[0]) == len(values):
            return ByRank([values[0]], [(0, len(values))], [functools.reduce(Terms.plus, terms)])
        return joined(map(ByRank.of_one, values, terms))

    @property
    def total(self) -> Terms:
        """The terms of all processes."""
        return functools.reduce(Terms.plus, self.terms)

    def map(self, change: Callable[[T], U]) -> "ByRank[U]":
        return ByRank([*map(change, self.values)], self.runs, self.terms, self.for_main)

    def spans(self) -> Iterator[tuple[range, T]]:
        """Each run's ranks, with their value."""
        start = 0
        for place, count in self.runs:
            yield range(start, start := start + count), self.values[place]

    def ranks_where(self, holds: Callable[[T], object]) -> list[int]:
        return [rank for ranks, value in self.spans() if holds(value) for rank in ranks]

    def first_rank(self, value: T) -> int:
        return next(ranks.start for ranks, sent in self.spans() if sent == value)

    def __getitem__(self, rank: int) -> T:
        return next(value for ranks, value in self.spans() if rank in ranks)

    def __iter__(self) -> Iterator[T]:
        return itertools.chain.from_iterable(itertools.repeat(self.values[place], count) for place, count in self.runs)


def joined(parts: Iterable[ByRank[H]]) -> ByRank[H]:
    """The answers of consecutive stretches of ranks, as one. Their sums are added from left to right."""
    places: dict[H, int] = {}
    runs: list[tuple[int, int]] = []
    totals: list[Terms] = []
    for part in parts:
        new_places = []
        for value, terms in zip(part.values, part.terms, strict=True):
            new_places.append(place := places.setdefault(value, len(totals)))
            if place == len(totals):
                totals.append(terms)
            elif terms != NO_TERMS:
                totals[place] = totals[place].plus(terms)
        for old_place, count in part.runs:
            if runs and runs[-1][0] == new_places[old_place]:
                count += runs.pop()[1]
            runs.append((new_places[old_place], count))
    return ByRank([*places], runs, totals)
