"""Chooses the network interface on which gloo listens.

Left alone, gloo takes the address of the host's own name. On Debian that is loopback, which no other host reaches.
"""

import ctypes
import ipaddress
import json
import os
import socket
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from accel.errors import warn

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
    return next((name for each in defaults for name in allowed.values() if matches_nccl_pattern(name, each)), None)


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
