"""A directory of checkpoints, on the storage that its path names."""

import itertools
import os
import re
import unicodedata
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from accel.checkpoint import format
from accel.checkpoint.format import DamagedError, Lineage
from accel.checkpoint.local import LocalStorage
from accel.checkpoint.remote import RemoteStorage
from accel.checkpoint.storage import OWN_FILE, PART, Leftover, Place, Storage, Url
from accel.errors import AccelError, warn

# Turns what a script gives as a checkpoint's place into a storage and a path on it.

# `Path` makes "s3://bucket" into "s3:/bucket". One letter would be a drive, and "::" chains fsspec's schemes.
_ANY_SCHEME = re.compile(r"([a-z][a-z0-9+.-]+::)*[a-z][a-z0-9+.-]+:", re.IGNORECASE)
# Further in, where `resolve()` or a join puts it, an unknown one is more likely a folder's name.
_COMMON_SCHEME = re.compile(r"(s3a?|gc?s|az|abfss?|adl|oss|r2|hf|hdfs|https?|s?ftp|ssh|file|memory):")
_CHAIN = re.compile(r"[a-z][a-z0-9+.-]+(://.*)?::[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_LOCAL = re.compile(r"(file|local)://(localhost(?=/))?", re.IGNORECASE)


def resolve(given: str | os.PathLike[str], timeout: float) -> tuple[Storage, Place]:
    """The storage that a path or a URL is on, and the place on it. Nothing is read yet.

    The storage gives up on a lock or a request after half of `timeout`, and so before the processes that wait for it
    do. One that has lost its server stays failed, so resolve anew for each of the script's calls.
    """
    if not isinstance(given, str | os.PathLike):
        raise AccelError(
            f"A path or a URL is needed, not {given!r:.60}. Where it is optional, test for that first: "
            "`if args.resume: acc.load(args.resume)`."
        )
    text = str(given)  # a cloud path's `__fspath__` may be a local cache
    if local := _LOCAL.match(text):
        rest = text[local.end() :]
        has_drive = rest[:1] == "/" and Path(rest[1:3]).drive  # as in file:///C:/runs, on Windows
        return LocalStorage(timeout / 2), Path(rest[1:] if has_drive else rest).expanduser()
    if _CHAIN.match(text):
        raise AccelError(
            "A chain of URLs, with '::', cannot be used: a cache or an archive would not show what is in the store "
            "now. Give the store's own URL."
        )
    url = given if isinstance(given, Url) else Url.parse(text, getattr(given, "storage_options", {}))
    return (LocalStorage(timeout / 2), local_path(given)) if url is None else (RemoteStorage(url, timeout / 2), url)


def local_path(given: str | os.PathLike[str]) -> Path:
    """`given` with `~` expanded. Raises for a URL, which would otherwise become a folder named after its scheme."""
    for parts in (Path(text).parts for text in (str(given), given)):
        if schemes := [*filter(_ANY_SCHEME.fullmatch, parts[:1]), *filter(_COMMON_SCHEME.fullmatch, parts)]:
            raise AccelError(
                f"The path with '{schemes[0]}/' in it is a URL that has been made into a local path. Give a URL as "
                "text, since pathlib drops one of its slashes. If it is a local folder, take the colon out of its name."
            )
    return Path(given).expanduser()


# A directory of checkpoints: their names, their order and their rotation. Nothing of other people's is deleted.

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


def directory_for(storage: Storage, given: Place) -> Place:
    """Where `save(given)` writes. A script may give it the very checkpoint that it has loaded."""
    if names_one_checkpoint(given):
        return given.parent
    if lineage_of(storage, given) is not None:
        raise AccelError(
            f"save() got {given}, which is a checkpoint itself. Give the directory that is to hold the run's "
            f"checkpoints, such as {given.parent}. To replace this one, add name={given.name!r}."
        )
    return given


def reserve(storage: Storage, directory: Place, step: int, name: str | None, at_least: int) -> tuple[Place, int]:
    """Makes the directory ready, and returns the next checkpoint's path and sequence number."""
    for leftover in storage.prepare(directory):
        _remove(storage, leftover)
    # On an object store, a save that is under way or was cut off has its number already, at least in its mark's name.
    taken = [int(found[1]) for child in storage.children(directory) if (found := _NUMBERED.search(child.name))]
    taken += [entry.sequence for entry in _entries(storage, storage.committed_children(directory))]
    sequence = max(at_least, max(taken, default=0) + 1)
    target = directory / (name or f"ckpt-{sequence:06}-step-{step}")
    if name and isinstance(target, Path) and storage.exists(target):
        listed = {unicodedata.normalize("NFC", child.name) for child in storage.children(directory)}
        if unicodedata.normalize("NFC", name) not in listed:  # as 'Best' and 'best' on Windows and macOS
            raise AccelError(f"This disk takes {target} for another name, which is left alone. Choose another name.")
    has_other_files = storage.is_committed(target) and not _entry(storage, target) and storage.children(target)
    if has_other_files or storage.is_file(target) or storage.is_link(target):
        raise AccelError(f"{target} exists and is not a checkpoint, so it is left alone. Choose another name.")
    return target, sequence


def set_aside_if_foreign(storage: Storage, folder: Place, lineage: Lineage) -> Place | None:
    """Gives another name to a snapshot that is not known to be this run's, and returns its new path."""
    if is_of_run(storage, folder, lineage) or (entry := _entry(storage, folder)) is None:
        return None
    names = (f"{folder.name}-earlier-{number:06}" for number in itertools.count(entry.sequence))
    aside = folder.with_name(next(name for name in names if not storage.exists(folder.with_name(name))))
    storage.set_aside(folder, aside)
    return aside


def commit(storage: Storage, draft: Place, target: Place, manifest: bytes) -> None:
    """Makes a draft appear as a checkpoint."""
    superseded = [] if draft == target else _own_files(storage, Leftover(target, is_partial=False))
    for leftover in storage.commit(draft, target, manifest, superseded):
        _remove(storage, leftover)


def rotate(storage: Storage, directory: Place, keep: int, lineage: Lineage, damaged: Collection[Place]) -> None:
    """Removes all but `keep` of a run's whole numbered checkpoints. The `damaged` ones neither count nor go."""
    with suppress(ConnectionError):  # the new checkpoint is safe, and the next save tries again
        numbered = [entry.path for entry in entries(storage, directory) if entry.is_numbered]
        for old in [path for path in numbered if path not in damaged and _can_rotate(storage, path, lineage)][keep:]:
            if not _remove(storage, Leftover(old, is_partial=False)):
                warn(f"keep={keep} has no effect, as this job may not delete in {directory}. All checkpoints stay.")
                return


def lineage_of(storage: Storage, folder: Place) -> Lineage | None:
    """None unless the folder has a manifest that can be read."""
    try:
        return Lineage.of(folder, format.read_manifest(storage, folder))
    except ConnectionError:
        raise
    except (AccelError, OSError):
        return None


def is_of_run(storage: Storage, folder: Place, lineage: Lineage) -> bool:
    found = lineage_of(storage, folder)
    return found is not None and lineage.includes(found)


def names_one_checkpoint(path: Place) -> bool:
    return bool(_NUMBERED.fullmatch(path.name))


def check_name(name: str) -> None:
    if not isinstance(name, str) or not _SNAPSHOT.fullmatch(name) or _NUMBERED.fullmatch(name) or Path(name).drive:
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


def _can_rotate(storage: Storage, folder: Place, lineage: Lineage) -> bool:
    """Whether it is this run's, and looks whole."""
    try:
        manifest = format.read_manifest(storage, folder)
        if storage.is_link(folder) or not lineage.includes(Lineage.of(folder, manifest)):
            return False
        sizes = storage.sizes(folder)
    except (AccelError, OSError):
        return False
    return all(sizes.get(name) == expected["size"] for name, expected in manifest["files"].items())


def _remove(storage: Storage, folder: Leftover) -> bool:
    """Returns whether that is permitted. Whatever fails, the new checkpoint is safe, and the next save tries again."""
    with suppress(OSError):
        try:
            storage.remove(folder.path, _own_files(storage, folder))
        except PermissionError:
            return False
    return True


def _own_files(storage: Storage, folder: Leftover) -> list[str]:
    """The files that are known to be accel's. With no manifest, that is only what a save was still writing."""
    try:
        return [*format.read_manifest(storage, folder.path)["files"], format.MANIFEST]
    except AccelError:
        files = storage.children(folder.path) if folder.is_partial else []
        return [file.name for file in files if OWN_FILE.fullmatch(file.name) or file.name.startswith(PART)]
