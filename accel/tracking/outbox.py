"""Sends rows to a tracker's server from a thread, so that one which is slow or gone never holds up training."""

import threading
from collections import deque
from collections.abc import Callable

from accel.tracking.files import Row
from accel.tracking.services import Service

SECONDS_BETWEEN_TRIES = 30.0
SECONDS_TO_WAIT = 60.0  # for the first connection, and for the last rows
_MOST_ROWS = 100_000  # beyond these, the oldest that are unsent are lost


class Outbox:
    """Keeps rows until the server has them. After a failure it connects anew, which tells what has arrived."""

    def __init__(self, connect: Callable[[str | None], Service], run_id: str | None) -> None:
        self.run_id = run_id
        self.failure: Exception | None = None  # the latest, until a try succeeds
        self._connect = connect
        self._rows: deque[Row] = deque(maxlen=_MOST_ROWS)
        self._sending: list[Row] = []
        self._lock, self._has_work = threading.Condition(), threading.Event()
        self._has_tried, self._is_closing = threading.Event(), threading.Event()
        self._has_script_failed = self._is_scripts_run = False
        self._thread = threading.Thread(target=self._serve, name="accel-tracker", daemon=True)
        self._thread.start()
        self._has_tried.wait(SECONDS_TO_WAIT)  # or a short script would end while the client is being imported

    def write(self, row: Row) -> None:
        with self._lock:
            self._rows.append(row)
            self._has_work.set()
            if self._is_scripts_run:  # which its next line may end
                self._lock.wait_for(lambda: self.failure or not (self._rows or self._sending), SECONDS_TO_WAIT)

    def unsent(self) -> list[Row]:
        with self._lock:
            return [*self._sending, *self._rows]

    def first_unsent_step(self, default: float) -> float:
        with self._lock:
            return (self._sending or self._rows or [{"step": default}])[0]["step"]

    def close(self, *, has_failed: bool) -> None:
        """Makes a last try. What is `unsent` afterwards has not arrived."""
        self._has_script_failed = has_failed
        self._is_closing.set()
        self._has_work.set()
        self._thread.join(SECONDS_TO_WAIT)

    def _serve(self) -> None:
        service: Service | None = None
        while True:
            is_last_try = self._is_closing.is_set()
            try:
                service = service or self._connect(self.run_id)
                self.run_id, self._is_scripts_run = service.run_id, service.is_scripts_run
                with self._lock:
                    self._sending = [*self._sending, *self._rows][-_MOST_ROWS:]
                    self._rows.clear()
                service.write(self._sending)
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
