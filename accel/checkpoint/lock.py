"""Lets one save at a time work in a directory. The system frees the lock when its holder dies."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from accel.errors import AccelError

NAME = ".accel-lock"
_POLL_SECONDS = 0.02
_descriptors: set[int] = set()


@contextmanager
def hold(directory: Path, patience: float) -> Iterator[bool]:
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
        with suppress(OSError):
            if descriptor is None or _is_in_place(descriptor, file):
                file.unlink()
        if descriptor is not None:
            _close(descriptor)


def _take(file: Path) -> int | None:
    """The descriptor that holds the lock, or None if there can be none. Raises BlockingIOError if it is taken."""
    try:
        descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o666)  # NFS locks only what is open for writing
    except OSError:
        return None
    _descriptors.add(descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not _is_in_place(descriptor, file):  # its last holder has deleted it since it was opened
            raise BlockingIOError
    except OSError as error:
        _close(descriptor)
        if isinstance(error, BlockingIOError):
            raise
        return None
    return descriptor


def _is_in_place(descriptor: int, file: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), file.stat())
    except FileNotFoundError:
        return False


def _close(descriptor: int) -> None:
    if descriptor in _descriptors:
        _descriptors.remove(descriptor)
        os.close(descriptor)


def _close_all() -> None:
    """A loader worker that is forked during a background save would hold the lock on, even after the job's death."""
    for descriptor in [*_descriptors]:
        _close(descriptor)


os.register_at_fork(after_in_child=_close_all)
