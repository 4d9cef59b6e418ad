"""What map-style loaders and streams have in common."""

import itertools
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from accel.data.feed import Batch
from accel.peers import Peers
from accel.tensors import leaves


class Source(ABC):
    """One process's share of a user's loader, still on the host."""

    def __init__(self, loader: Any, peers: Peers, *, train: bool, sharded: bool | None) -> None:
        self.loader = self._counted = loader
        self.peers = peers
        self.train = train
        self.sharded = sharded
        self.pin = peers.runtime.pins_batches
        self.fingerprint: int | None = None  # of the epoch's first batches, where all processes should see the same
        self._epochs_set = [getattr(part, "epoch", None) for part in self._epoch_listeners()]
        self.prepare()

    @abstractmethod
    def prepare(self) -> None:
        """Finishes the constructor's work."""

    def total(self) -> int | None:
        """The loader's batches in an epoch, if that is known."""
        try:
            return len(self._counted)
        except (TypeError, NotImplementedError):
            return None

    @abstractmethod
    def batches(self, seed: int, epoch: int) -> Iterator[Batch]: ...

    def announce(self, epoch: int, stand_ins: Sequence[Any] = ()) -> None:
        """Tells samplers and the dataset the epoch, unless the script has told them one itself."""
        for place, part in enumerate(self._epoch_listeners()):
            if hasattr(part, "set_epoch") and getattr(part, "epoch", None) == self._epochs_set[place]:
                part.set_epoch(epoch)
            self._epochs_set[place] = getattr(part, "epoch", None)
            if place < len(stand_ins) and stand_ins[place] is not part and hasattr(part, "set_epoch"):
                stand_ins[place].set_epoch(getattr(part, "epoch", epoch))

    def _epoch_listeners(self) -> list[Any]:
        dataset = getattr(self.loader, "dataset", self.loader)
        return [*loader_samplers(self.loader), *[dataset] * self.train]

    @staticmethod
    def count_samples(data: Any) -> int:
        """For a batch that no sampler counted: the length of its first array."""
        arrays = (leaf for leaf in leaves(data) if isinstance(leaf, Tensor | numpy.ndarray) and leaf.ndim)
        return next(map(len, arrays), 1)

    def digest(self, data: Any) -> int | None:
        if self.peers.count == 1:
            return None
        checksum = 0
        for leaf in leaves(data):
            if isinstance(leaf, Tensor) and leaf.layout == torch.strided:
                leaf = leaf.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
            if isinstance(leaf, numpy.ndarray | numpy.generic) and leaf.dtype != object:
                checksum = zlib.crc32(leaf.tobytes(), checksum)
            elif isinstance(leaf, str | bytes | int | float):
                checksum = zlib.crc32(ascii(leaf).encode(), checksum)
        return checksum


def samplers_of(sampler: Any) -> list[Any]:
    """A sampler and those that it wraps, outermost first."""
    return [] if sampler is None else [sampler, *samplers_of(getattr(sampler, "sampler", None))]


def loader_samplers(loader: Any) -> list[Any]:
    batch_sampler = getattr(loader, "batch_sampler", None)
    return samplers_of(getattr(loader, "sampler", None) if batch_sampler is None else batch_sampler)


def rebuild(loader: DataLoader[Any], pin: bool, **changes: Any) -> DataLoader[Any]:
    """A DataLoader with the user's dataset, collate_fn and workers. It gives its batches in order."""
    kept = ("num_workers", "collate_fn", "timeout", "worker_init_fn", "multiprocessing_context", "prefetch_factor")
    options = {name: getattr(loader, name) for name in (*kept, "persistent_workers")}
    return DataLoader(loader.dataset, pin_memory=loader.pin_memory or pin, **(options | changes))


def turns(items: Iterator[tuple[Any, int]], peers: Peers, *, fill: bool) -> Iterator[Batch]:
    """Deals (data, sample count) pairs in turn, looking one ahead to know the last turn. Yields this process's."""
    ahead = next(items, None)
    number = peers.rank
    while ahead is not None:
        first, mine = ahead, None
        for place, item in enumerate(itertools.chain([ahead], itertools.islice(items, peers.count - 1))):
            mine = item if place == peers.rank else mine
        ahead = next(items, None)
        if mine is not None:
            yield Batch(*mine, number, is_last=ahead is None)
        elif fill:
            yield Batch(first[0], 0, number, is_last=True, is_filler=True)
        number += peers.count
