"""Hands rows of metrics to each tracker, so that a resume leaves no gap or repeat, and a failure only warns."""

import atexit
import functools
import importlib.util
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from accel.devices.base import Device, PendingRead, pack_scalars, unpack_scalars
from accel.errors import ConfigError, is_failing, warn
from accel.tensors import Scalar
from accel.tracking.clock import Clock
from accel.tracking.files import JsonLines, Row, TensorBoard
from accel.tracking.outbox import Outbox
from accel.tracking.services import MLflow, Service, WeightsAndBiases

_FILES: Mapping[str, type[JsonLines | TensorBoard]] = {"jsonl": JsonLines, "tensorboard": TensorBoard}
_SERVICES: Mapping[str, type[Service]] = {"wandb": WeightsAndBiases, "mlflow": MLflow}


class _Stage(Enum):
    CLOSED = auto()
    ADDING = auto()  # the script may only be evaluating a checkpoint, so files keep what they have
    TRAINING = auto()


class _Unread(NamedTuple):
    """A row whose tensors are on their way to the host."""

    values: dict[str, Scalar]
    read: PendingRead | None


def check_installed(destinations: Mapping[str, Any]) -> None:
    for name in destinations:
        if name != "jsonl" and importlib.util.find_spec(name) is None:
            raise ConfigError(f"The tracker {name} is not installed: pip install {name}.")


class Trackers:
    """The trackers of the main process. They open at the first row.

    A checkpoint holds the latest step's rows, since more of that step may follow it, and any that a server has not got
    yet. Once training goes on from there, files are written anew from the first of those.
    """

    def __init__(self, destinations: Mapping[str, Any], device: Device, clock: Clock) -> None:
        check_installed(destinations)
        self._destinations, self._device, self._clock = destinations, device, clock
        self._files: dict[str, JsonLines | TensorBoard] = {}
        self._outboxes: dict[str, Outbox] = {}
        self._stage = _Stage.CLOSED
        self._loaded_at: int | None = None  # the clock's reading
        self._unread: deque[_Unread] = deque()
        self._latest_rows: list[Row] = []
        self._run_ids: dict[str, str] = {}
        self._failing: set[str] = set()  # the servers whose failure has had its warning

    def start_training(self, next_step: int = 0) -> None:
        """Has files forget what an interrupted run wrote after its checkpoint, or with none, all that they have."""
        self._open()
        self._write_unread(waits=True)
        if self._stage is not _Stage.TRAINING:
            self._stage, rows = _Stage.TRAINING, self._latest_rows
            step = 0 if self._loaded_at is None else int(min((row["step"] for row in rows), default=next_step))
            for name, file in list(self._files.items()):
                with self._giving_up_on(name):
                    file.rewind(step)
                    for row in rows:
                        file.write(row)

    def log(self, values: Mapping[str, object], step: int | None) -> None:
        """Writes a row, as soon as the device has got to its tensors."""
        updates = self._clock.read()
        step = updates if step is None else step
        row: dict[str, Scalar] = {"step": step}
        row |= {name: value for name, value in _numbers_in(values) if name != "step"}
        self._open()
        if self._stage is _Stage.ADDING and updates != (self._loaded_at or 0):
            self.start_training(step)
        packed = pack_scalars(list(row.values()))
        self._unread.append(_Unread(row, None if packed is None else self._device.start_read(packed)))
        self._write_unread(waits=False)

    def state_dict(self) -> dict[str, Any]:
        self._write_unread(waits=True)
        return {"latest_rows": list(self._latest_rows), "runs": self._known_run_ids(), "step": self._clock.read()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.close()
        self._latest_rows, self._run_ids = list(state.get("latest_rows", ())), dict(state.get("runs", self._run_ids))
        self._clock.set(state.get("step"))
        self._loaded_at = self._clock.read()

    def close(self) -> None:
        """Writes what is left. A later row opens the trackers again."""
        self._write_unread(waits=True)
        for name, file in list(self._files.items()):
            with self._giving_up_on(name):
                file.close()
        for name, outbox in self._outboxes.items():
            outbox.close(has_failed=is_failing())
            if unsent := outbox.unsent():
                warn(f"The tracker {name} has not got its last {len(unsent)} row(s): {_cause(outbox.failure)}")
        atexit.unregister(self.close)
        if self._stage is _Stage.TRAINING:  # it would go on as from a checkpoint
            self._loaded_at = self._clock.read()
        self._run_ids, self._files, self._outboxes, self._stage = self._known_run_ids(), {}, {}, _Stage.CLOSED

    def _open(self) -> None:
        if self._stage is not _Stage.CLOSED:
            return
        self._stage = _Stage.ADDING
        for name, given in self._destinations.items():
            if name in _SERVICES:
                self._outboxes[name] = Outbox(functools.partial(_SERVICES[name], given), self._run_ids.get(name))
                continue
            with self._giving_up_on(name):
                self._files[name] = _FILES[name](Path(given).expanduser())
        if self._outboxes:
            atexit.register(self.close)  # now, so that it runs before the clients' own handlers
        for row in self._latest_rows:
            self._post(row)

    def _write_unread(self, *, waits: bool) -> None:
        while self._unread and (waits or (read := self._unread[0].read) is None or read.is_ready()):
            values, read = self._unread.popleft()
            numbers = unpack_scalars(list(values.values()), None if read is None else read.result())
            row = dict(zip(values, numbers, strict=True))
            self._remember(row)
            for name, file in list(self._files.items()):
                with self._giving_up_on(name):
                    file.write(row)
            self._post(row)

    def _remember(self, row: Row) -> None:
        """Keeps the rows from the earliest step that a tracker may not have whole."""
        rows = self._latest_rows
        if is_back := bool(rows) and row["step"] < rows[-1]["step"]:
            warn(
                "log() got a step below an earlier one, so a resume may leave a gap or a repeat. Count all metrics' "
                "steps in one unit, such as updates, and log the epoch as a value."
            )
        if self._stage is _Stage.TRAINING:
            earliest = min([row["step"], *(each.first_unsent_step(row["step"]) for each in self._outboxes.values())])
            kept = next((number for number, each in enumerate(rows) if each["step"] >= earliest), len(rows))
            del rows[: len(rows) if is_back else kept]
        rows.append(row)

    def _post(self, row: Row) -> None:
        for name, outbox in self._outboxes.items():
            outbox.write(row)
            if (failure := outbox.failure) is None:
                self._failing.discard(name)
            elif name not in self._failing:
                self._failing.add(name)
                warn(f"The tracker {name} has failed. The run goes on, and its rows are sent later: {_cause(failure)}")

    def _known_run_ids(self) -> dict[str, str]:
        return self._run_ids | {name: each.run_id for name, each in self._outboxes.items() if each.run_id}

    @contextmanager
    def _giving_up_on(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._files.pop(name, None)
            warn(f"The tracker {name} has failed. The run goes on without it: {_cause(error)}")


def _numbers_in(values: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, Scalar]]:
    for name, value in ((f"{prefix}{name}", value) for name, value in values.items() if value is not None):
        if isinstance(value, Mapping):
            yield from _numbers_in(value, f"{name}/")
        elif isinstance(value, Tensor) and value.numel() == 1:
            yield name, value.item() if value.is_cpu else value.detach().reshape(())
        elif hasattr(value, "__float__") and not getattr(value, "ndim", 0):
            yield name, value if type(value) is int else float(value)
        else:
            warn(f"log() leaves out '{name}', a {type(value).__name__} that is not one number.")


def _cause(error: Exception | None) -> str:
    return "it does not answer." if error is None else f"{type(error).__name__}: {error!s:.300}"
