"""An epoch's order as one array, for torch's own samplers, so that a process need not walk through all batches."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)


class Order:
    """What a sampler would yield: each batch's keys, or with no `batch_size` each key."""

    def __init__(self, places: Tensor | range, keys: Sequence[Any] | None, batching: BatchSampler | None) -> None:
        self._places, self._keys = places, keys
        self._size = None if batching is None else batching.batch_size
        whole, rest = divmod(len(places), self._size or 1)
        self._length = whole + bool(rest and batching is not None and not batching.drop_last)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, number: int) -> Any:
        size = self._size or 1
        part = self._places[number * size : (number + 1) * size]
        places = part.tolist() if isinstance(part, Tensor) else [*part]
        keys = places if self._keys is None else [self._keys[place] for place in places]
        return keys if self._size else keys[0]


def draw_order(sampler: Any, *, is_batched: bool) -> Order | None:
    """Makes the draws that the sampler would. Returns None, and draws nothing, for one that has to be run."""
    if is_batched and type(sampler) is not BatchSampler:
        return None
    inner = sampler.sampler if is_batched else sampler
    places = _draw_places(inner)
    keys = inner.indices if type(inner) is SubsetRandomSampler else None
    return None if places is None else Order(places, keys, sampler if is_batched else None)


def _draw_places(sampler: Any) -> Tensor | range | None:
    kind = type(sampler)
    if kind is SequentialSampler:
        return range(len(sampler))
    if kind is SubsetRandomSampler:
        return _shuffled(len(sampler), sampler.generator)
    if kind is WeightedRandomSampler:
        return torch.multinomial(sampler.weights, len(sampler), sampler.replacement, generator=sampler.generator)
    if kind is DistributedSampler and sampler.num_replicas == 1:
        generator = torch.Generator().manual_seed(sampler.seed + sampler.epoch)
        return _shuffled(len(sampler), generator) if sampler.shuffle else range(len(sampler))
    if kind is RandomSampler and not sampler.replacement and len(sampler) <= len(sampler.data_source):
        generator = sampler.generator or torch.Generator().manual_seed(
            int(torch.empty((), dtype=torch.int64).random_())
        )
        return _shuffled(len(sampler.data_source), generator)[: len(sampler)]
    return None


def _shuffled(count: int, generator: torch.Generator | None) -> Tensor:
    dtype = torch.int32 if count < 2**31 else torch.int64  # the same order, in half the time and memory
    return torch.randperm(count, generator=generator, dtype=dtype)
