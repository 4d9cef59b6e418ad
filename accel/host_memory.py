"""Has the C library's allocator give freed memory back, where that matters more than the speed of taking it again.

glibc keeps freed blocks of up to 32 MiB in its heap. Before 2.38 it cannot even reuse one for an aligned block of the
same size, as all of torch's are, so a loop that makes and frees tensors may grow by each. Elsewhere this does nothing.
"""

import ctypes
import functools
import mmap
import os
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's names
_LARGE, _USUAL = 2**17, 2**25  # bytes, from which a block is mapped by itself. glibc moves from the one to the other
_CACHED_SIZES, _CACHED_OF_EACH = range(24, 1033, 16), 7
_RESERVE = 2**24  # bytes. Enough for a list of a million and a half objects
_depth = 0


@contextmanager
def returning_freed_blocks() -> Iterator[None]:
    """Inside the block, a large allocation goes back to the system as soon as it is freed."""
    global _depth
    if (libc := _glibc()) is None or "MALLOC_MMAP_THRESHOLD_" in os.environ:  # then the user has chosen
        yield
        return
    libc.mallopt(_MMAP_THRESHOLD, _LARGE)
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1
        if not _depth:  # glibc no longer adapts them, so they get the values that it would come to
            libc.mallopt(_MMAP_THRESHOLD, _USUAL)
            libc.mallopt(_TRIM_THRESHOLD, 2 * _USUAL)


def is_limited() -> bool:
    """Whether this process's address space has a limit, against which the heap's free blocks count."""
    if _glibc() is None:
        return False
    import resource

    return resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY


@contextmanager
def reserving() -> Iterator[None]:
    """Holds some address space back, so that there is room after the block even if that has used up the rest."""
    with ExitStack() as stack:
        with suppress(OSError):  # less than that is left
            stack.enter_context(mmap.mmap(-1, _RESERVE))
        yield


def trim() -> None:
    """Joins the heap's free blocks, and gives back what it can."""
    if (libc := _glibc()) is None:
        return
    # Scraps that alignment has left between the blocks wait in the thread's cache, so other ones take their places.
    for size in _CACHED_SIZES:
        blocks = [libc.malloc(size) for _ in range(2 * _CACHED_OF_EACH)]
        for block in reversed(blocks):
            libc.free(block)
    libc.malloc_trim(0)


@functools.cache
def _glibc() -> Any:
    if platform.libc_ver()[0] != "glibc":
        return None
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
    libc.free.restype, libc.free.argtypes = None, [ctypes.c_void_p]
    return libc
