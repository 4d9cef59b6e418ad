"""The files that metrics go to. What a restart takes out of one is kept beside it."""

import itertools
import json
import math
import os
import socket
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from accel.tracking.restart import Entry, Restart, without
from accel.tracking.rows import Row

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
