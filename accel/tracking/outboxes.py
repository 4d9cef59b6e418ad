"""Keeps a tracker's rows until it has them, so that one which fails neither ends the run nor loses any."""

import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from accel.tracking.board import TensorBoard
from accel.tracking.json_lines import JsonLines
from accel.tracking.restarts import Restart
from accel.tracking.rows import Row, has_wandb_object
from accel.tracking.services import Refusal, Service

SECONDS_BETWEEN_TRIES = 30.0
SECONDS_TO_WAIT = 60.0  # for the first connection, and for the last rows


class Outbox(ABC):
    failure: Exception | None = None  # the latest, until a try succeeds

    @abstractmethod
    def write(self, row: Row) -> None: ...

    @abstractmethod
    def count_unsent(self) -> int: ...

    @abstractmethod
    def unsent(self) -> list[Row]: ...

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

    def unsent(self) -> list[Row]:
        return [item for item in self._work if not isinstance(item, Restart)]

    def take_unsent(self) -> list[Row]:
        rows, self._work = self.unsent(), deque(item for item in self._work if isinstance(item, Restart))
        return rows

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

    def __init__(
        self, kind: type[Service], options: Mapping[str, Any], run_id: str | None, rows: Iterable[Row]
    ) -> None:
        self.kind, self.run_id = kind, run_id
        self.scripts_run_id: str | None = None  # which it had open as this started
        self.is_handed_over = False
        self._options = options
        self._service: Service | None = None
        self._refusals: list[Refusal] = []
        self._leaves_run_open = False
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
            # The script's next line may end its run, or change its table.
            if not self.kind.takes_rows_after_end and (self.scripts_run_id or has_wandb_object(row)):
                self._wait_until_sent()

    def hand_over(self) -> object:
        """The tracker's own object, once the rows so far have arrived, or None with no connection."""
        with self._lock:
            self._wait_until_sent()
        if (service := self._service) is None:
            return None
        self.is_handed_over = True
        return service.hand_over()

    def leave_run_open(self) -> None:
        self._leaves_run_open = True

    def take_refusals(self) -> list[Refusal]:
        with self._lock:
            refusals, self._refusals = self._refusals, []
            return refusals

    def unsent(self) -> list[Row]:
        with self._lock:
            return [*self._sending, *self._rows]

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

    def _wait_until_sent(self) -> None:
        if self.is_started:
            self._lock.wait_for(lambda: self.failure or not (self._rows or self._sending), SECONDS_TO_WAIT)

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
                self._service = service = service or self.kind(self._options, self.run_id, self.scripts_run_id)
                self.run_id = service.run_id
                with self._lock:
                    self._sending = rows = [*self._sending, *self._rows]
                    self._rows.clear()
                refusals = service.write(rows)
                with self._lock:
                    self._refusals += refusals
                    self._sending, self.failure = [], None
                if is_last_try:
                    service.is_scripts_run |= self._leaves_run_open
                    service.close(has_failed=self._has_script_failed)
            except Exception as error:
                self._service, service, self.failure = None, None, error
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
