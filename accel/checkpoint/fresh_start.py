"""Judges whether a path with no checkpoint is a run's first start, or a mistake that would start it over."""

import difflib
import itertools
import re
from collections.abc import Iterator
from contextlib import suppress

from accel.checkpoint import store
from accel.checkpoint.storage import Place, Storage
from accel.errors import AccelError, first_few

_MODEL_SUFFIXES = (".pth", ".ckpt", ".distcp")
_TENSOR_SUFFIXES = (".pt", ".bin", ".safetensors", ".tar")  # which a run's data and settings may have too
# The words in the names that scripts and libraries give to: a saved moment of a run, its weights, and its other state.
_MOMENTS = {"checkpoint", "checkpoints", "ckpt", "ckpts", "snapshot", "best", "last", "latest", "final"}
_COUNTS = {"step", "epoch", "iter", "version"}
_WEIGHTS = {"model", "weights"}
_TRAINING_STATE = {"optimizer", "optim", "scheduler"}
_SETTINGS = {"config", "args", "class"}
_FOLDERS_SEARCHED = 50  # the directory may hold a whole dataset


def check_fresh_start(storage: Storage, path: Place) -> None:
    """Raises unless `path`, at which `load` has found no checkpoint, is a new run's directory."""
    with suppress(OSError):  # the surroundings may not be readable
        _refuse_dead_ends(storage, path)
        if (
            doubt := _doubt_from_inside(storage, path)
            if storage.is_committed(path)
            else _doubt_from_name(storage, path)
        ):
            raise AccelError(
                f"load() found no checkpoint at {path}, and that does not look like a new run's directory. {doubt} "
                "To start afresh, give an empty directory, or a new one with another name."
            )


def _refuse_dead_ends(storage: Storage, path: Place) -> None:
    if storage.lacks_root(path):
        raise AccelError(
            f"There is no checkpoint at {path}, since its bucket does not exist. Check the URL, or make it."
        )
    for place in (path, *path.parents, *filter(store.names_one_checkpoint, storage.children(path))):
        if storage.is_link(place) and not storage.exists(place):
            raise AccelError(
                f"load() cannot follow the link {place}, which leads nowhere. "
                "Mount or restore its target, or remove the link to start afresh."
            )
        if place in path.parents and storage.is_file(place):
            raise AccelError(f"There is no checkpoint at {path}, since {place} is a file. Check the path.")


def _doubt_from_name(storage: Storage, path: Place) -> str | None:
    """Other runs' directories beside it are no reason for doubt, and nor are snapshots with unlike names."""
    if path.suffix in (*_MODEL_SUFFIXES, *_TENSOR_SUFFIXES):
        return "That looks like a file's name: give the directory that was passed to save(), or use load_weights()."
    beside = [entry for entry in store.entries(storage, path.parent) if entry.path != path.parent]
    # Names that differ only in their numbers, as those of folds do, are a series and not a slip.
    unlike = [entry.path.name for entry in beside if _without_digits(entry.path.name) != _without_digits(path.name)]
    if close := difflib.get_close_matches(path.name, unlike, 1, 0.7):
        return f"Did you mean {path.with_name(close[0])}?"
    if any(entry.is_numbered for entry in beside) and (path.name.isdigit() or _names_a_moment(path)):
        return f"To resume from the newest of those beside it, give {path.parent}."
    return None


def _doubt_from_inside(storage: Storage, path: Place) -> str | None:
    for folder, is_for_checkpoints in itertools.islice(_folders_in(storage, path), _FOLDERS_SEARCHED):
        with suppress(OSError):
            children = [child for child in sorted(storage.children(folder)) if not child.name.startswith(".")]
            if folder != path and any(map(store.names_one_checkpoint, children)):
                return f"Did you mean {folder}, which has some?"
            saved = [file for file in children if _holds_a_run(file, weights_count=is_for_checkpoints)]
            if names := [file.name for file in saved if storage.is_file(file)]:
                return (
                    f"{folder} holds {first_few(names)}, which save() did not write there. "
                    "To start from such weights, use load_weights()."
                )
    return None


def _folders_in(storage: Storage, path: Place) -> Iterator[tuple[Place, bool]]:
    """Breadth first, and with whether it is a place for checkpoints. Only below those does the search go on."""
    folders = [(path, True)]
    for folder, is_for_checkpoints in folders:
        yield folder, is_for_checkpoints
        with suppress(OSError):
            children = storage.committed_children(folder) if is_for_checkpoints else []
            visible = [child for child in sorted(children) if not child.name.startswith(".")]
            found = [(child, _names_a_moment(child) or child.name == "lightning_logs") for child in visible]
            folders += sorted(found, key=lambda pair: not pair[1])


def _holds_a_run(file: Place, *, weights_count: bool) -> bool:
    """Weights alone do not count in a folder such as `base`, where a script may keep those that it starts from."""
    words = _words(file)
    if file.suffix == ".distcp" or re.fullmatch(r"random_states_\d+\.pkl", file.name):
        return True
    if file.suffix in ("", ".pkl"):
        return bool(words & (_MOMENTS | _TRAINING_STATE)) and weights_count and not words & _SETTINGS
    if file.suffix in _MODEL_SUFFIXES and weights_count:
        return not words & _SETTINGS
    telling = _TRAINING_STATE | (_WEIGHTS | _MOMENTS | _COUNTS if weights_count else set())
    return file.suffix in (*_MODEL_SUFFIXES, *_TENSOR_SUFFIXES) and bool(words & telling) and not words & _SETTINGS


def _names_a_moment(path: Place) -> bool:
    return bool(_words(path) & (_MOMENTS | _COUNTS))


def _words(path: Place) -> set[str]:
    return set(re.findall("[a-z]+", path.stem.lower()))


def _without_digits(name: str) -> str:
    return re.sub(r"\d+", "", name)
