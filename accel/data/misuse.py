"""Stops the loops over a training loader that would repeat or lose batches. Every process sees each of them."""

import weakref
from typing import Any

from torch.utils.data import DataLoader

from accel import torch_private
from accel.data.batch_state import BatchState
from accel.data.position import Cursor, Position
from accel.data.source import Dealt
from accel.errors import AccelError
from accel.patching import MethodPatch, patches

_RESUMED_ALREADY = (
    "After acc.load(), a loader that is set up goes on from the saved place by itself. Remove the script's own "
    "skipping, such as `if step < resume_step: continue`, islice or skip_first_batches."
)


class UnreadLoader:
    """Objects to training on other batches in place of a driving loader's, until that starts its first pass."""

    def __init__(self, batch_state: BatchState, cursor: Cursor, plain: Any, *, needs_dealing: bool) -> None:
        self._batch_state, self._cursor = batch_state, weakref.ref(cursor)
        can_tell = isinstance(plain, DataLoader)
        self._patch = patches.install(_OpenPatch(plain)) if needs_dealing and can_tell else None
        self._may_be_read = needs_dealing and not can_tell  # a list does not tell who reads it
        batch_state.checks[self] = self._check

    def end(self) -> None:
        self._batch_state.checks.pop(self, None)
        if self._patch is not None:
            patches.undo(self._patch)
            self._patch = None

    def _check(self) -> None:
        if self._batch_state.batch is not None:
            return
        if self._may_be_read or (self._patch is not None and self._patch.was_called):
            raise AccelError(
                "The script trains without the loader that set_up_loader() returned, which deals the batches out "
                "and ends each window. Write loader = acc.set_up_loader(loader), and loop over that."
            )
        cursor = self._cursor()
        if cursor is not None and cursor.resumes and cursor.after.batches and not cursor.after.done:
            raise AccelError(f"The script trains without the loader that the load has resumed. {_RESUMED_ALREADY}")


class _OpenPatch(MethodPatch):
    """Notes that the script loops over its own DataLoader."""

    method = torch_private.OPEN_LOADER
    was_called = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self.was_called = True
        return self.original(*args, **kwargs)


class DroppedShare(MethodPatch):
    """Objects to a loop over an evaluation's own DataLoader, if the script has kept no share of it to loop over."""

    method = torch_private.OPEN_LOADER

    def __init__(self, plain: DataLoader[Any], share: object) -> None:
        super().__init__(plain)
        self._share = weakref.ref(share)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_active and self._share() is None:
            raise AccelError(
                "The script evaluates without the loader that set_up_loader() returned, so every process would count "
                "every sample. Write loader = acc.set_up_loader(loader, train=False), and loop over that."
            )
        return self.original(*args, **kwargs)


class SecondSkip:
    """Objects to the first backward after a resume, if the script has passed over batches to get to its own place."""

    def __init__(self, batch_state: BatchState, turns_done: int, *, is_usual: bool) -> None:
        """`is_usual` says that the run passed over batches before it was saved, as a `continue` on bad ones does."""
        self._batch_state, self._turns_done, self._is_usual = batch_state, turns_done, is_usual
        self.passed_over, self.has_run_out = 0, False
        batch_state.checks[SecondSkip] = self._check

    def _check(self) -> None:
        is_many = self.passed_over > (0 if self.has_run_out else 1)
        if self.passed_over == self._turns_done or (is_many and not self._is_usual):
            raise AccelError(
                f"The script has passed over the first {self.passed_over} batch(es) after a resume, which have never "
                f"been trained on. {_RESUMED_ALREADY} To leave batches out on purpose, call acc.skip_batch() and "
                "optimizer_step() for each."
            )
        del self._batch_state.checks[SecondSkip]


def split_otherwise(position: Position, shards: int | None) -> AccelError:
    return AccelError(
        f"The checkpoint is from the middle of epoch {position.epoch}, with the data split by its own loader "
        f"{position.split_over or 1} way(s), and now {shards or 1}, so samples would be lost or repeated. Resume on as "
        "many processes as before. To give up the rest of the epoch, call loader.set_epoch(loader.epoch + 1) after "
        "load()."
    )


def untrained_filler() -> AccelError:
    return AccelError(
        "A training loader has a filler, a repeated batch, in a pass that trains nothing, so that would count as data. "
        "For evaluation, pass train=False to set_up_loader. Or else leave it out, by loader.is_filler."
    )


def check_side_filler(batch_state: BatchState, side: Dealt, data_size: int) -> None:
    """Raises if a loader with drives=False has a filler where the driving one has none, to give it a weight of 0."""
    driving = batch_state.batch
    if side.real < (driving.real if isinstance(driving, Dealt) else data_size):
        raise AccelError(
            "A loader with drives=False has a filler, a repeated batch, which would be trained on as data. Read "
            "loader.is_filler for each of its batches, and give a filler's loss a weight of 0."
        )
