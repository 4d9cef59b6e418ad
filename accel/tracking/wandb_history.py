"""Lets accel and the script both write to one W&B run's history.

W&B has one row open at a time. Its own step counts those rows, and it drops what is logged to an earlier one. So
accel's rows carry their step as a metric, and use up as few of W&B's as they can. Where they still pass the step that
the script gives, as when that counts epochs, the script's values go to the open row, with `script_step` as their axis.
"""

import threading
from collections.abc import Iterator, Mapping
from typing import Any, Self

_SCRIPTS_AXIS = "script_step"


class History:
    """Stands in for a run's `log`, and for `wandb.log`, for as long as that run lasts."""

    def __init__(self, run: Any) -> None:
        self.is_accels_run = False
        self.is_shared = True  # the script may log too, so a row stays open for it
        self._run, self._log, self._lock = run, run.log, threading.RLock()
        self._defined: set[str] = set()
        self._accels: dict[str, Any] = {}  # in the open row
        self._scripts: dict[str, Any] = {}

    @classmethod
    def of(cls, run: Any) -> Self:
        import wandb

        if not isinstance(history := run.log, cls):
            run.log = history = cls(run)
            if wandb.run is run:
                wandb.log = history
        return history

    def add(self, step: int, values: Mapping[str, Any]) -> None:
        """Adds accel's values to the open row, or to the next if they would replace any."""
        with self._lock:
            held = self._scripts | self._accels
            if held.get("step", step) != step or not held.keys().isdisjoint(values):
                self.commit()
            self._define(iter(values), "step")
            self._log({"step": step, **values}, commit=False)
            self._accels |= {"step": step, **values}

    def commit(self) -> None:
        with self._lock:
            if self._accels or self._scripts:
                self._pass_on({}, None, commit=True)

    def __call__(self, data: Any, step: int | None = None, commit: bool | None = None) -> None:
        if not isinstance(data, Mapping):
            self._log(data)  # which raises W&B's own error
            return
        with self._lock:
            is_clash = not self._accels.keys().isdisjoint(data)
            if step is not None:
                self.is_shared = True
                if _SCRIPTS_AXIS not in self._defined:
                    self._run.define_metric(_SCRIPTS_AXIS, hidden=True)
                    self._defined.add(_SCRIPTS_AXIS)
                is_clash = is_clash or self._scripts.get(_SCRIPTS_AXIS, step) != step
                data = {**data, _SCRIPTS_AXIS: step}  # also where the step fits, since a curve may fall behind later
                if step > (now := self._run.step):
                    is_clash, self._accels, self._scripts = False, {}, {}
                elif step < now or is_clash:
                    self._define(_names_in(data), _SCRIPTS_AXIS)
                    step, commit = None, bool(commit)
            if is_clash:
                self.commit()
            self._pass_on(data, step, commit)

    def _pass_on(self, data: Mapping[str, Any], step: int | None, commit: bool | None) -> None:
        self._log(data, step=step, commit=commit)
        if commit or (commit is None and step is None):
            self._accels, self._scripts = {}, {}
        else:
            self._scripts |= data

    def _define(self, names: Iterator[str], axis: str) -> None:
        """W&B takes a last `*` for a pattern, and refuses any other. A pattern might catch the script's names too."""
        for name in (name for name in names if name and name not in self._defined):
            start, star, _ = name.partition("*")
            if not (star and self.is_shared):
                self._run.define_metric(start + star, step_metric=axis)
            self._defined.add(name)


def _names_in(data: Mapping[Any, Any]) -> Iterator[str]:
    for name, value in data.items():
        yield from (f"{name}.{inner}" for inner in _names_in(value)) if isinstance(value, dict) else [str(name)]
