"""A directory of checkpoints: their names, their order and their rotation. Nothing of other people's is deleted."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from accel.checkpoint import format
from accel.checkpoint.format import OWN_FILE, DamagedError
from accel.checkpoint.storage import Leftover, Parts, Storage
from accel.errors import AccelError

_NUMBERED = re.compile(r"ckpt-(\d{6,})-step-\d+")
_SNAPSHOT = re.compile(r"(?!left-from-)[^./\\\0][^/\\\0]*")  # a folder with that prefix is never read
_STATE_FILES = (format.STATE, format.STATE_TENSORS)  # which mark a snapshot whose manifest is lost


class Entry(NamedTuple):
    """One checkpoint, whole or not. One that is not numbered is a named snapshot."""

    is_numbered: bool
    sequence: int
    path: Path


def entries(storage: Storage, path: Path) -> list[Entry]:
    """The checkpoint at `path`, or those in it. Numbered ones come first, and of each kind the newest."""
    path = storage.locate(path)
    if storage.is_file(path):
        raise AccelError(f"{path} is a file, not a checkpoint or a directory of them. For weights, use load_weights().")
    return sorted(_entries(storage, storage.children(path)), reverse=True) or _entries(storage, [path])


def reserve(storage: Storage, directory: Path, step: int, name: str | None, at_least: int) -> tuple[Path, int]:
    """Makes the directory ready, and returns the next checkpoint's path and sequence number."""
    for leftover in storage.prepare(directory):
        _remove(storage, leftover)
    sequence = max([at_least, *(entry.sequence + 1 for entry in _entries(storage, storage.children(directory)))])
    target = directory / (name or f"ckpt-{sequence:06}-step-{step}")
    if storage.is_link(target) or (storage.exists(target) and not _entry(storage, target)):
        raise AccelError(f"{target} exists and is not a checkpoint, so it is left alone. Choose another name.")
    return target, sequence


def commit(
    storage: Storage, target: Path, files: Iterable[tuple[str, Parts]], keep: int | None, spared: Collection[Path]
) -> None:
    """Writes a checkpoint, and then removes all but `keep` whole ones.

    Those in `spared` neither count nor go: they are another job's, or their checksums are known to be wrong.
    """
    for leftover in storage.commit(target, files):
        _remove(storage, leftover)
    if keep is not None:
        numbered = [entry.path for entry in entries(storage, target.parent) if entry.is_numbered]
        for old in [each for each in numbered if _looks_whole(storage, each) and each not in spared][keep:]:
            _remove(storage, Leftover(old, is_partial=False))


def names_one_checkpoint(path: Path) -> bool:
    return bool(_NUMBERED.fullmatch(path.name))


def check_name(name: str) -> None:
    if not isinstance(name, str) or not _SNAPSHOT.fullmatch(name) or _NUMBERED.fullmatch(name):
        raise AccelError(f"save() got name={name!r}. Use a plain folder name, such as 'best'.")


def _entries(storage: Storage, folders: Iterable[Path]) -> list[Entry]:
    return [entry for folder in folders if (entry := _entry(storage, folder))]


def _entry(storage: Storage, folder: Path) -> Entry | None:
    if not storage.is_committed(folder):
        return None
    if numbered := _NUMBERED.fullmatch(folder.name):
        return Entry(True, int(numbered[1]), folder)
    try:
        return Entry(False, format.read_manifest(storage, folder)["sequence"], folder)
    except (DamagedError, OSError):
        with suppress(OSError):  # a folder that may not be read, such as lost+found
            if all(storage.is_file(folder / name) for name in _STATE_FILES):
                return Entry(False, 0, folder)
        return None
    except AccelError:  # of a newer version, which loading it will say
        return Entry(False, 0, folder)


def _looks_whole(storage: Storage, folder: Path) -> bool:
    try:
        return not storage.is_link(folder) and bool(format.verify(storage, folder, contents=False))
    except (AccelError, OSError):
        return False


def _remove(storage: Storage, folder: Leftover) -> None:
    """Deletes only the files that are known to be accel's."""
    with suppress(OSError):  # the new checkpoint is safe, and the next save tries again
        try:
            own = [*format.read_manifest(storage, folder.path)["files"], format.MANIFEST]
        except AccelError:  # with no manifest, only what a save was still writing is known to be accel's
            files = storage.children(folder.path) if folder.is_partial else []
            own = [file.name for file in files if OWN_FILE.fullmatch(file.name)]
        storage.remove(folder.path, own)
