"""Reports figures over all processes, every so many updates."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from accel.errors import AccelError
from accel.runner.hook import Hook, positive
from accel.runner.measures import Means, Outputs, Throughput
from accel.runner.sinks import JsonLines, TensorBoard
from accel.runner.task import with_total_loss

if TYPE_CHECKING:
    from accel.runner.loop import Runner


class Metrics(Hook):
    """Reports a row of metrics over all processes, every so many updates and after each evaluation.

    Only the main process writes. After a resume, the files go on with no gap or repeat.

    Args:
        every: The updates between two rows. Nothing is read from the device in between.
        tensorboard: A directory for TensorBoard's files.
        jsonl: A file that gets each row as a line of JSON.
        callback: A function that gets each row.

    Raises:
        AccelError: No destination is given, `every` is not above 0, or TensorBoard is not installed.
    """

    priority = 30

    def __init__(
        self,
        every: int = 50,
        *,
        tensorboard: str | os.PathLike[str] | None = None,
        jsonl: str | os.PathLike[str] | None = None,
        callback: Callable[[dict[str, float]], object] | None = None,
    ) -> None:
        positive("Metrics", every=every)
        if tensorboard is None and jsonl is None and callback is None:
            raise AccelError("Metrics has nowhere to report. Pass tensorboard=, jsonl= or callback=.")
        if tensorboard is not None:
            TensorBoard.check_installed()
        self._every, self._callback = every, callback
        self._paths = [
            (kind, Path(path).expanduser()) for kind, path in ((TensorBoard, tensorboard), (JsonLines, jsonl)) if path
        ]
        self._files: list[JsonLines | TensorBoard] = []
        self._means = Means()
        self._skipped: dict[str, int] = {}
        self._settings: dict[str, Any] = {}  # as the latest update used them
        self._latest_rows: list[dict[str, float]] = []  # all of the latest step's

    def on_fit_start(self, runner: "Runner") -> None:
        self._throughput = Throughput()
        for kind, path in self._paths if runner.acc.is_main else ():
            # More rows of the checkpoint's last step may have followed it, so that step is written anew.
            self._files.append(kind(path, int(self._latest_rows[0]["step"]) if self._latest_rows else 0))
            for row in self._latest_rows:
                self._files[-1](row)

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
        if not runner.acc.should_stop:  # a resume goes on with the same window
            self._report(runner)

    def close(self) -> None:
        while self._files:
            self._files.pop().close()

    def state_dict(self) -> dict[str, Any]:
        return {
            "means": self._means.shared,
            "skipped": self._skipped,
            "settings": self._settings,
            "latest_rows": self._latest_rows,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._means, self._skipped, self._latest_rows = Means(), state["skipped"], state["latest_rows"]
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
        self._latest_rows = [*(each for each in self._latest_rows if each["step"] == row["step"]), row]
        for file in self._files:
            file(row)
        if self._callback is not None and runner.acc.is_main:
            self._callback(dict(row))
