"""Which loader is which, and where each one is."""

import dataclasses
import itertools
import math
import os
import weakref
from collections import UserDict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, StackDataset, Subset, TensorDataset

from accel.comm.communicator import Communicator, digest_of
from accel.errors import AccelError

# Tells map-style datasets apart by what they hold for their samples, such as a split's indices.
# It loads no sample: those may be random, and loading one may open a file that workers must open for themselves.

Survey = dict[str, list[Any]]  # by the path of a list or array, a few numbers or names from all over it

_ROWS = 64
_FEWEST_ROWS = 8  # of an array that is shorter than its dataset, as when each entry gives several samples
_DEPTH = 8
_CONTAINERS = (Subset, ConcatDataset, TensorDataset, StackDataset)


class Surveys:
    """An array of the script's own dataset is surveyed once, since each process may then fill it as a cache."""

    def __init__(self) -> None:
        self._known: weakref.WeakKeyDictionary[Any, dict[str, tuple[int, Survey]]] = weakref.WeakKeyDictionary()

    def of(self, dataset: Any) -> Survey:
        return dict(self._walk(dataset, "dataset", 0, _DEPTH))

    def name(self, dataset: Any) -> str:
        """A name that is the same for a dataset that is built again, also in a later job."""
        labels = [value for value in getattr(dataset, "__dict__", {}).values() if isinstance(value, str)]
        return digest_of((type(dataset).__name__, _length(dataset), labels, self.of(dataset))).hex()

    def _walk(self, value: Any, path: str, samples: int, depth: int) -> Iterator[tuple[str, list[Any]]]:
        """The lists and arrays in `value` that may hold so many samples."""
        if not depth or isinstance(value, str | bytes | type):
            return
        if isinstance(value, dict | UserDict):  # another mapping may read from a file
            if len(value) < samples:
                for key in list(value)[:_ROWS]:
                    yield from self._walk(value[key], f"{path}[{key!r}]", samples, depth - 1)
        elif type(value) in (list, tuple) and value and _holds_samples(value[0], samples, len(value)):
            for place, part in enumerate(value[:_ROWS]):
                yield from self._walk(part, f"{path}[{place}]", samples, depth - 1)
        elif _is_array(value):
            if (length := _length(value)) >= min(max(samples, 1), _FEWEST_ROWS):
                rows = getattr(value, "iloc", value)  # pandas
                yield path, [_summary(rows[place]) for place in range(0, length, math.ceil(length / _ROWS))]
        elif isinstance(value, Dataset) or (not samples and hasattr(value, "__dict__")):
            yield from ((path + rest, found) for rest, found in self._attributes(value, depth).items())

    def _attributes(self, dataset: Any, depth: int) -> Survey:
        known: dict[str, tuple[int, Survey]] = {}
        if type(dataset) not in _CONTAINERS:
            with suppress(TypeError):  # it is not hashable
                known = self._known.setdefault(dataset, known)
        samples, attributes = max(_length(dataset), 1), getattr(dataset, "__dict__", {})
        for name, value in attributes.items():
            if name not in known or known[name][0] != id(value):
                known[name] = id(value), dict(self._walk(value, f".{name}", samples, depth - 1))
        return {path: found for name in attributes for path, found in known[name][1].items()}


def check_datasets_alike(comm: Communicator, call: str, survey: Survey) -> None:
    """Raises on all processes unless their datasets hold the same."""
    first, *others = comm.all_gather_distinct(call, survey)
    for other in others:
        for path in sorted(first.keys() & other.keys()):
            if not all(map(_is_close, first[path], other[path])):
                raise AccelError(
                    f"The dataset differs between processes, in {path}, so samples would be lost, or leak between the "
                    "parts of a split. After set_up(), or with a seed by rank, each process draws its own numbers: "
                    "split or shuffle before that, or with generator=torch.Generator().manual_seed(0). If each process "
                    "is meant to have other data, pass sharded=True to set_up_loader; if the samples are in fact "
                    "the same, sharded=False."
                )


def _is_array(value: Any) -> bool:
    """Whether indexing it runs none of the script's code."""
    if type(value) is Tensor:
        return value.layout == torch.strided and not value.is_nested
    return type(value) in (list, tuple, range, numpy.ndarray, numpy.memmap) or hasattr(type(value), "iloc")


def _holds_samples(first: Any, samples: int, length: int) -> bool:
    """Whether a list that begins with `first` is one of datasets or of columns, and not of samples."""
    if isinstance(first, Dataset):
        return True
    return length < samples and isinstance(first, list | tuple | Tensor | numpy.ndarray)


def _summary(row: Any, depth: int = 3) -> Any:
    """A sample's entry as a few numbers and names, with None for what cannot be compared."""
    if isinstance(row, str | os.PathLike):
        return os.path.basename(row)[-80:]  # hosts may keep the same files in different folders
    if isinstance(row, bool | int | float):
        return float(row) if isinstance(row, float) else int(row)  # a subclass may not pickle
    if isinstance(row, Tensor):
        if type(row) is not Tensor or row.layout != torch.strided or row.is_meta or row.is_quantized or row.is_nested:
            return None
        row = _spread(row.detach().reshape(-1)).cpu()
        row = (row.abs().float() if row.is_complex() else row.float() if row.is_floating_point() else row).numpy()
    if hasattr(type(row), "iloc"):
        row = row.to_numpy()
    if isinstance(row, numpy.ndarray | numpy.generic):
        flat = _spread(numpy.asarray(row).reshape(-1))
        if flat.dtype.kind in "biuf":
            return (float if flat.dtype.kind == "f" else int)(flat.sum(dtype="f8" if flat.dtype.kind == "f" else "i8"))
        row = flat.tolist()
    row = row if isinstance(row, dict | UserDict | list | tuple) else getattr(row, "__dict__", None)  # a record
    parts = list(row.values()) if isinstance(row, dict | UserDict) else row
    return [_summary(part, depth - 1) for part in parts[:8]] if depth and isinstance(parts, list | tuple) else None


def _is_close(one: Any, other: Any) -> bool:
    """Hosts may round differently, and only one may have filled a cache."""
    if isinstance(one, list) and isinstance(other, list):
        return all(map(_is_close, one, other))
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=1e-4, abs_tol=1e-4) or (math.isnan(one) and math.isnan(other))
    return one is None or other is None or bool(one == other)


def _spread(flat: Any) -> Any:
    return flat[:: len(flat) // _ROWS | 1]


def _length(sized: Any) -> int:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return 0


# Where each loader is, in terms that hold for any number of processes.


@dataclass(frozen=True)
class Proof:
    """What lets a resume check that a stream is back in its place, and get there from the start of its pass if not."""

    next_mark: int  # a checksum of the item that comes next
    first_mark: int | None  # and of the pass's first, which shows at once whether the stream repeats itself
    state_at_start: Any  # the stream's own state_dict as the pass began, if that is known


@dataclass(frozen=True)
class Position:
    """How far a loader has been read."""

    epoch: int
    batches: int = 0  # dealt so far in this epoch, over all processes
    done: bool = False  # every batch is dealt, but the loop has not ended
    stream: Any = None  # the stream's own state_dict at this point, if it has one
    stream_ended: bool = False  # that state is from after its last item, and so belongs to its next pass
    shuffle: int | None = None  # the epoch that ordered the data, which the script's own set_epoch may have chosen
    proof: Proof | None = None
    earlier: int = 0  # the passes that the run has made with other loaders in this one's role
    seeds: list[int] | None = None  # the pass's, unless they follow from the run's first seed
    passes_over: bool = False  # the script has left a batch of this pass untrained
    split_over: int | None = None  # how many ways a loader split the data itself, if that has changed since: 0 for not

    @property
    def number(self) -> int:
        """The pass, as the run counts them."""
        return self.epoch + self.earlier

    def at_start(self) -> "Position":
        return Position(self.epoch, earlier=self.earlier)


# A checkpoint has these fields only where they are in use.
_OPTIONAL = {"earlier": 0, "seeds": None, "passes_over": False, "split_over": None}


@dataclass(frozen=True)
class Shape:
    """The facts about a loader that give its position a meaning."""

    length: int | None  # of the dataset, or else of the loader
    batch_size: int | None
    shards: int | None  # the process count, for a loader that splits the data itself


class Cursor:
    """One loader's positions before and after its current batch. Between batches they are the same."""

    def __init__(self, loader: object, role: str, shape: Shape, slot: int) -> None:
        self.loader = weakref.ref(loader)  # a window that began in its pass may outlast it
        self.role, self.shape = role, shape
        self.slot = slot  # tells apart the loaders that are read beside the driver at once
        self.backward_count: int | None = None  # the run's, as the latest pass gave its first batch
        self.window_start: tuple[object, Position] | None = None  # the latest window that it gave a batch for
        self.has_trained = role != "standby"  # which is taken for an evaluation's until a backward comes in its loop
        self.move_to(Position(0))

    def move_to(self, position: Position, *, resumes: bool = False) -> None:
        self.before = self.after = position
        self.resumes = resumes  # the next loop goes on from here, where it would restart the epoch

    def was_trained_on(self, backward_count: int) -> bool:
        """Whether a backward has come since the latest pass gave its first batch, or before a load that resumed it."""
        return self.backward_count is not None and self.backward_count < backward_count

    def next_number(self, backward_count: int) -> int:
        """The run's first pass that this loader has not used."""
        is_used = self.after.batches and (self.resumes or self.after.done or self.was_trained_on(backward_count))
        return self.after.number + bool(is_used)

    def saved(self, position: Position) -> dict[str, Any]:
        """One of this loader's positions, as a checkpoint holds it."""
        fields = dict(vars(position))
        proof = fields.pop("proof")
        optional = {name: value for name, default in _OPTIONAL.items() if (value := fields.pop(name)) != default}
        saved = {"role": self.role, "shape": vars(self.shape), "position": fields} | optional
        saved |= {} if self.has_trained else {"has_trained": False}
        return saved if proof is None else saved | {"proof": vars(proof)}

    def fitted(self, saved: dict[str, Any]) -> Position:
        """A saved position, for this loader as it is now."""
        then, now = Shape(**saved["shape"]), self.shape
        fields = saved["position"] | {name: saved[name] for name in _OPTIONAL if name in saved}
        position = Position(**fields, proof=Proof(**saved["proof"]) if "proof" in saved else None)
        if not saved.get("has_trained", True):  # it may have other data by now, and must not lose its first batches
            return position.at_start()
        if then.length != now.length and then.shards == now.shards:
            raise AccelError(
                f"The checkpoint's {self.role} loader had a dataset of length {then.length}, and this one has "
                f"{now.length}. Resume with the same data, or start from the weights alone with load_weights()."
            )
        if position.done or not position.batches:
            return position if then.shards == now.shards else dataclasses.replace(position, stream=None)
        if then.shards != now.shards or position.split_over is not None:  # its next loop is refused
            split_over = (then.shards or 0) if position.split_over is None else position.split_over
            return dataclasses.replace(position, stream=None, proof=None, split_over=split_over)
        if then.batch_size == now.batch_size:
            return position
        samples = position.batches * (then.batch_size or 0)
        if not samples or not now.batch_size or samples % (now.batch_size * (now.shards or 1)):
            raise AccelError(
                f"The checkpoint stopped after {position.batches} batches of size {then.batch_size}, which is no whole "
                f"number of batches of size {now.batch_size}. Resume with the old batch size, or one that divides."
            )
        return dataclasses.replace(position, batches=samples // now.batch_size, proof=None)


class Cursors:
    """The cursors of all loaders that are alive. A checkpoint's go to them by role, in the order of set-up."""

    def __init__(self) -> None:
        self._alive: weakref.WeakValueDictionary[int, Cursor] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        self._waiting: list[dict[str, Any]] = []  # loaded before their loaders were set up
        # By role and slot, the one that began a pass last. It is kept, and so saved, for the loader that follows it.
        self._latest: dict[tuple[str, int], Cursor] = {}
        self._slots = (0, 0)  # the run's backward count as a side loader was last set up, and how many were then
        self.surveys = Surveys()

    def add(self, loader: object, role: str, shape: Shape, backward_count: int) -> Cursor:
        """A loader that is set up after some training follows the one that was in its place before."""
        slot = 0
        if role in ("side", "standby"):
            slot = self._slots[1] if self._slots[0] == backward_count else 0
            self._slots = backward_count, slot + 1
        cursor = self._alive[next(self._numbers)] = Cursor(loader, role, shape, slot)
        if saved := next((entry for entry in self._waiting if entry["role"] == role), None):
            self._waiting = [entry for entry in self._waiting if entry is not saved]
            self._resume(cursor, cursor.fitted(saved), saved)
        return cursor

    def begin_pass(self, cursor: Cursor, start: Position, backward_count: int) -> Position:
        """Counts a pass for the run. One from an epoch's start comes after those of the loader that was read last."""
        latest = self._latest.get((cursor.role, cursor.slot), cursor)
        self.make_latest(cursor)
        if start.batches:  # it stands for the training before a load
            self._slots = backward_count, 0
        unused = start.number if start.batches or latest is cursor else latest.next_number(backward_count)
        return dataclasses.replace(start, earlier=unused - start.epoch) if unused > start.number else start

    def make_latest(self, cursor: Cursor) -> None:
        self._latest[cursor.role, cursor.slot] = cursor

    def _resume(self, cursor: Cursor, position: Position, saved: dict[str, Any]) -> None:
        cursor.move_to(position, resumes=True)
        cursor.slot, cursor.has_trained = saved["slot"], saved.get("has_trained", True)
        if cursor.next_number(0) >= self._latest.get((cursor.role, cursor.slot), cursor).next_number(0):
            self.make_latest(cursor)

    def positions(self, *, after: bool) -> dict[Cursor, Position]:
        """Where each loader is, before or after its current batch."""
        cursors = [reference() for reference in self._alive.valuerefs()]  # each window asks, and values() is slow
        return {cursor: cursor.after if after else cursor.before for cursor in cursors if cursor is not None}

    def state_dict(self, positions: dict[Cursor, Position]) -> list[dict[str, Any]]:
        """The training loaders at `positions`. One that was set up since those were taken is before its batch."""
        live = [
            cursor.saved(positions.get(cursor, cursor.before)) | {"slot": cursor.slot}
            for cursor in self._alive.values()
            if cursor.role != "evaluation"
        ]
        entries = [*live, *map(dict, self._waiting)]
        for entry, slot in zip(entries, _usual_slots(entries), strict=True):
            if entry["slot"] == slot:
                del entry["slot"]
        return entries

    def fit_state_dict(self, state: list[dict[str, Any]]) -> "FittedState":
        """Matches saved positions to the loaders as they are now, or raises. It changes nothing."""
        waiting = [{"slot": slot} | entry for entry, slot in zip(state, _usual_slots(state), strict=True)]
        moves = {}
        for cursor in (cursor for cursor in self._alive.values() if cursor.loader() is not None):
            if saved := next((entry for entry in waiting if entry["role"] == cursor.role), None):
                waiting = [entry for entry in waiting if entry is not saved]
                moves[cursor] = cursor.fitted(saved), saved
        return FittedState(moves, waiting)

    def load_state_dict(self, state: "FittedState") -> None:
        self._waiting = state.waiting
        self._latest.clear()
        for cursor, (position, saved) in state.moves.items():
            self._resume(cursor, position, saved)


def _usual_slots(entries: list[dict[str, Any]]) -> list[int]:
    """The slots that these loaders have if they were set up at once, which a checkpoint so leaves out."""
    sides = itertools.count()
    return [next(sides) if entry["role"] == "side" else 0 for entry in entries]


class FittedState(NamedTuple):
    """Saved positions, matched to the loaders."""

    moves: dict[Cursor, tuple[Position, dict[str, Any]]]  # with the entry that each is from
    waiting: list[dict[str, Any]]  # for loaders that are not set up yet
