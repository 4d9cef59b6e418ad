"""Where each loader is, in terms that hold for any number of processes."""

import dataclasses
import itertools
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

from accel.data.survey import Surveys
from accel.errors import AccelError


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

    def __init__(self, role: str, shape: Shape, slot: int) -> None:
        self.role, self.shape = role, shape
        self.slot = slot  # tells apart the loaders that are read beside the driver at once
        self.backward_count: int | None = None  # the run's, as the latest pass gave its first batch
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
        return saved if proof is None else saved | {"proof": vars(proof)}

    def fitted(self, saved: dict[str, Any]) -> Position:
        """A saved position, for this loader as it is now."""
        then, now = Shape(**saved["shape"]), self.shape
        fields = saved["position"] | {name: saved[name] for name in _OPTIONAL if name in saved}
        position = Position(**fields, proof=Proof(**saved["proof"]) if "proof" in saved else None)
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

    def add(self, role: str, shape: Shape, backward_count: int) -> Cursor:
        """A loader that is set up after some training follows the one that was in its place before."""
        slot = 0
        if role == "side":
            slot = self._slots[1] if self._slots[0] == backward_count else 0
            self._slots = backward_count, slot + 1
        cursor = self._alive[next(self._numbers)] = Cursor(role, shape, slot)
        if saved := next((entry for entry in self._waiting if entry["role"] == role), None):
            self._waiting = [entry for entry in self._waiting if entry is not saved]
            self._resume(cursor, cursor.fitted(saved), saved["slot"])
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

    def _resume(self, cursor: Cursor, position: Position, slot: int) -> None:
        cursor.move_to(position, resumes=True)
        cursor.slot = slot
        if cursor.next_number(0) >= self._latest.get((cursor.role, slot), cursor).next_number(0):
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
        for cursor in self._alive.values():
            if saved := next((entry for entry in waiting if entry["role"] == cursor.role), None):
                waiting = [entry for entry in waiting if entry is not saved]
                moves[cursor] = cursor.fitted(saved), saved["slot"]
        return FittedState(moves, waiting)

    def load_state_dict(self, state: "FittedState") -> None:
        self._waiting = state.waiting
        self._latest.clear()
        for cursor, (position, slot) in state.moves.items():
            self._resume(cursor, position, slot)


def _usual_slots(entries: list[dict[str, Any]]) -> list[int]:
    """The slots that these loaders have if they were set up at once, which a checkpoint so leaves out."""
    sides = itertools.count()
    return [next(sides) if entry["role"] == "side" else 0 for entry in entries]


class FittedState(NamedTuple):
    """Saved positions, matched to the loaders."""

    moves: dict[Cursor, tuple[Position, int]]  # with each one's slot
    waiting: list[dict[str, Any]]  # for loaders that are not set up yet
