"""The `record` key: each update's fingerprint, and its way from all processes into one file."""

import base64
import itertools
import json
import math
import os
import pickle
import re
import zlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy
import torch
from torch import Tensor

from accel import torch_private
from accel.backends.base.device import LocalRuntime
from accel.backends.base.engine import Rows
from accel.backends.base.gradients import elements
from accel.comm.communicator import Communicator
from accel.comm.process_group import CLOSING_SECONDS
from accel.config.messages import hide_in_urls
from accel.config.values import is_url
from accel.errors import AccelError, ConfigError, is_failing, warn
from accel.run_settings import RunSettings
from accel.tensors import PendingRead, Scalar, pack_scalars, unpack_scalars
from accel.tools import sketch
from accel.tools.sketch import Piece, Sketcher, Span

# One update's fingerprint: each process's share of it, and the line that rank 0 makes of those.

GRADIENTS, WEIGHTS, INITIAL_WEIGHTS = KINDS = "gradients", "weights", "initial_weights"


class MicroBatch(NamedTuple):
    """Checksums of a micro-batch's data, and of the generators as it ends. None is for what is not known."""

    epoch: int | None  # None with no driving loader
    number: int  # in the epoch, or else in the update
    samples: int | None
    data: int | None
    torch_draws: int
    device_draws: int | None
    python_draws: int | None  # NumPy's too


class Share(NamedTuple):
    """What one process adds to an update's line."""

    serial: int
    micro_batches: list[MicroBatch]
    sums: bytes


@dataclass
class Fingerprint:
    """An update, as one process has measured it."""

    serial: int  # counts the windows of all update groups
    group: int
    update: int
    parameters: list[tuple[str, int]]  # each one's name and size
    settings: dict[str, Any]
    micro_batches: list[MicroBatch]
    loss: Scalar
    factor: Scalar  # what makes the gradients, as they were measured, final
    options: list[dict[str, Scalar]]  # of each parameter group
    is_skipped: bool = False
    kinds: list[str] = field(default_factory=list)  # of the tensors that were measured
    _held: list[Piece] = field(default_factory=list)
    _columns: list[Tensor] = field(default_factory=list)
    _spans: list[Span] = field(default_factory=list)
    _reads: list[PendingRead | None] = field(default_factory=list)

    def measure(
        self,
        kind: str,
        rows: Mapping[Tensor, Rows],
        parameters: Sequence[Tensor],
        runtime: LocalRuntime,
        sketcher: Sketcher,
    ) -> None:
        """Takes this process's `rows` of each of the `parameters`, before anything overwrites them."""
        first_number, pieces = len(self.kinds) * len(parameters), []
        self.kinds.append(kind)
        with torch_private.without_torch_function():
            for number, parameter in enumerate(parameters, first_number):
                if (own := rows.get(parameter)) is not None and own.values.numel():
                    values = elements(own.values.to_dense() if own.values.is_sparse else own.values.detach())
                    size = parameter.numel() * (2 if parameter.is_complex() else 1)
                    start = own.first * (size // len(parameter)) if own.first else 0
                    pieces.append(Piece(number, values, start, size))
        if runtime.accel_compiles_every_step:  # the processes count different tensors, and must all run the same graph
            self._held += [piece._replace(values=piece.values.clone()) for piece in pieces]
        else:  # offloaded shards are on the host already, and the few whole tensors join them
            self._reduce([piece._replace(values=piece.values.to(sketcher.device)) for piece in pieces], sketcher)

    def start_read(self, runtime: LocalRuntime, sketcher: Sketcher) -> None:
        """Sends the measures on their way to the host, once the update has had its `sync`."""
        self._reduce([piece._replace(values=piece.values.cpu()) for piece in self._held], sketcher)
        results = [torch.cat(self._columns, 1) if self._columns else None, pack_scalars(self._scalars())]
        self._reads = [None if result is None else runtime.accel_start_read(result) for result in results]
        self._held, self._columns = [], []

    def is_ready(self) -> bool:
        return all(read is None or read.is_ready() for read in self._reads)

    def take_share(self) -> Share:
        """This process's part of the line. Unless it `is_ready`, this waits for the device."""
        columns, packed = (None if read is None else read.result() for read in self._reads)
        numbers = iter(unpack_scalars(self._scalars(), packed))
        self.loss, self.factor = next(numbers), next(numbers)
        self.options = [{key: next(numbers) for key in options} for options in self.options]
        self._reads = []
        sums = b"" if columns is None else sketch.sum_blocks(columns.numpy(), tuple(self._spans))
        return Share(self.serial, self.micro_batches, sums)

    def line(self, shares: Sequence[Share]) -> dict[str, Any]:
        """The record's entry, from every process's share."""
        micro_batches = [batch for share in shares for batch in share.micro_batches]
        line = {
            "group": self.group,
            "update": self.update,
            "skipped": self.is_skipped,
            "batches": sorted(micro_batches, key=lambda batch: (batch.epoch or 0, batch.number)),
            "options": [{key: _finite(value) for key, value in options.items()} for options in self.options],
            "loss": _finite(self.loss),
            "factor": _finite(self.factor),
        }
        factors = [float(self.factor) if kind == GRADIENTS else 1.0 for kind in self.kinds for _ in self.parameters]
        sketches = sketch.combine([share.sums for share in shares], factors)
        for kind, of_kind in zip(self.kinds, numpy.split(sketches, len(self.kinds)), strict=True):
            if kind == GRADIENTS:  # the sign bits, which a sum of zeros has by chance
                of_kind["bits"] &= 2**31 - 1
            line[kind] = base64.b64encode(of_kind.tobytes()).decode()
        return line

    def _reduce(self, pieces: Sequence[Piece], sketcher: Sketcher) -> None:
        if pieces:
            columns, spans = sketcher.reduce(pieces)
            self._columns += columns
            self._spans += spans

    def _scalars(self) -> list[Scalar]:
        return [self.loss, self.factor, *(value for options in self.options for value in options.values())]


def _finite(value: Scalar) -> float | None:
    return float(value) if math.isfinite(value) else None


# A record on disk: lines of JSON, each ending in a checksum that also covers all the lines before it.

FORMAT, VERSION = "accel-record", 1
MAX_LINE_BYTES = 2**26
MAX_WAITING_BYTES = 2**28  # a record is not worth more of the run's memory
_START = f'{{"format":"{FORMAT}",'.encode()
_HEADER = _START + b'"version":%d' % VERSION
_STATEMENT = re.compile(rb'{"(format|settings|group":\d+,"parameters)"')
_ENDING = re.compile(rb',"crc32":(\d{1,10})}\n\Z')

Mark = tuple[int, int]  # a place after a whole line: the bytes up to it, and that line's checksum


class Writer:
    """Appends to a record. Nothing that is there changes until the first line, so a run that only evaluates is safe.

    A failure is not worth the run. Lines that cannot be written wait, and go with the next that can.
    """

    def __init__(self, given: str) -> None:
        if is_url(given):
            raise ConfigError(f"record: {hide_in_urls(given)} is a URL. Name a file on a local or mounted file system.")
        self.path = path = Path(os.path.expanduser(given)).absolute()
        self.mark: Mark | None = None  # where the next line goes, or None for a new record
        self._file: BinaryIO | None = None
        self._waiting: deque[bytes] = deque()  # lines without their endings, which depend on their place
        self._waiting_bytes = 0
        self._statements: dict[object, bytes] = {}  # the settings and parameters, as the file last gave them
        self._own_from: int | None = None  # the place from which this run has written the file
        self._is_failing = False
        try:
            if path.exists() and not (path.is_file() and _may_be_a_record(path)):
                raise ConfigError(f"record: {path} exists and is not a record, so it is left alone. Name another file.")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.open("ab").close()
        except (OSError, ValueError) as error:
            raise ConfigError(f"record: cannot write {path}: {_reason(error)}. Name another file.") from None

    def write(self, statements: Mapping[object, dict[str, Any]], update: dict[str, Any]) -> None:
        """Appends an update's line, after those of the `statements` that have changed."""
        for subject, body in ((subject, _body(entry)) for subject, entry in statements.items()):
            if self._statements.get(subject) != body:
                self._statements[subject] = body
                self._queue(body)
        if self._waiting_bytes < MAX_WAITING_BYTES:
            self._queue(_body(update))
        self._write_waiting()

    def sync(self) -> Mark | None:
        """Waits until the lines are on the disk, as the checkpoint that refers to them will be. Returns their end."""
        self._write_waiting()
        if self._file is not None:
            with self._surviving_failure():
                os.fsync(self._file.fileno())
        return None if self._waiting else self.mark

    def rewind(self, mark: Mark | None) -> None:
        """Lets the next line follow `mark`, in place of those that do now. Without it, a new record starts."""
        self.close()
        self.mark = mark

    def close(self) -> None:
        self._write_waiting()
        file, is_cut, self._file = self._file, bool(self._waiting), None
        self._waiting.clear()
        self._statements.clear()
        self._waiting_bytes = 0
        if file is not None:
            with self._surviving_failure():
                file.close()
        if is_cut:
            warn(f"The record {self.path} lacks its last updates, which could not be written.")

    def _queue(self, body: bytes) -> None:
        self._waiting.append(body)
        self._waiting_bytes += len(body)

    def _write_waiting(self) -> None:
        with self._surviving_failure():
            while self._waiting:
                self._append(self._usable_file(), self._waiting[0])
                self._waiting_bytes -= len(self._waiting.popleft())
                self._is_failing = False

    def _usable_file(self) -> BinaryIO:
        self._file = self._file or self._open()
        if os.fstat(self._file.fileno()).st_size != (self.mark or (0, 0))[0]:
            taken, self.path = self.path, _unused_name(self.path)
            self._file.close()
            self._file = self.mark = None
            for body in self._statements.values():
                self._waiting.appendleft(body)
                self._waiting_bytes += len(body)
            warn(f"Another job is writing to {taken}, so this one's record goes on in {self.path.name}.")
            self._file = self._open()
        if self.mark is None:
            self._append(self._file, _HEADER)
        return self._file

    def _open(self) -> BinaryIO:
        if self.mark is not None and self._has(self.mark):
            end = self.mark[0]
            if end < (self.path.stat().st_size if self._own_from is None else self._own_from):
                _copy_updates(self.path, end, _unused_name(self.path))
            os.truncate(self.path, end)
            self._own_from = end if self._own_from is None else min(end, self._own_from)
            return self.path.open("ab", buffering=0)
        notes = [] if self.mark is None else [f"{self.path} lacks the checkpoint's updates, so a new record starts."]
        self.mark, self._own_from = None, 0
        if self.path.exists() and self.path.stat().st_size:
            aside = _unused_name(self.path)
            if _may_be_a_record(self.path):
                self.path.rename(aside)
                notes.append(
                    f"{self.path} held another run's record, which is now {aside.name}. Give each run its own."
                )
            else:
                notes.append(f"Something else has written to {self.path}, so the record is {aside.name}.")
                self.path = aside
        if notes:
            warn(" ".join(notes))
        return self.path.open("ab", buffering=0)

    def _has(self, mark: Mark) -> bool:
        ending = _ending(mark[1])
        if not self.path.exists() or mark[0] < len(ending):
            return False
        with self.path.open("rb") as file:
            file.seek(mark[0] - len(ending))
            return file.read(len(ending)) == ending

    def _append(self, file: BinaryIO, body: bytes) -> None:
        size, checksum = self.mark or (0, 0)
        checksum = zlib.crc32(body, checksum)
        line = left = body + _ending(checksum)
        try:
            while left:
                left = left[file.write(left) :]
        except OSError:
            file.truncate(size)
            raise
        self.mark = size + len(line), checksum

    @contextmanager
    def _surviving_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            was_failing, self._is_failing = self._is_failing, True
            if not was_failing:
                warn(
                    f"Cannot write the record {self.path}: {_reason(error)}. The run goes on, and its lines wait. "
                    "Check the disk's space."
                )


def _copy_updates(path: Path, start: int, target: Path) -> None:
    """Makes a record of the updates from the place `start` on, if there is a whole one."""
    with path.open("rb") as file:
        statements = []
        while file.tell() < start:
            if _STATEMENT.match(line := file.readline()):
                statements.append(line)
        later = (line for line in file if _ENDING.search(line[-32:]))
        if (first := next(later, None)) is None:
            return
        with (partial := path.with_name(f"{path.name}.partial")).open("wb") as copy:
            checksum = 0
            for line in itertools.chain(statements, [first], later):
                checksum = zlib.crc32(body := line.rpartition(b',"crc32":')[0], checksum)
                copy.write(body + _ending(checksum))
    partial.rename(target)


def _unused_name(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.{number}") for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def _body(entry: dict[str, Any]) -> bytes:
    return json.dumps(entry, separators=(",", ":"), allow_nan=False).encode()[:-1]


def read_record(path: Path) -> Iterator[dict[str, Any]]:
    """A record's entries after its first line. A last line that a kill has cut short is left out."""
    try:
        if not (path.is_file() and _may_be_a_record(path)):
            raise AccelError(f"{path} is not a record. Give a file that the key record has named, or a checkpoint.")
        with path.open("rb") as file:
            yield from _entries(file, path)
    except OSError as error:
        raise AccelError(f"Cannot read {path}: {_reason(error)}. Check the path and its permissions.") from None


def damaged_record(path: Path, fault: str) -> AccelError:
    return AccelError(f"The record {path} is damaged: {fault}. Restore it, or record the run again.")


def _entries(file: BinaryIO, path: Path) -> Iterator[dict[str, Any]]:
    checksum = 0
    for number in itertools.count(1):
        line = file.readline(MAX_LINE_BYTES)
        if not line.endswith(b"\n"):
            if len(line) == MAX_LINE_BYTES:
                raise damaged_record(path, f"line {number} is longer than {MAX_LINE_BYTES:,} bytes")
            return
        try:
            entry = json.loads(line)
        except (ValueError, RecursionError):
            raise damaged_record(path, f"line {number} is not valid JSON") from None
        if number == 1 and isinstance(entry.get("version"), int) and entry["version"] > VERSION:
            raise AccelError(f"{path} has a record format newer than version {VERSION}. Upgrade accel-torch.")
        ending = _ENDING.search(line, max(0, len(line) - 32))
        if ending is None or int(ending[1]) != (checksum := zlib.crc32(line[: ending.start()], checksum)):
            raise damaged_record(path, f"line {number} does not match its checksum")
        if number > 1:
            yield entry


def _may_be_a_record(path: Path) -> bool:
    with path.open("rb") as file:
        return _START.startswith(file.read(len(_START)))


def _ending(checksum: int) -> bytes:
    return b',"crc32":%d}\n' % checksum


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


# Gets each update's fingerprint from all processes into the file, with no added wait or message.
# A process's share rides on the report of a later update, once its device has finished with it. Only `save`, `load` and
# `close` wait for what is still on its way.


class Recorder:
    """The run's one record, for all update groups. Every process has a recorder, and rank 0's writes."""

    def __init__(self, path: str, runtime: LocalRuntime, comm: Communicator, settings: RunSettings) -> None:
        self.settings = settings
        self.serials = itertools.count()
        is_on_host = runtime.accel_compiles_every_step or comm.topology.is_offloaded
        self.sketcher = Sketcher(LocalRuntime() if is_on_host else runtime)
        self._runtime, self._comm = runtime, comm
        self._writer = comm.run_or_raise_on_all("get_accelerator()", lambda: None if comm.rank else Writer(path))
        self._path = Path(os.path.expanduser(path)).absolute()
        self._end: Mark | None = None  # as another process than rank 0 has found it
        self._unread: deque[Fingerprint] = deque()
        self._unwritten: dict[int, tuple[Fingerprint, list[Share]]] = {}  # on rank 0, by serial

    def add(self, fingerprint: Fingerprint) -> None:
        """Takes an update that has ended."""
        fingerprint.start_read(self._runtime, self.sketcher)
        self._unread.append(fingerprint)
        if self._writer is not None:
            self._unwritten[fingerprint.serial] = fingerprint, []
        if self._comm.world_size == 1:
            self._take_in([self._take_shares()])

    def offer(self, *, wait: bool = False) -> bytes:
        """This process's shares of the updates that its device has finished, which rank 0 must then `receive`."""
        return pickle.dumps(self._take_shares(wait=wait))

    def receive(self, offers: Sequence[bytes]) -> None:
        """Takes every process's `offer`, or on the others none."""
        self._take_in([*map(pickle.loads, offers)])

    def _take_shares(self, *, wait: bool = False) -> list[Share]:
        shares = []
        while self._unread and (wait or self._unread[0].is_ready()):
            shares.append(self._unread.popleft().take_share())
        return shares

    def _take_in(self, shares_by_rank: Sequence[Sequence[Share]]) -> None:
        """Writes the updates for which every process has now sent its share."""
        if self._writer is None or not shares_by_rank:
            return
        for share in itertools.chain.from_iterable(shares_by_rank):
            if share.serial in self._unwritten:
                self._unwritten[share.serial][1].append(share)
        for serial in [number for number, (_, shares) in self._unwritten.items() if len(shares) == len(shares_by_rank)]:
            self._write(self._writer, *self._unwritten.pop(serial))

    def flush(self, call: str) -> None:
        """Writes every update so far. Every process must call it."""
        self.receive(self._comm.poll(call, None, for_main=self.offer(wait=True)).for_main)

    def find_end(self, updates: Mapping[int, int]) -> None:
        """For a save in rank 0's place: finds the line before each group's latest update, whose own is lost."""
        self._end, size = None, 0
        with suppress(OSError, ValueError), self._path.open("rb") as file:
            for line in file:
                entry, size = json.loads(line), size + len(line)
                if entry.get("update", -1) >= updates.get(entry.get("group"), math.inf):
                    return
                self._end = (size, entry["crc32"]) if "update" in entry else self._end

    def state_dict(self) -> dict[str, int] | None:
        """Where the record ends after a `flush`, on the process that writes it."""
        mark = self._end if self._writer is None else self._writer.sync()
        return None if mark is None else {"size": mark[0], "crc32": mark[1]}

    def load_state_dict(self, state: dict[str, int] | None) -> None:
        """Goes on from a checkpoint's place, after a `flush`. With none, the next update starts a new record."""
        if self._writer is not None:
            self._writer.rewind(None if state is None else (state["size"], state["crc32"]))

    def close(self) -> None:
        """Writes the last update. This is no collective, since a process may be leaving while the others train on."""
        comm, writer = self._comm, self._writer
        own = self.offer(wait=not is_failing())  # a failing process's device may never finish
        if writer is None:
            comm.transport.leave_last_message(own)
            return
        if self._unwritten and comm.world_size > 1:
            if (others := comm.transport.collect_last_messages(1 if is_failing() else CLOSING_SECONDS)) is not None:
                self.receive([own, *others])
        elif comm.world_size == 1:
            self.receive([own])
        writer.close()
        if self._unwritten and not (is_failing() or comm.survival.has_lost):
            warn(
                f"The record {writer.path} lacks the last update, as another process did not close in time. "
                "Call acc.barrier() after the work that keeps it."
            )

    def _write(self, writer: Writer, fingerprint: Fingerprint, shares: Sequence[Share]) -> None:
        statements: dict[object, dict[str, Any]] = {
            "settings": {"settings": fingerprint.settings},
            fingerprint.group: {"group": fingerprint.group, "parameters": fingerprint.parameters},
        }
        writer.write(statements, fingerprint.line(shares))
