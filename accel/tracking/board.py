"""Rows as TensorBoard's events. What a restart takes out is kept beside them."""

import html
import io
import itertools
import json
import math
import os
import socket
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from accel.tracking.hyperparameters import flat
from accel.tracking.restarts import Entry, Restart, put_hyperparameters, without, write_whole
from accel.tracking.rows import Row, hyperparameters_in, is_number, plain
from accel.tracking.text import printable

_STARTED_AT = time.time()
_EVENTS_ENDING = ".accel"
_HYPERPARAMETERS = "hyperparameters.json"
# TensorBoard shows only the first that it reads, so they have a file that is read first and is written anew.
_HYPERPARAMETER_EVENTS = "events.out.tfevents.0.hyperparameters"


class TensorBoard:
    """Writes events itself, since torch's SummaryWriter does so from a thread, where a failure loses them."""

    def __init__(self, directory: Path) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        directory.mkdir(parents=True, exist_ok=True)
        # Files are read by name, which is by age. The dash puts this before a SummaryWriter's of the same second.
        age = f"{time.time():017.6f}".replace(".", ".-")
        name = f"events.out.tfevents.{age}.{socket.gethostname()}{_EVENTS_ENDING}"
        self._directory, self._writer = directory, RecordWriter(open(directory / name, "xb"))  # noqa: SIM115
        self._add_event(wall_time=time.time(), file_version="brain.Event:2")
        self._earlier_hyperparameters: Mapping[str, Any] = {}
        with suppress(FileNotFoundError, ValueError):
            self._earlier_hyperparameters = json.loads((directory / _HYPERPARAMETERS).read_bytes())

    def restart(self, restart: Restart) -> None:
        """Hides what is written anew. Unless that is this run's own, it goes on showing as the run `replaced-N`."""
        from tensorboard.compat.proto.event_pb2 import SessionLog

        found, scripts = self._read()
        wanted, replaced, is_own_run = restart.plan(found, _as_values)
        if replaced and not is_own_run:
            folders = (self._directory / f"replaced-{number}" for number in itertools.count(1))
            aside = TensorBoard(next(folder for folder in folders if not folder.exists()))
            aside._append(replaced)
            aside._put_hyperparameters(self._earlier_hyperparameters)
            aside.close()
            self._put_hyperparameters(restart.hyperparameters)
        known = set(wanted)  # a mere repeat at an early step is not worth writing all later ones again
        steps = [entry.step for entry in without(found, wanted) if entry.step >= restart.step or entry not in known]
        first = min(steps, default=math.inf)
        for _ in range(2 if steps else 0):  # TensorBoard takes a folder's first for the start, and not for a restart
            self._add_event(wall_time=time.time(), step=int(first), session_log=SessionLog(status=SessionLog.START))
        self._append(without(wanted + scripts, (entry for entry in found + scripts if entry.step < first)))

    def write(self, row: Row) -> None:
        if (hyperparameters := hyperparameters_in(row)) is None:
            self._append(_as_values(row))
        else:
            self._put_hyperparameters(hyperparameters)

    def close(self) -> None:
        self._writer.close()

    def _put_hyperparameters(self, values: Mapping[str, Any]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb
        from tensorboard.summary.writer.record_writer import RecordWriter

        put_hyperparameters(self._directory / _HYPERPARAMETERS, values)
        events = io.BytesIO()
        if values:  # as float64, which would round a long seed
            exact = {name: str(x) if isinstance(x, int) and abs(x) > 2**53 else x for name, x in flat(values).items()}
            RecordWriter(events).write(Event(wall_time=time.time(), summary=hparams_pb(exact)).SerializeToString())
        write_whole(self._directory / _HYPERPARAMETER_EVENTS, events.getvalue())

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
        paths = (path for path in self._directory.glob("*tfevents*") if path.name != _HYPERPARAMETER_EVENTS)
        for path in sorted(filter(Path.is_file, paths)):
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
    values = (_as_value(name, value) for name, value in plain(row).items() if name != "step")
    return [Entry(row["step"], value.SerializeToString(), time.time()) for value in values]


def _as_value(tag: str, value: Any) -> Any:
    from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary

    if is_number(value):
        return Summary.Value(tag=tag, simple_value=float(value))
    match value:
        case {"type": "image", "png": png, "width": width, "height": height}:
            return Summary.Value(tag=tag, image=Summary.Image(width=width, height=height, encoded_image_string=png))
        case {"type": "histogram", "counts": counts, "edges": edges}:
            counts, edges = [*map(float, counts)], [*map(float, edges)]
            bins = HistogramProto(min=edges[0], max=edges[-1], num=sum(counts), bucket_limit=edges[1:], bucket=counts)
            return Summary.Value(tag=tag, histo=bins)
        case {"type": "table", "columns": columns, "data": data}:
            rows = [[_in_tag("th", name) for name in columns], *([_in_tag("td", cell) for cell in row] for row in data)]
            return _as_text(tag, f"<table>{''.join('<tr>' + ''.join(row) + '</tr>' for row in rows)}</table>")
    return _as_text(tag, _in_tag("pre", value))


def _in_tag(element: str, text: object) -> str:
    """TensorBoard renders Markdown and HTML, but no Markdown inside a block of HTML."""
    return f"<{element}>{html.escape(printable(str(text)), quote=False)}</{element}>"


def _as_text(tag: str, markup: str) -> Any:
    from tensorboard.plugins.text.summary_v2 import text_pb

    return text_pb(tag, markup).value[0]


def _records(path: Path) -> Iterator[bytes]:
    """A TFRecord file's records: a length, the data, and a checksum after each. TensorBoard's reader checks those in
    Python, at a few megabytes a second."""
    with open(path, "rb") as file:
        left = os.fstat(file.fileno()).st_size
        while (left := left - 16 - (size := int.from_bytes(file.read(12)[:8], "little"))) >= 0:
            yield file.read(size + 4)[:size]
