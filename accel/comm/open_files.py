"""Room for a job's connections under the limit on open files, which is often 1,024.

A process has a socket to every other in each gloo process group, and so has the one that serves the job's store.
"""

import os
import sys
from contextlib import suppress

from accel.errors import AccelError

# accel's own process group, the default one, a backend's, the store, and on one host the shared memory's sockets.
_MOST_PER_PEER = 5
_SPARE = 512  # for the script's files, its loaders' workers and NCCL
_OVERHEAD = 3  # a process group's listening socket and its event loop


def raise_file_limit(world_size: int) -> None:
    """Raises the soft limit, as far as the hard one allows, if a job of this size could come near it."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = _count_open() + _MOST_PER_PEER * world_size + _SPARE
    if soft != resource.RLIM_INFINITY and soft < needed:
        with suppress(OSError, ValueError):  # macOS has a ceiling below its hard limit
            wanted = needed + soft  # the script keeps the room that it had
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (wanted if hard == resource.RLIM_INFINITY else min(wanted, hard), hard)
            )


def make_room_for_connections(world_size: int) -> None:
    """Raises the limit if need be, and is an error if a socket to each other process still does not fit."""
    raise_file_limit(world_size)
    if sys.platform == "win32" or os.environ.get("TORCH_GLOO_LAZY_INIT") == "1":  # which connects only a few
        return
    import resource

    limit, in_use = resource.getrlimit(resource.RLIMIT_NOFILE)[0], _count_open()
    if limit != resource.RLIM_INFINITY and in_use + world_size + _OVERHEAD > limit:
        raise AccelError(
            f"This process may have {limit} open files and has {in_use}, which leaves too few to connect "
            f"{world_size} processes. Raise the hard limit (`ulimit -Hn`) to {_MOST_PER_PEER * world_size + 1024} on "
            "every host: with nofile in /etc/security/limits.conf, LimitNOFILE for a service such as slurmd, or "
            "docker's --ulimit nofile. A plain `ulimit -n` in the job's script lowers it, so use `ulimit -Sn` there."
        )


def _count_open() -> int:
    try:
        return len(os.listdir("/dev/fd")) - 1  # less the listing's own
    except OSError:
        return 0
