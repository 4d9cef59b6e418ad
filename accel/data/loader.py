"""The loader that `set_up_loader` returns."""

import dataclasses
import itertools
import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from accel.backends.base.device import LocalRuntime
from accel.comm.communicator import Communicator
from accel.data import misuse
from accel.data.batch_state import UNEQUAL_LOADERS, BatchState, EpochLength
from accel.data.indexed import IndexedSource, is_indexed, is_replaceable
from accel.data.iterable import StreamSource
from accel.data.position import Position, check_datasets_alike
from accel.data.sharding import BatchSharding
from accel.data.source import (
    ENDED,
    Dealt,
    LoaderSeeds,
    Seeds,
    loader_samplers,
    read_attribute,
    sampled_checksum,
    write_attribute,
)
from accel.errors import AccelError, ConfigError, by_rank, differ
from accel.patching import patches
from accel.randomness import Randomness
from accel.tensors import join_batches, leaves, map_tensors

T = TypeVar("T")

_EVALUATION = "a loop over a train=False loader"
_STANDBY = "a new loop over a loader"


def to_device(batch: T, runtime: LocalRuntime, *, is_from_worker: bool = False) -> T:
    """`batch` in the same containers, with its tensors, and its other objects that have a `to`, on the device."""

    def move_object(leaf: Any) -> Any:
        return leaf.to(runtime.device) if callable(getattr(leaf, "to", None)) else leaf

    move = runtime.accel_to_device_from_worker if is_from_worker else runtime.to_device
    moved: T = map_tensors(move, batch, None if runtime.device.type == "cpu" else move_object)
    return moved


class Loader(Generic[T]):
    """This process's share of a loader's batches, on the device. `Accelerator.set_up_loader` makes one.

    Attributes that are not listed here are the wrapped loader's, to read and to set. An option such as `collate_fn`
    counts from the next loop on. A training loader's own `state_dict` would not hold its place, and so raises.
    """

    def __init__(
        self,
        loader: Iterable[T],
        runtime: LocalRuntime,
        comm: Communicator,
        batch_state: BatchState,
        randomness: Randomness,
        *,
        train: bool,
        drives: bool | None,
        sharded: bool | None,
        handles_signals: bool,
    ) -> None:
        if isinstance(loader, Loader):
            raise AccelError("This loader is already set up. Pass the original one, or use this one as it is.")
        if not isinstance(loader, Iterable):
            raise AccelError(f"set_up_loader() got a {type(loader).__name__}. Wrap it in a DataLoader first.")
        indexed = is_indexed(loader)
        splitting = [sampler for sampler in loader_samplers(loader) if getattr(sampler, "num_replicas", 1) > 1]
        is_meant_to_differ = sharded is not None
        if sharded is None and any(not (indexed and is_replaceable(sampler)) for sampler in splitting):
            sharded = True
        if sharded and train and randomness.is_bitwise:
            raise AccelError(
                "bitwise cannot work with a loader that splits the data by itself (sharded=True, or a sampler with "
                "num_replicas), as its batches depend on the process count. Give every process the whole loader."
            )
        topology = comm.topology
        if (
            sharded
            and topology.tensor_size > 1
            and any(sampler.num_replicas != topology.data_size for sampler in splitting)
        ):
            raise AccelError(
                f"With tensor_parallel, this job sees {topology.data_size} different batch(es) at once, and the "
                "loader's sampler splits the data otherwise. Give it num_replicas=acc.data_size and rank=acc.data_rank."
            )
        kind = IndexedSource if indexed and not sharded else StreamSource
        self._source = kind(
            loader,
            comm,
            train=train,
            sharded=sharded,
            handles_signals=handles_signals,
            is_bitwise=randomness.is_bitwise,
        )
        self._comm, self._batch_state, self._randomness = comm, batch_state, randomness
        self._train, self._drives, self._is_standby = train, train and bool(drives), train and drives is None
        self._runtime, self._topology = runtime, comm.topology
        self._current: Dealt | None = None
        self._identity = object()  # so that a loader which the script has replaced can go, and gets no loaded position
        self._pass: object = None
        self._resumed: Position | None = None  # where the latest pass began, if a load had chosen that
        self._given = 0
        self._backward_count_at_fetch = 0
        self._fillers_known = self._is_standby
        self._length: EpochLength | None = None

        totals = comm.all_gather_object("set_up_loader()", self._source.total())
        if differ(totals) and not sharded:
            raise AccelError(f"The loader's length differs between processes ({by_rank(totals)}). {UNEQUAL_LOADERS}")
        dataset, surveys = getattr(loader, "dataset", None), batch_state.cursors.surveys
        if comm.world_size > 1 and not (is_meant_to_differ or isinstance(dataset, IterableDataset)):
            check_datasets_alike(comm, "set_up_loader()", surveys.of(dataset))
        self._total = _count_places(totals) if sharded and train else self._source.total()
        shape = self._source.shape()
        # What an evaluation's passes are counted by, so that a new loader over the same samples draws anew.
        self._samples = "" if train else comm.broadcast_object("set_up_loader()", surveys.name(dataset))
        beside_driver = "standby" if self._is_standby else "side"
        kind_of_cursor = "training" if self._drives else beside_driver if train else "evaluation"
        self._cursor = batch_state.cursors.add(self, kind_of_cursor, shape, batch_state.backward_count)
        role = "driver" if self._drives else self._cursor.slot if train else "evaluation"
        self._seeds = LoaderSeeds(randomness, self._source.generator_seeds(), role)
        self._unread: misuse.UnreadLoader | None = None
        if all(total == 0 for total in totals):
            raise self._empty()
        needs_dealing = topology.data_size > 1 and not (sharded or splitting)
        self._dropped: misuse.DroppedShare | None = None
        if train:
            randomness.note_training_loader()
        elif needs_dealing and isinstance(loader, DataLoader):
            self._dropped = patches.install(misuse.DroppedShare(loader, self))
        if self._is_standby and batch_state.batch_size is None:  # the likeliest to be trained on
            batch_state.expect_batch_size(shape.batch_size)
        if self._drives:
            if self._total:
                longest = max(total or 0 for total in totals)
                self._length = batch_state.measure_epoch(longest, self._total, self._sharding)
            sharding = self._sharding  # which raises if the config does not fit this loader
            if batch_state.batch is None:
                batch_state.drive(self._identity, sharding)
            needs_dealing |= sharding.turns_per_update > 1 and isinstance(loader, DataLoader)
            self._unread = misuse.UnreadLoader(batch_state, self._cursor, loader, needs_dealing=needs_dealing)

    @property
    def epoch(self) -> int:
        """The epoch that is running, or that the next loop will run."""
        return self._cursor.after.epoch

    @property
    def batches_done(self) -> int:
        """How many of this process's batches of that epoch are behind it. After a `load`, the saved run's count."""
        return self._sharding.count_turns(self._cursor.after.batches)

    @property
    def has_trained(self) -> bool:
        """Whether it is for training. With `drives=None` that takes a backward in its loop, here or before a `load`."""
        return self._train and self._cursor.has_trained

    def set_epoch(self, epoch: int, *, skip: int = 0) -> None:
        """Chooses the next loop's epoch, and so its shuffle.

        The epoch advances by itself once every batch has been read, or when a new loop follows one that was trained
        on. Call this to repeat an epoch, or before a save that follows one that was cut short.

        Args:
            epoch: Counted from 0. Naming the epoch that a `load` has resumed keeps the position within it.
            skip: How many of each process's batches that loop leaves out, for a place that another library has saved.
        """
        is_there = epoch == self.epoch and (self._cursor.resumes or not self._cursor.after.batches)
        if skip or not is_there:
            start = Position(int(epoch), earlier=self._cursor.after.earlier)
            if skip:
                seeds = self._seeds.for_position(self._seeds.of_training(start))
                batches = self._sharding.count_batches(skip)
                is_done = self._total is not None and batches >= self._total
                start = dataclasses.replace(start, batches=batches, done=is_done, seeds=seeds)
            self._cursor.move_to(start, resumes=bool(skip))
            self._batch_state.cursors.make_latest(self._cursor)
        self._current = None

    def drive(self) -> None:
        """Has a loader with `drives=None` drive the updates, from its current batch to the end of its loop.

        Raises:
            AccelError: It was set up otherwise, or has no current batch.
            ConfigError: `global_batch_size` is no multiple of its batch size.
        """
        batch_state, batch, batch_size = self._batch_state, self._current, self._cursor.shape.batch_size
        if not self._is_standby or batch is None:
            raise AccelError("loader.drive() is for the inside of a loop over a loader with drives=None.")
        if not self.drives:
            batch_state.take_over(self._identity, batch_state.sharding_for(batch_size), batch, batch_size)
            batch_state.place = self._cursor.after.shuffle or 0, batch.turn.start // self._topology.data_size
            self._drives = True

    @property
    def for_training(self) -> bool:
        """The `train` that the loader was set up with."""
        return self._train

    @property
    def drives(self) -> bool:
        """Whether it is a training loader that was set up with `drives`, or that drives since `drive`."""
        return self._drives and (not self._is_standby or self._batch_state.driver is self._identity)

    @property
    def is_filler(self) -> bool:
        """Whether the current batch is a repeat with a weight of zero, which keeps this process in step with the rest.

        Leave such a batch out of the script's own metrics. With `drives=False`, give its loss a weight of 0. A filler
        is an error there, and in a pass that trains nothing, if the script has never read this.
        """
        self._fillers_known = True
        return self._current is not None and self._current.is_filler

    @property
    def samples_in_batch(self) -> int:
        """The samples in the current batch: 0 for a filler."""
        self._fillers_known = True
        return 0 if self._current is None else self._current.samples

    @property
    def updates_per_epoch(self) -> int:
        """How many updates an epoch has: the length for a schedule.

        Raises:
            TypeError: The loader is a stream of unknown length.
        """
        if self._length is not None:
            self._length.is_known_to_script = True
        return math.ceil(
            len(self) / (self._sharding.turns_per_update if self._drives else self._batch_state.accumulation_steps)
        )

    def __len__(self) -> int:
        """How often the loop body runs on this process."""
        self._batch_state.is_length_read |= self._drives
        return self._count_turns()

    def _count_turns(self) -> int:
        total = self._total if self._source.sharded and self._train else self._source.total()
        if total is None:
            raise _NoLengthError("This loader is a stream of unknown length. Give its dataset a __len__.")
        if self._train:
            return self._sharding.count_turns(total)
        return total if self._source.sharded else len(range(self._topology.data_rank, total, self._topology.data_size))

    @property
    def _seeds_the_body(self) -> bool:
        return self._drives or self._is_standby or self._batch_state.driver is None

    @property
    def _sharding(self) -> BatchSharding:
        """A loader beside the driver has its fillers where that has, so that their batches pair up on any split."""
        if self._drives:
            return self._batch_state.sharding_for(self._cursor.shape.batch_size)
        if self._is_standby:
            with suppress(ConfigError):  # then it can only evaluate
                return self._batch_state.sharding_for(self._cursor.shape.batch_size)
        drivers = self._batch_state.sharding if self._train else None
        return drivers or BatchSharding(self._topology.data_size, self._topology.data_size)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return read_attribute(self._source, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith("_") or hasattr(Loader, name) or not write_attribute(self._source, name, value):
            super().__setattr__(name, value)

    def __iter__(self) -> Iterator[T]:
        """Starts a pass over this process's batches: the epoch's, or after a `load`, those that were left."""
        self._source.refresh()
        self._pass = this_pass = object()
        if self._dropped is not None:
            patches.undo(self._dropped)
            self._dropped = None
        if not self._train:
            self._current, self._given = None, 0
            return self._evaluation()
        return self._training(self._start_pass(), this_pass)

    def gather(self, results: Sequence[object]) -> Any:
        """Joins the results of the last evaluation loop from all processes. Every process must call it.

        Args:
            results: One for each batch that this process had: tensors, arrays, lists, collated text, or tuples or dicts
                of those.

        Returns:
            The results in the same structure, joined along their first axis in the loader's order.

        Raises:
            AccelError: The loader is for training, or there is not one result per batch.

        Example:
            >>> results = [(model(x).argmax(1), y) for x, y in val_loader]
            >>> predicted, wanted = val_loader.gather(results)
        """
        if self._train:
            raise AccelError("loader.gather() is for loaders set up with train=False. Use acc.gather() here.")
        if not isinstance(results, list | tuple) or len(results) != self._given:
            got = f"{len(results)}" if isinstance(results, list | tuple) else f"a {type(results).__name__}"
            raise AccelError(
                f"loader.gather() needs a list of one result per batch: {self._given} here, not {got}. In the loop, "
                "append() each batch's results as one item, and do not extend()."
            )
        shares = self._topology.per_data_rank(self._comm.all_gather_nested("loader.gather()", list(results)))
        self._comm.survival.note_answer()
        gap = object()
        in_order = [part for turn in itertools.zip_longest(*shares, fillvalue=gap) for part in turn if part is not gap]
        return join_batches(in_order, getattr(self, "batch_size", None)) if in_order else []

    def _start_pass(self) -> Position:
        """Moves the cursor to where a training pass begins. In the result, `shuffle` orders the data."""
        cursor, batch_state = self._cursor, self._batch_state
        is_untrained = self._drives and not batch_state.is_trained_on
        if self._is_standby:
            is_untrained = self._backward_count_at_fetch == batch_state.backward_count
            if self.drives or batch_state.is_loop_left or batch_state.has_run_out:
                batch_state.forget_batch()
            self._drives = False
            if cursor.after.epoch or batch_state.backward_count:  # before that, one process may peek alone
                batch_state.buffers.align(_STANDBY)
        was_peek = is_untrained and self._given <= 1 and cursor.before is self._resumed
        resumed = cursor.before if was_peek else cursor.after if cursor.resumes else None
        if resumed is not None and resumed.split_over is not None:
            raise misuse.split_otherwise(resumed, cursor.shape.shards)
        inside_epoch = resumed if resumed and resumed.batches else None
        self._seeds.agree(self._source.generator_seeds(), inside_epoch, is_in_step=self._seeds_the_body)
        if self._unread is not None:
            self._unread.end()
        # It was cut short, or all read by a zip() or a counted loop that never asked for more.
        if resumed is None and (cursor.after.done or (cursor.after.batches and self._was_trained_on())):
            self._finish_epoch()
        start = resumed or (cursor.after.at_start() if cursor.after.batches else cursor.after)
        start = batch_state.cursors.begin_pass(cursor, start, batch_state.backward_count)
        shuffle = self._source.start_epoch(start.number)
        if resumed is not None:
            self._source.restore(resumed)
        if start.batches and start.shuffle not in (None, shuffle):
            start = start.at_start()
        cursor.backward_count = -1 if start.batches else None  # one that goes on was trained on before the load
        cursor.move_to(start)
        self._resumed, self._current, self._given = resumed and start, None, 0
        return dataclasses.replace(start, shuffle=shuffle)

    def _was_trained_on(self) -> bool:
        return self._cursor.was_trained_on(self._batch_state.backward_count)

    def _batches(self, seeds: Seeds, start: Position, epoch: int) -> Iterator[Dealt]:
        if start.done:
            return iter(())
        return self._on_device(self._source.batches(seeds, dataclasses.replace(start, epoch=epoch), self._sharding))

    def _training(self, start: Position, this_pass: object) -> Iterator[Any]:
        while (yield from self._training_from(start, this_pass)):
            self._source.refresh()
            self._pass, start = this_pass, self._start_pass()

    def _training_from(self, start: Position, this_pass: object) -> Generator[Any, None, bool]:
        """Returns whether it has stopped because the cursor was moved back."""
        batch_state, cursor, role = self._batch_state, self._cursor, self._seeds.role
        epoch, seeds, passes_over = start.shuffle or 0, self._seeds.of_training(start), start.passes_over
        kept_seeds = self._seeds.for_position(seeds)
        second_skip = None
        if self._drives:
            batch_state.drive(self._identity, self._sharding)
            batch_state.epoch_length = self._length
            if start.batches and not start.done and not batch_state.backward_count:
                second_skip = misuse.SecondSkip(
                    batch_state, self._sharding.count_turns(start.batches), is_usual=passes_over
                )
        for batch in self._batches(seeds, start, epoch):
            if not self._given and cursor.backward_count is None:
                cursor.backward_count = batch_state.backward_count
            self._drives, self._backward_count_at_fetch = self.drives, batch_state.backward_count
            if self._drives:
                if self._given and batch_state.driver is not self._identity:
                    raise AccelError(
                        "Two training loaders are being read side by side, but only one can drive the updates. "
                        "Pass drives=False to set_up_loader for the other."
                    )
                batch_state.drive(self._identity, self._sharding, batch)
                batch_state.is_fetched_in_evaluation = self._comm.open_evaluations > 0
                batch_state.place = epoch, start.batches // self._topology.data_size + self._given
                batch_state.orders[role] = self._source.fingerprint
            else:  # processes may read a side loader at different paces
                if self._is_standby and batch_state.batch is None:
                    batch_state.make_mark()
                batch_state.orders.setdefault((role, epoch), self._source.fingerprint)
                batch_state.orders.pop((role, epoch - 1), None)
            has_fillers = batch.real < self._topology.data_size and not self._fillers_known
            if has_fillers:
                self._watch_fillers(batch)
            if not cursor.has_trained:
                batch_state.checks[cursor] = self._note_training
            if self._seeds_the_body:
                self._seeds.seed_body(epoch, batch.number)
            self._current, self._given = batch, self._given + 1
            ended = batch.is_last or batch.stream_state is ENDED
            stream = self._source.end_state if ended else batch.stream_state
            after = Position(
                start.epoch,
                batch.turn.stop,
                batch.is_last,
                stream,
                stream_ended=ended,
                shuffle=epoch,
                proof=self._source.proof_after(batch),
                earlier=start.earlier,
                seeds=kept_seeds,
                passes_over=passes_over,
            )
            batch_state.note_fetch(cursor, after)
            backward_count = batch_state.backward_count
            try:
                yield batch.data
            except GeneratorExit:
                batch_state.checks.pop(cursor, None)
                batch_state.is_loop_left |= batch_state.batch is batch
                # A loader beside the driver ends with the driver's epoch, so that a resume does not go on with it.
                is_beside_driver = not self._drives and cursor.after is after and batch_state.has_run_out
                if is_beside_driver and self._was_trained_on():
                    self._finish_epoch()
                raise
            if cursor.resumes:  # after a load inside the loop, or for a retry
                return True
            if backward_count == batch_state.backward_count:
                passes_over = self._drives
                if second_skip is not None:
                    second_skip.passed_over += 1
                if has_fillers and not (self._fillers_known or self._was_trained_on()):
                    batch_state.checks.pop(cursor, None)
                    raise misuse.untrained_filler()
            if self._pass is not this_pass:
                raise AccelError("A new loop over this loader began inside another. Set up a second loader for it.")
        if self._is_standby:
            batch_state.checks.pop(cursor, None)
        if not self._given and not start.batches:
            raise self._empty()
        if cursor.after.batches and not cursor.resumes:  # or else set_epoch or load has chosen what comes next
            self._finish_epoch()
        if second_skip is not None:
            second_skip.has_run_out = True
        if self.drives:
            batch_state.run_out()
        return False

    def _note_training(self) -> None:
        self._cursor.has_trained = True
        del self._batch_state.checks[self._cursor]

    def _watch_fillers(self, batch: Dealt) -> None:
        """For a turn with fillers that the script does not ask about. Only the driver's get a weight of 0."""
        batch_state, cursor = self._batch_state, self._cursor
        if self._drives:
            if self._given > 1 and not self._was_trained_on():
                raise misuse.untrained_filler()
            return

        def check() -> None:
            del batch_state.checks[cursor]
            if not self._fillers_known:
                misuse.check_side_filler(batch_state, batch, self._topology.data_size)

        batch_state.checks[cursor] = check

    def _finish_epoch(self) -> None:
        done = self._cursor.after
        if (
            self._drives or self._is_standby
        ):  # or draws between epochs would depend on which batch this process had last
            self._randomness.seed_between_epochs(self._seeds.role, done.number)
        stream = self._source.end_state
        self._cursor.move_to(Position(done.epoch + 1, stream=stream, stream_ended=True, earlier=done.earlier))
        self._current = None

    def _evaluation(self) -> Iterator[Any]:
        comm, seeding = self._comm, self._seeds
        if comm.open_evaluations:
            seeds, body_seed = seeding.of_inner_evaluation()
        else:
            seeds, body_seed = seeding.of_evaluation(_EVALUATION, self._source.generator_seeds(), self._samples)
        batches = self._batches(seeds, Position(0), self._source.start_epoch(0))
        first = list(itertools.islice(batches, 1))
        if not comm.open_evaluations:
            starts = comm.poll(_EVALUATION, (self._source.fingerprint, bool(first))).values
            if differ([fingerprint for fingerprint, _ in starts]):
                raise AccelError(f"The processes' loaders give different batches. {UNEQUAL_LOADERS}")
            if not any(has_batch for _, has_batch in starts):
                raise self._empty()
            self._batch_state.buffers.align(_EVALUATION)
        with comm.evaluating(_EVALUATION):
            for batch in itertools.chain(first, batches):
                self._current, self._given = batch, self._given + 1
                with self._randomness.evaluating(None if body_seed is None else body_seed + batch.number):
                    yield batch.data
                    self._runtime.sync()
        self._cursor.move_to(Position(self.epoch + 1))

    def _on_device(self, batches: Iterator[Dealt]) -> Iterator[Dealt]:
        if (self._drives or self._is_standby) and self._batch_state.wants_checksums:
            batches = map(_with_checksum, batches)
        moved = map(self._moved, batches)
        return _one_ahead(moved) if self._runtime.accel_prefetches else moved

    def _moved(self, batch: Dealt) -> Dealt:
        is_from_worker = isinstance(loader := self._source.loader, DataLoader) and loader.num_workers > 0
        data, integers = to_device(batch.data, self._runtime, is_from_worker=is_from_worker), []
        may_drive = self._drives or self._is_standby
        if may_drive and self._runtime.device.type != "cpu":  # so that the host can count a loss's targets
            pairs = zip(leaves(data), leaves(batch.data), strict=False)
            integers = [
                (moved, own)
                for moved, own in pairs
                if isinstance(own, Tensor) and own.is_cpu and own.dtype == torch.int64
            ]
        return dataclasses.replace(batch, data=data, integers=integers)

    def _empty(self) -> AccelError:
        loader = self._source.loader
        if isinstance(loader, Iterator):
            advice = "An iterator can be read only once: pass a DataLoader or a list."
        elif getattr(loader, "drop_last", False):
            advice = "With drop_last=True it needs at least one full batch: lower batch_size, or turn drop_last off."
        else:
            advice = "Check that its dataset has samples."
        return AccelError(f"The loader is empty: it has no batch for epoch {self.epoch}. {advice}")


def _count_places(totals: Sequence[int | None]) -> int | None:
    """The batches of an epoch, with the gaps that the shorter of these shards leave when they are dealt in turn."""
    if None in totals:
        return None
    return max((total - 1) * len(totals) + rank + 1 if total else 0 for rank, total in enumerate(totals))


def _with_checksum(batch: Dealt) -> Dealt:
    """Takes all of a batch of tokens, and a sample of one of images."""
    return dataclasses.replace(batch, checksum=sampled_checksum(batch.data, limit=2**16) or None)


def _one_ahead(batches: Iterator[Dealt]) -> Iterator[Dealt]:
    """Loads each batch before handing over the one before. A dataset's error still comes at its own batch."""
    held: list[Dealt] = []
    while True:
        try:
            held.append(next(batches))
        except StopIteration:
            break
        except Exception:
            yield from held
            raise
        if len(held) == 2:
            yield held.pop(0)
    yield from held


class _NoLengthError(AccelError, TypeError):
    """A stream has no length. This is a TypeError too, as list() and tqdm expect."""
