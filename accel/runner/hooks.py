"""The base class of hooks, and the small ones."""

import os
from typing import TYPE_CHECKING, Any

import torch

from accel.errors import AccelError, warn
from accel.runner.measures import Best

if TYPE_CHECKING:
    from accel.runner.loop import Runner


# What a hook can answer to.


class Hook:
    """The base of a runner's hooks. Override the events that matter, each of which gets the runner.

    Every process calls each event. A hook that also has `state_dict` and `load_state_dict` is saved in checkpoints.

    Attributes:
        priority: The hook with the lowest goes first.
        per_process: Whether each process gets its own saved state back, as for `Accelerator.register`.

    Example:
        >>> class Unfreeze(accel.runner.Hook):
        ...     def on_update(self, runner):
        ...         if runner.updates == 1000:
        ...             runner.model.requires_grad_(True)
    """

    priority = 50
    per_process = True

    def on_attach(self, runner: "Runner") -> None:
        """Called once, when the runner has been made and has set up its models."""

    def on_restore(self, runner: "Runner") -> None:
        """Called when `fit` has set up its loaders: the moment to load a checkpoint."""

    def on_fit_start(self, runner: "Runner") -> None:
        """Called before `fit`'s first batch, once any checkpoint is loaded."""

    def on_batch_end(self, runner: "Runner") -> None:
        """Called after each micro-batch's `optimizer_step`, and before the schedulers advance."""

    def on_update(self, runner: "Runner") -> None:
        """Called when the weights have changed and the schedulers have advanced."""

    def on_update_end(self, runner: "Runner") -> None:
        """Called after `on_update` and any evaluation that was due: the moment to save."""

    def on_evaluation_start(self, runner: "Runner") -> None:
        """Called before each evaluation: the moment to choose `runner.evaluated_model`."""

    def on_evaluation_end(self, runner: "Runner") -> None:
        """Called after each evaluation, also one that raised."""

    def on_record(self, runner: "Runner", record: dict[str, float]) -> None:
        """Called when a row has joined `runner.history`.

        Args:
            runner: The runner.
            record: That row, which is the same on every process.
        """

    def on_epoch_end(self, runner: "Runner") -> None:
        """Called after an epoch's last batch, and its evaluation if it has one."""

    def on_save(self, runner: "Runner") -> None:
        """Called before `runner.save` writes: the moment to combine state that any process count is to load."""

    def on_fit_end(self, runner: "Runner") -> None:
        """Called as `fit` ends, also after an early stop, but not after an error."""

    def close(self) -> None:
        """Called as `fit` returns or raises, to release files and the like. Other processes may be gone."""


def positive(hook: str, **numbers: Any) -> None:
    """Raises unless each of the arguments of `hook` is None or a number above 0."""
    for name, number in numbers.items():
        if number is not None and (isinstance(number, bool) or not isinstance(number, int | float) or not number > 0):
            raise AccelError(f"{hook} got {name}={number!r}. It must be a number above 0.")


# The small hooks.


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
