"""Storage on a file system."""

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
from accel.checkpoint.storage import LEFT, PART, SEAL, Leftover, Parts, Place, Storage, changed_by_another_job

# Storage on a file system, where a rename makes a folder appear or vanish at once.

_SCRATCH = re.compile(r"\.accel-scratch-[0-9a-f]{12}")
_REPLACED = ".accel-replaced-"  # a folder, between the two renames that replace it
_IDLE_SECONDS = 600  # with no lock to go by, a save that has written nothing for this long has been killed


class LocalStorage(Storage):
    """`patience` is how many seconds a save waits for another job's save to the same directory."""

    def __init__(self, patience: float = 0) -> None:
        self._patience = patience
        self._is_alone = False

    def locate(self, path: Place) -> Place:
        replaced = path.with_name(_REPLACED + path.name) if path.name else path
        return replaced if not self.exists(path) and Path(replaced).is_dir() else path

    def is_file(self, path: Place) -> bool:
        return Path(path).is_file()

    def is_committed(self, path: Place) -> bool:
        return not (_SCRATCH.fullmatch(path.name) or path.name.startswith(LEFT)) and os.path.isdir(path)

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
            scratch.replace(file)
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
        for child in map(Path, self.children(directory)):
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

    def begin(self, folder: Place) -> Place:
        (draft := _scratch_beside(folder)).mkdir()
        return draft

    def has_draft(self, draft: Place) -> bool:
        return os.path.isdir(draft)

    def add(self, file: Place, parts: Parts) -> None:
        _write_durably(Path(file), parts)

    def commit(self, draft: Place, folder: Place, seal: bytes, superseded: Sequence[str]) -> list[Leftover]:
        replaced = folder.with_name(_REPLACED + folder.name)
        self.add(draft / SEAL, [seal])
        _flush(draft)
        if self.exists(folder):
            os.rename(folder, replaced)
        os.rename(draft, folder)
        _flush(folder.parent)
        return [Leftover(replaced, is_partial=False)] if self.exists(replaced) else []

    def set_aside(self, folder: Place, aside: Place) -> None:
        os.rename(folder, aside)

    def discard(self, draft: Place) -> None:
        shutil.rmtree(Path(draft).rename(_scratch_beside(draft)))

    def remove(self, folder: Place, names: Sequence[str]) -> None:
        doomed = Path(folder).rename(_scratch_beside(folder))
        for name in names:
            (doomed / name).unlink(missing_ok=True)
        if any(doomed.iterdir()):
            label = folder.name.removeprefix(_REPLACED).lstrip(".")
            doomed.rename(folder.with_name(f"{LEFT}{label}-{secrets.token_hex(2)}"))
        else:
            doomed.rmdir()


def _scratch_beside(path: Place) -> Path:
    return Path(path).with_name(f".accel-scratch-{secrets.token_hex(6)}")


def _is_idle(folder: Path) -> bool:
    try:
        return all(time.time() - path.stat().st_mtime > _IDLE_SECONDS for path in (folder, *folder.iterdir()))
    except OSError:
        return False


def _write_durably(path: Path, parts: Parts) -> None:
    with open(path, "xb") as file:
        for part in parts:
            file.write(part)
        file.flush()
        os.fsync(file.fileno())


def _flush(folder: Place) -> None:
    with suppress(OSError):  # some file systems cannot, and need not
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
