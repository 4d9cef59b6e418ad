"""Shows how training is going, on the main process."""

import sys
import time
from typing import TYPE_CHECKING, Any

from accel.runner.hook import Hook
from accel.runner.measures import Throughput

if TYPE_CHECKING:
    from accel.runner.loop import Runner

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
