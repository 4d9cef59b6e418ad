"""Storage on a file system, where a rename makes a folder appear or vanish at once."""

import errno
import os
import re
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from accel.checkpoint import lock
from accel.checkpoint.storage import Leftover, Parts, Storage
from accel.errors import AccelError

_SCRATCH = re.compile(r"\.accel-scratch-[0-9a-f]{12}")
_REPLACED = ".accel-replaced-"  # a folder, between the two renames that replace it
_LEFT = "left-from-"  # other people's files, which were in a folder that has been removed
_IDLE_SECONDS = 600  # with no lock to go by, a save that has written nothing for this long has been killed


class LocalStorage(Storage):
    """`patience` is how many seconds a save waits for another job's save to the same directory."""

    def __init__(self, patience: float = 0) -> None:
        self._patience = patience
        self._is_alone = False

    def locate(self, path: Path) -> Path:
        replaced = path.with_name(_REPLACED + path.name) if path.name else path
        return replaced if not path.exists() and replaced.is_dir() else path

    def is_file(self, path: Path) -> bool:
        return path.is_file()

    def is_committed(self, path: Path) -> bool:
        return not (_SCRATCH.fullmatch(path.name) or path.name.startswith(_LEFT)) and os.path.isdir(path)

    def is_link(self, path: Path) -> bool:
        return path.is_symlink()

    def exists(self, path: Path) -> bool:
        return path.exists()

    def children(self, folder: Path) -> list[Path]:
        return list(folder.iterdir()) if folder.is_dir() else []

    def size(self, file: Path) -> int:
        return file.stat().st_size

    def open(self, file: Path) -> BinaryIO:
        return file.open("rb")

    def local_file(self, file: Path) -> Path:
        return file

    @contextmanager
    def lock(self, directory: Path) -> Iterator[None]:
        directory.mkdir(parents=True, exist_ok=True)
        with lock.hold(directory, self._patience) as self._is_alone:
            try:
                yield
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.ESTALE):
                    raise
                raise AccelError(
                    f"Another job or program changed {directory} during this save. Give each job its own directory."
                ) from error

    def prepare(self, directory: Path) -> list[Leftover]:
        leftovers = []
        for child in self.children(directory):
            if _SCRATCH.fullmatch(child.name):
                if self._is_alone or _is_idle(child):
                    leftovers.append(Leftover(child, is_partial=True))
            elif child.name.startswith(_REPLACED):
                original = child.with_name(child.name.removeprefix(_REPLACED))
                if original.exists():
                    leftovers.append(Leftover(child, is_partial=False))
                else:
                    child.rename(original)
        return leftovers

    def commit(self, folder: Path, files: Iterable[tuple[str, Parts]]) -> list[Leftover]:
        scratch, replaced = _scratch_beside(folder), folder.with_name(_REPLACED + folder.name)
        scratch.mkdir()
        names = []
        try:
            for name, parts in files:
                names.append(name)
                _write_durably(scratch / name, parts)
            _flush(scratch)
            if folder.exists():
                folder.rename(replaced)
            scratch.rename(folder)
        except BaseException:
            with suppress(OSError):  # the next commit tries again
                self.remove(scratch, names)
            raise
        _flush(folder.parent)
        return [Leftover(replaced, is_partial=False)] if replaced.exists() else []

    def remove(self, folder: Path, names: Sequence[str]) -> None:
        doomed = folder.rename(_scratch_beside(folder))
        for name in names:
            (doomed / name).unlink(missing_ok=True)
        if any(doomed.iterdir()):
            label = folder.name.removeprefix(_REPLACED).lstrip(".")
            doomed.rename(folder.with_name(f"{_LEFT}{label}-{secrets.token_hex(2)}"))
        else:
            doomed.rmdir()


def _scratch_beside(path: Path) -> Path:
    return path.with_name(f".accel-scratch-{secrets.token_hex(6)}")


def _is_idle(folder: Path) -> bool:
    try:
        return all(time.time() - each.stat().st_mtime > _IDLE_SECONDS for each in (folder, *folder.iterdir()))
    except OSError:
        return False


def _write_durably(path: Path, parts: Parts) -> None:
    with open(path, "xb") as file:
        for part in parts:
            file.write(part)
        file.flush()
        os.fsync(file.fileno())


def _flush(folder: Path) -> None:
    with suppress(OSError):  # some file systems cannot, and need not
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
