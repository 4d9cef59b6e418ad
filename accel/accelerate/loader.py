"""What `prepare` returns for a DataLoader. Nothing says whether it is for training, or how a script resumes it."""

import itertools
import sys
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Protocol

import accelerate
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from accel.accelerator import Accelerator, Loader
from accel.errors import AccelError, ConfigError
from accel.tensors import map_tensors

_ACCELERATES_SKIP = accelerate.skip_first_batches
_OPTIONS = ("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context")
_OPTIONS += ("generator", "prefetch_factor", "persistent_workers")  # type: ignore[assignment]


@dataclass(eq=False)
class Loop:
    """A pass over a prepared loader."""

    loader: "PreparedLoader"
    fetched: int = 0  # since the last backward
    repeats: int = 0  # of the batch that a load has resumed at
    is_trained_on: bool = False
    fetches_ahead: bool = False


class Owner(Protocol):
    acc: Accelerator
    loops: list[Loop]  # that are running, the outermost first
    models: list[nn.Module]
    has_changed_size: bool  # a load has given updates another size than the script's

    def end_micro_batch(self) -> None: ...


class PreparedLoader:
    """This process's batches. It has the DataLoader's attributes.

    Attributes:
        resumed_at: The batches that the saved run had done of this epoch, from a load until the next backward.
    """

    def __init__(self, loader: DataLoader[Any], owner: Owner, *, even_batches: bool) -> None:
        self.base_dataloader, self._owner, self._even_batches = loader, owner, even_batches
        self.resumed_at: int | None = None
        self.has_driven = self.is_length_read = False
        self._share: Loader[Any] | None = None
        self._acc: Accelerator | None = None
        self._loops_passed_over = 0
        self._spare: PreparedLoader | None = None

    @property
    def share(self) -> Loader[Any]:
        """accel's own loader. It is made anew after `free_memory`."""
        if self._share is None or self._acc is not self._owner.acc:
            epoch = 0 if self._share is None else self._share.epoch
            self._acc, self._share = self._owner.acc, self._owner.acc.set_up_loader(self.base_dataloader, drives=None)
            self._share.set_epoch(epoch)
        return self._share

    @property
    def own_batch_size(self) -> int | None:
        loader = self.base_dataloader
        return loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)

    @property
    def total_batch_size(self) -> int:
        return (self.own_batch_size or 1) * self._owner.acc.data_size

    @property
    def total_dataset_length(self) -> int:
        return len(self.dataset)

    @property
    def end_of_dataloader(self) -> bool:
        return self.has_length() and self.share.batches_done == len(self.share)

    @property
    def remainder(self) -> int:
        return self.total_dataset_length % self.total_batch_size if self.has_length() else -1

    def state_dict(self) -> dict[str, int]:
        """For a script that keeps a stateful loader's place by itself. `save_state` does not need it."""
        return {"epoch": self.share.epoch, "done": self.share.batches_done, "processes": self._owner.acc.data_size}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        if state_dict.get("processes") != self._owner.acc.data_size:
            raise AccelError("This loader's state is Accelerate's, or of another process count. Use load_state().")
        self.share.set_epoch(state_dict["epoch"], skip=state_dict["done"])

    def has_length(self) -> bool:
        return hasattr(self.dataset, "__len__")

    def set_epoch(self, epoch: int) -> None:
        self.share.set_epoch(epoch)

    def __len__(self) -> int:
        self.is_length_read = True
        return len(self.share)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "base_dataloader":
            raise AttributeError(name)
        return getattr(self.base_dataloader, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.base_dataloader, name, value) if name in _OPTIONS else super().__setattr__(name, value)

    def __iter__(self) -> Iterator[Any]:
        is_evaluating = not (torch.is_grad_enabled() and any(model.training for model in self._owner.models))
        is_running = any(loop.loader is self for loop in self._owner.loops)
        return self._run_aside() if is_running or (is_evaluating and self._holds_place()) else self.run(skip=None)

    def _holds_place(self) -> bool:
        """Whether a load has left it at a place that a loop would lose."""
        return self.resumed_at is not None and (self.resumed_at > 0 or not self.has_length())

    def _run_aside(self) -> Iterator[Any]:
        """A whole epoch, which leaves the training's place as it is."""
        if self._spare is None:
            self._spare = PreparedLoader(self.base_dataloader, self._owner, even_batches=self._even_batches)
        for batch in self._spare.run(skip=None):
            yield batch
            if self._spare.has_driven and self._holds_place():
                raise AccelError(
                    "After load_state(), a loop has begun in eval mode, and so at the epoch's start, and then trained. "
                    "Call model.train() before it, or accelerator.skip_first_batches(loader, n)."
                )

    def run(self, skip: int | None) -> Iterator[Any]:
        """One loop. `skip` is the script's own count of the batches to leave out, which a resumed place overrides."""
        owner, share = self._owner, self.share
        if skip and self.resumed_at is None:
            share.set_epoch(share.epoch, skip=skip)
        elif skip and self.has_length() and skip >= len(share):  # the script is still in the epoch that has ended
            return
        elif skip is not None and owner.has_changed_size and skip != self.resumed_at:
            raise other_size_error(owner.acc)
        owner.loops.append(loop := Loop(self))
        _publish(owner.loops)
        try:
            with closing(self._batches(loop, may_pass_over=skip is None)) as batches:
                for batch in batches:
                    if self._even_batches or loop.is_trained_on or not share.is_filler:
                        yield batch
                    owner.end_micro_batch()
        finally:
            owner.loops.remove(loop)
            _publish(owner.loops)

    def _batches(self, loop: Loop, *, may_pass_over: bool) -> Generator[Any, None, None]:
        """After a load, the script may train at once, or pass over what is done, or only read the batches."""
        share = self.share
        for _ in range(1 if self.resumed_at is None else 2):  # the saved epoch may have none left
            epoch, rewinds = share.epoch, self.resumed_at == 0 and not self._holds_place()
            try:
                for batch in share:
                    loop.fetched += 1
                    yield batch
                    while may_pass_over and not rewinds and self.resumed_at is not None:
                        loop.repeats += 1
                        if loop.repeats == (len(share) if self.has_length() else self.resumed_at + 2):
                            return self._note_loop_passed_over()
                        yield batch if loop.repeats == self.resumed_at else map_tensors(_PassedOver.of, batch)
            finally:
                if rewinds and self.resumed_at is not None:
                    share.set_epoch(epoch)
            if loop.fetched or loop.is_trained_on:
                return None
            self.resumed_at = None if self.resumed_at is None else 0
        return None

    def _note_loop_passed_over(self) -> None:
        self._loops_passed_over += 1
        if self._loops_passed_over > self.share.epoch + 1:
            raise AccelError(
                "After load_state(), the script passes over the batch at which the run was saved, whatever its "
                "number. Call accelerator.skip_first_batches(loader, n) for the first epoch after a resume."
            )


def _publish(loops: list[Loop]) -> None:
    accelerate.state.GradientState().dataloader_references = [None, *(loop.loader for loop in loops)]


class _PassedOver(Tensor):
    """Stands for a batch that the saved run has done, which a script may only move before its `continue`."""

    @classmethod
    def of(cls, tensor: Tensor) -> Tensor:
        return tensor.as_subclass(cls)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ not in ("__get__", "__len__", "size", "dim", "numel", "to", "cuda", "float", "long"):
            raise AccelError(
                "After load_state() in mid-epoch, this loop uses batches without training on them. To read the data, "
                "put the loop under torch.no_grad(). To resume, call accelerator.skip_first_batches(loader, n)."
            )
        return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]


def other_size_error(acc: Accelerator) -> AccelError:
    return ConfigError(
        f"The checkpoint's updates have {acc.batches_per_update} batch(es), which on {acc.data_size} process(es) is "
        f"{acc.accumulation_steps} micro-batch(es). The script counts its epochs by another number. To go on with the "
        f"same run, give it gradient_accumulation_steps={acc.accumulation_steps}."
    )


class _Rest:
    """A prepared loader, less the first batches of its next loop."""

    def __init__(self, loader: PreparedLoader, skip: int) -> None:
        self._loader, self._skip = loader, skip

    def __iter__(self) -> Iterator[Any]:
        return self._loader.run(self._skip)

    def __len__(self) -> int:
        return max(0, len(self._loader) - self._skip)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)


def skip_first_batches(dataloader: Any, num_batches: int = 0) -> Any:
    """Is Accelerate's function. After `load_state`, a loader goes on from its saved place whatever the count."""
    if isinstance(dataloader, PreparedLoader):
        return _Rest(dataloader, num_batches)
    return _ACCELERATES_SKIP(dataloader, num_batches)


def replace_accelerates_skip() -> None:
    """Accelerate's own would rebuild the plain loader, and so give every process all batches."""
    for module in [*sys.modules.values()]:
        if getattr(module, "__dict__", {}).get("skip_first_batches") is _ACCELERATES_SKIP:
            vars(module)["skip_first_batches"] = skip_first_batches


def split(loader: DataLoader[Any], parts: int) -> DataLoader[Any]:
    """For `split_batches`: a loader that gives each of these batches in so many parts."""
    batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", 0)
    if not batch_size or batch_size % parts:
        raise ConfigError(f"split_batches needs a batch size that the {parts} processes divide, not {batch_size}.")
    options = {name: getattr(loader, name) for name in _OPTIONS}
    if isinstance(loader.dataset, IterableDataset):
        return DataLoader(loader.dataset, batch_size // parts, drop_last=loader.drop_last, **options)
    return DataLoader(loader.dataset, batch_sampler=_Parts(loader, batch_size, parts), **options)


class _Parts:
    def __init__(self, loader: DataLoader[Any], batch_size: int, parts: int) -> None:
        self.sampler: Iterable[Any] = loader.batch_sampler or ()
        self.batch_size, self._loader, self._parts = batch_size // parts, loader, parts

    def __iter__(self) -> Iterator[list[Any]]:
        for keys in map(iter, self.sampler):
            while part := [*itertools.islice(keys, self.batch_size)]:
                yield part

    def __len__(self) -> int:
        samples = len(getattr(self.sampler, "sampler", self._loader.dataset))  # type: ignore[arg-type]
        return min(len(self._loader) * self._parts, -(-samples // self.batch_size))
