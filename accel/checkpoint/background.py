"""Writes one checkpoint at a time in the background, and never lets its failure pass unseen."""

import atexit
import importlib
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from accel.errors import AccelError


class BackgroundWriter:
    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None

    def start(self, write: Callable[[], None]) -> None:
        """Runs `write` in a thread, for which exit waits. Call `wait` before starting another."""

        def run() -> None:
            try:
                write()
            except BaseException as failure:
                self._failure = failure

        self._thread = threading.Thread(target=run, name="accel-save")
        self._thread.start()
        atexit.register(self._wait_at_exit)
        # Exit first stops all thread pools, which a store's client needs to look up its host. The last hook runs first.
        importlib.import_module("concurrent.futures.thread")
        with suppress(RuntimeError):  # exit has begun
            threading._register_atexit(self._thread.join)  # type: ignore[attr-defined]

    def wait(self) -> None:
        """Waits for the write, if there is one, and raises its failure."""
        if self._thread is not None:
            self._thread.join()
            self._thread = None
            atexit.unregister(self._wait_at_exit)
        failure, self._failure = self._failure, None
        if failure is not None:
            raise AccelError(f"An earlier save with blocking=False failed. {failure}") from failure

    def _wait_at_exit(self) -> None:
        try:
            self.wait()
        except AccelError as error:  # raised here, it would leave the exit status at 0
            print(f"accel: {error}", file=sys.stderr, flush=True)
            sys.stdout.flush()
            os._exit(1)
