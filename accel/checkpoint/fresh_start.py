"""Judges whether a path with no checkpoint is a run's first start, or a mistake that would start it over."""

import difflib
import re
from contextlib import suppress

from accel.checkpoint import store
from accel.checkpoint.storage import Storage
from accel.checkpoint.url import Place
from accel.errors import AccelError, first_few, warn

_WEIGHTS_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".tar")
_WEIGHTS_STEM = re.compile(r"model|weights|checkpoint|ckpt|best|last")
_FOLDERS_SEARCHED = 50  # the directory may hold a whole dataset


def announce(storage: Storage, path: Place) -> str:
    """The line to log when `load` finds nothing. Raises if that cannot be a fresh start, and warns in doubt."""
    path = path.absolute()
    with suppress(OSError):  # the surroundings may not be readable
        _refuse_dead_ends(storage, path)
        if doubt := _doubt_from_inside(storage, path) if storage.exists(path) else _doubt_from_name(storage, path):
            warn(f"load() found no checkpoint at {path}, so it returns None and the run starts afresh. {doubt}")
    return f"accel: no checkpoint at {path} yet, so nothing is loaded"


def _refuse_dead_ends(storage: Storage, path: Place) -> None:
    if storage.lacks_root(path):
        raise AccelError(
            f"There is no checkpoint at {path}, since its bucket does not exist. Check the URL, or make it."
        )
    for each in (path, *path.parents, *filter(store.names_one_checkpoint, storage.children(path))):
        if storage.is_link(each) and not storage.exists(each):
            raise AccelError(
                f"load() cannot follow the link {each}, which leads nowhere. "
                "Mount or restore its target, or remove the link to start afresh."
            )
        if each in path.parents and storage.is_file(each):
            raise AccelError(f"There is no checkpoint at {path}, since {each} is a file. Check the path.")


def _doubt_from_name(storage: Storage, path: Place) -> str | None:
    """Other runs' directories beside it are no reason for doubt, and nor are snapshots with unlike names."""
    if path.suffix in _WEIGHTS_SUFFIXES:
        return "That looks like a file's name: give the directory that was passed to save(), or use load_weights()."
    beside = [entry for entry in store.entries(storage, path.parent) if entry.path != path.parent]
    # Names that differ only in their numbers, as those of folds do, are a series and not a slip.
    unlike = [entry.path.name for entry in beside if _without_digits(entry.path.name) != _without_digits(path.name)]
    if close := difflib.get_close_matches(path.name, unlike, 1, 0.7):
        return f"Did you mean {path.with_name(close[0])}?"
    if any(entry.is_numbered for entry in beside):
        return f"To resume from the newest of those beside it, give {path.parent}."
    return None


def _doubt_from_inside(storage: Storage, path: Place) -> str | None:
    children = sorted(storage.children(path))
    files = [each.name for each in children if each.suffix in _WEIGHTS_SUFFIXES and _WEIGHTS_STEM.search(each.stem)]
    if files:
        return f"It holds {first_few(files)}, which save() did not write: for such weights, use load_weights()."
    for folder in children[:_FOLDERS_SEARCHED]:
        with suppress(OSError):
            if any(map(store.names_one_checkpoint, storage.children(folder))):
                return f"Did you mean {folder}, which has some?"
    return None


def _without_digits(name: str) -> str:
    return re.sub(r"\d+", "", name)
