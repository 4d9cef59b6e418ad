"""Hands rows of metrics to each tracker, so that a resume leaves no gap or repeat, and a failure loses nothing."""

import atexit
import functools
import importlib.util
import os
import tempfile
import time
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

from accel.backends.base.device import Device, PendingRead, pack_scalars, unpack_scalars
from accel.config.secrets import hide_in_urls, secrets_in, without
from accel.errors import ConfigError, is_failing, warn
from accel.tensors import Scalar
from accel.tracking.clock import Clock
from accel.tracking.files import JsonLines, TensorBoard
from accel.tracking.outbox import FileOutbox, Outbox, ServerOutbox
from accel.tracking.restart import Restart
from accel.tracking.rows import Row, row_of
from accel.tracking.services import MLflow, Service, WeightsAndBiases

_FILES: Mapping[str, type[JsonLines | TensorBoard]] = {"jsonl": JsonLines, "tensorboard": TensorBoard}
_SERVICES: Mapping[str, type[Service]] = {"wandb": WeightsAndBiases, "mlflow": MLflow}
MOST_UNSENT_ROWS = 100_000  # more than these go to a file


class _Stage(Enum):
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
    """The trackers of a process. They open at the first row. With None for `destinations`, rows go to a new file.

    A checkpoint holds the latest step's rows, and any that a tracker has not got yet. Once training goes on from there,
    files are written anew from the end of those.
    """

    def __init__(self, destinations: Mapping[str, Any] | None, device: Device, clock: Clock) -> None:
        check_installed(destinations or {})
        self._destinations, self._device, self._clock = destinations, device, clock
        self._files: dict[str, FileOutbox] = {}
        self._servers: dict[str, ServerOutbox] = {}
        self._stage = _Stage.ADDING
        self._loaded_at: int | None = None  # the clock's reading
        self._unread: deque[_Unread] = deque()
        self._latest_rows: list[Row] = []  # the checkpoint's, until training goes on
        self._before_load: list[Row] = []
        self._after_load: list[Row] = []
        self._run_ids: dict[str, str] = {}
        self._failing: set[str] = set()  # the trackers whose failure has had its warning

    def start_training(self, next_step: int = 0) -> None:
        """Has files give up what came after the checkpoint, or with none, what they have from `next_step` on."""
        self._open()
        self._write_unread(waits=True)
        if self._stage is _Stage.TRAINING:
            return
        step = min((row["step"] for row in self._latest_rows or self._after_load), default=next_step)
        restart = Restart(int(step), self._latest_rows, self._before_load, self._after_load)
        for file in self._files.values():
            file.write(restart)
        self._latest_rows, self._before_load, self._after_load = self._rows_to_save(), [], []
        self._stage = _Stage.TRAINING

    def log(self, values: Mapping[str, object], step: int | None) -> None:
        """Writes a row, as soon as the device has got to its tensors."""
        if self._destinations == {}:
            row_of(values, step or 0)  # which raises here too, if it does on the main process
            return
        updates = self._clock.read()
        step = updates if step is None else step
        row = row_of(values, step)
        self._open()
        if self._stage is _Stage.ADDING and updates != (self._loaded_at or 0):
            # A script that counts steps of its own may have resumed from its own files.
            self.start_training(0 if self._loaded_at is None and step == updates else step)
        packed = pack_scalars(list(row.values()))
        self._unread.append(_Unread(row, None if packed is None else self._device.start_read(packed)))
        self._write_unread(waits=any(map(self._is_scripts_run, self._servers)))  # which its next line may end

    def state_dict(self) -> dict[str, Any]:
        self._write_unread(waits=True)
        self._start_servers(self._servers)
        return {"latest_rows": self._rows_to_save(), "runs": self._known_run_ids(), "step": self._clock.read()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._write_unread(waits=True)
        waiting = {name: self._servers.pop(name) for name in list(self._servers) if not self._servers[name].is_started}
        self.close()
        self._before_load, self._after_load = self._before_load + self._after_load, []
        self._latest_rows, self._run_ids = list(state.get("latest_rows", ())), dict(state.get("runs", self._run_ids))
        self._clock.set(state.get("step"))
        self._loaded_at, self._servers = self._clock.read(), waiting
        for name, server in waiting.items():
            server.run_id = self._run_ids.get(name)
            for row in self._latest_rows:
                server.write(row)
        self._start_servers(waiting)

    def close(self) -> None:
        """Writes what is left. A later row opens the trackers again."""
        self._write_unread(waits=True)
        self._start_servers(self._servers)
        outboxes = self._outboxes()
        for outbox in outboxes.values():
            outbox.close(has_failed=is_failing())
        atexit.unregister(self.close)
        if self._stage is _Stage.TRAINING:  # it would go on as from a checkpoint
            self._loaded_at = self._clock.read()
        self._run_ids, self._files, self._servers, self._stage = self._known_run_ids(), {}, {}, _Stage.ADDING
        for name, outbox in outboxes.items():
            self._keep_unsent(name, outbox)

    def _open(self) -> None:
        if self._destinations is None:
            self._destinations = {"jsonl": (path := _new_file_name("metrics"))}
            warn(f"No trackers are set, so log() writes to {path}. Set the config key trackers, to false for nowhere.")
        for name, given in self._destinations.items():
            if name in _FILES and name not in self._files:
                self._files[name] = FileOutbox(functools.partial(_FILES[name], Path(given).expanduser().absolute()))
            elif name in _SERVICES and name not in self._servers:
                connect = functools.partial(_SERVICES[name], given)
                self._servers[name] = ServerOutbox(connect, self._run_ids.get(name), self._latest_rows)

    def _start_servers(self, names: Iterable[str]) -> None:
        for server in (self._servers[name] for name in names):
            if not server.is_started:
                server.start()
                atexit.unregister(self.close)
                atexit.register(self.close)  # now, so that it runs before the client's own handlers

    def _write_unread(self, *, waits: bool) -> None:
        while self._unread and (waits or (read := self._unread[0].read) is None or read.is_ready()):
            values, read = self._unread.popleft()
            numbers = unpack_scalars(list(values.values()), None if read is None else read.result())
            self._write(dict(zip(values, numbers, strict=True)))

    def _write(self, row: Row) -> None:
        if self._stage is _Stage.TRAINING:
            self._remember(row)
        else:
            self._added_rows().append(row)
        # A script that is at its first step may yet load a checkpoint, whose run is the one to go on with.
        may_load = self._loaded_at is None and bool(self._before_load) and row["step"] == self._before_load[0]["step"]
        self._start_servers(name for name in self._servers if not may_load or self._is_scripts_run(name))
        for outbox in self._outboxes().values():
            outbox.write(row)
        for name, outbox in self._outboxes().items():
            if outbox.count_unsent() > MOST_UNSENT_ROWS:
                self._keep_unsent(name, outbox)
            if outbox.failure is None:
                self._failing.discard(name)
            elif name not in self._failing:
                self._failing.add(name)
                warn(f"The tracker {name} has failed. The run goes on, and its rows are kept: {self._cause(outbox)}")

    def _remember(self, row: Row) -> None:
        """Keeps the rows since the step last rose, and those of any step that a tracker may not have whole."""
        rows = self._latest_rows
        if rows and row["step"] > rows[-1]["step"]:
            unsent = max((outbox.count_unsent() for outbox in self._outboxes().values()), default=0)
            first = max(0, len(rows) - unsent)
            while 0 < first < len(rows) and rows[first - 1]["step"] == rows[first]["step"]:
                first -= 1
            del rows[:first]
        rows.append(row)

    def _added_rows(self) -> list[Row]:
        return self._before_load if self._loaded_at is None else self._after_load

    def _rows_to_save(self) -> list[Row]:
        return self._latest_rows + self._added_rows()

    def _keep_unsent(self, name: str, outbox: Outbox) -> None:
        """Moves the rows that a tracker has not got into a file, in the working directory or else the temporary one."""
        if not (rows := outbox.take_unsent()):
            return
        place = "No file can be written for them either"
        for folder in (os.getcwd, tempfile.gettempdir):
            with suppress(OSError), closing(JsonLines(path := Path(folder(), _new_file_name(name)))) as file:
                for row in rows:
                    file.write(row)
                place = f"They are in {path}"
                break
        warn(f"The tracker {name} has not got its last {len(rows)} row(s). {place}. The cause: {self._cause(outbox)}")

    def _cause(self, outbox: Outbox) -> str:
        if (error := outbox.failure) is None:
            return "it does not answer."
        variables = {name: value for name, value in os.environ.items() if name.startswith(("WANDB_", "MLFLOW_"))}
        text = hide_in_urls(without(secrets_in([self._destinations, variables]), str(error)))
        return f"{type(error).__name__}: {text:.300}"

    def _is_scripts_run(self, name: str) -> bool:
        server = self._servers[name]
        return server.is_scripts_run if server.is_started else _SERVICES[name].has_scripts_run()

    def _outboxes(self) -> dict[str, Outbox]:
        return {**self._files, **self._servers}

    def _known_run_ids(self) -> dict[str, str]:
        return self._run_ids | {name: server.run_id for name, server in self._servers.items() if server.run_id}


def _new_file_name(subject: str) -> str:
    return f"accel-{subject}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.jsonl"
