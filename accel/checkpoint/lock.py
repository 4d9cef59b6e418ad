"""Lets one save at a time work in a directory. The system frees the lock when its holder dies."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from accel.errors import AccelError

NAME = ".accel-lock"
_POLL_SECONDS = 0.02
_RETRIES = 5
_descriptors: set[int] = set()


@contextmanager
def hold_lock(directory: Path, patience: float) -> Iterator[bool]:
    """Waits up to `patience` seconds for the directory's lock. Gives False where the file system has no locks."""
    file, deadline = directory / NAME, time.monotonic() + patience
    while True:
        try:
            descriptor = _take(file)
            break
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise AccelError(
                    f"Another job has been saving to {directory} for over {patience:g} s. Give each job a directory "
                    f"of its own, or raise the config key timeout. If no other job is running, delete {file}."
                ) from None
            time.sleep(_POLL_SECONDS)
    try:
        yield descriptor is not None
    finally:
        _release(descriptor, file)


def _take(file: Path) -> int | None:
    """The descriptor that holds the lock, or None if there can be none. Raises BlockingIOError if it is taken."""
    try:
        descriptor = _open(file)
    except OSError:
        return None
    _descriptors.add(descriptor)
    try:
        # Its last holder may have deleted it since it was opened.
        if not (filelock.lock_descriptor(descriptor, blocking=False) and _is_in_place(descriptor, file)):
            raise BlockingIOError
    except OSError as error:
        _close(descriptor)
        if isinstance(error, BlockingIOError):
            raise
        return None
    return descriptor


def _open(file: Path) -> int:
    flags = os.O_RDWR | os.O_CREAT  # NFS locks only what is open for writing
    for _ in range(_RETRIES):
        with suppress(PermissionError):  # which Windows also raises while another job is deleting the file
            return os.open(file, flags, 0o666)
        time.sleep(_POLL_SECONDS)
    return os.open(file, flags, 0o666)


def _release(descriptor: int | None, file: Path) -> None:
    """Frees the lock, and deletes its file."""
    with suppress(OSError):
        try:
            if descriptor is None or _is_in_place(descriptor, file):
                file.unlink()
        except PermissionError:  # Windows deletes no open file, and so neither one that another job has taken by now
            _close(descriptor)
            descriptor = None
            file.unlink()
    _close(descriptor)


def _is_in_place(descriptor: int, file: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), file.stat())
    except FileNotFoundError:
        return False


def _close(descriptor: int | None) -> None:
    if descriptor is not None and descriptor in _descriptors:
        _descriptors.remove(descriptor)
        os.close(descriptor)


def _close_all() -> None:
    """A loader worker that is forked during a background save would hold the lock on, even after the job's death."""
    for descriptor in [*_descriptors]:
        _close(descriptor)


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_close_all)
