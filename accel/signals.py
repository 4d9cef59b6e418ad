"""Turns SIGTERM, SIGINT and SIGUSR1 into a request to stop, and keeps them from killing a loader's workers first."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from accel.errors import ConfigError

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)]
CAN_PROTECT_WORKERS = hasattr(signal, "sigwaitinfo")


class StopRequest:
    """Whether a signal has come. With `listen`, it handles the signals until it is closed."""

    def __init__(self, listen: bool) -> None:
        self.received_at: float | None = None  # by this process
        self.is_agreed = False  # by all, as a window closed
        if listen and threading.current_thread() is not threading.main_thread():
            raise ConfigError("handle_signals works only in the main thread. Make the accelerator there.")
        self._earlier = {number: signal.signal(number, self._receive) for number in _SIGNALS} if listen else {}
        if listen and hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.close)  # or the script's own children would ignore terminate()

    def close(self) -> None:
        for number, handler in self._earlier.items():
            if signal.getsignal(number) == self._receive and threading.current_thread() is threading.main_thread():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _receive(self, number: int, _: object) -> None:
        if self.received_at is None:
            self.received_at = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self.received_at > 1:  # not just the launcher's echo
            raise KeyboardInterrupt


@contextmanager
def blocked(active: bool) -> Iterator[None]:
    """Blocks the signals, if `active`, so that workers started inside are safe until their `worker_init_fn` runs."""
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS) if active else None
    try:
        yield
    finally:
        if earlier is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


class SignalProofWorkerInit:
    """A `worker_init_fn` for a worker that outlives a signal to the whole job, but still obeys its parent's."""

    def __init__(self, own: Callable[[int], Any] | None) -> None:
        self._own: Callable[[int], Any] | None = own._own if isinstance(own, SignalProofWorkerInit) else own

    def __call__(self, worker: int) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        threading.Thread(target=_exit_when_parent_says, daemon=True).start()
        if self._own is not None:
            self._own(worker)


def _exit_when_parent_says() -> None:
    parent = multiprocessing.parent_process()
    while parent is not None:
        if signal.sigwaitinfo(_SIGNALS).si_pid == parent.pid:
            os._exit(0)
