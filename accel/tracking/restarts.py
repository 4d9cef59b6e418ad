"""What a file of metrics keeps when training starts, or goes on from an earlier point."""

import dataclasses
import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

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
        hyperparameters: This script's, so far.
    """

    step: int
    saved: Sequence[Row]
    before_load: Sequence[Row]
    after_load: Sequence[Row]
    hyperparameters: Mapping[str, Any]

    def plan(self, found: Sequence[Entry], encode: Callable[[Row], list[Entry]]) -> Plan:
        parts = self.saved, self.before_load, self.after_load
        saved, before, after = ([entry for row in rows for entry in encode(row)] for rows in parts)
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


def put_hyperparameters(path: Path, values: Mapping[str, Any]) -> None:
    """Makes a JSON file hold these, or with none, removes it. Other values in it move to a line of NAME.replaced."""
    content = f"{json.dumps(values)}\n".encode() if values else b""
    earlier = path.read_bytes() if path.is_file() else b""
    if earlier == content:
        return
    if earlier:
        with open(path.with_name(f"{path.name}.replaced"), "ab") as aside:
            aside.write(earlier)
    write_whole(path, content)


def write_whole(path: Path, content: bytes) -> None:
    """So that a kill leaves no part of a file. With no content, there is no file."""
    if content:
        path.parent.mkdir(exist_ok=True)
        (draft := path.with_name(f".{os.getpid()}.draft")).write_bytes(content)
        draft.replace(path)
    else:
        path.unlink(missing_ok=True)
