"""Tells the processes that wait for this one that it is still at work, so that `timeout` counts only silence."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from accel.errors import AccelError

BEATS_PER_TIMEOUT = 4
STUCK_AFTER_TIMEOUTS = 10  # for one step of the work, such as a write to a disk that no longer answers
_progress_at = 0.0


def note_progress() -> None:
    """Says that a step of a save or load has ended, on any thread."""
    global _progress_at
    _progress_at = time.monotonic()


class Heartbeat:
    """Calls `beat` from a thread, until it is stopped, or the work is stuck."""

    def __init__(self, beat: Callable[[], object], timeout: float) -> None:
        note_progress()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(beat, timeout), name="accel-heartbeat", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Waits for a beat that is under way. From the heartbeat's own thread it does nothing."""
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._stopped.set()
            self._thread.join()

    def _run(self, beat: Callable[[], object], timeout: float) -> None:
        with suppress(AccelError):  # the transport keeps it for the next call
            while not self._stopped.wait(min(timeout / BEATS_PER_TIMEOUT, threading.TIMEOUT_MAX)):
                if time.monotonic() - _progress_at < STUCK_AFTER_TIMEOUTS * timeout:
                    beat()
