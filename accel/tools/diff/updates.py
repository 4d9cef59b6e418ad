"""A record's updates, read one at a time, and two records' side by side."""

import base64
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
from numpy.typing import NDArray

from accel.run_settings import Settings
from accel.tools.record import file
from accel.tools.record.fingerprint import GRADIENTS, KINDS, WEIGHTS, MicroBatch
from accel.tools.record.sketch import SKETCH


@dataclass
class Update:
    """One line of a record, with the settings and parameters that were stated before it."""

    group: int
    number: int
    is_skipped: bool
    settings: Settings
    names: list[str]  # of the parameters, sorted, as are `sizes` and each of `sketches`
    sizes: NDArray[numpy.float64]
    micro_batches: list[MicroBatch]
    options: list[dict[str, float]]
    loss: float
    factor: float
    sketches: dict[str, NDArray[Any]]


def updates(path: Path) -> Iterator[Update]:
    settings: Settings | None = None
    parameters: dict[int, tuple[list[str], NDArray[Any], list[int]]] = {}
    for line_number, entry in enumerate(file.read(path), 2):
        try:
            if "settings" in entry:
                settings = dict(entry["settings"])
                float(settings["matmul_rounding"])
            elif "parameters" in entry:
                listed = [(str(name), float(size)) for name, size in entry["parameters"]]
                order = sorted(range(len(listed)), key=listed.__getitem__)
                sizes = numpy.array([listed[each][1] for each in order])
                parameters[entry["group"]] = [listed[each][0] for each in order], sizes, order
            else:
                yield _update(entry, settings, *parameters[entry["group"]])
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
            raise file.damaged(path, f"line {line_number} is not one that accel writes") from None


def _update(entry: Any, settings: Settings | None, names: list[str], sizes: NDArray[Any], order: list[int]) -> Update:
    sketches = {kind: numpy.frombuffer(base64.b64decode(entry[kind]), SKETCH) for kind in KINDS if kind in entry}
    if (
        settings is None
        or {GRADIENTS, WEIGHTS} - sketches.keys()
        or any(len(each) != len(names) for each in sketches.values())
    ):
        raise ValueError
    return Update(
        group=int(entry["group"]),
        number=int(entry["update"]),
        is_skipped=bool(entry["skipped"]),
        settings=settings,
        names=names,
        sizes=sizes,
        micro_batches=[MicroBatch(*map(_whole_number, each)) for each in entry["batches"]],
        options=[{key: _number(value) for key, value in each.items()} for each in entry["options"]],
        loss=_number(entry["loss"]),
        factor=_number(entry["factor"]),
        sketches={kind: each[order] for kind, each in sketches.items()},
    )


def _whole_number(value: Any) -> Any:
    return None if value is None else int(value)


def _number(value: Any) -> float:
    return math.nan if value is None else float(value)


class Pairs:
    """The updates that two records both have. Each update group's are matched by number, in the order of the files."""

    def __init__(self, first: Path, second: Path) -> None:
        self._streams = updates(first), updates(second)
        self.starts: tuple[dict[int, Update], ...] = {}, {}  # each group's first in each record
        self.ends: tuple[dict[int, int], ...] = {}, {}  # and the number of its latest

    def __iter__(self) -> Iterator[tuple[Update, Update]]:
        waiting: dict[int, tuple[deque[Update], deque[Update]]] = {}
        live = [0, 1]
        while live:
            # The record that is behind is read next, so that little has to wait in memory.
            side = min(live, key=lambda each: sum(len(queues[each]) for queues in waiting.values()))
            update = next(self._streams[side], None)
            if update is None:
                live.remove(side)
                continue
            self.starts[side].setdefault(update.group, update)
            self.ends[side][update.group] = update.number
            first, second = queues = waiting.setdefault(update.group, (deque(), deque()))
            if len(live) == 2 or queues[1 - side]:
                queues[side].append(update)
            while first and second:
                if first[0].number == second[0].number:
                    yield first.popleft(), second.popleft()
                else:
                    (first if first[0].number < second[0].number else second).popleft()
