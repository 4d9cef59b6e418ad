"""What a file of metrics keeps when training starts, or goes on from an earlier point."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from accel.tracking.rows import Row


@dataclasses.dataclass(frozen=True, slots=True)
class Entry:
    """A row, or one of its values, as a file holds it."""

    step: float
    content: bytes
    time: float = dataclasses.field(default=0.0, compare=False)


class Plan(NamedTuple):
    wanted: list[Entry]
    replaced: list[Entry]
    is_own_run: bool  # the file leads to the checkpoint, so what is replaced came after that


class Restart(NamedTuple):
    """Where training goes on.

    Attributes:
        step: The first that is written anew, in a file that lacks the checkpoint's rows.
        saved: The checkpoint's last rows. They mark its place in a file, whatever the steps count.
        before_load: The rows that this script logged before it loaded, as it does at every start.
        after_load: Those that it has logged since.
    """

    step: int
    saved: Sequence[Row]
    before_load: Sequence[Row]
    after_load: Sequence[Row]

    def plan(self, found: Sequence[Entry], encode: Callable[[Row], list[Entry]]) -> Plan:
        saved, before, after = ([entry for row in rows for entry in encode(row)] for rows in self[1:])
        earlier = without(found, before + after)
        end = _end_of_last(saved, earlier)
        kept = [entry for entry in earlier if entry.step < self.step] + saved if end is None else earlier[:end]
        known = set(kept)
        wanted = [*kept, *(entry for entry in before if entry not in known), *after]
        return Plan(wanted, without(earlier, kept), is_own_run=end is not None)


def without(entries: Sequence[Entry], unwanted: Iterable[Entry]) -> list[Entry]:
    """Each of `unwanted` takes out the last entry that is equal to it."""
    counts, rest = Counter(unwanted), []
    for entry in reversed(entries):
        if counts[entry]:
            counts[entry] -= 1
        else:
            rest.append(entry)
    return rest[::-1]


def _end_of_last(part: list[Entry], whole: list[Entry]) -> int | None:
    ends = range(len(whole), len(part) - 1, -1) if part else ()
    return next((end for end in ends if whole[end - 1] == part[-1] and whole[end - len(part) : end] == part), None)
