"""Storage on a file system, where a rename makes a folder appear or vanish at once."""

import errno
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from accel.checkpoint.lock import hold_lock
from accel.checkpoint.storage import (
    LEFT,
    MARK,
    OWN_FILE,
    PART,
    SEAL,
    Leftover,
    Parts,
    Place,
    Storage,
    changed_by_another_job,
    mark_of,
)
from accel.comm.heartbeat import note_progress

_SCRATCH = re.compile(r"\.accel-scratch-[0-9a-f]{12}")
_REPLACED = ".accel-replaced-"  # a folder, between the two renames that replace it
# What mounts of object stores answer when they cannot rename. gcsfuse says EMFILE for a folder with too many files.
_NO_RENAME = {
    errno.ENOSYS,
    errno.ENOTSUP,
    errno.EOPNOTSUPP,
    errno.EPERM,
    errno.EACCES,
    errno.EXDEV,
    errno.EMFILE,
    errno.EINVAL,
}
_COPIED_AT_ONCE = 2**24  # bytes
_IDLE_SECONDS = 600  # with no lock to go by, a save that has written nothing for this long has been killed


class LocalStorage(Storage):
    """`patience` is how many seconds a save waits for another job's save to the same directory."""

    def __init__(self, patience: float = 0) -> None:
        self._patience = patience
        self._is_alone = False

    def locate(self, path: Place) -> Place:
        replaced = path.with_name(_REPLACED + path.name) if path.name else path
        is_there = self.exists(path) and not _is_unfinished(path)
        return replaced if not is_there and self.is_committed(replaced) else path

    def is_file(self, path: Place) -> bool:
        return Path(path).is_file()

    def is_committed(self, path: Place) -> bool:
        is_hidden = _SCRATCH.fullmatch(path.name) or path.name.startswith(LEFT)
        return not is_hidden and os.path.isdir(path) and not _is_unfinished(path)

    def is_link(self, path: Place) -> bool:
        return Path(path).is_symlink()

    def exists(self, path: Place) -> bool:
        return Path(path).exists()

    def children(self, folder: Place) -> list[Place]:
        return list(Path(folder).iterdir()) if Path(folder).is_dir() else []

    def size(self, file: Place) -> int:
        return os.stat(file).st_size

    def open(self, file: Place) -> BinaryIO:
        return Path(file).open("rb")

    def local_file(self, file: Place) -> Path:
        return Path(file)

    def write_file(self, file: Place, parts: Parts) -> None:
        os.makedirs(file.parent, exist_ok=True)
        scratch = Path(file).with_name(f"{PART}{secrets.token_hex(6)}")
        try:
            _write_durably(scratch, parts)
            _move_file(scratch, Path(file))
        except BaseException:
            with suppress(OSError):
                scratch.unlink()
            raise
        _flush(file.parent)

    def remove_file(self, file: Place) -> None:
        Path(file).unlink(missing_ok=True)

    @contextmanager
    def lock(self, directory: Place) -> Iterator[None]:
        Path(directory).mkdir(parents=True, exist_ok=True)
        with hold_lock(Path(directory), self._patience) as self._is_alone:
            try:
                yield
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.ESTALE):
                    raise
                raise changed_by_another_job(directory) from error

    def prepare(self, directory: Place) -> list[Leftover]:
        leftovers = []
        for mark in (child for child in self.children(directory) if child.name.startswith(MARK)):
            folder = Path(directory, mark.name.removeprefix(MARK))
            if not (folder.is_dir() and _is_unfinished(folder)):
                _unmark(folder)
            elif self._is_alone or _is_idle(folder):
                own = [name for name in os.listdir(folder) if OWN_FILE.fullmatch(name) or name.startswith(PART)]
                with suppress(PermissionError):
                    self._remove_in_place(folder, own)
        for child in map(Path, self.children(directory)):
            if _SCRATCH.fullmatch(child.name):
                if self._is_alone or _is_idle(child):
                    leftovers.append(Leftover(child, is_partial=True))
            elif child.name.startswith(_REPLACED):
                original = child.with_name(child.name.removeprefix(_REPLACED))
                if original.exists():
                    leftovers.append(Leftover(child, is_partial=False))
                else:
                    self._rename(child, original)
        return leftovers

    def begin(self, folder: Place) -> Place:
        (probe := _scratch_beside(folder)).mkdir()
        if _try_rename(probe, draft := _scratch_beside(folder)):
            return draft
        if self.exists(folder):
            return probe
        with suppress(PermissionError):
            probe.rmdir()
        _mark(folder)
        Path(folder).mkdir()
        return folder

    def has_draft(self, draft: Place) -> bool:
        return os.path.isdir(draft) or os.path.isfile(mark_of(draft))  # a mount may show no empty folder

    def add(self, file: Place, parts: Parts) -> None:
        _write_durably(Path(file), parts)

    def commit(self, draft: Place, folder: Place, seal: bytes, superseded: Sequence[str]) -> list[Leftover]:
        replaced = folder.with_name(_REPLACED + folder.name)
        self.add(draft / SEAL, [seal])
        _flush(draft)
        if draft == folder:
            _unmark(folder)
            return []
        if self.exists(folder):
            self._rename(Path(folder), Path(replaced))
        self._rename(Path(draft), Path(folder))
        _flush(folder.parent)
        return [Leftover(replaced, is_partial=False)] if self.exists(replaced) else []

    def set_aside(self, folder: Place, aside: Place) -> None:
        self._rename(Path(folder), Path(aside))

    def discard(self, draft: Place) -> None:
        doomed = _scratch_beside(draft)
        shutil.rmtree(doomed if _try_rename(Path(draft), doomed) else draft)

    def remove(self, folder: Place, names: Sequence[str]) -> None:
        doomed = _scratch_beside(folder)
        if not _try_rename(Path(folder), doomed):
            return self._remove_in_place(Path(folder), names)
        self.remove_files(doomed, names)
        if any(doomed.iterdir()):
            doomed.rename(_left_from(folder))
        else:
            doomed.rmdir()

    # Where a folder cannot be renamed, a mark hides it while its files come or go, as behind a URL.

    def _rename(self, source: Path, target: Path) -> None:
        """A kill may leave both folders whole, and never neither."""
        if _try_rename(source, target):
            return
        is_draft = _SCRATCH.fullmatch(source.name)
        _mark(target)
        target.mkdir()
        names = sorted(os.listdir(source), key=lambda name: name == SEAL)
        for name in names:
            if is_draft:
                _move_file(source / name, target / name)
            elif (source / name).is_dir():
                shutil.copytree(source / name, target / name, copy_function=_copy_durably)
            else:
                _copy_durably(source / name, target / name)
        _unmark(target)
        _mark(source)
        self.remove_file(source / SEAL)
        shutil.rmtree(source)
        _unmark(source)

    def _remove_in_place(self, folder: Path, names: Sequence[str]) -> None:
        _mark(folder)
        self.remove_files(folder, sorted(names, key=lambda name: name != SEAL))
        if any(folder.iterdir()):
            shutil.copytree(folder, _left_from(folder), copy_function=_copy_durably)
        shutil.rmtree(folder)
        _unmark(folder)


def _try_rename(source: Path, target: Path) -> bool:
    """Returns False if the file system has no such thing."""
    try:
        os.rename(source, target)
    except OSError as error:
        if error.errno not in _NO_RENAME:
            raise
        return False
    return True


def _move_file(source: Path, target: Path) -> None:
    """A mount that cannot rename a file shows one only once it is closed, so there too it appears whole."""
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno not in _NO_RENAME - {errno.EACCES}:  # which on Windows says that the target is open
            raise
        _copy_durably(source, target)
        with suppress(PermissionError):
            source.unlink()


def _copy_durably(source: str | Path, target: str | Path) -> None:
    with open(source, "rb") as file:
        _write_durably(Path(target), iter(lambda: file.read(_COPIED_AT_ONCE), b""), "wb")


def _mark(folder: Place) -> None:
    with suppress(FileExistsError):
        open(mark_of(folder), "xb").close()


def _unmark(folder: Place) -> None:
    with suppress(FileNotFoundError, PermissionError):  # beside a sealed folder it means nothing
        os.unlink(mark_of(folder))


def _is_unfinished(folder: Place) -> bool:
    if not (folder.name and os.path.exists(mark_of(folder))):
        return False
    return not (os.path.isfile(seal := folder / SEAL) and os.path.getsize(seal))


def _left_from(folder: Place) -> Path:
    label = folder.name.removeprefix(_REPLACED).lstrip(".")
    return Path(folder).with_name(f"{LEFT}{label}-{secrets.token_hex(2)}")


def _scratch_beside(path: Place) -> Path:
    return Path(path).with_name(f".accel-scratch-{secrets.token_hex(6)}")


def _is_idle(folder: Path) -> bool:
    try:
        return all(time.time() - path.stat().st_mtime > _IDLE_SECONDS for path in (folder, *folder.iterdir()))
    except OSError:
        return False


def _write_durably(path: Path, parts: Parts, mode: str = "xb") -> None:
    with open(path, mode) as file:
        for part in parts:
            file.write(part)
            note_progress()
        file.flush()
        os.fsync(file.fileno())


def _flush(folder: Place) -> None:
    with suppress(OSError):  # some file systems cannot, and need not
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
