"""A record on disk: lines of JSON, each ending in a checksum that also covers all the lines before it."""

import itertools
import json
import os
import re
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from accel.config.secrets import hide_in_urls
from accel.config.values import is_url
from accel.errors import AccelError, ConfigError, warn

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


def read(path: Path) -> Iterator[dict[str, Any]]:
    """A record's entries after its first line. A last line that a kill has cut short is left out."""
    try:
        if not (path.is_file() and _may_be_a_record(path)):
            raise AccelError(f"{path} is not a record. Give a file that the key record has named, or a checkpoint.")
        with path.open("rb") as file:
            yield from _entries(file, path)
    except OSError as error:
        raise AccelError(f"Cannot read {path}: {_reason(error)}. Check the path and its permissions.") from None


def damaged(path: Path, fault: str) -> AccelError:
    return AccelError(f"The record {path} is damaged: {fault}. Restore it, or record the run again.")


def _entries(file: BinaryIO, path: Path) -> Iterator[dict[str, Any]]:
    checksum = 0
    for number in itertools.count(1):
        line = file.readline(MAX_LINE_BYTES)
        if not line.endswith(b"\n"):
            if len(line) == MAX_LINE_BYTES:
                raise damaged(path, f"line {number} is longer than {MAX_LINE_BYTES:,} bytes")
            return
        try:
            entry = json.loads(line)
        except (ValueError, RecursionError):
            raise damaged(path, f"line {number} is not valid JSON") from None
        if number == 1 and isinstance(entry.get("version"), int) and entry["version"] > VERSION:
            raise AccelError(f"{path} has a record format newer than version {VERSION}. Upgrade accel-torch.")
        ending = _ENDING.search(line, max(0, len(line) - 32))
        if ending is None or int(ending[1]) != (checksum := zlib.crc32(line[: ending.start()], checksum)):
            raise damaged(path, f"line {number} does not match its checksum")
        if number > 1:
            yield entry


def _may_be_a_record(path: Path) -> bool:
    with path.open("rb") as file:
        return _START.startswith(file.read(len(_START)))


def _ending(checksum: int) -> bytes:
    return b',"crc32":%d}\n' % checksum


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
