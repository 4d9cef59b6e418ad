"""The small hooks."""

import os
from typing import TYPE_CHECKING, Any

import torch

from accel.errors import AccelError, warn
from accel.runner.hook import Hook, positive
from accel.runner.measures import Best

if TYPE_CHECKING:
    from accel.runner.loop import Runner


class EarlyStopping(Hook):
    """Ends `fit` when a metric has stopped improving.

    Args:
        metric: Its name in the history.
        patience: How many rows of the history in a row may fail to improve it.
        mode: Whether it is best at its `min` or its `max`.
        min_delta: An improvement must be larger than this.

    Raises:
        AccelError: `patience` is not above 0, or the mode is unknown.
    """

    priority = 70

    def __init__(
        self, metric: str = "val_loss", *, patience: int = 3, mode: str = "min", min_delta: float = 0.0
    ) -> None:
        positive("EarlyStopping", patience=patience)
        self._best, self._patience, self._waited = Best(metric, mode, min_delta), patience, 0

    def on_fit_start(self, runner: "Runner") -> None:
        if self._waited >= self._patience:
            runner.stop()

    def on_record(self, runner: "Runner", record: dict[str, float]) -> None:
        self._waited = 0 if self._best.update(record) else self._waited + 1
        self.on_fit_start(runner)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best.value, "waited": self._waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best.value, self._waited = state["best"], state["waited"]


class EmptyCache(Hook):
    """Hands the device's cached, unused memory back.

    Args:
        every: The updates between two calls of the device's `empty_cache`.

    Raises:
        AccelError: `every` is not above 0.
    """

    priority = 60

    def __init__(self, every: int = 100) -> None:
        positive("EmptyCache", every=every)
        self._every = every

    def on_update(self, runner: "Runner") -> None:
        device_type, accelerator = runner.acc.device.type, torch.accelerator.current_accelerator()
        generic = torch.accelerator.empty_cache if accelerator and accelerator.type == device_type else None
        empty_cache = getattr(getattr(torch, device_type, None), "empty_cache", generic)
        if empty_cache is not None and runner.updates % self._every == 0:
            empty_cache()


class Profiler(Hook):
    """Runs `torch.profiler`, on a schedule that is counted in updates.

    Args:
        directory: Where each process writes its traces, for TensorBoard or a Chrome trace viewer.
        wait: The updates to pass over at the start of a cycle.
        warmup: The updates to trace after those, and throw away.
        active: The updates to record after those.
        repeat: The number of cycles. With 0 they go on until the end.

    Raises:
        AccelError: `active` is below 1, or another count is below 0.
    """

    priority = 20

    def __init__(
        self, directory: str | os.PathLike[str], *, wait: int = 1, warmup: int = 1, active: int = 3, repeat: int = 1
    ) -> None:
        if min(wait, warmup, active - 1, repeat) < 0:
            raise AccelError("Profiler needs active of 1 or more, and wait, warmup and repeat of 0 or more.")
        self._directory, self._lead = os.path.expanduser(directory), wait + warmup
        self._schedule = torch.profiler.schedule(wait=wait, warmup=warmup, active=active, repeat=repeat)
        self._profile: torch.profiler.profile | None = None

    def on_fit_start(self, runner: "Runner") -> None:
        write = torch.profiler.tensorboard_trace_handler(self._directory, f"rank{runner.acc.rank}")
        self._profile = torch.profiler.profile(schedule=self._schedule, on_trace_ready=write)
        self._profile.start()

    def on_update(self, runner: "Runner") -> None:
        if self._profile is not None:
            self._profile.step()

    def on_fit_end(self, runner: "Runner") -> None:
        if self._profile is not None and self._profile.step_num <= self._lead:
            warn("The run ended before the profiler's active updates. Lower its wait and warmup.")

    def close(self) -> None:
        if self._profile is not None:
            self._profile.stop()
        self._profile = None
