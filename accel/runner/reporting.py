"""The hooks that report on training: to trackers, and to the terminal."""

import os
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from accel.errors import AccelError
from accel.runner.hooks import Hook, positive
from accel.runner.measures import Means, Outputs, Throughput
from accel.runner.task import with_total_loss
from accel.tracking import Clock, Trackers, check_installed

if TYPE_CHECKING:
    from accel.runner.loop import Runner


# Reports figures over all processes, every so many updates.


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
        self._files = Trackers(own if runner.acc.is_main else {}, Clock(list))

    def on_fit_start(self, runner: "Runner") -> None:
        self._throughput = Throughput()
        self._files.start_training()

    def on_batch_end(self, runner: "Runner") -> None:
        self._throughput.count(runner.loader.samples_in_batch, updated=any(runner.steps))
        for outputs in runner._counted_outputs:
            self._means.add(outputs, finite_only=True)
        for task, step in zip(runner._tasks, runner.steps, strict=True):
            name = f"{task.prefix}skipped"
            self._skipped[name] = self._skipped.get(name, 0) + step.skipped
            if step.updated and step.grad_norm is not None:
                norm = step.grad_norm.item() if step.grad_norm.is_cpu else step.grad_norm
                self._means.add(Outputs({f"{task.prefix}grad_norm": norm}, int(runner.acc.is_main)))  # the same on all
                self._settings[f"{task.prefix}loss_scale"] = step.loss_scale
                param_groups = (param_group for optimizer in task.optimizers for param_group in optimizer.param_groups)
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
        if not runner.acc.stop_requested:  # a resume goes on with the same window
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
        if runner.acc.has_lost_process:  # the row lacks its part
            return
        if runner.acc.is_main:
            self._files.log(row, runner.updates)
        if runner.acc.config.trackers:
            runner.acc.log(row)
        if self._callback is not None and runner.acc.is_main:
            self._callback(dict(row))


# Shows how training is going, on the main process.

_BAR_SECONDS = 0.25
_BAR = "{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]"
_COUNTER = "{desc} {n_fmt} updates [{elapsed}{postfix}]"


class Progress(Hook):
    """Shows a bar with the loss, the learning rate and the speed on stderr. A runner has one by default.

    Args:
        seconds: Where stderr is no terminal, it prints a plain line this often instead.
        enabled: With False it shows nothing.
    """

    priority = 40

    def __init__(self, *, seconds: float = 10, enabled: bool = True) -> None:
        self._seconds, self._enabled = seconds, enabled
        self._bar: Any = None
        self._shows = False

    def on_fit_start(self, runner: "Runner") -> None:
        self._shows = self._enabled and runner.acc.is_main
        self._throughput, self._due, self._speed = Throughput(), 0.0, ""
        if self._shows and (sys.stderr.isatty() or "ipykernel" in sys.modules):
            from tqdm import tqdm

            layout = _BAR if runner.total_updates else _COUNTER
            self._bar = tqdm(total=runner.total_updates, initial=runner.updates, bar_format=layout, dynamic_ncols=True)

    def on_batch_end(self, runner: "Runner") -> None:
        if not self._shows:
            return
        self._throughput.count(runner.loader.samples_in_batch * runner.acc.data_size, updated=any(runner.steps))
        if not any(runner.steps) or (time.monotonic() < self._due and runner.updates != runner.total_updates):
            return
        self._due = time.monotonic() + (self._seconds if self._bar is None else _BAR_SECONDS)
        if rate := self._throughput.take():
            self._speed = f", {rate:,.0f} samples/s" if rate >= 10 else f", {rate:.2g} samples/s"
        steps = zip(runner._tasks, runner.steps, strict=True)
        losses = ", ".join(f"{task.prefix}loss {float(step.loss):.4g}" for task, step in steps if step.loss is not None)
        figures = f"{losses}, lr {float(runner._tasks[0].optimizers[0].param_groups[0]['lr']):.3g}{self._speed}"
        if self._bar is None:
            total = f"/{runner.total_updates}" if runner.total_updates else ""
            self._write(f"epoch {runner.epoch}, update {runner.updates}{total}: {figures}")
        else:
            self._bar.set_description_str(f"epoch {runner.epoch}", refresh=False)
            self._bar.set_postfix_str(figures, refresh=False)
            self._bar.update(runner.updates - self._bar.n)

    def on_evaluation_end(self, runner: "Runner") -> None:
        if self._shows:
            self._throughput.restart_clock()

    def on_record(self, runner: "Runner", record: dict[str, float]) -> None:
        results = ", ".join(f"{name} {value:.4g}" for name, value in record.items() if name.startswith("val_"))
        if self._shows and results:
            self._write(f"epoch {record['epoch']}, update {record['step']}: {results}")

    def on_fit_end(self, runner: "Runner") -> None:
        if self._bar is not None:
            self._bar.update(runner.updates - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar, self._shows = None, False

    def _write(self, line: str) -> None:
        if self._bar is None:
            print(line, file=sys.stderr, flush=True)
        else:
            self._bar.write(line, file=sys.stderr)
