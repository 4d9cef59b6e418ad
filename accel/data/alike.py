"""Lets a stream that splits itself draw alike on all processes until its first batch, as to shuffle its files."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, IterableDataset

from accel.data.source import loader_samplers
from accel.randomness import derive, host_state, seed_python_and_numpy, set_host_state


def may_draw_its_split(loader: Any) -> bool:
    """Whether the script's own code chooses the samples. torch's samplers draw only from torch."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return True
    return not all(type(part).__module__.startswith("torch.") for part in [loader, *loader_samplers(loader)])


class SharedPermutations(TorchFunctionMode):
    """Makes `torch.randperm` draw alike on all processes. torch's other draws stay each process's own."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.randperm and kwargs.get("generator") is None and kwargs.get("device") is None:
            kwargs = kwargs | {"generator": self._generator}
        return func(*args, **kwargs)


def drawing_alike(seed: int | None) -> AbstractContextManager[object]:
    """Seeds Python's and NumPy's generators, and inside the block `torch.randperm`. None does nothing."""
    if seed is None:
        return nullcontext()
    seed_python_and_numpy(seed)
    return SharedPermutations(seed)


@contextmanager
def starting_alike(loader: Any, seed: int | None) -> Iterator[None]:
    """Is `drawing_alike`, here or in a stream's workers that start inside."""
    has_workers = isinstance(loader, DataLoader) and loader.num_workers and isinstance(loader.dataset, IterableDataset)
    if seed is None or not has_workers:
        with drawing_alike(seed):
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
        self._alike = ExitStack()
        self._alike.enter_context(drawing_alike(derive(self._seed, worker)))

    def collate(self, samples: Any) -> Any:
        if self._own_state is not None:
            set_host_state((self._own_state[0], self._own_state[1], torch.get_rng_state()))
            self._own_state = None
            self._alike.close()
        return self._collate(samples)
