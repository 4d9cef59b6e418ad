"""Weights & Biases."""

import json
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from accel.tracking.media import Stored, as_pil
from accel.tracking.rows import Row, hyperparameters_in
from accel.tracking.services import Refusal, Service, in_short, key_of
from accel.tracking.text import printable, respelled
from accel.tracking.wandb_history import History

_UNFIT = r"[\x00-\x08\x0b-\x1f\x7f-\x9f]|\A_(?=(step|timestamp|runtime|wandb)\Z)"  # W&B prints names, and has its own
_UNFIT_FOR_FILES = rf'{_UNFIT}|[<>:"\\|?*\t\n]|(?<![^/])[./]'


class WeightsAndBiases(Service):
    """Logs to the script's own run, if it has started one."""

    takes_rows_after_end = False

    def __init__(self, options: Mapping[str, Any], run_id: str | None, scripts_run_id: str | None) -> None:
        import wandb

        is_new = wandb.run is None
        defaults = {"id": run_id, "resume": "allow"} if run_id else {}
        self._run = run = wandb.run or wandb.init(**{**defaults, **options})
        self._history = History.of(run)
        if is_new:
            self._history.is_accels_run, self._history.is_shared = True, False
        self.run_id, self.is_scripts_run = run.id, not self._history.is_accels_run
        # The client does not tell what a run has, so a file beside its folders does.
        self._journal = Path(run.settings.wandb_dir, f"sent-{run.id}.jsonl")
        self._open_rows: list[Row] = []  # a kill would lose them, so the journal does not have them yet
        # A kill may have kept the last of those from the server.
        arrived = math.inf if run.offline else dict(run.summary).get("step", -math.inf) if run.resumed else -math.inf
        rows = (row for row in self._read_journal() if row["step"] <= arrived)
        self._known = {key_of(name, row["step"], value) for row in rows for name, value in row.items()}

    @staticmethod
    def scripts_run_id() -> str | None:
        run = getattr(sys.modules.get("wandb"), "run", None)
        return None if run is None or (isinstance(run.log, History) and run.log.is_accels_run) else str(run.id)

    @staticmethod
    def expect_resume() -> None:
        if WeightsAndBiases.scripts_run_id():  # in which accel's earlier rows may have passed the script's step
            History.of(sys.modules["wandb"].run)

    def hand_over(self) -> object:
        self._history.is_shared = True
        return self._run

    def write(self, rows: Sequence[Row]) -> list[Refusal]:
        return [refusal for row in rows for refusal in self._send(row)]

    def close(self, *, has_failed: bool) -> None:
        self._write_journal()
        if not self.is_scripts_run:
            self._run.finish(exit_code=int(has_failed))

    def _send(self, row: Row) -> list[Refusal]:
        step, short = int(row["step"]), in_short(row)
        if (hyperparameters := hyperparameters_in(row)) is not None:
            try:
                self._run.config.update(hyperparameters, allow_val_change=True)
            except Exception as error:
                return [(row, error)]
            return []
        new = [name for name in row if name != "step" and key_of(name, step, short[name]) not in self._known]
        if not new:
            return []
        simple = {name: row[name] for name in new if not isinstance(row[name], dict)}
        self._history.add(step, {respelled(name, _UNFIT, 10_000): _as_wandb(value) for name, value in simple.items()})
        refusals: list[Refusal] = []
        for name in (name for name in new if name not in simple):  # one at a time, so that none takes the rest along
            try:
                if (value := _as_wandb(row[name])) is not None:
                    self._history.add(step, {respelled(name, _UNFIT_FOR_FILES, 100): value})
            except Exception as error:
                refusals.append(({"step": step, name: row[name]}, error))
                del short[name]
        if self._open_rows and self._open_rows[-1]["step"] != step:
            self._write_journal()
        self._open_rows.append({name: short[name] for name in ("step", *new) if name in short})
        if not self._history.is_shared:
            self._history.commit()
            self._write_journal()
        return refusals

    def _write_journal(self) -> None:
        rows, self._open_rows = self._open_rows, []
        with suppress(OSError), open(self._journal, "a") as journal:  # without it, a resume only repeats values
            journal.writelines(f"{json.dumps(row)}\n" for row in rows)

    def _read_journal(self) -> Iterator[Row]:
        with suppress(OSError), open(self._journal) as journal:
            for line in journal:
                with suppress(ValueError):  # a kill has cut it short
                    yield json.loads(line)


def _as_wandb(value: float | str | Stored) -> Any:
    """None for an object of W&B's own that has not outlived its process."""
    import wandb

    if not isinstance(value, dict):
        return printable(value) if isinstance(value, str) else value  # W&B prints the last values as a run ends
    match value:
        case {"wandb": given}:
            return given
        case {"type": "image"}:
            return wandb.Image(as_pil(value))
        case {"type": "histogram"}:
            return wandb.Histogram(np_histogram=(value["counts"], value["edges"]))
        case {"type": "table"}:
            return wandb.Table(columns=value["columns"], data=value["data"], allow_mixed_types=True)
        case {"type": "list"}:
            return [item for item in map(_as_wandb, value["items"]) if item is not None] or None
    return None
