"""Weights & Biases and MLflow. Neither can take a value back, so each passes over those that its run has already."""

import json
import re
import time
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from accel.tracking.files import Row


class Service(ABC):
    """One run on a tracker's server. It is made from the config's options, and the run's id if it is to be resumed."""

    run_id: str
    is_scripts_run = False  # the script has started it, and will end it
    _last_steps: dict[str, float]  # by metric, as the run was opened

    @abstractmethod
    def __init__(self, options: Mapping[str, Any], run_id: str | None) -> None: ...

    def write(self, rows: Sequence[Row]) -> None:
        """Sends what is new in these rows."""
        new = ({name: value for name, value in row.items() if self._is_new(name, row["step"])} for row in rows)
        self._send([(int(row["step"]), values) for row, values in zip(rows, new, strict=True) if values])

    @abstractmethod
    def close(self, *, has_failed: bool) -> None:
        """Ends the run, as failed if the script has."""

    @abstractmethod
    def _send(self, values_by_step: Sequence[tuple[int, Row]]) -> None: ...

    def _is_new(self, name: str, step: float) -> bool:
        return name != "step" and step > self._last_steps.get(name, step - 1)


class WeightsAndBiases(Service):
    """Logs to the script's own run, if it has started one. The step is a metric, since W&B's own cannot go back."""

    def __init__(self, options: Mapping[str, Any], run_id: str | None) -> None:
        import wandb

        self.is_scripts_run = wandb.run is not None
        defaults = {"id": run_id, "resume": "allow"} if run_id else {}
        self._run = run = wandb.run or wandb.init(**{**defaults, **options})
        self.run_id, self._defined = run.id, set[str]()
        # Offline, nothing tells what a run has, so a file beside its folders does.
        self._marks = Path(run.settings.wandb_dir, f"last-steps-{run.id}.json") if run.offline else None
        if self._marks is None:
            summary = dict(run.summary)
            self._last_steps = dict.fromkeys(summary, summary["step"]) if run.resumed and "step" in summary else {}
        else:
            self._last_steps = json.loads(self._marks.read_text()) if self._marks.exists() else {}
        self._sent = dict(self._last_steps)

    def close(self, *, has_failed: bool) -> None:
        if not self.is_scripts_run:
            self._run.finish(exit_code=int(has_failed))

    def _send(self, values_by_step: Sequence[tuple[int, Row]]) -> None:
        for step, values in values_by_step:
            for name in values.keys() - self._defined:
                self._run.define_metric(name, step_metric="step")
                self._defined.add(name)
            self._run.log({"step": step, **values})
            self._sent |= dict.fromkeys(values, step)
        if self._marks is not None:
            (partial := self._marks.with_suffix(".partial")).write_text(json.dumps(self._sent))
            partial.replace(self._marks)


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
        histories = {name: client.get_metric_history(self.run_id, name) for name in run.data.metrics}
        self._last_steps = {name: max(each.step for each in history) for name, history in histories.items()}

    def write(self, rows: Sequence[Row]) -> None:
        super().write([*map(_with_mlflow_names, rows)])

    def close(self, *, has_failed: bool) -> None:
        self._client.set_terminated(self.run_id, "FAILED" if has_failed else "FINISHED")

    def _send(self, values_by_step: Sequence[tuple[int, Row]]) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        metrics = [Metric(name, value, now, step) for step, values in values_by_step for name, value in values.items()]
        self._client.log_batch(self.run_id, metrics)


def _with_mlflow_names(row: Row) -> Row:
    """Where two of the row's names would become one, those that had to change also get a checksum."""
    spelled = {name: _as_mlflow_name(name) for name in row}
    uses = Counter(spelled.values())
    return {
        new if new == name or uses[new] == 1 else f"{new[:240]}-{zlib.crc32(ascii(name).encode()):08x}": row[name]
        for name, new in spelled.items()
    }


def _as_mlflow_name(name: str) -> str:
    """MLflow refuses a whole batch for one name such as "acc@1", or one that is no plain relative path."""
    parts = re.sub(r"[^\w./ -]", "_", name)[:250].split("/")
    return "/".join(re.sub(r"^\.+|^$", "_", part) for part in parts)
