"""Reports figures over all processes, every so many updates."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from accel.backends.base.device import Device
from accel.errors import AccelError
from accel.runner.hook import Hook, positive
from accel.runner.measures import Means, Outputs, Throughput
from accel.runner.task import with_total_loss
from accel.tracking.clock import Clock
from accel.tracking.trackers import Trackers, check_installed

if TYPE_CHECKING:
    from accel.runner.loop import Runner


class Metrics(Hook):
    """Reports a row of metrics over all processes, every so many updates and after each evaluation.

    It writes to the config's `trackers`, and to any of its own. Only the main process writes. After a resume, each
    goes on with no gap or repeat.

    Args:
        every: The updates between two rows. Nothing is read from the device in between.
        tensorboard: A directory for TensorBoard's files.
        jsonl: A file that gets each row as a line of JSON.
        callback: A function that gets each row.

    Raises:
        AccelError: `every` is not above 0, TensorBoard is not installed, or the runner has nowhere to report.
    """

    priority = 30
    per_process = False

    def __init__(
        self,
        every: int = 50,
        *,
        tensorboard: str | os.PathLike[str] | None = None,
        jsonl: str | os.PathLike[str] | None = None,
        callback: Callable[[dict[str, float]], object] | None = None,
    ) -> None:
        positive("Metrics", every=every)
        self._every, self._callback = every, callback
        self._paths = {name: path for name, path in (("tensorboard", tensorboard), ("jsonl", jsonl)) if path}
        check_installed(self._paths)
        self._means = Means()
        self._skipped: dict[str, int] = {}
        self._settings: dict[str, Any] = {}  # as the latest update used them

    def on_attach(self, runner: "Runner") -> None:
        shared = runner.acc.config.trackers or {}
        if not (self._paths or self._callback or shared):
            raise AccelError(
                "Metrics has nowhere to report. Set the config key trackers, or pass tensorboard=, jsonl= or callback=."
            )
        own = {name: path for name, path in self._paths.items() if os.fspath(path) != shared.get(name)}
        self._files = Trackers(own if runner.acc.is_main else {}, Device(), Clock(list))

    def on_fit_start(self, runner: "Runner") -> None:
        self._throughput = Throughput()
        self._files.start_training()

    def on_batch_end(self, runner: "Runner") -> None:
        self._throughput.count(runner.loader.samples_in_batch, updated=any(runner.steps))
        for task, outputs, step in zip(runner._tasks, runner._outputs, runner.steps, strict=True):
            self._means.add(outputs, finite_only=True)
            name = f"{task.prefix}skipped"
            self._skipped[name] = self._skipped.get(name, 0) + step.skipped
            if step.updated and step.grad_norm is not None:
                norm = step.grad_norm.item() if step.grad_norm.is_cpu else step.grad_norm
                self._means.add(Outputs({f"{task.prefix}grad_norm": norm}, int(runner.acc.is_main)))  # the same on all
                self._settings[f"{task.prefix}loss_scale"] = step.loss_scale
                param_groups = (param_group for each in task.optimizers for param_group in each.param_groups)
                for number, param_group in enumerate(param_groups):
                    self._settings[f"{task.prefix}lr/{number}"] = param_group.get("lr")
                    momentum = param_group.get("betas", [param_group.get("momentum")])[0]
                    self._settings[f"{task.prefix}momentum/{number}"] = momentum

    def on_update(self, runner: "Runner") -> None:
        if runner.updates % self._every == 0:
            self._report(runner)

    def on_evaluation_end(self, runner: "Runner") -> None:
        if hasattr(self, "_throughput"):
            self._throughput.restart_clock()

    def on_record(self, runner: "Runner", record: dict[str, float]) -> None:
        if results := {name: value for name, value in record.items() if name.startswith("val_")}:
            self._send(runner, {"step": runner.updates, **results})

    def on_save(self, runner: "Runner") -> None:
        self._means.share(runner.acc)

    def on_fit_end(self, runner: "Runner") -> None:
        if not runner._is_preempted():  # a resume goes on with the same window
            self._report(runner)

    def close(self) -> None:
        self._files.close()

    def state_dict(self) -> dict[str, Any]:
        return {
            "means": self._means.shared,
            "skipped": self._skipped,
            "settings": self._settings,
            "latest_rows": self._files.state_dict()["latest_rows"],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._files.load_state_dict(state)
        self._means, self._skipped = Means(), state["skipped"]
        self._means.shared, self._settings = state["means"], state["settings"]

    def _report(self, runner: "Runner") -> None:
        means = with_total_loss(runner._tasks, self._means.take(runner.acc))
        if not means:
            return
        row: dict[str, float] = {"step": runner.updates, "epoch": runner.epoch, **means, **self._skipped}
        row |= {name: float(value) for name, value in self._settings.items() if value is not None}
        rates, peaks = runner.acc.gather(([self._throughput.take()], [runner.acc.peak_memory()]))
        row |= {} if None in rates else {"samples_per_second": sum(rates)}
        row |= {} if None in peaks else {"peak_memory_mb": max(peaks) / 1e6}
        self._send(runner, row)

    def _send(self, runner: "Runner", row: dict[str, float]) -> None:
        if runner.acc.is_main:
            self._files.log(row, runner.updates)
        if runner.acc.config.trackers:
            runner.acc.log(row)
        if self._callback is not None and runner.acc.is_main:
            self._callback(dict(row))
