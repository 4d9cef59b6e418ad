"""Metrics in files on this host."""

import dataclasses
import itertools
import json
import math
import os
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from accel.errors import AccelError
from accel.tensors import Scalar

# Turns what a script logs into a row of numbers.

Row = dict[str, float]  # with its "step"
_MOST_ITEMS = 1000  # of a list, each of which becomes a curve


def row_of(values: Mapping[str, object], step: int) -> dict[str, Scalar]:
    """A value named step that is not the row's own step gets the name logged_step."""
    row: dict[str, Scalar] = {"step": step}
    named = {name: value for name, value in values.items() if name != "step"}
    with suppress(TypeError):
        if (other := int(values.get("step"))) != step:  # type: ignore[call-overload]
            row["logged_step"] = other
    for name, value in _numbers_in(named, ""):
        if name in row:
            raise AccelError(f"log() got two values for '{name:.100}'. Give one another name.")
        row[name] = value
    return row


def _numbers_in(values: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Scalar]]:
    for name, value in ((f"{prefix}{name}", value) for name, value in values.items() if value is not None):
        axes = 1 if isinstance(value, list | tuple) else getattr(value, "ndim", 0)
        if isinstance(value, Mapping):
            yield from _numbers_in(value, f"{name}/")
        elif isinstance(value, Tensor) and value.numel() == 1:
            yield name, value.item() if value.is_cpu else value.detach().reshape(())
        elif axes == 1 and len(value) <= _MOST_ITEMS:
            yield from _numbers_in(dict(enumerate(value)), f"{name}/")
        elif not axes and hasattr(value, "__float__") and not isinstance(value, str):
            yield name, value if type(value) is int else float(value)
        else:
            raise AccelError(
                f"log() cannot write '{name:.100}', a {type(value).__name__}. It takes numbers, and dicts and lists of "
                f"up to {_MOST_ITEMS} of them. Give text, images and histograms to the tracker's own client."
            )


# What a file of metrics keeps when training starts, or goes on from an earlier point.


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


# The files that metrics go to. What a restart takes out of one is kept beside it.

_STARTED_AT = time.time()
_EVENTS_ENDING = ".accel"


class JsonLines:
    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path, self._file = path, open(path, "a+b")  # noqa: SIM115 (until close)
        if size := os.fstat(self._file.fileno()).st_size:
            self._file.seek(size - 1)
            if self._file.read(1) != b"\n":  # a kill, or a full disk, has cut it short
                self._append([Entry(math.inf, b"\n")])

    def restart(self, restart: Restart) -> None:
        """Moves what is written anew to NAME.replaced."""
        lines = self._path.read_bytes().splitlines(keepends=True) if self._path.is_file() else []
        found = [Entry(_step_of(line), line) for line in lines]
        wanted, replaced, _ = restart.plan(found, _as_line)
        if replaced:
            with open(self._path.with_name(f"{self._path.name}.replaced"), "ab") as aside:
                aside.writelines(entry.content for entry in replaced)
        same = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(found, wanted, strict=False)))
        if same < len(found):
            self._file.truncate(sum(map(len, lines[:same])))
        self._append(wanted[same:])

    def write(self, row: Row) -> None:
        self._append(_as_line(row))

    def close(self) -> None:
        self._file.close()

    def _append(self, entries: Iterable[Entry]) -> None:
        self._file.writelines(entry.content for entry in entries)
        self._file.flush()


def _as_line(row: Row) -> list[Entry]:
    finite = {name: value if math.isfinite(value) else None for name, value in row.items()}  # JSON has no NaN
    return [Entry(row["step"], f"{json.dumps(finite)}\n".encode())]


def _step_of(line: bytes) -> float:
    try:
        return float(json.loads(line).get("step", 0))
    except (ValueError, AttributeError, TypeError):
        return math.inf


class TensorBoard:
    """Writes events itself, since torch's SummaryWriter does so from a thread, where a failure loses them."""

    def __init__(self, directory: Path) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        directory.mkdir(parents=True, exist_ok=True)
        name = f"events.out.tfevents.{time.time():017.6f}.{socket.gethostname()}{_EVENTS_ENDING}"  # they sort by age
        self._directory, self._writer = directory, RecordWriter(open(directory / name, "xb"))  # noqa: SIM115
        self._add_event(wall_time=time.time(), file_version="brain.Event:2")

    def restart(self, restart: Restart) -> None:
        """Hides what is written anew. Unless that is this run's own, it goes on showing as the run `replaced-N`."""
        from tensorboard.compat.proto.event_pb2 import SessionLog

        found, scripts = self._read()
        wanted, replaced, is_own_run = restart.plan(found, _as_values)
        if replaced and not is_own_run:
            folders = (self._directory / f"replaced-{number}" for number in itertools.count(1))
            aside = TensorBoard(next(folder for folder in folders if not folder.exists()))
            aside._append(replaced)
            aside.close()
        known = set(wanted)  # a mere repeat at an early step is not worth writing all later ones again
        steps = [entry.step for entry in without(found, wanted) if entry.step >= restart.step or entry not in known]
        first = min(steps, default=math.inf)
        for _ in range(2 if steps else 0):  # TensorBoard takes a folder's first for the start, and not for a restart
            self._add_event(wall_time=time.time(), step=int(first), session_log=SessionLog(status=SessionLog.START))
        self._append(without(wanted + scripts, (entry for entry in found + scripts if entry.step < first)))

    def write(self, row: Row) -> None:
        self._append(_as_values(row))

    def close(self) -> None:
        self._writer.close()

    def _append(self, entries: Iterable[Entry]) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary

        for entry in entries:
            summary = Summary(value=[Summary.Value.FromString(entry.content)])
            self._add_event(wall_time=entry.time, step=int(entry.step), summary=summary)
        self._writer.flush()

    def _add_event(self, **fields: object) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._writer.write(Event(**fields).SerializeToString())

    def _read(self) -> tuple[list[Entry], list[Entry]]:
        """The values that TensorBoard shows, and apart from those, what this script has written by itself."""
        from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        found: list[Entry] = []
        scripts: list[Entry] = []
        for path in sorted(path for path in self._directory.glob("*tfevents*") if path.is_file()):
            with suppress(DecodeError):
                for event in map(Event.FromString, _records(path)):
                    if event.session_log.status == SessionLog.START:
                        found = [entry for entry in found if entry.step < event.step]
                    is_scripts = event.wall_time >= _STARTED_AT and path.suffix != _EVENTS_ENDING
                    entries = (
                        Entry(event.step, value.SerializeToString(), event.wall_time) for value in event.summary.value
                    )
                    (scripts if is_scripts else found).extend(entries)
        return found, scripts


def _as_values(row: Row) -> list[Entry]:
    from tensorboard.compat.proto.summary_pb2 import Summary

    values = (Summary.Value(tag=name, simple_value=float(row[name])) for name in row if name != "step")
    return [Entry(row["step"], value.SerializeToString(), time.time()) for value in values]


def _records(path: Path) -> Iterator[bytes]:
    """A TFRecord file's records: a length, the data, and a checksum after each. TensorBoard's reader checks those in
    Python, at a few megabytes a second."""
    with open(path, "rb") as file:
        left = os.fstat(file.fileno()).st_size
        while (left := left - 16 - (size := int.from_bytes(file.read(12)[:8], "little"))) >= 0:
            yield file.read(size + 4)[:size]
