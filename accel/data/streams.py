"""Loaders that can only be read from start to end: iterable datasets, and any other iterable of batches."""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from accel.data.batch_state import Batch
from accel.data.position import Position
from accel.data.source import ENDED, Item, Source, rebuild, turns
from accel.randomness import derive, seeded
from accel.tensors import map_tensors

_CALL = "the training loader's next batch"


class StreamSource(Source):
    """Either every process reads the whole stream and keeps its share, or the stream is `sharded` already."""

    def prepare(self) -> None:
        self._stream = loader = self.loader
        self._is_in_place = False  # its own state has been loaded
        if type(loader) is DataLoader and _is_stream(loader) and loader.batch_size:
            batching = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
            self._stream = rebuild(loader, collate_fn=_CountingCollate(loader.collate_fn), **batching)

    def batches(self, seed: int, start: Position) -> Iterator[Batch]:
        seed = derive(seed, start.epoch, "stream", self.topology.data_rank if self.sharded else 0)
        if not self.sharded:
            return turns(
                self._read(seed, start.batches, self.topology.data_size), self.topology, start.batches, fill=self.train
            )
        has_ended = start.batches and start.stream_ended
        items = iter(()) if has_ended else self._read(seed, start.batches // self.topology.data_size, 1)
        numbers = itertools.count(start.batches + self.topology.data_rank, self.topology.data_size)
        if self.train:
            return self._in_lockstep(items, numbers)
        return (Batch(*item, number) for item, number in zip(items, numbers, strict=False))

    def restore(self, position: Position) -> None:
        keeper = self._state_keeper()
        if keeper is not None and position.stream is not None:
            keeper.load_state_dict(copy.deepcopy(position.stream))
            self._is_in_place = True
        self.end_state = position.stream if position.stream_ended else None

    def _read(self, seed: int, seen: int, per_turn: int) -> Iterator[Item]:
        """Goes on after `seen` items: through the stream's own state if it has one, else by reading past them."""
        keeper = self._state_keeper() if self.train else None
        read, self._is_in_place = seen if self._is_in_place else 0, False
        stream = self.open(self._stream, seed)
        for number in itertools.count(read + 1):
            with seeded(seed + number):
                try:
                    item = next(stream)
                except StopIteration:
                    self.end_state = _state_of(keeper)
                    return
            if number == read + 1 and self.sharded is None:
                self.fingerprint = self.digest(item)
            if number <= seen:
                continue
            if not isinstance(self._stream, DataLoader | Sequence):
                item = map_tensors(Tensor.clone, item)  # it is read one ahead, and may refill the same tensors
            data, samples = item if isinstance(item, _Counted) else (item, self.count_samples(item))
            # Taken now: by the time of a save, the stream has been read further.
            yield Item(data, samples, _state_of(keeper) if (number - seen) % per_turn == 0 else None)

    def _state_keeper(self) -> Any:
        """The loader or dataset that has the stream's own state. A dataset has none if workers read copies of it."""
        in_process = not getattr(self.loader, "num_workers", 0) and isinstance(self.loader, DataLoader)
        candidates = [self.loader, *([self.loader.dataset] if in_process and _is_stream(self.loader) else ())]
        return next(
            (each for each in candidates if hasattr(each, "state_dict") and hasattr(each, "load_state_dict")), None
        )

    def _in_lockstep(self, items: Iterator[Item], numbers: Iterator[int]) -> Iterator[Batch]:
        """Evens out streams of unequal length: a process whose stream has ended gets fillers until all have."""
        item = next(items, None)
        have = self.comm.all_gather_object(_CALL, item is not None)
        filler = None
        if any(have) and not all(have):  # one with no batch at all borrows its filler
            filler = self.comm.broadcast(_CALL, item and item.data, have.index(True))
        while any(have):
            ahead = None if item is None else next(items, None)
            have = self.comm.all_gather_object(_CALL, ahead is not None)
            if item is None:
                yield Batch(copy.deepcopy(filler), 0, ENDED, next(numbers), is_last=not any(have), is_filler=True)
            else:
                if ahead is None and any(have):  # copied before the loop body can change it
                    filler, item = copy.deepcopy(item.data), item._replace(stream_state=ENDED)
                yield Batch(*item, next(numbers), is_last=not any(have))
            item = ahead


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
