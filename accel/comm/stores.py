"""The key-value store at which a job's processes first find each other: where it is, and who serves it."""

import functools
import hashlib
import multiprocessing
import os
import re
import socket
import sys
import tempfile
import zlib
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import psutil
import torch.distributed as dist

from accel.comm.interfaces import LOOPBACK, family_of
from accel.comm.open_files import make_room_for_connections
from accel.comm.topology import Topology, find_local_world_size
from accel.errors import AccelError

HAS_LIBUV = sys.platform != "win32"  # torch's stores use it by default, though its Windows builds lack it
# The variables that tell a launcher's job from others.
_JOB_NAMES = {
    "SLURM": ("SLURM_JOB_ID", "SLURM_STEP_ID"),
    "OpenMPI": ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
    "PALS": ("PALS_APID",),
}
# They are kept for good: rank 0 must not stop serving while others make their next accelerator.
_kept: dict[tuple[str, int, bool, float], dist.TCPStore] = {}


def find_store(topology: Topology, timeout: float, master: tuple[str, str] | None) -> tuple[dist.Store, bool]:
    """The store that all processes of the job can reach, and whether this process serves it on every interface."""
    if dist.is_initialized():
        assert dist.group.WORLD is not None
        return dist.group.WORLD.get_group_store(), False
    if topology.world_size == 1:
        return (serve_on_loopback(0, timeout) if sys.platform == "win32" else dist.HashStore()), False
    host, port = master or (os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT"))
    is_agents = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    is_local = not is_agents and find_local_world_size(topology) == topology.world_size
    if topology.source == "SLURM":
        host = host or first_host(os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_NODELIST", ""))
    if topology.source in _JOB_NAMES:
        port = port or _port_from(*(os.environ[name] for name in _JOB_NAMES[topology.source] if name in os.environ))
    elif topology.source == "MPICH":
        port = port or (_port_from(_hydra_proxy()) if is_local else None)
    elif not host and not port and multiprocessing.parent_process() is not None:
        return _file_store(topology.world_size), False
    else:
        host = host or LOOPBACK
    host = LOOPBACK if is_local else host
    if not host or not port or not port.isdecimal():
        raise AccelError(
            f"Rank {topology.rank} of {topology.world_size} does not know where to find rank 0. "
            "Set MASTER_ADDR and MASTER_PORT, or start the script with `accel run`."
        )
    serves = topology.rank == 0 and not is_agents
    if serves:
        make_room_for_connections(topology.world_size)
    try:
        return _tcp_store(host, int(port), serves, timeout, is_local=is_local), serves and not is_local
    except (RuntimeError, ValueError, TypeError, OSError, OverflowError) as error:
        fix = "Set MASTER_PORT to a free port." if serves else "Check that rank 0 has started, and can be reached."
        raise AccelError(f"Rank {topology.rank} cannot use {host}:{port}: {str(error).splitlines()[0]} {fix}") from None


def serve_on_loopback(port: int, timeout: float) -> dist.TCPStore:
    return serve_on(LOOPBACK, port, timeout)


def serve_on(address: str, port: int, timeout: float) -> dist.TCPStore:
    """Starts a store, at a free port if `port` is 0. Left to open its own socket, it would take every interface."""
    listener = socket.create_server((address, port), family=family_of(address))
    return _open(address, listener.getsockname()[1], True, timeout, listener.detach())


def connect(host: str, port: int, timeout: float) -> dist.TCPStore:
    return _open(host, port, False, timeout)


def move_to_loopback(store: dist.Store, port: int | None, timeout: float) -> dist.TCPStore:
    """Gives up `store` for the one at `port` on loopback. With no port, this process serves that one."""
    for key in [key for key in _kept if _kept[key] is store]:
        del _kept[key]
    return _tcp_store(LOOPBACK, port or 0, port is None, timeout, is_local=True)


def host_of(store: dist.Store) -> str | None:
    """The host that serves `store`, if one does."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else None


def first_host(node_list: str) -> str:
    """The first host of a SLURM node list: gpu07, of 'gpu[07-09,12],big1'."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def _hydra_proxy() -> str | None:
    """The id of the process that started this host's MPICH ranks, since no variable names their job.

    It is the nearest ancestor that has no rank itself, so a shell script or a wrapper may stand in between.
    """
    with suppress(psutil.Error):
        for ancestor in psutil.Process().parents():
            if "MPI_LOCALRANKID" not in ancestor.environ():
                return str(ancestor.pid)
    return None


def _port_from(*job: str | None) -> str | None:
    """A port that differs between jobs, below the range that the system hands out. None if nothing names the job."""
    return str(15000 + zlib.crc32(repr(list(job)).encode()) % 15000) if any(job) else None


def _tcp_store(host: str, port: int, serves: bool, timeout: float, *, is_local: bool) -> dist.TCPStore:
    if (key := (host, port, serves, timeout)) not in _kept:
        is_served = any(served and store.port == port for (_, _, served, _), store in _kept.items())
        is_new_server = serves and is_local and not is_served
        _kept[key] = serve_on_loopback(port, timeout) if is_new_server else _open(host, port, serves, timeout)
    return _kept[key]


def _open(host: str, port: int, serves: bool, timeout: float, listener: int | None = None) -> dist.TCPStore:
    return dist.TCPStore(
        host,
        port,
        is_master=serves,
        timeout=timedelta(seconds=timeout),
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener,
        use_libuv=HAS_LIBUV,
    )


@functools.cache
def _file_store(world_size: int) -> dist.Store:
    """The store for the processes of one `mp.spawn`. They need no port: a secret that they inherit names a file."""
    name = hashlib.sha256(multiprocessing.current_process().authkey).hexdigest()[:32]
    path = Path(tempfile.gettempdir(), f"accel-{name}")
    path.touch(mode=0o600)
    return dist.FileStore(str(path), world_size)
