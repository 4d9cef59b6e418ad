"""Loaders that can only be read from start to end: iterable datasets, and any other iterable of batches."""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from accel.data.feed import Batch
from accel.data.source import Source, rebuild, turns
from accel.randomness import derive, seeded
from accel.tensors import map_tensors

_CALL = "the training loader's next batch"


class StreamSource(Source):
    """Either every process reads the whole stream and keeps its share, or the stream is `sharded` already."""

    def prepare(self) -> None:
        self._stream = loader = self.loader
        if type(loader) is DataLoader and isinstance(loader.dataset, IterableDataset) and loader.batch_size:
            batching = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
            self._stream = rebuild(loader, collate_fn=_CountingCollate(loader.collate_fn), **batching)

    def batches(self, seed: int, epoch: int) -> Iterator[Batch]:
        items = self._read(derive(seed, epoch, "stream", self.peers.rank if self.sharded else 0))
        if not self.sharded:
            return turns(items, self.peers, fill=self.train)
        if self.train:
            return self._in_step(items)
        return (Batch(*item, self._number(turn)) for turn, item in enumerate(items))

    def _read(self, seed: int) -> Iterator[tuple[Any, int]]:
        with seeded(seed):
            stream = iter(self._stream)
        for number in itertools.count(1):
            with seeded(seed + number):
                try:
                    item = next(stream)
                except StopIteration:
                    return
            if number == 1 and self.sharded is None:
                self.fingerprint = self.digest(item)
            if not isinstance(self._stream, DataLoader | Sequence):
                item = map_tensors(Tensor.clone, item)  # it is read one ahead, and may refill the same tensors
            yield item if isinstance(item, _Counted) else (item, self.count_samples(item))

    def _in_step(self, items: Iterator[tuple[Any, int]]) -> Iterator[Batch]:
        """Streams of unequal length: a process whose own has ended gets fillers until all have."""
        item = next(items, None)
        have = self.peers.meet(_CALL, item is not None)
        filler = None
        if any(have) and not all(have):  # one with no batch at all borrows its filler
            filler = self.peers.broadcast(item and item[0], have.index(True), _CALL)
        turn = 0
        while any(have):
            ahead = None if item is None else next(items, None)
            have = self.peers.meet(_CALL, ahead is not None)
            if item is None:
                yield Batch(copy.deepcopy(filler), 0, self._number(turn), is_last=not any(have), is_filler=True)
            else:
                if ahead is None and any(have):
                    filler = copy.deepcopy(item[0])  # before the loop body can change it
                yield Batch(*item, self._number(turn), is_last=not any(have))
            item, turn = ahead, turn + 1

    def _number(self, turn: int) -> int:
        return turn * self.peers.count + self.peers.rank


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
