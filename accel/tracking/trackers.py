"""Hands rows to each tracker, so that a resume leaves no gap or repeat, and a failure loses nothing."""

import atexit
import functools
import importlib.util
import os
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from accel.config.messages import hide_in_urls, secrets_in, without
from accel.errors import ConfigError, is_failing, warn
from accel.tensors import PendingRead, pack_scalars, unpack_scalars
from accel.tracking.board import TensorBoard
from accel.tracking.clock import Clock
from accel.tracking.hyperparameters import Hyperparameters
from accel.tracking.json_lines import JsonLines
from accel.tracking.mlflow_service import MLflow
from accel.tracking.outboxes import FileOutbox, Outbox, ServerOutbox
from accel.tracking.restarts import Restart
from accel.tracking.rows import Job, Row, bytes_in, hyperparameters_row, is_number, row_of, storable
from accel.tracking.services import Service
from accel.tracking.stand_in import StandIn
from accel.tracking.text import printable
from accel.tracking.wandb_service import WeightsAndBiases

_FILES: Mapping[str, type[JsonLines | TensorBoard]] = {"jsonl": JsonLines, "tensorboard": TensorBoard}
_SERVICES: Mapping[str, type[Service]] = {"wandb": WeightsAndBiases, "mlflow": MLflow}
MOST_UNSENT_ROWS = 100_000  # more than these go to a file
MOST_UNSENT_BYTES = 2**28
_ALONE = Job()


class _Stage(Enum):
    ADDING = auto()  # the script may only be evaluating a checkpoint, so files keep what they have
    TRAINING = auto()


class _Unread(NamedTuple):
    """A row whose tensors are on their way to the host."""

    values: Row
    read: PendingRead | None
    scripts_runs: Mapping[str, str]  # by tracker, the run that the script had open as it logged


def check_installed(destinations: Mapping[str, Any]) -> None:
    for name in destinations:
        if name != "jsonl" and importlib.util.find_spec(name) is None:
            raise ConfigError(f"The tracker {name} is not installed: pip install {name}.")


def _read_now(tensor: Tensor) -> PendingRead:
    return PendingRead(tensor.cpu())


class Trackers:
    """The trackers of a process. They open at the first row. With None for `destinations`, rows go to a new file.

    A checkpoint holds the latest step's rows, and any that a tracker has not got yet. Once training goes on from there,
    files are written anew from the end of those.
    """

    def __init__(
        self,
        destinations: Mapping[str, Any] | None,
        clock: Clock,
        start_read: Callable[[Tensor], PendingRead] = _read_now,
    ) -> None:
        check_installed(destinations or {})
        self._destinations, self._clock, self._start_read = destinations, clock, start_read
        self._files: dict[str, FileOutbox] = {}
        self._servers: dict[str, ServerOutbox] = {}
        self._stage = _Stage.ADDING
        self._loaded_at: int | None = None  # the clock's reading
        self._unread: deque[_Unread] = deque()
        self._latest_rows: list[Row] = []  # the checkpoint's, until training goes on
        self._before_load: list[Row] = []
        self._after_load: list[Row] = []
        self._run_ids: dict[str, str] = {}
        self._hyperparameters: dict[str, Any] = {}
        self._summary_writer: Any = None  # the script's, from `get`
        self._refused_files: dict[str, str] = {}  # by tracker, the name of the file with what it has refused
        self._unweighed = 0  # bytes of media since the outboxes were last weighed, which reads all their rows
        self._failing: set[str] = set()  # the trackers whose failure has had its warning

    def start_training(self, next_step: int = 0) -> None:
        """Has files give up what came after the checkpoint, or with none, what they have from `next_step` on."""
        self._open()
        self._write_unread(waits=True)
        if self._stage is _Stage.TRAINING:
            return
        step = min((row["step"] for row in self._latest_rows or self._after_load), default=next_step)
        restart = Restart(int(step), self._latest_rows, self._before_load, self._after_load, self._hyperparameters)
        if self._summary_writer is not None:
            # The restart then keeps what it has written, and what it writes next goes to a file that is read later.
            self._summary_writer.close()
        for file in self._files.values():
            file.write(restart)
        self._latest_rows, self._before_load, self._after_load = self._rows_to_save(), [], []
        self._stage = _Stage.TRAINING

    def log(self, values: Mapping[str, object], step: int | None, job: Job = _ALONE) -> None:
        """Writes a row, as soon as the device has got to its tensors."""
        if self._destinations == {}:
            row_of(values, step or 0, job, encodes=False)  # which raises here too, if it does on the main process
            return
        updates = self._clock.read()
        step = updates if step is None else step
        row = row_of(values, step, job, encodes=True)
        self._open()
        if self._stage is _Stage.ADDING and updates != (self._loaded_at or 0):
            # A script that counts steps of its own may have resumed from its own files.
            self.start_training(0 if self._loaded_at is None and step == updates else step)
        packed = pack_scalars(list(row.values()))
        runs = self._scripts_runs()
        self._unread.append(_Unread(row, None if packed is None else self._start_read(packed), runs))
        self._write_unread(waits=any(not _SERVICES[name].takes_rows_after_end for name in runs))

    def log_hyperparameters(self, given: Hyperparameters) -> None:
        """Adds them to the earlier ones. Each run that this process logs to gets them all."""
        if self._destinations == {}:
            return
        self._open()
        self._write_unread(waits=True)
        self._follow(self._scripts_runs())
        self._hyperparameters = self._hyperparameters | given._values
        if self._stage is _Stage.TRAINING or self._loaded_at is not None:  # else a checkpoint may yet name the run
            self._start_servers(self._servers)
        for row in self._hyperparameters_rows():
            self._send(row)

    def get(self, name: str) -> object:
        """A tracker's own object, or a stand-in where there is none to write to."""
        if self._destinations == {}:
            return StandIn()
        self._open()
        self._write_unread(waits=True)
        if name in _SERVICES:
            self._follow(self._scripts_runs())
            self._start_servers([name])
            if (own := self._servers[name].hand_over()) is not None:
                return own
            failure = self._servers[name].failure
        else:
            path = Path((self._destinations or {})[name]).expanduser().absolute()
            try:
                return self._open_summary_writer(path) if name == "tensorboard" else path
            except OSError as error:
                failure = error
        warn(f"The tracker {name} has failed, so what get_tracker() gives does nothing: {self._cause(failure)}")
        return StandIn()

    def state_dict(self) -> dict[str, Any]:
        self._write_unread(waits=True)
        self._start_servers(self._servers)
        rows = [*map(storable, self._rows_to_save())]
        return {"latest_rows": rows, "runs": self.known_run_ids(), "step": self._clock.read()}

    def add_run_ids(self, run_ids: Mapping[str, str]) -> None:
        """Takes the main process's, for a checkpoint that this one writes in its place."""
        self._run_ids |= run_ids

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._write_unread(waits=True)
        # What the script holds must go on working.
        waiting = {name: box for name, box in self._servers.items() if box.is_handed_over or not box.is_started}
        self._servers = {name: server for name, server in self._servers.items() if name not in waiting}
        writer, self._summary_writer = self._summary_writer, None
        self.close()
        self._summary_writer = writer
        self._before_load, self._after_load = self._before_load + self._after_load, []
        self._latest_rows, self._run_ids = list(state.get("latest_rows", ())), dict(state.get("runs", self._run_ids))
        self._clock.set(state.get("step"))
        self._loaded_at, self._servers = self._clock.read(), waiting
        for name, server in waiting.items():
            if not server.is_started:
                server.run_id = self._run_ids.get(name)
            elif self._run_ids.get(name, server.run_id) != server.run_id and not server.scripts_run_id:
                warn(
                    f"get_tracker() has started a new {name} run before load(), so the checkpoint's run does not go "
                    "on. To resume that, call get_tracker() after load()."
                )
            for row in self._latest_rows:
                server.write(row)
        self._start_servers(waiting)
        if waiting:
            self._close_at_exit()
        for name in _SERVICES.keys() & (self._destinations or {}):
            _SERVICES[name].expect_resume()

    def close(self) -> None:
        """Writes what is left. A later row opens the trackers again."""
        self._write_unread(waits=True)
        self._start_servers(self._servers)
        outboxes = self._outboxes()
        for name, run_id in self._scripts_runs().items():
            if self._servers[name].run_id == run_id:  # the script has taken it over
                self._servers[name].leave_run_open()
        if self._summary_writer is not None:
            self._summary_writer.close()
        for outbox in outboxes.values():
            outbox.close(has_failed=is_failing())
        atexit.unregister(self.close)
        if self._stage is _Stage.TRAINING:  # it would go on as from a checkpoint
            self._loaded_at = self._clock.read()
        self._run_ids, self._files, self._servers, self._stage = self.known_run_ids(), {}, {}, _Stage.ADDING
        self._summary_writer = None
        for name, outbox in outboxes.items():
            self._keep_refused(name, outbox)
            self._keep_unsent(name, outbox)

    def _open(self) -> None:
        if self._destinations is None:
            self._destinations = {"jsonl": (path := _new_file_name("metrics"))}
            warn(f"No trackers are set, so log() writes to {path}. Set the config key trackers, to false for nowhere.")
        for name, given in self._destinations.items():
            if name in _FILES and name not in self._files:
                self._files[name] = FileOutbox(functools.partial(_FILES[name], Path(given).expanduser().absolute()))
            elif name in _SERVICES and name not in self._servers:
                rows = [*self._hyperparameters_rows(), *self._latest_rows]
                self._servers[name] = ServerOutbox(_SERVICES[name], given, self._run_ids.get(name), rows)

    def _open_summary_writer(self, directory: Path) -> object:
        from torch.utils.tensorboard import SummaryWriter

        if self._summary_writer is None:
            self._summary_writer = SummaryWriter(str(directory))
            self._close_at_exit()
        return self._summary_writer

    def _scripts_runs(self) -> dict[str, str]:
        return {name: run_id for name, box in self._servers.items() if (run_id := box.kind.scripts_run_id())}

    def _follow(self, scripts_runs: Mapping[str, str]) -> None:
        """Moves on to each run that the script has opened."""
        for name, run_id in scripts_runs.items():
            if (server := self._servers[name]).is_started and server.scripts_run_id != run_id:
                if server.run_id == run_id:
                    server.leave_run_open()
                server.close(has_failed=False)
                self._keep_refused(name, server)
                self._keep_unsent(name, server)
                options = (self._destinations or {})[name]
                self._servers[name] = ServerOutbox(server.kind, options, server.run_id, self._hyperparameters_rows())
            self._servers[name].scripts_run_id = run_id
            self._start_servers([name])

    def _start_servers(self, names: Iterable[str]) -> None:
        for server in (self._servers[name] for name in names):
            if not server.is_started:
                server.scripts_run_id = server.scripts_run_id or server.kind.scripts_run_id()
                server.start()
                self._close_at_exit()  # now, so that it runs before the client's own handlers

    def _close_at_exit(self) -> None:
        atexit.unregister(self.close)
        atexit.register(self.close)

    def _write_unread(self, *, waits: bool) -> None:
        while self._unread and (waits or (read := self._unread[0].read) is None or read.is_ready()):
            values, read, scripts_runs = self._unread.popleft()
            numbers = unpack_scalars(list(values.values()), None if read is None else read.result())
            self._follow(scripts_runs)
            self._write(dict(zip(values, numbers, strict=True)))

    def _write(self, row: Row) -> None:
        if self._stage is _Stage.TRAINING:
            self._remember(row)
        else:
            self._added_rows().append(row)
        # A script that is at its first step may yet load a checkpoint, whose run is the one to go on with.
        may_load = self._loaded_at is None and bool(self._before_load) and row["step"] == self._before_load[0]["step"]
        self._start_servers(() if may_load else self._servers)
        self._send(row)

    def _send(self, row: Row) -> None:
        for outbox in self._outboxes().values():
            outbox.write(row)
        self._unweighed += 0 if all(map(is_number, row.values())) else bytes_in(row)
        if weighs := self._unweighed > MOST_UNSENT_BYTES / 8:
            self._unweighed = 0
        for name, outbox in self._outboxes().items():
            self._keep_refused(name, outbox)
            is_heavy = weighs and bytes_in(outbox.unsent()) > MOST_UNSENT_BYTES
            if is_heavy or outbox.count_unsent() > MOST_UNSENT_ROWS:
                self._keep_unsent(name, outbox)
            if outbox.failure is None:
                self._failing.discard(name)
            elif name not in self._failing:
                self._failing.add(name)
                cause = self._cause(outbox.failure)
                warn(f"The tracker {name} has failed. The run goes on, and its rows are kept: {cause}")

    def _hyperparameters_rows(self) -> list[Row]:
        return [hyperparameters_row(self._hyperparameters)] if self._hyperparameters else []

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
        if rows := outbox.take_unsent():
            place, cause = _keep(rows, _new_file_name(name)), self._cause(outbox.failure)
            warn(f"The tracker {name} has not got its last {len(rows)} row(s). {place}. The cause: {cause}")

    def _keep_refused(self, name: str, outbox: Outbox) -> None:
        if isinstance(outbox, ServerOutbox) and (refusals := outbox.take_refusals()):
            file_name = self._refused_files.setdefault(name, _new_file_name(f"{name}-refused"))
            place, cause = _keep([row for row, _ in refusals], file_name), self._cause(refusals[0][1])
            warn(f"The tracker {name} has refused some values, and gets the rest. {place}. The cause: {cause}")

    def _cause(self, error: Exception | None) -> str:
        if error is None:
            return "it does not answer."
        variables = {name: value for name, value in os.environ.items() if name.startswith(("WANDB_", "MLFLOW_"))}
        text = hide_in_urls(without(secrets_in([self._destinations, variables]), str(error)))
        return f"{type(error).__name__}: {printable(text):.300}"

    def _outboxes(self) -> dict[str, Outbox]:
        return {**self._files, **self._servers}

    def known_run_ids(self) -> dict[str, str]:
        return self._run_ids | {name: server.run_id for name, server in self._servers.items() if server.run_id}


def _keep(rows: Sequence[Row], file_name: str) -> str:
    """Adds rows to a file, in the working directory or else the temporary one. Says where, for a message."""
    for folder in (os.getcwd, tempfile.gettempdir):
        with suppress(OSError), closing(JsonLines(path := Path(folder(), file_name))) as file:
            for row in rows:
                file.write(row)
            return f"They are in {path}"
    return "No file can be written for them either"


def _new_file_name(subject: str) -> str:
    return f"accel-{subject}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.jsonl"
