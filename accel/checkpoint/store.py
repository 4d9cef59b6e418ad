"""A directory of checkpoints. One appears whole or not at all, and nothing that accel did not write is deleted."""

import os
import re
import secrets
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from accel.checkpoint import format
from accel.checkpoint.format import OWN_FILE, Content, DamagedError
from accel.errors import AccelError

_NUMBERED = re.compile(r"ckpt-(\d{6,})-step-\d+")
_SCRATCH = re.compile(r"\.accel-scratch-[0-9a-f]{12}")
_REPLACED = ".accel-replaced-"  # a named snapshot, between the two renames that replace it
_TELLTALES = (format.STATE, format.STATE_TENSORS)  # of a snapshot whose manifest is lost


class Entry(NamedTuple):
    is_numbered: bool
    sequence: int
    path: Path


def entries(path: Path) -> list[Entry]:
    """The checkpoint at `path`, or those in it. Numbered ones come first, and of each kind the newest."""
    replaced = path.with_name(_REPLACED + path.name) if path.name else path
    if not path.exists() and replaced.is_dir():
        path = replaced
    if path.is_file():
        raise AccelError(f"{path} is a file, not a checkpoint or a directory of them. For weights, use load_weights().")
    if not path.is_dir():
        return []
    found = [entry for child in path.iterdir() if (entry := _entry(child))]
    return sorted(found, reverse=True) or [entry for entry in [_entry(path)] if entry]


def plan(directory: Path, step: int, name: str | None, at_least: int) -> tuple[Path, int]:
    """Makes the directory ready, and returns the new checkpoint's path and sequence number."""
    directory.mkdir(parents=True, exist_ok=True)
    for child in list(directory.iterdir()):  # what a killed save left
        if _SCRATCH.fullmatch(child.name):
            _remove(child)
        elif child.name.startswith(_REPLACED):
            original = child.with_name(child.name.removeprefix(_REPLACED))
            _remove(child) if original.exists() else child.rename(original)
    sequence = max([at_least, *(entry.sequence + 1 for child in directory.iterdir() if (entry := _entry(child)))])
    target = directory / (name or f"ckpt-{sequence:06}-step-{step}")
    if target.is_symlink() or (target.exists() and not _entry(target)):
        raise AccelError(f"{target} exists and is not a checkpoint, so it is left alone. Choose another name.")
    return target, sequence


def names_one_checkpoint(path: Path) -> bool:
    return bool(_NUMBERED.fullmatch(path.name))


def check_name(name: str) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[^./\\\0][^/\\\0]*", name) or _NUMBERED.fullmatch(name):
        raise AccelError(f"save() got name={name!r}. Use a plain folder name, such as 'best'.")


def commit(target: Path, content: Content, sequence: int, keep: int | None, damaged: Collection[Path]) -> None:
    """`damaged` holds those whose sizes are right and whose checksums are known not to be."""
    scratch, replaced = _scratch_beside(target), target.with_name(_REPLACED + target.name)
    scratch.mkdir()
    try:
        format.write(scratch, content, sequence)
        _flush(scratch)
        if target.exists():
            target.rename(replaced)
        scratch.rename(target)
    except BaseException:
        _remove(scratch)
        raise
    _flush(target.parent)
    if replaced.exists():
        _remove(replaced)
    if keep is not None:
        whole = [each.path for each in entries(target.parent) if each.is_numbered and _looks_whole(each.path)]
        for old in [each for each in whole if each not in damaged][keep:]:
            _remove(old)


def _entry(folder: Path) -> Entry | None:
    if _SCRATCH.fullmatch(folder.name) or folder.name.startswith("left-from-") or not os.path.isdir(folder):
        return None
    if numbered := _NUMBERED.fullmatch(folder.name):
        return Entry(True, int(numbered[1]), folder)
    try:
        return Entry(False, format.read_manifest(folder)["sequence"], folder)
    except (DamagedError, OSError):
        return Entry(False, 0, folder) if all(os.path.isfile(folder / each) for each in _TELLTALES) else None
    except AccelError:  # of a newer version, which loading it will say
        return Entry(False, 0, folder)


def _looks_whole(folder: Path) -> bool:
    try:
        return not folder.is_symlink() and bool(format.verify(folder, contents=False))
    except (AccelError, OSError):
        return False


def _remove(folder: Path) -> None:
    """It vanishes in one rename. Files that others have put in it stay, in a folder named for that."""
    with suppress(OSError):  # the new checkpoint is safe, and the next save tries again
        is_scratch, doomed = _SCRATCH.fullmatch(folder.name), folder.rename(_scratch_beside(folder))
        try:
            own = [*format.read_manifest(doomed)["files"], format.MANIFEST]
        except AccelError:  # with no manifest, only what a save was still writing is known to be accel's
            own = [file.name for file in doomed.iterdir() if is_scratch and OWN_FILE.fullmatch(file.name)]
        for name in own:
            (doomed / name).unlink(missing_ok=True)
        if any(doomed.iterdir()):
            label = folder.name.removeprefix(_REPLACED).lstrip(".")
            doomed.rename(folder.with_name(f"left-from-{label}-{secrets.token_hex(2)}"))
        else:
            doomed.rmdir()


def _scratch_beside(path: Path) -> Path:
    return path.with_name(f".accel-scratch-{secrets.token_hex(6)}")


def _flush(folder: Path) -> None:
    with suppress(OSError):  # some file systems cannot, and need not
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
