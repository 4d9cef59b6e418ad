"""MLflow."""

import functools
import itertools
import json
import os
import posixpath
import re
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from accel.tracking.hyperparameters import flat
from accel.tracking.media import Stored, as_pil
from accel.tracking.rows import Row, digest, is_number, plain
from accel.tracking.services import Refusal, Service, key_of
from accel.tracking.text import checksum, respelled

_NAME_TAG = "accel.name."
_OPENED_TAG = "accel.opened"  # a run that is RUNNING without it is someone else's to end
_RECEIPTS = "accel-sent"  # an empty artifact for each value, since MLflow names an image's file at random
_LONGEST_PARAM = 6000


class MLflow(Service):
    """Logs through a client of its own: to the config's `run_id`, the script's active run, or else one of its own."""

    takes_rows_after_end = True

    def __init__(self, options: Mapping[str, Any], run_id: str | None, scripts_run_id: str | None) -> None:
        import mlflow

        self._client = client = mlflow.MlflowClient(options.get("tracking_uri"))
        self._options = options
        self._run = run = self._open_run(run_id, scripts_run_id)
        self.run_id = run.info.run_id
        history = (metric for name in run.data.metrics for metric in client.get_metric_history(self.run_id, name))
        self._known = {key_of(metric.key, metric.step, metric.value) for metric in history}
        # By the script's name, MLflow's. The run's tags hold those that differ.
        self._names: dict[str, str] = dict(
            json.loads(pair) for tag, pair in run.data.tags.items() if tag.startswith(_NAME_TAG)
        )
        self._names |= {name: name for name in {"step", *run.data.metrics} - {*self._names.values()}}

    @staticmethod
    def scripts_run_id() -> str | None:
        run = getattr(sys.modules.get("mlflow"), "active_run", lambda: None)()
        return None if run is None else str(run.info.run_id)

    def hand_over(self) -> object:
        return self._run

    def write(self, rows: Sequence[Row]) -> list[Refusal]:
        values = [(int(row["step"]), *entry) for row in rows for entry in plain(row).items() if entry[0] != "step"]
        self._send_numbers([entry for entry in values if is_number(entry[2])])
        refusals: list[Refusal] = []
        for step, name, value in (entry for entry in values if not is_number(entry[2])):
            try:
                self._send_media(step, name, value)
            except Exception as error:
                self._client.get_run(self.run_id)  # which raises if the server is away. Artifacts have their own store
                refusals.append(({"step": step, name: value}, error))
        return refusals

    def close(self, *, has_failed: bool) -> None:
        if not self.is_scripts_run:
            self._client.set_terminated(self.run_id, "FAILED" if has_failed else "FINISHED")

    def _open_run(self, resumed_id: str | None, scripts_id: str | None) -> Any:
        client, options = self._client, self._options
        self.is_scripts_run = True
        is_scripts_wanted = scripts_id and options.get("run_id", scripts_id) == scripts_id
        if is_scripts_wanted and (run := self._find(client.get_run, scripts_id)):
            return run
        if run_id := options.get("run_id"):
            run = client.get_run(run_id)
        else:
            run = self._find(client.get_run, os.environ.get("MLFLOW_RUN_ID"))
        if run and run.info.status == "RUNNING" and _OPENED_TAG not in run.data.tags:
            return run
        self.is_scripts_run = False
        if run is None:
            experiment = self._experiment_id()
            # The checkpoint's run may have been in another experiment.
            query = f"attributes.run_id = '{re.sub(r'[^0-9A-Za-z]', '', resumed_id or '')}'"
            if not (resumed_id and client.search_runs([experiment], query)):
                tags = {**(options.get("tags") or {}), _OPENED_TAG: "true"}
                return client.create_run(experiment, tags=tags, run_name=options.get("run_name"))
            run = client.get_run(resumed_id)
        client.set_tag(run.info.run_id, _OPENED_TAG, "true")
        client.update_run(run.info.run_id, status="RUNNING")
        return client.get_run(run.info.run_id)

    def _experiment_id(self) -> Any:
        """`mlflow.set_experiment` sets the variable with the id, which so comes before that with the name."""
        name, chosen_id = self._options.get("experiment_name"), os.environ.get("MLFLOW_EXPERIMENT_ID")
        found = None if name else self._find(self._client.get_experiment, chosen_id)
        name = name or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "Default"
        found = found or self._client.get_experiment_by_name(name)
        return self._client.create_experiment(name) if found is None else found.experiment_id

    def _find(self, get: Callable[[str], Any], its_id: str | None) -> Any:
        """An id that is not from the config may belong to another server than the config's."""
        from mlflow.exceptions import MlflowException

        try:
            return get(its_id) if its_id else None
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST" and self._options.get("tracking_uri"):
                return None
            raise

    def _send_numbers(self, values: Sequence[tuple[int, str, float]]) -> None:
        from mlflow.entities import Metric

        new = dict.fromkeys(name for _, name, _ in values if name not in self._names)
        for name in sorted(new, key=lambda name: name != _as_mlflow_name(name)):  # a valid name has the first claim
            self._add_name(name)
        now = int(1000 * time.time())
        metrics = (Metric(self._names[name], value, now, step) for step, name, value in values)
        unsent = [metric for metric in metrics if key_of(metric.key, metric.step, metric.value) not in self._known]
        self._client.log_batch(self.run_id, unsent)

    def _add_name(self, name: str) -> None:
        """Where another name has become the same, in any row or before a resume, this one also gets a checksum."""
        spelled = _as_mlflow_name(name)
        if spelled in self._names.values():
            spelled = f"{spelled[:240]}-{checksum(name)}"
        if spelled != name:
            self._client.set_tag(self.run_id, f"{_NAME_TAG}{checksum(name)}", json.dumps([name, spelled]))
        self._names[name] = spelled

    @functools.cached_property
    def _receipts(self) -> set[str]:
        return {posixpath.basename(file.path) for file in self._client.list_artifacts(self.run_id, _RECEIPTS)}

    def _send_media(self, step: int, name: str, value: str | Stored) -> None:
        if isinstance(value, dict) and value["type"] == "hyperparameters":
            self._send_params(value["values"])
            return
        if (receipt := digest([step, name, value])) in self._receipts:
            return
        key = respelled(name, r"[^A-Za-z0-9_ /-]", 100)
        file = f"{key.replace('/', '~')}+step+{step}+{receipt[:8]}"
        if isinstance(value, str):
            self._client.log_text(self.run_id, value, f"texts/{file}.txt")
        elif value["type"] == "image":
            self._client.log_image(self.run_id, as_pil(value), key=key, step=step, synchronous=True)
        else:
            content = {field: item for field, item in value.items() if field != "type"}
            self._client.log_dict(self.run_id, content, f"{value['type']}s/{file}.json")
        self._client.log_text(self.run_id, "", f"{_RECEIPTS}/{receipt}")

    def _send_params(self, values: Mapping[str, Any]) -> None:
        """MLflow refuses to change a param, so a new value of `lr` becomes `lr changed 1`."""
        from mlflow.entities import Param

        known, params = self._client.get_run(self.run_id).data.params, []
        texts = {name: str(value) for name, value in flat(values).items()}
        for name, text in texts.items():
            key = respelled(name, r"[^\w. -]|\A\.|[. ]\Z", 200)
            keys = itertools.chain([key], (f"{key} changed {number}" for number in itertools.count(1)))
            earlier = [known[taken] for taken in itertools.takewhile(known.__contains__, keys)]
            if earlier[-1:] != [text[:_LONGEST_PARAM]]:
                params.append(Param(f"{key} changed {len(earlier)}" if earlier else key, text[:_LONGEST_PARAM]))
        self._client.log_batch(self.run_id, params=params)
        if any(len(text) > _LONGEST_PARAM for text in texts.values()):
            self._client.log_dict(self.run_id, values, "hyperparameters.json")


def _as_mlflow_name(name: str) -> str:
    """MLflow refuses a whole batch for one name such as "acc@1", or one that is no plain relative path."""
    parts = re.sub(r"[^\w./ -]", "_", name)[:250].split("/")
    return "/".join(re.sub(r"^\.+|^$", "_", part) for part in parts)
