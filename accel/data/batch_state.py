"""What an update knows about the data."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from accel.config import Config
from accel.data.dealer import Dealer, dealer_for, update_size_key
from accel.data.position import Cursor, Cursors, FittedState, Position
from accel.errors import AccelError, ConfigError, warn
from accel.randomness import Randomness

UNEQUAL_LOADERS = (
    "Every process must build the same loader and set the same epoch; a sampler or stream with a random generator "
    "of its own needs a fixed seed. If the loader splits the data by itself, pass sharded=True to set_up_loader."
)


class Forward(Enum):
    """Where the model's latest training forward stands."""

    NONE = auto()
    AWAITING_BACKWARD = auto()
    STALE = auto()  # the driving loader has handed over another batch since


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
    on_host: Any = None  # its data as it was loaded, once `data` is on the device


@dataclass
class EpochLength:
    """An epoch of the driving loader, in the units that a script might size a schedule by."""

    batches: int  # over all processes: the plain loader's length
    turns: int  # the length of the loader that is set up
    updates: int
    is_accumulation_derived: bool = False  # from global_batch_size or batches_per_update
    is_known_to_script: bool = False  # it has read `updates_per_epoch`


class BatchState:
    """The driving loader's current batch, and the length of a window."""

    def __init__(self, config: Config, data_size: int, randomness: Randomness) -> None:
        self._config, self.randomness = config, randomness
        self._data_size = data_size
        # The driving loader's. Before there is one, the config's, if that needs no batch size.
        self.dealer = None if config.global_batch_size else dealer_for(config, data_size, None)
        self.update_size_key = update_size_key(config)
        self.driver: object = None
        self.batch: Batch | None = None
        self.turn: int | None = None  # tells that batch from every other
        self.is_trained_on = False  # whether that batch has had a backward
        self.is_finished_with = False  # whether a micro-batch on that batch has ended
        self._gathered_at: int | None = None  # `backward_count` at this micro-batch's latest gather with a graph
        self.backward_count = 0
        self.weighted_backward_count = 0  # of those that were not on a filler
        self.epoch_length: EpochLength | None = None  # of the driving loader, if that is known
        self.is_length_read = False  # whether the script has called len() on a driving loader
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
        self._turns = itertools.count()
        self._expecting_reuse: set[int] = set()

    @property
    def accumulation_steps(self) -> int:
        if self.dealer is None:
            raise ConfigError(
                "global_batch_size needs the training loader's batch size. "
                "Call set_up_loader(loader) before training, or set batches_per_update instead."
            )
        return self.dealer.turns_per_update

    @property
    def samples(self) -> int:
        """The current batch's samples: 0 for a filler, and 1 with no loader."""
        return 1 if self.batch is None else self.batch.samples

    def weight_of_loss(self, given: object) -> object:
        """The weight that the script has given, or 0 for a filler."""
        return 0 if self.batch is not None and self.batch.is_filler else given

    def do_weights_matter(self) -> bool:
        """Whether an update has several batches to weigh against each other, or must round as if it had."""
        return self._config.bitwise or self.dealer != (1, 1)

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

    def dealer_for(self, batch_size: int | None) -> Dealer:
        """The dealer of a driving loader with this batch size."""
        return dealer_for(self._config, self._data_size, batch_size)

    def measure_epoch(self, batches: int, turns: int, dealer: Dealer) -> EpochLength:
        """An epoch of a driving loader with this dealer."""
        updates = math.ceil(turns / dealer.turns_per_update)
        return EpochLength(batches, turns, updates, self.update_size_key != "accumulation_steps")

    def drive(self, driver: object, dealer: Dealer, batch: Batch | None = None) -> None:
        """Notes that the loader `driver` hands over `batch`, or with none, that it is new or starts a pass."""
        self.driver, self.dealer, self.batch, self.has_run_out = driver, dealer, batch, False
        self.is_finished_with, self._gathered_at = False, None
        self.turn, self.is_trained_on = None if batch is None else next(self._turns), False
        overtakes_forward = batch is not None and self.forward is Forward.AWAITING_BACKWARD
        self.forward = Forward.STALE if overtakes_forward else Forward.NONE

    def run_out(self) -> None:
        """Notes that the driving loader's pass has ended."""
        self.batch, self.turn, self.has_run_out = None, None, True
        self.forward = Forward.NONE
        if self._expecting_reuse:
            self._expecting_reuse.clear()
            warn(
                "The loader's last batch was trained on less often than the batch before it, so its window is still "
                "open. Call acc.flush() when the script is done with that batch."
            )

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
        self.weighted_backward_count += self.batch is None or not self.batch.is_filler
        if self.batch is None and self.dealer is not None and self.dealer.fillers_per_update:
            raise AccelError(
                f"{self.dealer.per_update} batches per update do not divide among {self._data_size} processes, so they "
                "need fillers, and this batch is not from a loader that deals those. Loop over acc.set_up_loader(...), "
                f"which takes any iterable, or make {self.update_size_key} a multiple of the process count."
            )

    def start_backward(self) -> None:
        """Marks the current batch as trained on, and objects if the loss cannot be that batch's."""
        forward = self.forward
        self.note_training()
        if forward is Forward.STALE:
            raise AccelError(
                "backward_step() got a loss whose forward came before the loader's latest fetch, so the loader's "
                "weight and last-batch signal belong to another batch. Fetch after optimizer_step(), "
                "or pass drives=False to set_up_loader and weight= to backward_step (0 for a filler)."
            )
        if self.has_run_out:
            self.has_run_out = False
            warn(
                "backward_step() came after the training loader had run out, so this batch's size, and whether it is a "
                "filler, are unknown. In place of itertools.cycle(loader), loop over the loader again and again. "
                "If the script fetches ahead, stop that, or pass drives=False and weight=."
            )

    def state_dict(self, window_starts: Sequence[dict[Cursor, Position]], *, trains: bool) -> list[dict[str, Any]]:
        """Where the loaders should resume: at the earliest of the open windows' starts, or else where they are.

        In a run that `trains`, a batch that has been fetched but not trained on is still to come.
        """
        if window_starts:
            positions = min(window_starts, key=lambda start: [(each.epoch, each.batches) for each in start.values()])
        else:
            positions = self.cursors.positions(after=self.is_trained_on or not trains)
        return self.cursors.state_dict(positions)

    def fit_state_dict(self, state: list[dict[str, Any]]) -> FittedState:
        """Matches a saved `state_dict` to the loaders as they are now, or raises. It changes nothing."""
        return self.cursors.fit_state_dict(state)

    def load_state_dict(self, state: FittedState) -> None:
        self.cursors.load_state_dict(state)
