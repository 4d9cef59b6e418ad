"""Where each loader is, in terms that hold for any number of processes."""

import dataclasses
import itertools
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

from accel.errors import AccelError, warn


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


@dataclass(frozen=True)
class Shape:
    """The facts about a loader that give its position a meaning."""

    length: int | None  # of the dataset, or else of the loader
    batch_size: int | None
    shards: int | None  # the process count, for a loader that splits the data itself


class Cursor:
    """One loader's positions before and after its current batch. Between batches they are the same."""

    def __init__(self, role: str, shape: Shape) -> None:
        self.role, self.shape = role, shape
        self.move_to(Position(0))

    def move_to(self, position: Position, *, resumes: bool = False) -> None:
        self.before = self.after = position
        self.resumes = resumes  # the next loop goes on from here, where it would restart the epoch

    def saved(self, position: Position) -> dict[str, Any]:
        """One of this loader's positions, as a checkpoint holds it."""
        fields = dict(vars(position))
        proof = fields.pop("proof")
        saved = {"role": self.role, "shape": vars(self.shape), "position": fields}
        return saved if proof is None else saved | {"proof": vars(proof)}

    def fitted(self, saved: dict[str, Any]) -> Position:
        """A saved position, for this loader as it is now."""
        then, now = Shape(**saved["shape"]), self.shape
        position = Position(**saved["position"], proof=Proof(**saved["proof"]) if "proof" in saved else None)
        if then.length != now.length and then.shards == now.shards:
            raise AccelError(
                f"The checkpoint's {self.role} loader had a dataset of length {then.length}, and this one has "
                f"{now.length}. Resume with the same data, or start from the weights alone with load_weights()."
            )
        if position.done or not position.batches:
            return position if then.shards == now.shards else dataclasses.replace(position, stream=None)
        if then.shards != now.shards:
            warn(
                f"The data was split by its own loader over {then.shards} processes, and now over {now.shards}, "
                f"so epoch {position.epoch} starts again from its beginning."
            )
            return Position(position.epoch)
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

    def add(self, role: str, shape: Shape) -> Cursor:
        cursor = self._alive[next(self._numbers)] = Cursor(role, shape)
        for saved in self._waiting:
            if saved["role"] == role:
                self._waiting.remove(saved)
                cursor.move_to(cursor.fitted(saved), resumes=True)
                break
        return cursor

    def positions(self, *, after: bool) -> dict[Cursor, Position]:
        """Where each loader is, before or after its current batch."""
        cursors = [reference() for reference in self._alive.valuerefs()]  # each window asks, and values() is slow
        return {cursor: cursor.after if after else cursor.before for cursor in cursors if cursor is not None}

    def state_dict(self, positions: dict[Cursor, Position]) -> list[dict[str, Any]]:
        """The training loaders at `positions`. One that was set up since those were taken is before its batch."""
        live = [
            cursor.saved(positions.get(cursor, cursor.before))
            for cursor in self._alive.values()
            if cursor.role != "evaluation"
        ]
        return [*live, *self._waiting]

    def fit_state_dict(self, state: list[dict[str, Any]]) -> "FittedState":
        """Matches saved positions to the loaders as they are now, or raises. It changes nothing."""
        waiting, moves = list(state), {}
        for cursor in self._alive.values():
            if saved := next((each for each in waiting if each["role"] == cursor.role), None):
                waiting = [each for each in waiting if each is not saved]
                moves[cursor] = cursor.fitted(saved)
        return FittedState(moves, waiting)

    def load_state_dict(self, state: "FittedState") -> None:
        self._waiting = state.waiting
        for cursor, position in state.moves.items():
            cursor.move_to(position, resumes=True)


class FittedState(NamedTuple):
    """Saved positions, matched to the loaders."""

    moves: dict[Cursor, Position]
    waiting: list[dict[str, Any]]  # for loaders that are not set up yet
