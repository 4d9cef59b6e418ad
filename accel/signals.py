"""Turns SIGTERM, SIGINT and SIGUSR1 into a request to stop, and keeps them from killing a loader's workers first."""

import multiprocessing.util
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from accel.errors import ConfigError

_NAMES = ("SIGTERM", "SIGINT", "SIGUSR1", "SIGBREAK")  # the last is Ctrl-Break on Windows, which lacks SIGUSR1
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
_DEFAULT_HANDLERS = (signal.SIG_DFL, signal.default_int_handler)
_HAS_MASKS = hasattr(signal, "pthread_sigmask")  # Windows has none


class StopRequest:
    """Whether a signal has come. `handle_signals` is the config's: with None, it listens from the first `read` on."""

    def __init__(self, handle_signals: bool | None) -> None:
        self.received_at: float | None = None  # by this process
        self.received_number: int = signal.SIGTERM
        self.is_agreed = False  # by all, as a window closed
        self.replaces_handlers = bool(handle_signals)  # of the script's own, which otherwise run too
        self._awaits_read = handle_signals is None
        if handle_signals:
            if not _in_main_thread():
                raise ConfigError("handle_signals works only in the main thread. Make the accelerator there.")
            _handlers.add(self, _SIGNALS)

    def read(self) -> bool:
        """The script's look at `should_stop`, which shows that it will stop by itself."""
        if self._awaits_read and _in_main_thread():
            self._awaits_read = False
            _handlers.add(self, [number for number in _SIGNALS if signal.getsignal(number) != signal.SIG_IGN])
        return self.is_agreed

    def is_listening(self) -> bool:
        """Whether the script, or a library's loop, is going to stop by itself when asked."""
        return self in _handlers.requests

    @contextmanager
    def postponing(self, has_other_cause: Callable[[], bool] = bool) -> Iterator[None]:
        """Lets a block see a fatal signal in `is_agreed`, and save, for a script that does not read `should_stop`.

        Such a script would take the block's end for the end of its training. So the signal still ends it, afterwards.
        """
        if not (self._awaits_read and _in_main_thread()):
            yield
            return
        _handlers.add(self, [number for number in _SIGNALS if signal.getsignal(number) in _DEFAULT_HANDLERS])
        try:
            yield
        finally:
            is_due = self._awaits_read and (self.is_agreed or self.received_at is not None or has_other_cause())
            if self._awaits_read:
                _handlers.remove(self)
                self.received_at, self.is_agreed = None, False
        if is_due:
            raise KeyboardInterrupt if self.received_number == signal.SIGINT else SystemExit(128 + self.received_number)

    def close(self) -> None:
        self._awaits_read = False
        _handlers.remove(self)


class _Handlers:
    """This process's signal handlers, which stay in place for as long as any accelerator listens."""

    def __init__(self) -> None:
        self.requests: list[StopRequest] = []
        self._earlier: dict[int, Any] = {}
        self._shared_flag: Tensor | None = None
        self._resets_children = False

    def add(self, request: StopRequest, numbers: Iterable[int]) -> None:
        self._prepare_for_forks()
        if request not in self.requests:
            self.requests.append(request)
        self._tell_workers(is_listening=True)
        for number in numbers:
            if signal.getsignal(number) != self._receive:
                self._earlier[number] = signal.signal(number, self._receive)

    def remove(self, request: StopRequest) -> None:
        if request in self.requests:
            self.requests.remove(request)
            if not self.requests:
                self._restore()

    def flag_for_workers(self) -> Tensor:
        """Whether this process is listening, in memory that it shares with its workers."""
        if self._shared_flag is None:
            self._prepare_for_forks()
            self._shared_flag = torch.tensor([bool(self.requests)], device="cpu").share_memory_()
            # Runs just before multiprocessing ends the workers that are left, with a SIGTERM that they must obey.
            multiprocessing.util.Finalize(None, self._tell_workers, kwargs={"is_listening": False}, exitpriority=0)
        return self._shared_flag

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if not self.requests:  # the last was closed in a thread, which cannot restore a handler
            self._restore()
            return signal.raise_signal(number)
        now, first = time.monotonic(), self.requests[-1].received_at
        if number == signal.SIGINT and first is not None and now - first > 1:  # not just the launcher's echo
            raise KeyboardInterrupt
        for request in self.requests:
            if request.received_at is None:
                request.received_at, request.received_number = now, number
        own = self._earlier.get(number)
        if callable(own) and own not in _DEFAULT_HANDLERS and not self.requests[-1].replaces_handlers:
            own(number, frame)

    def _restore(self) -> None:
        self._tell_workers(is_listening=False)
        for number, handler in self._earlier.items():
            if signal.getsignal(number) == self._receive and _in_main_thread():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _prepare_for_forks(self) -> None:
        if not self._resets_children and hasattr(os, "register_at_fork"):
            self._resets_children = True
            os.register_at_fork(after_in_child=self._reset_child)

    def _reset_child(self) -> None:
        """Otherwise the script's own children would ignore terminate()."""
        self.requests, self._shared_flag = [], None
        self._restore()

    def _tell_workers(self, *, is_listening: bool) -> None:
        if self._shared_flag is not None:
            self._shared_flag.numpy()[0] = is_listening


_handlers = _Handlers()


@contextmanager
def blocked(active: bool) -> Iterator[None]:
    """Blocks the signals, if `active`, so that workers started inside are safe until their `worker_init_fn` runs."""
    is_needed = active and _HAS_MASKS and _handlers.requests
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS) if is_needed else None
    try:
        yield
    finally:
        if earlier is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


class SignalProofWorkerInit:
    """A `worker_init_fn` for a worker that outlives a signal to the whole job, if its parent is listening by then."""

    def __init__(self, own: Callable[[int], Any] | None) -> None:
        self._own: Callable[[int], Any] | None = own._own if isinstance(own, SignalProofWorkerInit) else own
        self._parent, self._parent_listens = os.getpid(), _handlers.flag_for_workers()

    def __call__(self, worker: int) -> None:
        if os.getpid() != self._parent and _in_main_thread():
            (_leave_signals_to_parent if _HAS_MASKS else _leave_keys_to_parent)(self._parent_listens)
        if self._own is not None:
            self._own(worker)


def _leave_signals_to_parent(parent_listens: Tensor) -> None:
    """Through handlers and not a mask, which the programs that a dataset starts would inherit."""
    # torch has replaced any handler for SIGTERM with its own, which Python does not see.
    numbers = {signal.SIGTERM, *(number for number in _SIGNALS if signal.getsignal(number) in _DEFAULT_HANDLERS)}
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)

    def watch() -> None:  # in a thread, since the worker may be stuck where no Python handler runs
        while os.read(reader, 1)[0] not in numbers or parent_listens.item():
            pass
        os._exit(0)

    def reset_child() -> None:
        signal.set_wakeup_fd(-1)
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)

    for number in numbers:
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    os.register_at_fork(after_in_child=reset_child)
    threading.Thread(target=watch, daemon=True).start()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)


def _leave_keys_to_parent(parent_listens: Tensor) -> None:
    """For Windows, whose console sends Ctrl-C and Ctrl-Break to all its processes. No other signal can be caught."""
    for number in _SIGNALS:
        if signal.getsignal(number) in _DEFAULT_HANDLERS:
            signal.signal(number, lambda *_: parent_listens.item() or os._exit(0))


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
