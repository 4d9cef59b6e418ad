"""Chooses the network interface on which gloo and NCCL listen.

Left alone, gloo takes the address of the host's own name. On Debian that is loopback, which no other host reaches.
Elsewhere it is open to the network, as NCCL's choice always is, which a job on one host has no need of.
"""

import ipaddress
import json
import os
import re
import socket
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from accel.errors import warn

LOOPBACK = "127.0.0.1"
_GLOO, _NCCL = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"
_NCCL_DEFAULTS = ("ib", "^docker,virbr", "")  # what NCCL tries in turn, if nothing names an interface
_chosen: dict[str, str] = {}  # the variables that accel has set in this process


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


def choose_interfaces(own: NetworkView, job: NetworkView) -> None:
    """Sets the variables that name an interface, unless the user has: loopback, or one that the other hosts reach."""
    while _chosen:  # for an earlier job, which may have had other hosts
        name, value = _chosen.popitem()
        if os.environ.get(name) == value:
            del os.environ[name]
    if job.host is not None:
        _chosen.update(loopback_variables())
    elif not os.environ.get(_GLOO) and (interface := _interface_between_hosts(own, job)):
        _chosen[_GLOO] = interface
    os.environ.update(_chosen)


def loopback_variables() -> dict[str, str]:
    """The variables that keep gloo and NCCL on loopback, less those for which the user has chosen."""
    is_set = {_GLOO: bool(os.environ.get(_GLOO)), _NCCL: _has_nccl_setting()}
    interface = _loopback_interface()
    return {name: interface for name in is_set if interface and not is_set[name]}


def own_address() -> str:
    """The address on which gloo listens, once `choose_interfaces` has run."""
    name = os.environ.get(_GLOO, "").partition(",")[0]
    if not name:
        return socket.gethostbyname(socket.gethostname())
    return next((address for address, interface in _interfaces().items() if interface == name), LOOPBACK)


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def is_this_host(host: str) -> bool:
    """Whether a name or an address is one of this host's own."""
    try:
        addresses = [str(address[0]) for *_, address in socket.getaddrinfo(host, None)]
    except (OSError, UnicodeError):
        return False
    own = _interfaces()
    return any(address in own or ipaddress.ip_address(address).is_loopback for address in addresses)


def matches_nccl_pattern(name: str, pattern: str) -> bool:
    """Reads NCCL_SOCKET_IFNAME as NCCL does: a list of prefixes, or after = of whole names, which ^ excludes."""
    listed = pattern.removeprefix("^")
    entries = [prefix for entry in listed.removeprefix("=").split(",") if (prefix := entry.partition(":")[0])]
    is_listed = name in entries if listed.startswith("=") else name.startswith(tuple(entries))
    return (is_listed or not entries) != pattern.startswith("^")


def _interface_between_hosts(own: NetworkView, job: NetworkView) -> str | None:
    interfaces = _interfaces()
    pattern = os.environ.get(_NCCL, "")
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


def _interfaces() -> dict[str, str]:
    """Each address that another host could reach, with its interface's name, in the order that NCCL and gloo see."""
    found: dict[str, str] = {}
    running = {name for name, state in psutil.net_if_stats().items() if state.isup and "loopback" not in state.flags}
    for name, entries in psutil.net_if_addrs().items():
        for entry in entries if name.partition(":")[0] in running else ():  # eth0:1 is a second address of eth0
            if entry.family in (socket.AF_INET, socket.AF_INET6):
                address = ipaddress.ip_address(entry.address)
                # Every interface has a link-local one, which gloo cannot use.
                if not (address.is_loopback or (address.version == 6 and address.is_link_local)):
                    found.setdefault(str(address), name)
    return found


def _loopback_interface() -> str | None:
    """lo on Linux and lo0 on macOS. On Windows its name depends on the language."""
    named = (name for name, entries in psutil.net_if_addrs().items() for entry in entries if entry.address == LOOPBACK)
    return next(named, None)


def _has_nccl_setting() -> bool:
    """Whether a variable, or a file that NCCL reads, tells it where to listen. With IPv6 it shuns loopback."""
    lines = [f"{name}={value}" for name, value in os.environ.items()]
    for file in (os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), "/etc/nccl.conf"):
        with suppress(OSError):
            lines += Path(file).read_text("utf-8", "replace").splitlines()
    return any(re.match(r"NCCL_(SOCKET_IFNAME=.|COMM_ID=.|SOCKET_FAMILY=AF_INET6)", line) for line in lines)
