"""Connects a job's processes: room for the sockets, the network interface, and the store where they meet."""

import ctypes
import functools
import hashlib
import ipaddress
import json
import multiprocessing
import os
import re
import secrets
import socket
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from accel.comm.topology import Topology, find_local_world_size
from accel.errors import AccelError, warn

# Room for a job's connections under the limit on open files, which is often 1,024.
# A process has a socket to every other in each gloo process group, and so has the one that serves the job's store.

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


# Chooses the network interface on which gloo listens.
# Left alone, gloo takes the address of the host's own name. On Debian that is loopback, which no other host reaches.

_IS_LOOPBACK, _IS_RUNNING = 0x8, 0x40  # Linux's IFF_LOOPBACK and IFF_RUNNING
_ADDRESS_BYTES = {int(socket.AF_INET): (4, 4), int(socket.AF_INET6): (8, 16)}  # offset and length, in a sockaddr
_NCCL_DEFAULTS = ("ib", "^docker,virbr", "")  # what NCCL tries in turn, if nothing names an interface


class Route(NamedTuple):
    """The addresses at the two ends of the way to another host."""

    source: str
    destination: str


class NetworkView(NamedTuple):
    """What one process, or the whole job, knows of the network.

    Attributes:
        host: A number that is the same for processes with the same addresses. None for a job on several hosts.
        to_master: A way to the host of the job's store, from another host.
    """

    host: int | None
    to_master: Route | None

    @classmethod
    def of_process(cls, master: str | None) -> "NetworkView":
        return cls(zlib.crc32(repr(sorted(_interfaces())).encode()), _route_to(master) if master else None)

    @classmethod
    def of_job(cls, views: Sequence["NetworkView"]) -> "NetworkView":
        host = views[0].host if len({view.host for view in views}) == 1 else None
        return cls(host, next((view.to_master for view in views if view.to_master), None))

    def encode(self) -> str:
        return json.dumps(self)

    @classmethod
    def decode(cls, text: bytes) -> "NetworkView":
        host, route = json.loads(text)
        return cls(host, route and Route(*route))


def choose_gloo_interface(own: NetworkView, job: NetworkView) -> None:
    """Sets GLOO_SOCKET_IFNAME, unless the user has, to an interface that the job's other processes can reach."""
    if sys.platform != "linux" or os.environ.get("GLOO_SOCKET_IFNAME"):
        return
    if name := "lo" if job.host is not None else _interface_between_hosts(own, job):
        os.environ["GLOO_SOCKET_IFNAME"] = name


def matches_nccl_pattern(name: str, pattern: str) -> bool:
    """Reads NCCL_SOCKET_IFNAME as NCCL does: a list of prefixes, or after = of whole names, which ^ excludes."""
    listed = pattern.removeprefix("^")
    entries = [prefix for entry in listed.removeprefix("=").split(",") if (prefix := entry.partition(":")[0])]
    is_listed = name in entries if listed.startswith("=") else name.startswith(tuple(entries))
    return (is_listed or not entries) != pattern.startswith("^")


def _interface_between_hosts(own: NetworkView, job: NetworkView) -> str | None:
    interfaces = _interfaces()
    pattern = os.environ.get("NCCL_SOCKET_IFNAME", "")
    named = {address: name for address, name in interfaces.items() if matches_nccl_pattern(name, pattern)}
    if pattern and not named:
        warn(
            f"NCCL_SOCKET_IFNAME={pattern} matches none of the interfaces that can reach another host "
            f"({', '.join(dict.fromkeys(interfaces.values()))}), so gloo does not go by it. Correct it, or unset it."
        )
    allowed = named or interfaces
    for address in _likely_addresses(own, job):
        if address in allowed:
            return allowed[address]
    defaults = [""] if pattern and named else _NCCL_DEFAULTS
    return next(
        (name for pattern in defaults for name in allowed.values() if matches_nccl_pattern(name, pattern)), None
    )


def _likely_addresses(own: NetworkView, job: NetworkView) -> Iterator[str]:
    """Addresses at which the other hosts may reach this one, the surest first."""
    if own.to_master:
        yield own.to_master.source
    if job.to_master:  # for the master's host, which only the others can tell how it is reached
        yield job.to_master.destination
        if way_back := _route_to(job.to_master.source):  # the master is behind address translation
            yield way_back.source
    with suppress(OSError):
        yield from (str(address[0]) for *_, address in socket.getaddrinfo(socket.gethostname(), None))


def _route_to(host: str) -> Route | None:
    """The way to `host`. None if that is this host, or there is no way."""
    with suppress(OSError, UnicodeError):
        for family, kind, _, _, address in socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(address)  # this only looks up the route, and sends nothing
                route = Route(probe.getsockname()[0], probe.getpeername()[0])
                is_here = route.source == route.destination or ipaddress.ip_address(route.source).is_loopback
                return None if is_here else route
    return None


class _InterfaceAddress(ctypes.Structure):
    """The start of C's `struct ifaddrs`."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
    )


def _interfaces() -> dict[str, str]:
    """Each address that another host could reach, with its interface's name, in the order that NCCL and gloo see."""
    found: dict[str, str] = {}
    if sys.platform != "linux":
        return found
    libc, first = ctypes.CDLL(None), ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(first)):
        return found
    pointer = first.value
    while pointer:
        entry = _InterfaceAddress.from_address(pointer)
        pointer = entry.next
        family = ctypes.c_ushort.from_address(entry.address).value if entry.address else None
        if family in _ADDRESS_BYTES and entry.flags & (_IS_LOOPBACK | _IS_RUNNING) == _IS_RUNNING:
            offset, length = _ADDRESS_BYTES[family]
            address = ipaddress.ip_address(ctypes.string_at(entry.address + offset, length))
            if not (address.version == 6 and address.is_link_local):  # every interface has one, which gloo cannot use
                found.setdefault(str(address), os.fsdecode(entry.name))
    libc.freeifaddrs(first)
    return found


# How the processes of a job first find each other.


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
        make_room_for_connections(topology.world_size)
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
