"""Loaders with no index to read by."""

import copy
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, IterableDataset

from accel.comm.by_rank import ByRank
from accel.data.batch_state import Batch
from accel.data.position import Position, Proof
from accel.data.sharding import BatchSharding
from accel.data.source import (
    ENDED,
    Borrowed,
    Dealt,
    Item,
    Seeds,
    Source,
    as_filler,
    deal,
    dealt,
    generators_of,
    loader_samplers,
    rebuild,
    sampled_checksum,
)
from accel.errors import AccelError
from accel.randomness import derive, host_state, seed_python_and_numpy, seeded, set_host_state
from accel.tensors import map_tensors

# Lets a stream that splits itself draw alike on all processes until its first batch, as to shuffle its files.


def may_draw_its_split(loader: Any) -> bool:
    """Whether the script's own code chooses the samples. torch's samplers draw only from torch."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return True
    return not all(type(part).__module__.startswith("torch.") for part in [loader, *loader_samplers(loader)])


class SharedPermutations(TorchFunctionMode):
    """Makes `torch.randperm` draw alike on all processes. torch's other draws stay each process's own."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.randperm and kwargs.get("generator") is None and kwargs.get("device") is None:
            kwargs = kwargs | {"generator": self._generator}
        return func(*args, **kwargs)


def drawing_alike(seed: int | None) -> AbstractContextManager[object]:
    """Seeds Python's and NumPy's generators, and inside the block `torch.randperm`. None does nothing."""
    if seed is None:
        return nullcontext()
    seed_python_and_numpy(seed)
    return SharedPermutations(seed)


@contextmanager
def starting_alike(loader: Any, seed: int | None) -> Iterator[None]:
    """Is `drawing_alike`, here or in a stream's workers that start inside."""
    has_workers = isinstance(loader, DataLoader) and loader.num_workers and isinstance(loader.dataset, IterableDataset)
    if seed is None or not has_workers:
        with drawing_alike(seed):
            yield
        return
    own = loader.worker_init_fn, loader.collate_fn
    worker = _Worker(seed, *own, is_persistent=loader.persistent_workers)
    loader.worker_init_fn, loader.collate_fn = worker.start, worker.collate
    try:
        yield
    finally:
        loader.worker_init_fn, loader.collate_fn = own


class _Worker:
    """Gives a worker its own draws back with its first batch. A persistent one stays alike, for its next pass."""

    def __init__(
        self, seed: int, start: Callable[[int], Any] | None, collate: Callable[[Any], Any], *, is_persistent: bool
    ) -> None:
        self._seed, self._start, self._collate, self._is_persistent = seed, start, collate, is_persistent
        self._own_state: tuple[Any, ...] | None = None

    def start(self, worker: int) -> None:
        if self._start is not None:
            self._start(worker)
        self._own_state = None if self._is_persistent else host_state()
        self._alike = ExitStack()
        self._alike.enter_context(drawing_alike(derive(self._seed, worker)))

    def collate(self, samples: Any) -> Any:
        if self._own_state is not None:
            set_host_state((self._own_state[0], self._own_state[1], torch.get_rng_state()))
            self._own_state = None
            self._alike.close()
        return self._collate(samples)


# Loaders that can only be read from start to end: iterable datasets, and any other iterable of batches.

_CALL = "the training loader's next batch"
_ONE_BY_ONE = BatchSharding(1, 1)


class _Draws(NamedTuple):
    """The seeds of a stream's pass."""

    own: int
    alike: (
        int | None
    )  # for Python, NumPy and torch.randperm until the first batch, where `own` differs between processes
    generators: dict[torch.Generator, int]


class StreamSource(Source):
    """Either every process reads the whole stream and keeps its share, or the stream is `sharded` already."""

    def prepare(self) -> None:
        self._stream = loader = self.loader
        self._resumed: Position | None = None  # where the next pass goes on, after a load
        self._state_at_start: Any = None
        self._first_mark: int | None = None
        if type(loader) is DataLoader and _is_stream(loader) and loader.batch_size:
            batching = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
            self._stream = rebuild(loader, collate_fn=_CountingCollate(loader.collate_fn), **batching)

    def batches(self, seeds: Seeds, start: Position, sharding: BatchSharding) -> Iterator[Dealt]:
        rank, count, turns = self.topology.data_rank, self.topology.data_size, sharding.turns(start.batches)
        draws = self._draws(seeds, start.epoch)
        resumed, self._resumed = self._resumed if start.batches else None, None
        if not self.sharded:
            return deal(self._read(draws, resumed, start.batches, sharding), turns, rank, fill=self.train)
        has_ended = start.batches and start.stream_ended
        items = (
            iter(()) if has_ended else self._read(draws, resumed, len(range(rank, start.batches, count)), _ONE_BY_ONE)
        )
        if self.train:
            return self._in_lockstep(items, turns, resumed)
        pairs = zip(items, turns, strict=False)
        return (dealt(item, turn[rank], turn, None, is_last=False, real=count) for item, turn in pairs)

    def _draws(self, seeds: Seeds, epoch: int) -> _Draws:
        own, alike = (derive(seeds.load, epoch, "stream", rank) for rank in (self.topology.data_rank, 0))
        # Seeded for each epoch, so that a resume finds the same order. The first has the script's own seed.
        given = generators_of([self._stream, *loader_samplers(self._stream)]) if self.train else []
        generators = {one: derive(one.initial_seed(), epoch) if epoch else one.initial_seed() for one in given}
        if not self.sharded:
            return _Draws(alike, None, generators)
        return _Draws(
            own, alike if self.topology.data_size > 1 and may_draw_its_split(self.loader) else None, generators
        )

    def restore(self, position: Position) -> None:
        self._resumed = position
        self.end_state = position.stream if position.stream_ended else None
        if position.stream_ended:  # its pass may have no more to read, and the next must start from this state
            self._load_state(position.stream)

    def proof_after(self, batch: Batch) -> Proof | None:
        return None if batch.next_mark is None else Proof(batch.next_mark, self._first_mark, self._state_at_start)

    def _read(self, draws: _Draws, resumed: Position | None, seen: int, sharding: BatchSharding) -> Iterator[Item]:
        """The items after the first `seen`."""
        items = self._find_place(draws, resumed, seen, sharding)
        if items is None and draws.alike is not None:  # earlier releases saved passes that did not start alike
            items = self._find_place(draws._replace(alike=None), resumed, seen, sharding)
        if items is None:
            raise AccelError(
                "The stream does not go on with the batch that was next when the checkpoint was saved, so this epoch "
                "would lose or repeat samples. Give it a fixed seed, and the same data and number of workers. To give "
                "up the rest of the epoch, call loader.set_epoch(loader.epoch + 1) after load()."
            )
        yield from items

    def _find_place(
        self, draws: _Draws, resumed: Position | None, seen: int, sharding: BatchSharding
    ) -> Iterator[Item] | None:
        """Takes the first way past `seen` items that leads to the one that a resume expects, if there is one."""
        proof, keeper = resumed.proof if resumed else None, self._state_keeper()
        own_state = resumed.stream if resumed and keeper is not None else None
        self._first_mark, self._state_at_start = (
            (proof.first_mark, proof.state_at_start) if proof else (None, self.end_state)
        )

        def start_from(state: Any, read: int) -> tuple[bool, Iterator[Item]]:
            """Loads a state that is past `read` items. Returns whether the expected item comes next, and the items."""
            self._load_state(state)
            items = self._read_on(draws, read, seen, sharding, must_repeat=own_state is not None)
            first = list(itertools.islice(items, 1))
            return proof is None or [item.mark for item in first] == [proof.next_mark], itertools.chain(first, items)

        is_in_place = False
        if proof is not None and own_state is not None:
            # A state may leave out what the stream has buffered, or fail to load. The pass is then read from its start.
            at_start = _state_of(keeper) if self._state_at_start is None else self._state_at_start
            fault = "leaves something out"
            try:
                is_in_place, items = start_from(own_state, seen)
            except Exception as error:
                fault = f"does not load ({type(error).__name__}: {error})"
            if not is_in_place and (self.sharded or not self.topology.rank):  # beforehand, as it may take long
                logging.getLogger("accel").warning(
                    "accel: the resume reads past the %d batches seen, as the stream's own state %s", seen, fault
                )
            for state in (at_start, None):
                if not is_in_place:
                    with suppress(Exception):
                        is_in_place, items = start_from(state, 0)
        if not is_in_place:
            is_in_place, items = start_from(own_state, 0 if own_state is None else seen)
        return items if is_in_place else None

    def _read_on(
        self, draws: _Draws, read: int, seen: int, sharding: BatchSharding, *, must_repeat: bool
    ) -> Iterator[Item]:
        """Opens the stream, whose state is past `read` items, and reads on past `seen`.

        With `must_repeat`, it ends at once if the pass does not begin as it did before the resume.
        """
        keeper = self._state_keeper() if self.train else None
        generators = Borrowed(draws.generators)
        with generators.drawing():
            stream = self.open(self._stream, draws.own, starting_alike(self._stream, draws.alike))
        places = ((number == turn[0], number == turn[-1]) for turn in sharding.turns(seen) for number in turn)
        for number in itertools.count(read + 1):
            alike = draws.alike + number if number == 1 and draws.alike is not None else None
            with seeded(draws.own + number), generators.drawing(), drawing_alike(alike):
                try:
                    item = next(stream)
                except StopIteration:
                    self.end_state = _state_of(keeper)
                    return
            if number == read + 1 and self.sharded is None:
                self.fingerprint = self.digest(item)
            if number == 1 and self.train:
                if must_repeat and self._first_mark not in (None, sampled_checksum(item)):
                    return
                self._first_mark = sampled_checksum(item)
            if number <= seen:
                continue
            if not isinstance(self._stream, DataLoader | Sequence):
                item = map_tensors(Tensor.clone, item)  # it is read one ahead, and may refill the same tensors
            data, samples = item if isinstance(item, _Counted) else (item, self.count_samples(item))
            opens_turn, ends_turn = next(places)
            # Taken now: by the time of a save, the stream has been read further.
            state = _state_of(keeper) if ends_turn else None
            yield Item(data, samples, state, sampled_checksum(data) if self.train and opens_turn else None)

    def _load_state(self, state: Any) -> None:
        if state is not None and (keeper := self._state_keeper()) is not None:
            keeper.load_state_dict(copy.deepcopy(state))

    def _state_keeper(self) -> Any:
        """The loader or dataset that has the stream's own state. A dataset has none if workers read copies of it."""
        in_process = not getattr(self.loader, "num_workers", 0) and isinstance(self.loader, DataLoader)
        candidates = [self.loader, *([self.loader.dataset] if in_process and _is_stream(self.loader) else ())]
        return next(
            (
                candidate
                for candidate in candidates
                if hasattr(candidate, "state_dict") and hasattr(candidate, "load_state_dict")
            ),
            None,
        )

    def _in_lockstep(self, items: Iterator[Item], turns: Iterator[range], resumed: Position | None) -> Iterator[Dealt]:
        """Takes batch k from the stream of rank k mod n. A process with none in a turn, or none left, gets a filler."""
        item = self.comm.run_or_raise_on_all(_CALL, lambda: next(items, None)) if resumed else next(items, None)
        have = self.comm.poll(_CALL, item is not None)
        state, filler = resumed.stream if resumed else self._state_at_start, None
        if any(have.values) and not all(have.values):  # one with no batch at all borrows its filler
            filler = self.comm.broadcast(_CALL, item and item.data, have.first_rank(True))
        while any(have.values):
            turn = next(turns)
            number = turn.start + (self.topology.data_rank - turn.start) % self.topology.data_size
            real = self._count_real(have, turn)
            ahead = next(items, None) if item is not None and number in turn else item
            have = self.comm.poll(_CALL, ahead is not None)
            if item is not None and number in turn:
                if ahead is None and any(have.values):  # copied before the loop body can change it
                    filler, item = copy.deepcopy(item.data), item._replace(stream_state=ENDED)
                state = item.stream_state
                yield dealt(item, number, turn, ahead, is_last=not any(have.values), real=real)
            else:
                repeat = Item(copy.deepcopy(item.data), 0, state) if item else Item(copy.deepcopy(filler), 0, ENDED)
                yield as_filler(dealt(repeat, number, turn, ahead, is_last=not any(have.values), real=real))
            item = ahead

    def _count_real(self, have: ByRank[bool], turn: range) -> int:
        """How many of a turn's places fall to processes that have a batch."""
        size, peers = self.topology.data_size, self.topology.tensor_size
        first = turn.start % size
        places = range(first, first + len(turn)), range(first - size, first - size + len(turn))  # it may wrap round
        spans = [(-(-ranks.start // peers), -(-ranks.stop // peers)) for ranks, has_one in have.spans() if has_one]
        return sum(len(range(max(start, part.start), min(stop, part.stop))) for start, stop in spans for part in places)


def _state_of(keeper: Any) -> Any:
    return None if keeper is None else copy.deepcopy(keeper.state_dict())


def _is_stream(loader: DataLoader[Any]) -> bool:
    return isinstance(loader.dataset, IterableDataset)


class _Counted(NamedTuple):
    data: Any
    samples: int


class _CountingCollate:
    """Counts the samples before collating, since a batch's first axis need not be its samples."""

    def __init__(self, collate: Callable[[list[Any]], Any]) -> None:
        self._collate = collate

    def __call__(self, samples: list[Any]) -> _Counted:
        count = len(samples)
        return _Counted(self._collate(samples), count)
