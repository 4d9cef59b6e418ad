"""A record on disk: lines of JSON, each ending in a checksum that also covers all the lines before it."""

import itertools
import json
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from accel.config.secrets import hide_in_urls
from accel.config.values import is_url
from accel.errors import AccelError, ConfigError, warn

FORMAT, VERSION = "accel-record", 1
MAX_LINE_BYTES = 2**26
_START = f'{{"format":"{FORMAT}",'.encode()
_ENDING = re.compile(rb',"crc32":(\d{1,10})}\n\Z')

Mark = tuple[int, int]  # a place after a whole line: the bytes up to it, and that line's checksum


class Writer:
    """Appends to a record. Nothing that is there changes until the first line, so a run that only evaluates is safe."""

    def __init__(self, given: str) -> None:
        if is_url(given):
            raise ConfigError(f"record: {hide_in_urls(given)} is a URL. Name a file on a local or mounted file system.")
        self.path = path = Path(os.path.expanduser(given)).absolute()
        self.mark: Mark | None = None  # where the next line goes, or None for a new record
        self.has_failed = False
        self._file: BinaryIO | None = None
        try:
            if path.exists() and not (path.is_file() and _may_be_a_record(path)):
                raise ConfigError(f"record: {path} exists and is not a record, so it is left alone. Name another file.")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.open("ab").close()
        except (OSError, ValueError) as error:
            raise ConfigError(f"record: cannot write {path}: {_reason(error)}. Name another file.") from None

    def write(self, entry: dict[str, Any]) -> None:
        """Appends a line. A failure is not worth the run: it gives one warning, and ends the record."""
        if self.has_failed:
            return
        try:
            self._append(self._file or self._open(), entry)
        except OSError as error:
            self._give_up(error)

    def sync(self) -> None:
        """Waits until the lines are on the disk, as the checkpoint that refers to them will be."""
        try:
            if self._file is not None:
                os.fsync(self._file.fileno())
        except OSError as error:
            self._give_up(error)

    def rewind(self, mark: Mark | None) -> None:
        """Lets the next line follow `mark`, in place of those that do now. Without it, a new record starts."""
        self.close()
        self.mark, self.has_failed = mark, False

    def close(self) -> None:
        file, self._file = self._file, None
        try:
            if file is not None:
                file.close()
        except OSError as error:
            self._give_up(error)

    def _open(self) -> BinaryIO:
        if self.mark is not None and self._has(self.mark):
            self._file = self.path.open("ab", buffering=0)
            self._file.truncate(self.mark[0])
            return self._file
        notes = [] if self.mark is None else [f"{self.path} lacks the checkpoint's updates, so a new record starts."]
        if self.path.exists() and self.path.stat().st_size:
            names = (self.path.with_name(f"{self.path.name}.{number}") for number in itertools.count(1))
            self.path.rename(aside := next(each for each in names if not os.path.lexists(each)))
            notes.append(f"{self.path} held another run's record, which is now {aside.name}. Give each run its own.")
        self._file, self.mark = self.path.open("ab", buffering=0), None
        self._append(self._file, {"format": FORMAT, "version": VERSION})
        if notes:
            warn(" ".join(notes))
        return self._file

    def _has(self, mark: Mark) -> bool:
        ending = _ending(mark[1])
        if not self.path.exists() or mark[0] < len(ending):
            return False
        with self.path.open("rb") as file:
            file.seek(mark[0] - len(ending))
            return file.read(len(ending)) == ending

    def _append(self, file: BinaryIO, entry: dict[str, Any]) -> None:
        size, checksum = self.mark or (0, 0)
        if os.fstat(file.fileno()).st_size != size:
            raise OSError("another job is writing to it")
        body = json.dumps(entry, separators=(",", ":"), allow_nan=False).encode()[:-1]
        checksum = zlib.crc32(body, checksum)
        line = left = body + _ending(checksum)
        while left:
            left = left[file.write(left) :]
        self.mark = size + len(line), checksum

    def _give_up(self, error: OSError) -> None:
        self.has_failed = True
        self.close()
        warn(
            f"Cannot write the record {self.path}: {_reason(error)}. The run goes on, and the record ends here. "
            "Check the disk's space, and that each job has a path of its own."
        )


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
