"""A directory of checkpoints: their names, their order and their rotation. Nothing of other people's is deleted."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

from accel.checkpoint import format
from accel.checkpoint.format import OWN_FILE, DamagedError
from accel.checkpoint.storage import PART, Leftover, Storage
from accel.checkpoint.url import Place
from accel.errors import AccelError

_NUMBERED = re.compile(r"ckpt-(\d{6,})-step-\d+\Z")
_SNAPSHOT = re.compile(r"(?!left-from-)[^./\\\0][^/\\\0]*")  # a folder with that prefix is never read


class Entry(NamedTuple):
    """One checkpoint, whole or not. One that is not numbered is a named snapshot."""

    is_numbered: bool
    sequence: int
    path: Place


def entries(storage: Storage, path: Place) -> list[Entry]:
    """The checkpoint at `path`, or those in it. Numbered ones come first, and of each kind the newest."""
    path = storage.locate(path)
    if storage.is_file(path):
        raise AccelError(f"{path} is a file, not a checkpoint or a directory of them. For weights, use load_weights().")
    inside = sorted(_entries(storage, storage.committed_children(path)), reverse=True)
    return inside or _entries(storage, filter(storage.is_committed, [path]))


def reserve(storage: Storage, directory: Place, step: int, name: str | None, at_least: int) -> tuple[Place, int]:
    """Makes the directory ready, and returns the next checkpoint's path and sequence number."""
    for leftover in storage.prepare(directory):
        _remove(storage, leftover)
    # On an object store, a save that is under way or was cut off has its number already, at least in its mark's name.
    taken = [int(found[1]) for each in storage.children(directory) if (found := _NUMBERED.search(each.name))]
    taken += [entry.sequence for entry in _entries(storage, storage.committed_children(directory))]
    sequence = max(at_least, max(taken, default=0) + 1)
    target = directory / (name or f"ckpt-{sequence:06}-step-{step}")
    is_taken = storage.is_file(target) or (storage.is_committed(target) and not _entry(storage, target))
    if is_taken or storage.is_link(target):
        raise AccelError(f"{target} exists and is not a checkpoint, so it is left alone. Choose another name.")
    return target, sequence


def commit(
    storage: Storage, draft: Place, target: Place, manifest: bytes, keep: int | None, spared: Collection[Place]
) -> None:
    """Makes a draft appear as a checkpoint, and then removes all but `keep` whole ones.

    Those in `spared` neither count nor go: they are another job's, or their checksums are known to be wrong.
    """
    superseded = [] if draft == target else _own_files(storage, Leftover(target, is_partial=False))
    for leftover in storage.commit(draft, target, manifest, superseded):
        _remove(storage, leftover)
    if keep is None:
        return
    with suppress(ConnectionError):  # the new checkpoint is safe, and the next save tries again
        numbered = [entry.path for entry in entries(storage, target.parent) if entry.is_numbered]
        for old in [each for each in numbered if _looks_whole(storage, each) and each not in spared][keep:]:
            _remove(storage, Leftover(old, is_partial=False))


def names_one_checkpoint(path: Place) -> bool:
    return bool(_NUMBERED.fullmatch(path.name))


def check_name(name: str) -> None:
    if not isinstance(name, str) or not _SNAPSHOT.fullmatch(name) or _NUMBERED.fullmatch(name):
        raise AccelError(f"save() got name={name!r}. Use a plain folder name, such as 'best'.")


def _entries(storage: Storage, folders: Iterable[Place]) -> list[Entry]:
    return [entry for folder in folders if (entry := _entry(storage, folder))]


def _entry(storage: Storage, folder: Place) -> Entry | None:
    if numbered := _NUMBERED.fullmatch(folder.name):
        return Entry(True, int(numbered[1]), folder)
    try:
        return Entry(False, format.read_manifest(storage, folder)["sequence"], folder)
    except ConnectionError:  # to take that for no checkpoint would start the run over
        raise
    except (DamagedError, OSError):
        with suppress(PermissionError):  # a folder that may not be read, such as lost+found
            has = {name: storage.is_file(folder / name) for name in (format.STATE, format.STATE_TENSORS, format.INDEX)}
            if has.pop(format.STATE) and any(has.values()):  # a snapshot whose manifest is lost
                return Entry(False, 0, folder)
        return None
    except AccelError:  # of a newer version, which loading it will say
        return Entry(False, 0, folder)


def _looks_whole(storage: Storage, folder: Place) -> bool:
    try:
        return not storage.is_link(folder) and bool(format.verify(storage, folder, contents=False))
    except (AccelError, OSError):
        return False


def _remove(storage: Storage, folder: Leftover) -> None:
    with suppress(OSError):  # the new checkpoint is safe, and the next save tries again
        storage.remove(folder.path, _own_files(storage, folder))


def _own_files(storage: Storage, folder: Leftover) -> list[str]:
    """The files that are known to be accel's. With no manifest, that is only what a save was still writing."""
    try:
        return [*format.read_manifest(storage, folder.path)["files"], format.MANIFEST]
    except AccelError:
        files = storage.children(folder.path) if folder.is_partial else []
        return [file.name for file in files if OWN_FILE.fullmatch(file.name) or file.name.startswith(PART)]
