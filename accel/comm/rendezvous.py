"""How the processes of a job first find each other."""

import functools
import hashlib
import multiprocessing
import os
import re
import secrets
import tempfile
import time
import zlib
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from accel.comm import open_files
from accel.comm.interfaces import NetworkView, choose_gloo_interface
from accel.comm.ranks import find_local_world_size
from accel.comm.topology import Topology
from accel.errors import AccelError


def open_session(topology: Topology, timeout: float, master: tuple[str, str] | None = None) -> dist.Store:
    """Waits for all processes of the job, and returns a store through which they can connect.

    `master` is rank 0's host and port, from a caller that knows them better than the environment does.
    """
    store = _find_store(topology, timeout, master)
    own = NetworkView.of_process(_host_of(store))
    session, job = _new_session(store, topology, timeout, own)
    if topology.world_size > 1:
        choose_gloo_interface(own, job)
    return session


def _find_store(topology: Topology, timeout: float, master: tuple[str, str] | None) -> dist.Store:
    """The store that all processes of the job can reach."""
    if dist.is_initialized():
        assert dist.group.WORLD is not None
        return dist.group.WORLD.get_group_store()
    host, port = master or (os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT"))
    if topology.world_size == 1:
        return dist.HashStore()
    if topology.source == "SLURM":
        host = host or first_host(os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_NODELIST", ""))
        port = port or _port_from(*_values_of("SLURM_JOB_ID", "SLURM_STEP_ID"))
    elif topology.source == "OpenMPI":
        host = host or ("127.0.0.1" if find_local_world_size(topology) == topology.world_size else None)
        port = port or _port_from(*_values_of("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"))
    elif topology.source == "MPICH":
        if find_local_world_size(topology) == topology.world_size:
            host, port = host or "127.0.0.1", port or _port_from(_hydra_proxy())
    elif not host and not port and multiprocessing.parent_process() is not None:
        return _file_store(topology.world_size)
    elif port:
        host = host or "127.0.0.1"
    if not host or not port or not port.isdecimal():
        raise AccelError(
            f"Rank {topology.rank} of {topology.world_size} does not know where to find rank 0. "
            "Set MASTER_ADDR and MASTER_PORT, or start the script with `accel run`."
        )
    serves = topology.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    if serves:
        open_files.make_room(topology.world_size)
    try:
        return _tcp_store(host, int(port), serves, timeout)
    except (RuntimeError, ValueError) as error:
        fix = "Set MASTER_PORT to a free port." if serves else "Check that rank 0 has started, and can be reached."
        raise AccelError(f"Rank {topology.rank} cannot use {host}:{port}: {str(error).splitlines()[0]} {fix}") from None


def _host_of(store: dist.Store) -> str | None:
    """The host that serves `store`, if one does."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else None


def _new_session(
    store: dist.Store, topology: Topology, timeout: float, own: NetworkView
) -> tuple[dist.Store, NetworkView]:
    """A part of `store` that only these very processes use, and only this once, and their joint view of the network.

    The store outlives restarts and earlier accelerators, whose addresses would lead new processes to dead sockets.
    So each process posts a fresh ticket, and rank 0 answers tickets until every rank has joined.
    """
    store = dist.PrefixStore("accel", store)
    ticket = secrets.token_hex(8)
    if topology.rank:
        store.set(f"ticket/{topology.rank}", ticket)
        try:
            store.wait([f"answer/{ticket}"], timedelta(seconds=timeout))
            session = dist.PrefixStore(store.get(f"answer/{ticket}").decode(), store)
            session.set(f"joined/{topology.rank}", own.encode())
            session.wait(["complete"], timedelta(seconds=timeout))
            return session, NetworkView.decode(session.get("complete"))
        except RuntimeError:
            raise _never_came("rank 0, or a rank that it is waiting for,", timeout) from None

    session, missing = dist.PrefixStore(ticket, store), list(range(1, topology.world_size))
    deadline = time.monotonic() + timeout
    while missing := [rank for rank in missing if not session.check([f"joined/{rank}"])]:
        if time.monotonic() > deadline:
            raise _never_came(f"rank {', '.join(map(str, missing))}", timeout)
        for rank in missing:
            if store.check([f"ticket/{rank}"]):
                store.set(f"answer/{store.get(f'ticket/{rank}').decode()}", ticket)
        time.sleep(0.005)
    others = (NetworkView.decode(session.get(f"joined/{rank}")) for rank in range(1, topology.world_size))
    job = NetworkView.of_job([own, *others])
    session.set("complete", job.encode())
    return session, job


def first_host(node_list: str) -> str:
    """The first host of a SLURM node list: gpu07, of 'gpu[07-09,12],big1'."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def _hydra_proxy() -> str | None:
    """The id of the process that started this host's MPICH ranks, since no variable names their job.

    It is the nearest ancestor that has no rank itself, so a shell script or a wrapper may stand in between.
    """
    pid = os.getppid()
    with suppress(OSError):
        while pid > 1:
            if b"\0MPI_LOCALRANKID=" not in b"\0" + Path(f"/proc/{pid}/environ").read_bytes():
                return str(pid)
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return None


def _never_came(who: str, timeout: float) -> AccelError:
    return AccelError(
        f"get_accelerator() waited {timeout:g} s, but {who} did not call it. "
        "Check that every process starts, or raise the config key timeout."
    )


def _values_of(*variables: str) -> list[str]:
    return [os.environ[name] for name in variables if name in os.environ]


def _port_from(*job: str | None) -> str | None:
    """A port that differs between jobs, below the range that the system hands out. None if nothing names the job."""
    return str(15000 + zlib.crc32(repr(list(job)).encode()) % 15000) if any(job) else None


# Both are kept for good: rank 0 must not stop serving while others make their next accelerator.
@functools.cache
def _tcp_store(host: str, port: int, serves: bool, timeout: float) -> dist.Store:
    wait = timedelta(seconds=timeout)
    return dist.TCPStore(host, port, is_master=serves, timeout=wait, wait_for_workers=False, multi_tenant=True)


@functools.cache
def _file_store(world_size: int) -> dist.Store:
    """The store for the processes of one `mp.spawn`. They need no port: a secret that they inherit names a file."""
    name = hashlib.sha256(multiprocessing.current_process().authkey).hexdigest()[:32]
    path = Path(tempfile.gettempdir(), f"accel-{name}")
    path.touch(mode=0o600)
    return dist.FileStore(str(path), world_size)
