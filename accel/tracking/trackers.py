"""Takes metrics from `acc.log` to each tracker."""

import atexit
import functools
import importlib.util
import itertools
import os
import tempfile
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from accel.config.messages import hide_in_urls, secrets_in, without
from accel.errors import AccelError, ConfigError, is_failing, warn
from accel.tensors import PendingRead, Scalar, pack_scalars, unpack_scalars
from accel.tracking.files import JsonLines, Restart, Row, TensorBoard, row_of
from accel.tracking.services import MLflow, Service, WeightsAndBiases

# The x-axis of metrics: the step that the script gives, or else the count of updates.


def step_of(argument: object, value: object) -> int | None:
    """The step that a call of `log` gives, as its argument or as its value named step, or else None."""
    steps = [_whole_number(step) for step in (argument, value) if step is not None]
    return next(iter(steps), None)


def _whole_number(step: Any) -> int:
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if (whole := int(step)) == step:
            return whole
    raise AccelError(
        f"log() got {step!r:.60} as the step. Give a whole number, or none, and log a part of an epoch as a value."
    )


class Clock:
    """Counts a run's updates. Optimizers that step side by side count once, and those that follow each other add up."""

    def __init__(self, count_updates: Callable[[], Sequence[int]]) -> None:
        self._count_updates = count_updates  # of each update group
        self._step = 0
        self._counts: Sequence[int] = ()

    def read(self) -> int:
        earlier, self._counts = self._counts, self._count_updates()
        pairs = itertools.zip_longest(self._counts, earlier, fillvalue=0)
        self._step += max((now - then for now, then in pairs), default=0)
        return self._step

    def set(self, step: int | None) -> None:
        """Goes on from a checkpoint's `step`, or with None, from the highest count of any update group."""
        self._counts = self._count_updates()
        self._step = max(self._counts, default=0) if step is None else step


# Keeps a tracker's rows until it has them, so that one which fails neither ends the run nor loses any.

SECONDS_BETWEEN_TRIES = 30.0
SECONDS_TO_WAIT = 60.0  # for the first connection, and for the last rows


class Outbox(ABC):
    failure: Exception | None = None  # the latest, until a try succeeds

    @abstractmethod
    def write(self, row: Row) -> None: ...

    @abstractmethod
    def count_unsent(self) -> int: ...

    @abstractmethod
    def take_unsent(self) -> list[Row]:
        """Gives up the rows that wait."""

    @abstractmethod
    def close(self, *, has_failed: bool) -> None:
        """Makes a last try."""


class FileOutbox(Outbox):
    """Writes at once. After a failure it opens the file anew."""

    def __init__(self, open_file: Callable[[], JsonLines | TensorBoard]) -> None:
        self._open_file = open_file
        self._file: JsonLines | TensorBoard | None = None
        self._work: deque[Row | Restart] = deque()
        self._next_try = 0.0

    def write(self, row: Row | Restart) -> None:
        self._work.append(row)
        if time.monotonic() >= self._next_try:
            self._try()

    def count_unsent(self) -> int:
        return len(self._work)

    def take_unsent(self) -> list[Row]:
        work, self._work = self._work, deque(item for item in self._work if isinstance(item, Restart))
        return [item for item in work if not isinstance(item, Restart)]

    def close(self, *, has_failed: bool) -> None:
        self._try()
        self._close_file()

    def _try(self) -> None:
        try:
            while self._work:
                self._file = file = self._file or self._open_file()
                if isinstance(item := self._work[0], Restart):
                    file.restart(item)
                else:
                    file.write(item)
                self._work.popleft()
            self.failure = None
        except Exception as error:
            self.failure, self._next_try = error, time.monotonic() + SECONDS_BETWEEN_TRIES
            self._close_file()

    def _close_file(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(OSError):  # every row has been flushed, or still waits
                file.close()


class ServerOutbox(Outbox):
    """Sends from a thread, once it is started. After a failure it connects anew, which tells what has arrived."""

    def __init__(self, connect: Callable[[str | None], Service], run_id: str | None, rows: Iterable[Row]) -> None:
        self.run_id = run_id
        self.is_scripts_run = False
        self._connect = connect
        self._rows = deque(rows)
        self._sending: list[Row] = []
        self._lock, self._has_work = threading.Condition(), threading.Event()
        self._has_tried, self._is_closing = threading.Event(), threading.Event()
        self._has_script_failed = False
        self._thread = threading.Thread(target=self._serve, name="accel-tracker", daemon=True)
        self._is_started = threading.Event()
        threading.Thread(target=self._start_before_exit, name="accel-tracker").start()

    @property
    def is_started(self) -> bool:
        return self._is_started.is_set()

    def start(self) -> None:
        with self._lock:
            if not self.is_started:
                self._is_started.set()
                self._thread.start()
        self._has_tried.wait(SECONDS_TO_WAIT)  # or a short script would end while the client is being imported

    def write(self, row: Row) -> None:
        with self._lock:
            self._rows.append(row)
            self._has_work.set()
            if self.is_scripts_run:  # which its next line may end
                self._lock.wait_for(lambda: self.failure or not (self._rows or self._sending), SECONDS_TO_WAIT)

    def count_unsent(self) -> int:
        with self._lock:
            return len(self._sending) + len(self._rows)

    def take_unsent(self) -> list[Row]:
        with self._lock:
            rows, self._sending, self._rows = [*self._sending, *self._rows], [], deque()
            return rows

    def close(self, *, has_failed: bool) -> None:
        self._has_script_failed = has_failed
        self._is_closing.set()
        self._has_work.set()
        self._thread.join(SECONDS_TO_WAIT)

    def _start_before_exit(self) -> None:
        """An exit handler is too late to connect: from Python 3.12 on it may start no thread, and clients need some."""
        while not self._is_started.wait(0.1):
            if not threading.main_thread().is_alive():
                self.start()

    def _serve(self) -> None:
        service: Service | None = None
        while True:
            is_last_try = self._is_closing.is_set()
            try:
                service = service or self._connect(self.run_id)
                self.run_id, self.is_scripts_run = service.run_id, service.is_scripts_run
                with self._lock:
                    self._sending = rows = [*self._sending, *self._rows]
                    self._rows.clear()
                service.write(rows)
                with self._lock:
                    self._sending, self.failure = [], None
                if is_last_try:
                    service.close(has_failed=self._has_script_failed)
            except Exception as error:
                service, self.failure = None, error
            self._has_tried.set()
            with self._lock:
                self._lock.notify_all()
            if is_last_try:
                return
            if service is None:
                self._is_closing.wait(SECONDS_BETWEEN_TRIES)
            elif not self._is_closing.is_set():
                self._has_work.wait()
                self._has_work.clear()


# Hands rows of metrics to each tracker, so that a resume leaves no gap or repeat, and a failure loses nothing.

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
        self._unread.append(_Unread(row, None if packed is None else self._start_read(packed)))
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
