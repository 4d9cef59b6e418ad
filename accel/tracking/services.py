"""Weights & Biases and MLflow. Neither can take a value back, so each passes over any that its run has already."""

import json
import math
import re
import sys
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from accel.tracking.files import Row

_NAME_TAG = "accel.name."


class Service(ABC):
    """One run on a tracker's server. It is made from the config's options, and the run's id if it is to be resumed."""

    run_id: str
    is_scripts_run = False  # the script has started it, and will end it
    _known: set[int]  # the `_key` of each value that the run had as it was opened

    @abstractmethod
    def __init__(self, options: Mapping[str, Any], run_id: str | None) -> None: ...

    @staticmethod
    def has_scripts_run() -> bool:
        """Whether the script has started the run that rows would go to."""
        return False

    def write(self, rows: Sequence[Row]) -> None:
        """Sends what is new in these rows."""
        new = ({name: value for name, value in row.items() if self._is_new(name, row)} for row in rows)
        self._send([(int(row["step"]), values) for row, values in zip(rows, new, strict=True) if values])

    @abstractmethod
    def close(self, *, has_failed: bool) -> None:
        """Ends the run, as failed if the script has."""

    @abstractmethod
    def _send(self, values_by_step: Sequence[tuple[int, Row]]) -> None: ...

    def _is_new(self, name: str, row: Row) -> bool:
        return name != "step" and _key(name, row["step"], row[name]) not in self._known


def _key(name: str, step: float, value: float) -> int:
    return hash(f"{int(step)} {float(value)} {name}")  # as text, in which NaN equals itself


class WeightsAndBiases(Service):
    """Logs to the script's own run, if it has started one. The step is a metric, since W&B's own cannot go back."""

    def __init__(self, options: Mapping[str, Any], run_id: str | None) -> None:
        import wandb

        self.is_scripts_run = self.has_scripts_run()
        defaults = {"id": run_id, "resume": "allow"} if run_id else {}
        self._run = run = wandb.run or wandb.init(**{**defaults, **options})
        self.run_id, self._defined = run.id, set[str]()
        # The client does not tell what a run has, so a file beside its folders does.
        self._journal = Path(run.settings.wandb_dir, f"sent-{run.id}.jsonl")
        # A kill may have kept the last of those from the server.
        arrived = math.inf if run.offline else dict(run.summary).get("step", -math.inf) if run.resumed else -math.inf
        rows = (row for row in self._read_journal() if row["step"] <= arrived)
        self._known = {_key(name, row["step"], value) for row in rows for name, value in row.items()}

    @staticmethod
    def has_scripts_run() -> bool:
        return getattr(sys.modules.get("wandb"), "run", None) is not None

    def close(self, *, has_failed: bool) -> None:
        if not self.is_scripts_run:
            self._run.finish(exit_code=int(has_failed))

    def _send(self, values_by_step: Sequence[tuple[int, Row]]) -> None:
        for step, values in values_by_step:
            for name in values.keys() - self._defined:
                self._run.define_metric(name, step_metric="step")
                self._defined.add(name)
            self._run.log({"step": step, **values})
            with suppress(OSError), open(self._journal, "a") as journal:  # without it, a resume only repeats values
                journal.write(f"{json.dumps({'step': step, **values})}\n")

    def _read_journal(self) -> Iterator[Row]:
        with suppress(OSError), open(self._journal) as journal:
            for line in journal:
                with suppress(ValueError):  # a kill has cut it short
                    yield json.loads(line)


class MLflow(Service):
    """Logs through a client of its own, and so leaves the script's active run, if it has one, alone."""

    def __init__(self, options: Mapping[str, Any], run_id: str | None) -> None:
        import mlflow

        self._client = client = mlflow.MlflowClient(options.get("tracking_uri"))
        name = options.get("experiment_name", "Default")
        found = client.get_experiment_by_name(name)
        if run_id and "run_id" not in options:  # the checkpoint's, which may have been in another experiment
            query = f"attributes.run_id = '{re.sub(r'[^0-9A-Za-z]', '', run_id)}'"
            run_id = run_id if found is not None and client.search_runs([found.experiment_id], query) else None
        if run_id := options.get("run_id", run_id):
            run = client.get_run(run_id)
            client.update_run(run_id, status="RUNNING")
        else:
            experiment = client.create_experiment(name) if found is None else found.experiment_id
            run = client.create_run(experiment, tags=options.get("tags"), run_name=options.get("run_name"))
        self.run_id = run.info.run_id
        history = (metric for name in run.data.metrics for metric in client.get_metric_history(self.run_id, name))
        self._known = {_key(metric.key, metric.step, metric.value) for metric in history}
        # By the script's name, MLflow's. The run's tags hold those that differ.
        self._names: dict[str, str] = dict(
            json.loads(pair) for tag, pair in run.data.tags.items() if tag.startswith(_NAME_TAG)
        )
        self._names |= {name: name for name in {"step", *run.data.metrics} - {*self._names.values()}}

    def write(self, rows: Sequence[Row]) -> None:
        new = dict.fromkeys(name for row in rows for name in row if name not in self._names)
        for name in sorted(new, key=lambda name: name != _as_mlflow_name(name)):  # a valid name has the first claim
            self._add_name(name)
        super().write([{self._names[name]: value for name, value in row.items()} for row in rows])

    def close(self, *, has_failed: bool) -> None:
        self._client.set_terminated(self.run_id, "FAILED" if has_failed else "FINISHED")

    def _send(self, values_by_step: Sequence[tuple[int, Row]]) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        metrics = [Metric(name, value, now, step) for step, values in values_by_step for name, value in values.items()]
        self._client.log_batch(self.run_id, metrics)

    def _add_name(self, name: str) -> None:
        """Where another name has become the same, in any row or before a resume, this one also gets a checksum."""
        spelled, checksum = _as_mlflow_name(name), f"{zlib.crc32(ascii(name).encode()):08x}"
        if spelled in self._names.values():
            spelled = f"{spelled[:240]}-{checksum}"
        if spelled != name:
            self._client.set_tag(self.run_id, f"{_NAME_TAG}{checksum}", json.dumps([name, spelled]))
        self._names[name] = spelled


def _as_mlflow_name(name: str) -> str:
    """MLflow refuses a whole batch for one name such as "acc@1", or one that is no plain relative path."""
    parts = re.sub(r"[^\w./ -]", "_", name)[:250].split("/")
    return "/".join(re.sub(r"^\.+|^$", "_", part) for part in parts)
