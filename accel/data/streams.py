"""Loaders that can only be read from start to end: iterable datasets, and any other iterable of batches."""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from accel.data.batch_state import Batch
from accel.data.checksum import sampled_checksum
from accel.data.position import Position, Proof
from accel.data.source import ENDED, Item, Source, dealt, rebuild, turns
from accel.errors import warn
from accel.randomness import derive, seeded
from accel.tensors import map_tensors

_CALL = "the training loader's next batch"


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
        return (dealt(item, number, None, is_last=False) for item, number in zip(items, numbers, strict=False))

    def restore(self, position: Position) -> None:
        self._resumed = position
        self.end_state = position.stream if position.stream_ended else None
        if position.stream_ended:  # its pass may have no more to read, and the next must start from this state
            self._load_state(position.stream)

    def proof_after(self, batch: Batch) -> Proof | None:
        return None if batch.next_mark is None else Proof(batch.next_mark, self._first_mark, self._state_at_start)

    def _read(self, seed: int, seen: int, per_turn: int) -> Iterator[Item]:
        """The items after the first `seen`. A resume takes the first way there that leads to the item it expects."""
        resumed, self._resumed = self._resumed if seen else None, None
        proof, keeper = resumed.proof if resumed else None, self._state_keeper()
        own_state = resumed.stream if resumed and keeper is not None else None
        self._first_mark, self._state_at_start = (
            (proof.first_mark, proof.state_at_start) if proof else (None, self.end_state)
        )

        def start_from(state: Any, read: int) -> tuple[bool, Iterator[Item]]:
            """Loads a state that is past `read` items. Returns whether the expected item comes next, and the items."""
            self._load_state(state)
            items = self._read_on(seed, read, seen, per_turn, must_repeat=own_state is not None)
            first = list(itertools.islice(items, 1))
            return proof is None or [item.mark for item in first] == [proof.next_mark], itertools.chain(first, items)

        is_in_place = False
        if proof is not None and own_state is not None:
            # A state may leave out what the stream has buffered, or fail to load. The pass is then read from its start.
            at_start = _state_of(keeper) if self._state_at_start is None else self._state_at_start
            for way in ((own_state, seen), (at_start, 0), (None, 0)):
                with suppress(Exception):
                    is_in_place, items = start_from(*way)
                if is_in_place:
                    break
        if not is_in_place:
            is_in_place, items = start_from(own_state, 0 if own_state is None else seen)
        if not is_in_place:
            warn(
                "The stream does not go on with the batch that was next when the checkpoint was saved, so this epoch "
                "may lose or repeat samples. Give it a fixed seed, and the same data and number of workers."
            )
        yield from items

    def _read_on(self, seed: int, read: int, seen: int, per_turn: int, *, must_repeat: bool) -> Iterator[Item]:
        """Opens the stream, whose state is past `read` items, and reads on past `seen`.

        With `must_repeat`, it ends at once if the pass does not begin as it did before the resume.
        """
        keeper = self._state_keeper() if self.train else None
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
            if number == 1 and self.train:
                if must_repeat and self._first_mark not in (None, sampled_checksum(item)):
                    return
                self._first_mark = sampled_checksum(item)
            if number <= seen:
                continue
            if not isinstance(self._stream, DataLoader | Sequence):
                item = map_tensors(Tensor.clone, item)  # it is read one ahead, and may refill the same tensors
            data, samples = item if isinstance(item, _Counted) else (item, self.count_samples(item))
            place = (number - seen - 1) % per_turn
            # Taken now: by the time of a save, the stream has been read further.
            state = _state_of(keeper) if place == per_turn - 1 else None
            yield Item(data, samples, state, sampled_checksum(data) if self.train and place == 0 else None)

    def _load_state(self, state: Any) -> None:
        if state is not None and (keeper := self._state_keeper()) is not None:
            keeper.load_state_dict(copy.deepcopy(state))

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
                yield dealt(item, next(numbers), ahead, is_last=not any(have))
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
