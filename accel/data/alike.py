"""Lets a stream that splits itself draw alike on all processes until its first batch, as to shuffle its files."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from accel.data.source import loader_samplers
from accel.randomness import derive, host_state, seed_python_and_numpy, set_host_state


def may_draw_its_split(loader: Any) -> bool:
    """Whether the script's own code chooses the samples. torch's samplers draw only from torch."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return True
    return not all(type(part).__module__.startswith("torch.") for part in [loader, *loader_samplers(loader)])


@contextmanager
def starting_alike(loader: Any, seed: int | None) -> Iterator[None]:
    """Seeds Python's and NumPy's generators here, and in a stream's workers that start inside. None does nothing."""
    if seed is not None:
        seed_python_and_numpy(seed)
    has_workers = isinstance(loader, DataLoader) and loader.num_workers and isinstance(loader.dataset, IterableDataset)
    if seed is None or not has_workers:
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
        seed_python_and_numpy(derive(self._seed, worker))

    def collate(self, samples: Any) -> Any:
        if self._own_state is not None:
            set_host_state((self._own_state[0], self._own_state[1], torch.get_rng_state()))
            self._own_state = None
        return self._collate(samples)
