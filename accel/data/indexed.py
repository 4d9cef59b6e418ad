"""A map-style DataLoader: every process runs the sampler, and loads only its own batches."""

import copy
import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from accel.data.batch_state import Batch
from accel.data.dealer import Dealer
from accel.data.position import Position
from accel.data.source import Item, Source, deal, rebuild, samplers_of
from accel.randomness import derive, seed_host, seeded

_SAMPLER_CHUNK = 32  # batches drawn under one seeding, which costs more than drawing one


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

    reads_a_copy = True

    def prepare(self) -> None:
        self._is_batched = self.loader.batch_sampler is not None
        self._sampler = _unsplit(self.loader.batch_sampler if self._is_batched else self.loader.sampler)
        self._counted = self._sampler
        self._requests = _Requests()
        if self._is_batched:
            self._fetcher = rebuild(self.loader, batch_sampler=self._requests)
        else:
            self._fetcher = rebuild(self.loader, sampler=self._requests, batch_size=None)

    def batches(self, seed: int, start: Position, dealer: Dealer) -> Iterator[Batch]:
        epoch = start.epoch
        for sampler in filter(is_replaceable, samplers_of(self._sampler)):
            sampler.epoch = epoch  # a copy, which the user's set_epoch does not reach
        load_seed = derive(seed, epoch, "load")
        in_workers = self._fetcher.num_workers > 0
        planned: deque[Batch] = deque()

        def requests() -> Iterator[Any]:
            left = itertools.islice(self._draw(derive(seed, epoch, "order")), start.batches, None)
            for batch in deal(left, dealer.turns(start.batches), self.topology.data_rank, fill=self.train):
                planned.append(batch)
                if in_workers:
                    yield _SeedsOnArrival(load_seed + batch.number, batch.data)
                else:
                    seed_host(load_seed + batch.number)
                    yield batch.data

        self._requests.iterator = requests()
        fetched = self.open(self._fetcher, load_seed)
        while True:
            with seeded(load_seed):
                data = next(fetched, _END)
            if data is _END:
                return
            batch = planned.popleft()
            batch.samples = batch.samples if self._is_batched or batch.is_filler else self.count_samples(data)
            batch.data = data
            yield batch

    def _draw(self, seed: int) -> Iterator[Item]:
        """The sampler's batches, with their sizes."""
        for sampler in samplers_of(self._sampler):
            if isinstance(getattr(sampler, "generator", None), torch.Generator):
                sampler.generator.manual_seed(seed)
        with seeded(seed):
            drawn = iter(self._sampler)
        for number in itertools.count(1):
            with seeded(seed + number):
                # Copied, since a batch sampler may refill the list that it yielded.
                chunk = [list(keys) if self._is_batched else keys for keys in itertools.islice(drawn, _SAMPLER_CHUNK)]
            if number == 1:
                self.fingerprint = self.digest(chunk)
            yield from (Item(keys, len(keys) if self._is_batched else 1) for keys in chunk)
            if len(chunk) < _SAMPLER_CHUNK:
                return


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
