"""What an update knows about the data."""

import itertools
import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, Self

from torch import Tensor

from accel import torch_private
from accel.config import Config
from accel.config.model import SIZE_KEYS
from accel.data.position import Cursor, Cursors, FittedState, Position
from accel.data.sharding import BatchSharding, sharding_for, update_size_key
from accel.errors import AccelError, ConfigError, warn
from accel.model.buffers import Buffers
from accel.randomness import Randomness
from accel.tensors import leaves

NEXT_FORWARD = "the next training forward, for rank 0's buffers"
UNEQUAL_LOADERS = (
    "Every process must build the same loader and set the same epoch; a sampler or stream with a random generator "
    "of its own needs a fixed seed. If the loader splits the data by itself, pass sharded=True to set_up_loader."
)


class Forward(Enum):
    """Where the model's latest training forward stands."""

    NONE = auto()
    AWAITING_BACKWARD = auto()
    STALE = auto()  # it was on an earlier batch than the driving loader's latest


class JointPart(Enum):
    """Which of the functions that the script gave to `backward_joint` is running."""

    FORWARD = "forward"
    LOSS = "loss_fn"  # on the rows of all processes


@dataclass
class Batch:
    """One process's batch of a turn, in which each process is dealt one."""

    data: Any
    samples: int
    stream_state: Any  # the stream's own state_dict after this turn, if it has one
    number: int  # in the epoch, counted over all processes
    turn: range  # the numbers that its turn deals, which need not include a filler's
    is_last: bool = False  # no process has a batch after this turn
    is_filler: bool = False
    next_mark: int | None = None  # of a stream's first item after this turn
    checksum: int | None = None  # of its data on the host, for the record
    integers: Sequence[tuple[Tensor, Tensor]] = ()  # those of its tensors, on the device and as they were loaded


@dataclass
class EpochLength:
    """An epoch of the driving loader, in the units that a script might size a schedule by."""

    batches: int  # over all processes: the plain loader's length
    places: int  # those, and any gaps that unequal shards leave
    turns: int  # the length of the loader that is set up
    updates: int
    is_known_to_script: bool  # it has read `updates_per_epoch`

    @classmethod
    def of(cls, batches: int, places: int, sharding: BatchSharding, is_known_to_script: bool) -> Self:
        updates = math.ceil(places / sharding.per_update)
        return cls(batches, places, sharding.count_turns(places), updates, is_known_to_script)


class SavedSize(NamedTuple):
    """The size of a checkpoint's updates."""

    batch_size: int | None
    batches: int


class Place(NamedTuple):
    """Where the training loader is."""

    turn: object  # tells its current batch from every other
    window: object  # the same for the window that this batch is for. None once that has closed, or the loop is left


class Mark(NamedTuple):
    """The run as the driving loader handed over a window's first batch. `Buffers.keep` has the buffers."""

    draws: dict[str, Any]
    closed_windows: int


class LostWindow(NamedTuple):
    """The first window that has been dropped for a dead process. A resume begins with it."""

    start: dict[Cursor, Position]
    fault: str | None  # why no checkpoint could lead to the unbroken run, as the end of a sentence


class BatchState:
    """The driving loader's current batch, and the length of a window."""

    def __init__(self, config: Config, data_size: int, randomness: Randomness, buffers: Buffers) -> None:
        self.config, self.randomness, self.buffers = config, randomness, buffers
        self._data_size = data_size
        # The driving loader's. Before there is one, the config's, if that needs no batch size.
        self.sharding = None if config.global_batch_size else sharding_for(config, data_size, None)
        self.batch_size: int | None = None  # of the standby loader that the sharding is for
        self.update_size_key = update_size_key(config)
        self._shardings: dict[int | None, BatchSharding] = {}  # by batch size
        self.driver: object = None
        self.batch: Batch | None = None
        self.turn: int | None = None  # tells that batch from every other
        self.is_loop_left = False  # by a break or an exception, while it had that batch
        self.is_fetched_in_evaluation = False  # an evaluation loop was left unfinished before that batch
        self.is_trained_on = False  # whether that batch has had a backward
        self.is_finished_with = False  # whether a micro-batch on that batch has ended
        self._gathered_at: int | None = None  # `backward_count` at this micro-batch's latest gather with a graph
        self.backward_count = 0
        self.epoch_length: EpochLength | None = None  # of the driving loader, if that is known
        self.is_length_read = False  # whether the script has called len() on a driving loader
        self.has_misread_epoch = False  # the script took an epoch's length before a load changed it
        self.cursors = Cursors()
        self.place: tuple[int, int] | None = None  # the epoch, and the turn in it, of the driver's latest batch
        self.orders: dict[object, object] = {}  # by training loader; equal where processes deal the same batches
        self.forward = Forward.NONE
        self.traced_loss: Any = None  # what the latest compiled forward has noted of its loss
        self.joint_part: JointPart | None = None
        self.are_rows_checked = False  # of a loss over all processes
        self.has_run_out = False  # and no backward has come since
        self.wants_checksums = False  # of the driving loader's batches
        self.checks: dict[object, Callable[[], None]] = {}  # the loaders' objections, which a backward may raise
        self.before_first_forward: Callable[[], object] = list  # until the first backward, also at each fetch
        self.open_windows: set[int] = set()  # the numbers of the update groups that have one
        self.closed_windows = 0
        self.mark: Mark | None = None
        self.lost_window: LostWindow | None = None  # from then on, `mark` stays
        self._marks = self._passes_ended = 0
        self.rewound_to: Mark | None = None  # during a save whose resume begins there
        # The tensors of this pass's batches that have had no backward, or must have no weight, by their ids.
        self._passed_over: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._first_batch: Mapping[int, Tensor] = {}  # the same, of the pass's first
        self._turns = itertools.count()
        self._expecting_reuse: set[int] = set()

    @property
    def accumulation_steps(self) -> int:
        return (self.sharding or self.known_sharding()).turns_per_update

    def known_sharding(self) -> BatchSharding:
        if self.sharding is None:
            raise ConfigError(
                "global_batch_size needs the training loader's batch size. "
                "Call set_up_loader(loader) before training, or set batches_per_update instead."
            )
        return self.sharding

    def set_accumulation_steps(self, steps: int) -> None:
        """Takes the place of the config's size of an update, and of a checkpoint's."""
        if self.open_windows:
            raise AccelError("accumulation_steps was set inside a window. Set it after an update, or acc.flush().")
        sizes = dict.fromkeys(SIZE_KEYS) | {"accumulation_steps": Config(accumulation_steps=steps).accumulation_steps}
        config = self.config.model_copy(update=sizes)
        self._set_sharding(sharding_for(config, self._data_size, None))
        self.config, self._shardings, self.update_size_key = config, {}, update_size_key(config)

    @property
    def samples(self) -> int:
        """The current batch's samples: 0 for a filler, and 1 with no loader."""
        return 1 if self.batch is None else self.batch.samples

    def weight_of_loss(self, given: object) -> object:
        """The weight that the script has given, or 0 for a filler."""
        return 0 if self.batch is not None and self.batch.is_filler else given

    def do_weights_matter(self) -> bool:
        """Whether an update has several batches to weigh against each other, or must round as if it had."""
        return self.config.bitwise or self.sharding != (1, 1)

    def find_place(self) -> Place:
        is_current = self.mark is not None and self.mark.closed_windows == self.closed_windows
        is_running = bool(self.open_windows) if self.batch is None else not self.is_loop_left
        return Place(self.turn, self.mark if is_current and is_running else None)

    def note_gather(self) -> None:
        """Notes that `gather(grad=True)` has joined rows with a graph."""
        self._gathered_at = self.backward_count

    def has_gathered(self) -> bool:
        """Whether this micro-batch has had such a gather."""
        return self._gathered_at is not None

    def is_gather_pending(self) -> bool:
        """Whether no backward pass, or skip in its place, has followed it yet."""
        return self._gathered_at == self.backward_count

    def shares_rows(self) -> bool:
        """Whether other processes' losses have rows of this one's current batch."""
        return self.has_gathered() and self._data_size > 1 and not (self.batch is not None and self.batch.is_filler)

    def finish_with_batch(self) -> None:
        """Notes that a micro-batch on the current batch has ended."""
        self.is_finished_with, self._gathered_at = True, None

    @contextmanager
    def revisiting(self, batch: Batch | None) -> Iterator[None]:
        """Makes an earlier batch the current one, for a forward that runs again."""
        current, forward, self.batch = self.batch, self.forward, batch
        try:
            yield
        finally:
            self.batch, self.forward = current, forward

    @contextmanager
    def running(self, part: JointPart) -> Iterator[None]:
        earlier, self.joint_part = self.joint_part, part
        try:
            yield
        finally:
            self.joint_part = earlier

    def sharding_for(self, batch_size: int | None) -> BatchSharding:
        """The sharding of a driving loader with this batch size."""
        if batch_size not in self._shardings:
            self._shardings[batch_size] = sharding_for(self.config, self._data_size, batch_size)
        return self._shardings[batch_size]

    def expect_batch_size(self, batch_size: int | None) -> None:
        """Takes a standby loader with this batch size, if there is one, for the one that is going to drive."""
        standing_by = (cursor for cursor in self.cursors.positions(after=False) if cursor.role == "standby")
        if any(cursor.shape.batch_size == batch_size for cursor in standing_by):
            with suppress(ConfigError):
                self.sharding, self.batch_size = self.sharding_for(batch_size), batch_size

    def find_saved_size(self, settings: Mapping[str, Any], loaders: Sequence[Mapping[str, Any]]) -> SavedSize | None:
        """The size to go on with, from a checkpoint's settings and loaders, unless the script has set another."""
        config, size = self.config, SavedSize(settings["batch_size"], settings["batches_per_update"])
        if (
            update_size_key(config) != "accumulation_steps"
            or config.accumulation_steps != settings["accumulation_steps"]
        ):
            return None
        # With no loader, or one that cuts its own batches by the process count, the script divides the work itself.
        shapes = [loader["shape"] for loader in loaders if loader["role"] in ("training", "standby")]
        if not size.batches or not any(shape["batch_size"] or not shape["shards"] for shape in shapes):
            return None
        cursors = [cursor for cursor in self.cursors.positions(after=False) if cursor.role in ("training", "standby")]
        candidates = [cursor for cursor in cursors if cursor.role == "training"][-1:] or cursors
        return None if candidates and all(own.shape.batch_size != size.batch_size for own in candidates) else size

    def find_misread_epoch(self, size: SavedSize | None) -> tuple[int, int] | None:
        """The updates in an epoch as the script has read them, and with this size, if those differ."""
        epoch = self.epoch_length
        if size is None or epoch is None or not (epoch.is_known_to_script or self.is_length_read):
            return None
        updates = math.ceil(epoch.places / size.batches)
        return None if updates == epoch.updates else (epoch.updates, updates)

    def keep_saved_size(self, size: SavedSize | None) -> None:
        """Makes updates of this size from now on, on any process count."""
        self.has_misread_epoch = self.find_misread_epoch(size) is not None
        if size is None or self.sharding_for(size.batch_size).per_update == size.batches:
            return
        self._shardings[size.batch_size] = BatchSharding(self._data_size, size.batches)
        self.update_size_key = "the checkpoint's batches_per_update"
        self._set_sharding(self._shardings[size.batch_size])

    def _set_sharding(self, sharding: BatchSharding) -> None:
        self.sharding = sharding
        if (epoch := self.epoch_length) is not None:
            vars(epoch).update(
                vars(EpochLength.of(epoch.batches, epoch.places, self.sharding, epoch.is_known_to_script))
            )

    def measure_epoch(self, batches: int, places: int, sharding: BatchSharding) -> EpochLength:
        """An epoch of a driving loader with this sharding."""
        epoch = EpochLength.of(batches, places, sharding, is_known_to_script=False)
        if self.batch is None:
            self.epoch_length = epoch
        return epoch

    def drive(self, driver: object, sharding: BatchSharding, batch: Batch | None = None) -> None:
        """Notes that the loader `driver` hands over `batch`, or with none, that it is new or starts a pass."""
        if not self.backward_count:
            self.before_first_forward()
        if batch is None:
            self._passed_over.clear()
        else:
            self._first_batch = _weakly(batch) if self.batch is None else self._first_batch
            self._leave_batch()
            self.make_mark()
        self._hand_over(driver, sharding, batch)
        overtakes_forward = batch is not None and self.forward is Forward.AWAITING_BACKWARD
        self.forward = Forward.STALE if overtakes_forward else Forward.NONE

    def take_over(self, driver: object, sharding: BatchSharding, batch: Batch, batch_size: int | None) -> None:
        """Is `drive`, for a batch that a standby loader has handed over already. Its forward may have run."""
        self._passed_over.clear()
        self._first_batch, self.batch_size = _weakly(batch), batch_size
        self._hand_over(driver, sharding, batch)

    def make_mark(self) -> None:
        """Keeps the way back to here, if a window may begin with the batch that is being handed over."""
        if not self.open_windows and self.lost_window is None:
            self.mark, self._marks = Mark(self.randomness.state_dict(), self.closed_windows), self._marks + 1
            self.buffers.keep()

    def _hand_over(self, driver: object, sharding: BatchSharding, batch: Batch | None) -> None:
        self.driver, self.sharding, self.batch, self.has_run_out = driver, sharding, batch, False
        self.is_finished_with, self.is_loop_left, self._gathered_at = False, False, None
        self.turn, self.is_trained_on = None if batch is None else next(self._turns), False

    def forget_batch(self) -> None:
        """Notes that the driving loader's latest batch has nothing to do with the losses to come."""
        self._passed_over.clear()
        self.batch, self.turn, self.has_run_out, self.is_loop_left = None, None, False, False

    def note_fetch(self, cursor: Cursor, after: Position) -> None:
        """Moves a loader's cursor past the batch that it hands over, and keeps the way back to the window's start."""
        window = self._window_for(cursor)
        if cursor.window_start is None or cursor.window_start[0] != window:
            cursor.window_start = window, cursor.after
        cursor.before, cursor.after = cursor.after, after

    def rewind(self, mark: Mark) -> None:
        """Takes the generators and buffers back to the window's start. The loaders follow at their next fetch."""
        self.randomness.rewind(mark.draws)
        self.buffers.rewind()
        for cursor in self.cursors.positions(after=False):
            if cursor.window_start is not None and cursor.window_start[0] == self._window_for(cursor):
                cursor.move_to(cursor.window_start[1], resumes=True)
        self.is_trained_on, self.forward = False, Forward.NONE

    def _window_for(self, cursor: Cursor) -> object:
        """What tells the window from others. A side loader's batch may be fetched before the driver's."""
        return (self._marks, None) if cursor.role == "training" else (self.closed_windows, self._passes_ended)

    def run_out(self) -> None:
        """Notes that the driving loader's pass has ended."""
        self._passes_ended += 1
        self._leave_batch()
        self._passed_over.update(self._first_batch)  # with which a replay would begin
        self.batch, self.turn, self.has_run_out = None, None, True
        self.forward = Forward.NONE
        if self._expecting_reuse:
            self._expecting_reuse.clear()
            warn(
                "The loader's last batch was trained on less often than the batch before it, so its window is still "
                "open. Call acc.flush() when the script is done with that batch."
            )

    def _leave_batch(self) -> None:
        self.buffers.catch_up(NEXT_FORWARD)
        if self.batch is not None and (self.batch.is_filler or not self.is_trained_on):
            self._passed_over.update(_weakly(self.batch))

    def begin_forward(self, inputs: object) -> None:
        """Notes a training forward that is not being compiled."""
        if torch_private.is_in_backward():  # a checkpoint runs it again
            return
        if not self.backward_count:
            self.before_first_forward()
        self.buffers.catch_up(NEXT_FORWARD)
        is_stale = self.forward is not Forward.AWAITING_BACKWARD and self.is_passed_over(lambda: inputs)
        self.forward = Forward.STALE if is_stale else Forward.AWAITING_BACKWARD

    def is_passed_over(self, find_tensors: Callable[[], object]) -> bool:
        """Whether these tensors come from a batch that the script has fetched past, and not from the current one."""
        if not self._passed_over:
            return False
        tensors = [leaf for leaf in leaves(find_tensors()) if isinstance(leaf, Tensor)]
        ids = {id(found) for tensor in tensors for found in (tensor, torch_private.base_of(tensor))}
        current = () if self.batch is None else map(id, leaves(self.batch.data))
        return not ids.isdisjoint(self._passed_over) and ids.isdisjoint(current)

    def note_reuse(self, asker: object, *, is_expected: bool) -> None:
        """Notes whether `asker` keeps a window open because it expects the last batch to be trained on again."""
        if is_expected:
            self._expecting_reuse.add(id(asker))
        else:
            self._expecting_reuse.discard(id(asker))

    def note_training(self) -> None:
        """Marks the current batch as trained on, by a backward pass or by a skip in its place."""
        for check in [*self.checks.values()]:
            check()
        self.is_trained_on, self.backward_count, self.forward = True, self.backward_count + 1, Forward.NONE
        if self.batch is None and self.sharding is not None and self.sharding.fillers_per_update:
            raise AccelError(
                f"{self.sharding.per_update} batches per update do not divide among {self._data_size} processes, so "
                "they need fillers, and this batch is not from a loader that deals those. Loop over "
                f"acc.set_up_loader(...), which takes any iterable, or make {self.update_size_key} a multiple of the "
                "process count."
            )

    def start_backward(self, *, has_weight: bool, find_targets: Callable[[], object] = list) -> None:
        """Marks the current batch as trained on, and raises if the loss cannot be that batch's."""
        is_stale = self.forward is Forward.STALE or self.is_passed_over(find_targets)
        self.note_training()
        has_run_out, self.has_run_out = self.has_run_out, False
        if has_run_out and (is_stale or not has_weight):
            message = (
                "backward() came after the training loader had run out, so this batch's size, and whether it is a "
                "filler, are unknown. In place of itertools.cycle(loader), loop over the loader again and again. "
                "If the script fetches ahead, stop that, or pass drives=False."
            )
            if is_stale:
                raise AccelError(message)
            warn(f"{message} If the batch is not from that loader, all is well.")
        if is_stale:
            raise AccelError(
                "backward() got a loss on a batch from before the loader's latest fetch, so the loader's "
                "weight and last-batch signal belong to another batch. Fetch after the optimizer's step, "
                "or pass drives=False to set_up_loader and weight= to backward_step (0 for a filler)."
            )

    def state_dict(self, window_starts: Sequence[dict[Cursor, Position]], *, trains: bool) -> list[dict[str, Any]]:
        """Where the loaders should resume: at the earliest of the open windows' starts, or else where they are.

        In a run that `trains`, a batch that has been fetched but not trained on is still to come.
        """
        if window_starts:
            positions = min(
                window_starts, key=lambda start: [(position.epoch, position.batches) for position in start.values()]
            )
        else:
            positions = self.cursors.positions(after=self.is_trained_on or not trains)
        return self.cursors.state_dict(positions)

    def fit_state_dict(self, state: list[dict[str, Any]]) -> FittedState:
        """Matches a saved `state_dict` to the loaders as they are now, or raises. It changes nothing."""
        return self.cursors.fit_state_dict(state)

    def load_state_dict(self, state: FittedState) -> None:
        self.cursors.load_state_dict(state)


def _weakly(batch: Batch) -> Mapping[int, Tensor]:
    return weakref.WeakValueDictionary({id(leaf): leaf for leaf in leaves(batch.data) if isinstance(leaf, Tensor)})
