"""What map-style loaders and streams have in common."""

import dataclasses
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy
from torch import Tensor
from torch.utils.data import DataLoader

from accel import signals
from accel.comm.communicator import Communicator
from accel.data.batch_state import Batch
from accel.data.checksum import whole_checksum
from accel.data.dealer import Dealer
from accel.data.position import Position, Proof, Shape
from accel.data.seeds import GeneratorSeeds, Seeds, seed_of
from accel.patching import MethodPatch, patches
from accel.randomness import seeded
from accel.tensors import leaves

ENDED = object()  # in place of a stream's state, once it has given its last item


class Item(NamedTuple):
    """A batch, or the keys for one, before it is dealt."""

    data: Any
    samples: int
    stream_state: Any = None
    mark: int | None = None  # a checksum, if it is a stream's first item of a turn


@dataclasses.dataclass
class Dealt(Batch):
    """A batch, with what every process knows of its turn."""

    real: int = 0  # how many processes have a batch that is no filler


class Source(ABC):
    """One process's share of a user's loader, still on the host."""

    def __init__(
        self,
        loader: Any,
        comm: Communicator,
        *,
        train: bool,
        sharded: bool | None,
        handles_signals: bool,
        is_bitwise: bool,
    ) -> None:
        self.loader = self._counted = loader
        self.comm, self.topology = comm, comm.topology
        self.train, self.is_bitwise = train, is_bitwise
        self.sharded = sharded
        self.fingerprint: int | None = None  # of the epoch's first batches, where all processes should see the same
        self.end_state: Any = None  # a stream's own state_dict, after its last item
        has_workers = isinstance(loader, DataLoader) and loader.num_workers > 0
        self._protects_workers = has_workers and handles_signals and signals.CAN_PROTECT_WORKERS
        if self._protects_workers:
            loader.worker_init_fn = signals.SignalProofWorkerInit(loader.worker_init_fn)
        self._options = _options_of(loader)
        self.prepare()
        dataset = getattr(loader, "dataset", loader)
        parts = [*loader_samplers(loader), dataset] if train else loader_samplers(loader)
        self._epoch_patches = [_patch_set_epoch(part) for part in parts if _has_set_epoch(part)]

    @abstractmethod
    def prepare(self) -> None:
        """Builds what this kind of source reads from. The constructor calls it."""

    def refresh(self) -> None:
        """Takes up the options, such as `collate_fn`, that the script has set on its DataLoader since the last pass."""
        if self._options != _options_of(self.loader):
            if self._protects_workers:
                self.loader.worker_init_fn = signals.SignalProofWorkerInit(self.loader.worker_init_fn)
            self._options = _options_of(self.loader)
            self.prepare()

    def generator_seeds(self) -> GeneratorSeeds:
        return GeneratorSeeds(seed_of(loader_samplers(self.loader)), seed_of([self.loader]))

    def total(self) -> int | None:
        """The loader's batches in an epoch, if that is known."""
        return _length(self._counted)

    def shape(self) -> Shape:
        batching = getattr(self.loader, "batch_sampler", None)
        batch_size = getattr(self.loader, "batch_size", None) or getattr(batching, "batch_size", None)
        shards = self.topology.data_size if self.sharded else None
        return Shape(_length(getattr(self.loader, "dataset", self.loader)), batch_size, shards)

    def restore(self, position: Position) -> None:
        """Puts a stream that has a state of its own at `position`, before the first pass after a load."""
        return

    def proof_after(self, batch: Batch) -> Proof | None:
        """What a resume after this batch can check its place by, where it needs to."""
        return None

    def open(self, loader: Any, seed: int, inside: AbstractContextManager[None] | None = None) -> Iterator[Any]:
        """Starts a pass over `loader`, and so its workers."""
        with seeded(seed), inside or nullcontext(), signals.blocked(self._protects_workers):
            batches: Iterator[Any] = iter(loader)
        return batches

    @abstractmethod
    def batches(self, seeds: Seeds, start: Position, dealer: Dealer) -> Iterator[Dealt]:
        """This process's batches of one epoch, from `start` on."""

    def start_epoch(self, epoch: int) -> int:
        """Tells samplers and the dataset the epoch, unless the script has just told them one: that is then returned."""
        chosen = [patch.chosen_epoch for patch in self._epoch_patches]
        epoch = next((number for number in chosen if number is not None), epoch)
        for patch, number in zip(self._epoch_patches, chosen, strict=True):
            if number is None:
                patch.original(epoch)
        for patch in self._epoch_patches:
            patch.chosen_epoch = None
        return epoch

    @staticmethod
    def count_samples(data: Any) -> int:
        """The size of a batch that no sampler counted: the length of its first array."""
        arrays = (leaf for leaf in leaves(data) if isinstance(leaf, Tensor | numpy.ndarray) and leaf.ndim)
        return next(map(len, arrays), 1)

    def digest(self, data: Any) -> int | None:
        """A checksum of `data`, to compare with the other processes'. None if there are none."""
        return None if self.comm.world_size == 1 else whole_checksum(data)


class _SetEpochPatch(MethodPatch):
    """Notes the epoch that the script gives a sampler or a dataset itself."""

    method = "set_epoch"
    bypasses_setattr = True
    chosen_epoch: int | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self.chosen_epoch = int(next(iter([*args, *kwargs.values()])))
        return self.original(*args, **kwargs)


def _has_set_epoch(part: object) -> bool:
    return hasattr(part, "set_epoch") and hasattr(part, "__dict__")


def _patch_set_epoch(part: Any) -> _SetEpochPatch:
    """Loaders that share a sampler or a dataset share its patch."""
    return part.set_epoch if isinstance(part.set_epoch, _SetEpochPatch) else patches.install(_SetEpochPatch(part))


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def samplers_of(sampler: Any) -> list[Any]:
    """A sampler and those that it wraps, outermost first."""
    return [] if sampler is None else [sampler, *samplers_of(getattr(sampler, "sampler", None))]


def loader_samplers(loader: Any) -> list[Any]:
    batch_sampler = getattr(loader, "batch_sampler", None)
    return samplers_of(getattr(loader, "sampler", None) if batch_sampler is None else batch_sampler)


def rebuild(loader: DataLoader[Any], **changes: Any) -> DataLoader[Any]:
    """A DataLoader with the user's dataset, collate_fn and workers. It gives its batches in order."""
    options = _options_of(loader)
    if not loader.num_workers:  # the script may have set that to 0 since
        options |= {"prefetch_factor": None, "persistent_workers": False, "multiprocessing_context": None}
    return DataLoader(loader.dataset, **(options | changes))


def _options_of(loader: Any) -> dict[str, Any]:
    kept = ("num_workers", "collate_fn", "timeout", "worker_init_fn", "multiprocessing_context", "prefetch_factor")
    names = (*kept, "persistent_workers", "pin_memory") if isinstance(loader, DataLoader) else ()
    return {name: getattr(loader, name) for name in names}


def dealt(item: Item, number: int, turn: range, ahead: Item | None, *, is_last: bool, real: int) -> Dealt:
    """The batch that an item becomes. `ahead` is the first item of the next turn."""
    next_mark = ahead.mark if ahead else None
    return Dealt(item.data, item.samples, item.stream_state, number, turn, is_last, next_mark=next_mark, real=real)


def as_filler(batch: Dealt) -> Dealt:
    """The same batch, as one that counts for nothing."""
    return dataclasses.replace(batch, samples=0, is_filler=True)


def deal(items: Iterator[Item], turns: Iterator[range], data_rank: int, *, fill: bool) -> Iterator[Dealt]:
    """Deals the items in these turns, looking one ahead to know the last. Yields this process's."""
    ahead = next(items, None)
    while ahead is not None:
        turn, first, mine = next(turns), ahead, None
        for place, item in enumerate(itertools.chain([ahead], itertools.islice(items, len(turn) - 1))):
            mine = item if place == data_rank else mine
        ahead = next(items, None)
        if mine is not None or fill:
            own = (mine or first)._replace(stream_state=item.stream_state)
            batch = dealt(own, turn.start + data_rank, turn, ahead, is_last=ahead is None, real=place + 1)
            yield batch if mine is not None else as_filler(batch)
