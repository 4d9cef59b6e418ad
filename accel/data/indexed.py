"""A map-style DataLoader: every process draws the whole order, and loads only its own batches."""

import copy
import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from accel.data.order import Order, draw_order
from accel.data.position import Position
from accel.data.sharding import BatchSharding
from accel.data.source import (
    Borrowed,
    Dealt,
    Item,
    Seeds,
    Source,
    as_filler,
    deal,
    dealt,
    generators_of,
    rebuild,
    samplers_of,
    whole_checksum,
)
from accel.errors import AccelError
from accel.randomness import derive, seed_host, seeded

_SAMPLER_CHUNK = 32  # batches drawn under one seeding, which costs more than drawing one
_TRIAL_SAMPLES = 64  # enough that a rare augmentation shows


def is_indexed(loader: object) -> bool:
    """Whether the loader's batches follow from its sampler, dataset and collate_fn alone."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return False
    return type(loader).__iter__ is DataLoader.__iter__ or type(loader).__module__.startswith("torchdata.")


def is_replaceable(sampler: Any) -> bool:
    """Whether it is torch's DistributedSampler, which one for a single replica can replace."""
    return isinstance(sampler, DistributedSampler) and type(sampler).__iter__ is DistributedSampler.__iter__


class IndexedSource(Source):
    """Reads a map-style DataLoader through a loader of its own, which is asked only for this process's batches."""

    def prepare(self) -> None:
        self._is_batched = self.loader.batch_sampler is not None
        self._sampler = _unsplit(self.loader.batch_sampler if self._is_batched else self.loader.sampler)
        self._counted = self._sampler
        self._requests = _Requests()
        self._needs_trial = self.is_bitwise
        if self._is_batched:
            self._fetcher = rebuild(self.loader, batch_sampler=self._requests)
        else:
            self._fetcher = rebuild(self.loader, sampler=self._requests, batch_size=None)

    def batches(self, seeds: Seeds, start: Position, sharding: BatchSharding) -> Iterator[Dealt]:
        epoch, data_rank = start.epoch, self.topology.data_rank
        for sampler in filter(is_replaceable, samplers_of(self._sampler)):
            sampler.epoch = epoch  # a copy, which the user's set_epoch does not reach
        load_seed = derive(seeds.load, epoch, "load")
        own = self._deal(derive(seeds.order, epoch, "order"), start.batches, sharding, load_seed)
        planned: deque[Dealt] = deque()

        def requests() -> Iterator[tuple[int, Any]]:
            for batch in own:
                planned.append(batch)
                yield batch.number, batch.data

        # A dataset may seed a generator of its own from its worker's seed. With bitwise, no draw may go by the rank.
        workers_seed = derive(load_seed, data_rank) if data_rank and not self.is_bitwise else load_seed
        for data in self._fetch(requests(), load_seed, workers_seed):
            batch = planned.popleft()
            batch.samples = batch.samples if self._is_batched or batch.is_filler else self.count_samples(data)
            batch.data = data
            yield batch

    def _deal(self, order_seed: int, first: int, sharding: BatchSharding, load_seed: int) -> Iterator[Dealt]:
        """This process's batches, as their keys, from the epoch's batch `first` on."""
        generators = Borrowed(dict.fromkeys(generators_of(samplers_of(self._sampler)), order_seed))
        with seeded(order_seed + 1), generators.drawing():
            order = draw_order(self._sampler, is_batched=self._is_batched)
        if order is None:
            left: Iterator[Item] = self._draw(order_seed, generators, first)
        else:
            self.fingerprint = self.digest([order[number] for number in range(min(len(order), _SAMPLER_CHUNK))])
            left = (self._item(order[number]) for number in range(first, len(order)))
        if self._needs_trial:
            left = self._try_out(left, load_seed, first)
        turns, data_rank = sharding.turns(first), self.topology.data_rank
        if order is None:
            return deal(left, turns, data_rank, fill=self.train)
        return self._pick(order, itertools.takewhile(lambda turn: turn.start < len(order), turns))

    def _pick(self, order: Order, turns: Iterator[range]) -> Iterator[Dealt]:
        """What `deal` gives, with no look at the other processes' batches."""
        data_rank = self.topology.data_rank
        for turn in turns:
            real = min(turn.stop, len(order)) - turn.start
            if (is_real := data_rank < real) or self.train:
                item = self._item(order[turn.start + data_rank * is_real])
                batch = dealt(item, turn.start + data_rank, turn, None, is_last=turn.stop >= len(order), real=real)
                yield batch if is_real else as_filler(batch)

    def _item(self, keys: Any) -> Item:
        return Item(keys, len(keys) if self._is_batched else 1)

    def _fetch(self, requests: Iterable[tuple[int, Any]], seed: int, workers_seed: int) -> Iterator[Any]:
        """Loads batches by their keys, each with the draws of its number."""
        in_workers = self._fetcher.num_workers > 0

        def seeding() -> Iterator[Any]:
            for number, keys in requests:
                if in_workers:
                    yield _SeedsOnArrival(seed + number, keys)
                else:
                    seed_host(seed + number)
                    yield keys

        self._requests.iterator = seeding()
        fetched = self.open(self._fetcher, workers_seed)
        while True:
            with seeded(None):
                data = next(fetched, _END)
            if data is _END:
                return
            yield data

    def _try_out(self, items: Iterator[Item], seed: int, number: int) -> Iterator[Item]:
        """Raises unless the first batches load alike twice, and in another worker. Returns all the items."""
        first: list[Item] = []
        for item in items:
            first.append(item)
            if sum(tried.samples for tried in first) >= _TRIAL_SAMPLES:
                break
        workers = max(self._fetcher.num_workers, 1)  # they take turns, so a whole round brings each its batch again
        requests = itertools.cycle(enumerate((item.data for item in first), number))
        round_ = list(itertools.islice(requests, math.ceil(len(first) / workers) * workers))
        trial = [*round_, *round_, *round_[1:2]]
        checksums = list(map(whole_checksum, self._fetch(trial, seed, seed)))
        if len({(tried, checksum) for (tried, _), checksum in zip(trial, checksums, strict=True)}) > len(first):
            raise AccelError(
                "bitwise cannot work with a dataset or collate_fn that has a random generator or a state of its own: "
                "the same batch, loaded twice, came out differently. Draw from random, numpy.random or torch, which "
                "accel seeds for each batch, or seed that generator from them for each sample."
            )
        self._needs_trial = False
        return itertools.chain(first, items)

    def _draw(self, seed: int, generators: Borrowed, first: int) -> Iterator[Item]:
        """Runs the sampler through all its batches, and gives those from number `first` on."""
        with seeded(seed), generators.drawing():
            drawn = iter(self._sampler)

        def next_chunk(number: int) -> list[Any]:
            seed_host(seed + 1 + number)
            # Copied, since a batch sampler may refill the list that it yielded.
            return [list(keys) if self._is_batched else keys for keys in itertools.islice(drawn, _SAMPLER_CHUNK)]

        passed, skipped = divmod(first, _SAMPLER_CHUNK)
        with seeded(None), generators.drawing():
            self.fingerprint = self.digest(chunk := next_chunk(0))
            for number in range(1, passed + 1):
                chunk = next_chunk(number)
        for number in itertools.count(passed + 1):
            yield from map(self._item, chunk[skipped:])
            if len(chunk) < _SAMPLER_CHUNK:
                return
            with seeded(None), generators.drawing():
                chunk, skipped = next_chunk(number), 0


_END = object()


class _Requests:
    """The inner loader's sampler. It outlives an epoch, as persistent workers do."""

    iterator: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.iterator


class _SeedsOnArrival:
    """Keys that seed the worker as it unpickles them, just before it loads them.

    This leaves the dataset unwrapped, so that `get_worker_info().dataset` is the user's own.
    """

    def __init__(self, seed: int, keys: Any) -> None:
        self._arguments = (seed, keys)

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_and_return, self._arguments


def _seed_and_return(seed: int, keys: Any) -> Any:
    seed_host(seed)
    return keys


def _unsplit(sampler: Any) -> Any:
    """`sampler`, with any DistributedSampler in it replaced by one for a single replica."""
    if is_replaceable(sampler):
        unsplit = copy.copy(sampler)
        unsplit.num_replicas, unsplit.rank = 1, 0
        unsplit.num_samples = unsplit.total_size = len(sampler.dataset)
        return unsplit
    if any(map(is_replaceable, samplers_of(sampler))):
        outer = copy.copy(sampler)
        outer.sampler = _unsplit(sampler.sampler)
        return outer
    return sampler
