"""Loaders that can only be read from start to end: iterable datasets, and any other iterable of batches."""

import copy
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from accel.data.batch_state import Batch
from accel.data.checksum import sampled_checksum
from accel.data.dealer import Dealer
from accel.data.position import Position, Proof
from accel.data.source import ENDED, Item, Source, as_filler, deal, dealt, rebuild
from accel.errors import warn
from accel.randomness import derive, seeded
from accel.tensors import map_tensors

_CALL = "the training loader's next batch"
_ONE_BY_ONE = Dealer(1, 1)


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
            self.reads_a_copy = True

    def batches(self, seed: int, start: Position, dealer: Dealer) -> Iterator[Batch]:
        rank, count, turns = self.topology.data_rank, self.topology.data_size, dealer.turns(start.batches)
        seed = derive(seed, start.epoch, "stream", rank if self.sharded else 0)
        resumed, self._resumed = self._resumed if start.batches else None, None
        if not self.sharded:
            return deal(self._read(seed, resumed, start.batches, dealer), turns, rank, fill=self.train)
        has_ended = start.batches and start.stream_ended
        items = (
            iter(()) if has_ended else self._read(seed, resumed, len(range(rank, start.batches, count)), _ONE_BY_ONE)
        )
        if self.train:
            return self._in_lockstep(items, turns, resumed)
        return (dealt(item, turn[rank], turn, None, is_last=False) for item, turn in zip(items, turns, strict=False))

    def restore(self, position: Position) -> None:
        self._resumed = position
        self.end_state = position.stream if position.stream_ended else None
        if position.stream_ended:  # its pass may have no more to read, and the next must start from this state
            self._load_state(position.stream)

    def proof_after(self, batch: Batch) -> Proof | None:
        return None if batch.next_mark is None else Proof(batch.next_mark, self._first_mark, self._state_at_start)

    def _read(self, seed: int, resumed: Position | None, seen: int, dealer: Dealer) -> Iterator[Item]:
        """The items after the first `seen`. A resume takes the first way there that leads to the item it expects."""
        proof, keeper = resumed.proof if resumed else None, self._state_keeper()
        own_state = resumed.stream if resumed and keeper is not None else None
        self._first_mark, self._state_at_start = (
            (proof.first_mark, proof.state_at_start) if proof else (None, self.end_state)
        )

        def start_from(state: Any, read: int) -> tuple[bool, Iterator[Item]]:
            """Loads a state that is past `read` items. Returns whether the expected item comes next, and the items."""
            self._load_state(state)
            items = self._read_on(seed, read, seen, dealer, must_repeat=own_state is not None)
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
        if not is_in_place:
            warn(
                "The stream does not go on with the batch that was next when the checkpoint was saved, so this epoch "
                "may lose or repeat samples. Give it a fixed seed, and the same data and number of workers."
            )
        yield from items

    def _read_on(self, seed: int, read: int, seen: int, dealer: Dealer, *, must_repeat: bool) -> Iterator[Item]:
        """Opens the stream, whose state is past `read` items, and reads on past `seen`.

        With `must_repeat`, it ends at once if the pass does not begin as it did before the resume.
        """
        keeper = self._state_keeper() if self.train else None
        stream = self.open(self._stream, seed)
        places = ((each == turn[0], each == turn[-1]) for turn in dealer.turns(seen) for each in turn)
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
            (each for each in candidates if hasattr(each, "state_dict") and hasattr(each, "load_state_dict")), None
        )

    def _in_lockstep(self, items: Iterator[Item], turns: Iterator[range], resumed: Position | None) -> Iterator[Batch]:
        """Takes batch k from the stream of rank k mod n. A process with none in a turn, or none left, gets a filler."""
        item = next(items, None)
        have = self.comm.all_gather_object(_CALL, item is not None)
        state, filler = resumed.stream if resumed else self._state_at_start, None
        if any(have) and not all(have):  # one with no batch at all borrows its filler
            filler = self.comm.broadcast(_CALL, item and item.data, have.index(True))
        while any(have):
            turn = next(turns)
            number = turn.start + (self.topology.data_rank - turn.start) % self.topology.data_size
            ahead = next(items, None) if item is not None and number in turn else item
            have = self.comm.all_gather_object(_CALL, ahead is not None)
            if item is not None and number in turn:
                if ahead is None and any(have):  # copied before the loop body can change it
                    filler, item = copy.deepcopy(item.data), item._replace(stream_state=ENDED)
                state = item.stream_state
                yield dealt(item, number, turn, ahead, is_last=not any(have))
            else:
                repeat = Item(copy.deepcopy(item.data), 0, state) if item else Item(copy.deepcopy(filler), 0, ENDED)
                yield as_filler(dealt(repeat, number, turn, ahead, is_last=not any(have)))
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
