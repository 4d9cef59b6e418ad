"""The meeting of a job's processes, which gives them a store of their own and tells each which share its host."""

import dataclasses
import json
import os
import secrets
import time
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from accel.comm.interfaces import NetworkView, choose_interfaces
from accel.comm.stores import find_store, host_of, move_to_loopback
from accel.comm.topology import Topology
from accel.errors import AccelError


class Session(NamedTuple):
    """One meeting, as one process sees it.

    Attributes:
        store: Only these very processes use it, and only for one accelerator.
        host: A number that is the same for the processes of one host.
        local_rank: How many of the lower ranks are on this host.
    """

    store: dist.Store
    host: int | None
    local_rank: int


def open_session(topology: Topology, timeout: float, master: tuple[str, str] | None = None) -> dist.Store:
    """Waits for all processes of the job, and returns a store through which they can connect.

    `master` is rank 0's host and port, from a caller that knows them better than the environment does.
    """
    session = meet(topology, timeout, master)
    topology.early_session.clear()  # whoever connects next must not find these connections' addresses
    return session.store


def meet(topology: Topology, timeout: float, master: tuple[str, str] | None = None) -> Session:
    """The session that `open_session` goes on to use. So it does no harm if only some processes ask for it early."""
    if not topology.early_session:
        topology.early_session.append(_new_session(topology, timeout, master))
    session: Session = topology.early_session[0]
    return session


def with_local_rank(topology: Topology, timeout: float) -> Topology:
    """Finds the local rank by asking the other processes, if no launcher or keyword has given it."""
    # Keywords with no address are for one host, or for a backend that has its own way to find the others.
    can_ask = topology.source != "keywords" or os.environ.get("MASTER_ADDR")
    if topology.has_local_rank or topology.world_size == 1 or not can_ask:
        return topology
    return dataclasses.replace(topology, local_rank=meet(topology, timeout).local_rank, has_local_rank=True)


def decide_on_rank_0(
    topology: Topology, timeout: float, subject: str, own: Any, decide: Callable[[list[Any]], list[Any]]
) -> Any:
    """Gives each process its item of what `decide` makes of all their values. Both travel as JSON.

    It is for what must be settled before the processes connect. `subject` completes "did not ...", in an error.
    """
    store, ranks = dist.PrefixStore(subject, meet(topology, timeout).store), range(topology.world_size)
    patience = timedelta(seconds=timeout)
    try:
        store.set(f"value/{topology.rank}", json.dumps(own))
        if topology.rank == 0:
            store.wait([f"value/{rank}" for rank in ranks], patience)
            for rank, item in enumerate(decide([json.loads(store.get(f"value/{rank}")) for rank in ranks])):
                store.set(f"item/{rank}", json.dumps(item))
        store.wait([f"item/{topology.rank}"], patience)
        item = json.loads(store.get(f"item/{topology.rank}"))
        store.set(f"has/{topology.rank}", "")
        if topology.rank == 0:  # which may serve the store, and exit because of its item
            store.wait([f"has/{rank}" for rank in ranks], patience)
    except RuntimeError:
        raise AccelError(
            f"get_accelerator() waited up to {timeout:g} s, but another process did not {subject}. "
            "See its output, and check that all have the same config and the same kind of device."
        ) from None
    return item


def _new_session(topology: Topology, timeout: float, master: tuple[str, str] | None) -> Session:
    """Meets at the job's store. If that is open to the network and all turn out to share a host, they leave it."""
    store, is_exposed = find_store(topology, timeout, master)
    own = NetworkView.of_process(host_of(store))
    if topology.rank:
        name, job, local_rank, port = _join(store, topology.rank, timeout, own)
        if port:
            try:
                store = move_to_loopback(store, port, timeout)
                store.set(f"accel/{name}/moved/{topology.rank}", "")
            except RuntimeError:
                raise _is_not_here(f"Rank {topology.rank}", "rank 0") from None
    else:
        name, views = _admit(store, topology.world_size, timeout)
        job, local_rank, counts = NetworkView.of_job([own, *views]), 0, Counter([own.host])
        private = move_to_loopback(store, None, timeout) if is_exposed and job.host is not None else None
        for rank, view in enumerate(views, 1):
            welcome = [job.encode(), counts[view.host], private and private.port]
            _part(store, name).set(f"welcome/{rank}", json.dumps(welcome))
            counts[view.host] += 1
        if private is not None:
            try:
                private.wait([f"accel/{name}/moved/{rank}" for rank in range(1, topology.world_size)])
            except RuntimeError:
                raise _is_not_here("Rank 0", "another rank") from None
            store = private
    choose_interfaces(own, job)
    return Session(_part(store, name), own.host, local_rank)


def _admit(store: dist.Store, world_size: int, timeout: float) -> tuple[str, list[NetworkView]]:
    """Rank 0's side. Returns the session's name, and the other ranks' views.

    The store outlives restarts and earlier accelerators, whose addresses would lead new processes to dead sockets.
    So each process posts a fresh ticket, and rank 0 answers tickets with a fresh name until every rank has joined.
    """
    name, missing = secrets.token_hex(8), list(range(1, world_size))
    door, session, deadline = _part(store, "door"), _part(store, name), time.monotonic() + timeout
    while missing := [rank for rank in missing if not session.check([f"joined/{rank}"])]:
        if time.monotonic() > deadline:
            raise _never_came(f"rank {', '.join(map(str, missing))}", timeout)
        for rank in missing:
            if door.check([f"ticket/{rank}"]):
                door.set(f"answer/{door.get(f'ticket/{rank}').decode()}", name)
        time.sleep(0.005)
    return name, [NetworkView.decode(session.get(f"joined/{rank}")) for rank in range(1, world_size)]


def _join(store: dist.Store, rank: int, timeout: float, own: NetworkView) -> tuple[str, NetworkView, int, int | None]:
    """Another rank's side. Returns the session's name, the job's view, the local rank, and any port to move to."""
    door, ticket, patience = _part(store, "door"), secrets.token_hex(8), timedelta(seconds=timeout)
    try:
        door.set(f"ticket/{rank}", ticket)
        door.wait([f"answer/{ticket}"], patience)
        session = _part(store, name := door.get(f"answer/{ticket}").decode())
        session.set(f"joined/{rank}", own.encode())
        session.wait([f"welcome/{rank}"], patience)
        job, local_rank, port = json.loads(session.get(f"welcome/{rank}"))
    except RuntimeError:
        raise _never_came("rank 0, or a rank that it is waiting for,", timeout) from None
    return name, NetworkView.decode(job), local_rank, port


def _part(store: dist.Store, name: str) -> dist.Store:
    return dist.PrefixStore(f"accel/{name}", store)


def _is_not_here(who: str, whom: str) -> AccelError:
    return AccelError(
        f"{who} has the same addresses as {whom}, but they do not meet on loopback. If that process has not died, it "
        "is on another host: give each host an address of its own, as with docker's --network host."
    )


def _never_came(who: str, timeout: float) -> AccelError:
    return AccelError(
        f"get_accelerator() waited {timeout:g} s, but {who} did not call it. "
        "Check that every process starts, or raise the config key timeout."
    )
