"""With this folder on PYTHONPATH, every Python process on Linux has the conditions that accel meets on macOS.

Processes are spawned, Linux's own calls are gone, and Python finds no /dev/shm. The C library still does, because
that stands in for the `shm_open` and `sem_open` which macOS has, and without which torch's loader workers cannot run.
"""

import errno
import multiprocessing
import multiprocessing.context
import os
import socket
import sys


def _hide_shared_memory(event, arguments):
    if event == "open" and isinstance(arguments[0], str) and arguments[0].startswith("/dev/shm"):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), arguments[0])


sys.addaudithook(_hide_shared_memory)
os.environ["LIKE_MACOS"] = "1"
# The default, and not set_start_method, which a script may still call.
multiprocessing.context._default_context._default_context = multiprocessing.get_context("spawn")
for module, names in {os: "posix_fallocate sched_getaffinity memfd_create", socket: "SO_PEERCRED"}.items():
    for name in names.split():
        vars(module).pop(name, None)
