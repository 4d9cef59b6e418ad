"""Saves as training goes, and resumes by itself."""

import os
import time
import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from accel.accelerator import Accelerator, Place
from accel.errors import AccelError
from accel.runner.ema import EMA
from accel.runner.hooks import Hook, positive
from accel.runner.measures import Best
from accel.runner.task import modules_of

if TYPE_CHECKING:
    from accel.runner.loop import Runner


class _Finished(NamedTuple):
    """Where a `fit` ended."""

    acc: "weakref.ref[Accelerator]"
    updates: int
    epochs: int
    was_stopped: bool


# By directory. On the disk, a second runner looks just like a restart: only the process knows that it is none.
_finished: dict[Place, _Finished] = {}


class Checkpoint(Hook):
    """Saves as training goes and at its end, and resumes from the newest checkpoint when `fit` starts.

    With neither `every` nor `minutes`, it saves after each epoch.

    Args:
        directory: Where the run's checkpoints go: a path, or an fsspec URL.
        every: Saves every so many updates.
        minutes: Saves when this long has passed since the last save, by rank 0's clock.
        keep: How many of the newest numbered checkpoints stay. None keeps all.
        best: A metric of the history, such as `val_loss`. The run at its best is kept as the snapshot `best`, whose
            weights file has the weights that were scored, such as the `EMA`'s.
        mode: Whether that metric is best at its `min` or its `max`.
        initial: Also keeps the snapshot `initial`, from before the first update.
        blocking: With False, saves are written in the background, apart from the last.
        sharded: With True, each process writes its own shards, to storage that all share.
        frozen: With False, frozen parameters are left out. Give them their values before `fit`.

    Raises:
        AccelError: A number is not above 0, or the mode is unknown.
    """

    priority = 90
    per_process = False

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        every: int | None = None,
        minutes: float | None = None,
        keep: int | None = 3,
        best: str | None = None,
        mode: str = "min",
        initial: bool = False,
        blocking: bool = True,
        sharded: bool = False,
        frozen: bool = True,
    ) -> None:
        positive("Checkpoint", every=every, minutes=minutes, keep=keep)
        self._directory, self._every, self._minutes, self._initial = directory, every, minutes, initial
        self._keep, self._blocking = keep, blocking
        self._options: dict[str, Any] = {"sharded": sharded, "frozen": frozen}
        self._best = None if best is None else Best(best, mode)
        self._saved_place: object = None
        self._saved_in: Place | None = None
        self._evaluated_model: Any = None
        self._has_new_best = False  # a resume from an earlier checkpoint could replace it with a worse one

    def on_restore(self, runner: "Runner") -> None:
        if not runner.updates:
            self._refuse_a_finished_directory(runner)
        if not runner.updates and runner.acc.load(self._directory) is not None:  # not in a second fit()
            self._saved_place = _place(runner)
        elif self._initial and not runner.updates:
            self._write(runner, name="initial")
        self._saved_at = self._looked_at = time.monotonic()
        self._last_look, self._next_look = runner.updates, runner.updates + 1

    def on_update_end(self, runner: "Runner") -> None:
        if runner.acc.has_lost_process:  # fit's end saves
            return
        if self._has_new_best or (self._every and runner.updates % self._every == 0) or self._poll_clock(runner):
            self._save(runner)

    def on_evaluation_start(self, runner: "Runner") -> None:
        self._evaluated_model = runner.evaluated_model

    def on_record(self, runner: "Runner", record: dict[str, float]) -> None:
        if self._best is not None and self._best.update(record):
            is_evaluated = self._best.metric.startswith("val_")
            weights = _scored_weights(runner, self._evaluated_model) if is_evaluated else None
            self._write(runner, name="best", blocking=self._blocking, weights=weights)
            self._has_new_best = True

    def on_epoch_end(self, runner: "Runner") -> None:
        if self._has_new_best or (self._every is None and self._minutes is None):
            self._save(runner)

    def on_fit_end(self, runner: "Runner") -> None:
        # A blocking save also waits for the last. Survivors may each have come to another place.
        if _place(runner) != self._saved_place or not self._blocking or runner.acc.has_lost_process:
            self._write(runner, keep=self._keep)
        if not runner.acc.stop_requested:
            end = _Finished(weakref.ref(runner.acc), runner.updates, runner.loader.epoch, runner._is_stopped)
            if (directory := self._saved_in or self._find_directory(runner)) is not None:
                _finished[directory] = end

    def state_dict(self) -> dict[str, Any]:
        return {} if self._best is None else {self._best.metric: self._best.value}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._best is not None:
            self._best.value = state.get(self._best.metric, self._best.value)

    def _refuse_a_finished_directory(self, runner: "Runner") -> None:
        """A second runner, as for the next fold, would load the first one's run and return that as its result."""
        over = {
            directory
            for directory, end in _finished.items()
            if end.acc() is runner.acc or end.was_stopped or runner._is_reached(end.updates, end.epochs)
        }
        directory = self._find_directory(runner) if runner.acc.broadcast(bool(over)) else None
        if directory is not None and runner.acc.broadcast(directory in over):
            raise AccelError(
                f"An earlier Runner in this script has finished its run in {directory}, which this one would load in "
                "place of training its own. Give each Runner a directory of its own. To get that run back, call "
                "acc.load() on the directory before fit()."
            )

    def _find_directory(self, runner: "Runner") -> Place | None:
        """The directory, in the one spelling that `_finished` has. None if it is new, or the script has emptied it."""
        checkpoints = runner.acc.list_checkpoints(self._directory)
        return checkpoints[0].parent if checkpoints else None

    def _write(self, runner: "Runner", **options: Any) -> None:
        self._saved_in = runner.save(self._directory, **options, **self._options).parent.resolve()
        _finished.pop(self._saved_in, None)

    def _save(self, runner: "Runner") -> None:
        self._write(runner, keep=self._keep, blocking=self._blocking)
        self._saved_place, self._saved_at, self._has_new_best = _place(runner), time.monotonic(), False

    def _poll_clock(self, runner: "Runner") -> bool:
        """Asks rank 0 whether it is time to save. To spare most updates that collective, it says when to ask again."""
        if self._minutes is None or runner.updates < self._next_look:
            return False
        now = time.monotonic()
        left = self._saved_at + 60 * self._minutes - now
        per_update = max(now - self._looked_at, 1e-9) / (runner.updates - self._last_look)
        is_time, wait = runner.acc.broadcast((left <= 0, int(min(100, max(1, left / per_update / 2)))))
        self._looked_at, self._last_look, self._next_look = now, runner.updates, runner.updates + wait
        return bool(is_time)


def _scored_weights(runner: "Runner", evaluated_model: Any) -> dict[Tensor, Tensor] | None:
    """By parameter or buffer, what the evaluation used in its place."""
    weights: dict[Tensor, Tensor] = {}
    if evaluated_model is runner.model:
        for hook in runner._hooks:
            weights |= hook._swapped_in() if isinstance(hook, EMA) else {}
    else:
        for own, used in zip(_tensors_of(runner.model), _tensors_of(evaluated_model), strict=True):
            if [tensor.shape for tensor in own] == [tensor.shape for tensor in used]:  # else it is no copy of the model
                weights |= zip(own, used, strict=True)
    return weights or None


def _tensors_of(model: Any) -> tuple[list[Tensor], list[Tensor]]:
    """The parameters and the buffers, without the counter that torch's `AveragedModel` adds."""
    modules = modules_of(model)
    params = dict.fromkeys(param for module in modules for param in module.parameters())
    buffers = dict.fromkeys(b for module in modules for name, b in module.named_buffers() if name != "n_averaged")
    return [*params], [*buffers]


def _place(runner: "Runner") -> object:
    return runner.updates, runner.loader.epoch, len(runner.history)
