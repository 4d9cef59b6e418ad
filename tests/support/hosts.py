"""Hosts for tests: network namespaces with names of their own, from which nothing outside can be reached."""

import contextlib
import os
import secrets
import signal
import subprocess

import pytest

from tests.support.jobs import wait_until

# It runs in mount and host name namespaces that end with the command, so the machine's own stay as they are.
_ENTER = """
hostname {name}
mount --bind {folder}/hosts /etc/hosts
mount --bind {folder}/nsswitch.conf /etc/nsswitch.conf
unset GLOO_SOCKET_IFNAME NCCL_SOCKET_IFNAME MASTER_ADDR MASTER_PORT
exec "$@"
"""


def ip(command):
    return subprocess.run(["ip", *command.split()], check=True, capture_output=True, text=True, timeout=30).stdout


@contextlib.contextmanager
def host(folder, name, addresses):
    """Yields its namespace, and the prefix that runs a command on it. It resolves only the names in `addresses`."""
    namespace = f"accel-{os.getpid()}-{secrets.token_hex(4)}"
    folder.mkdir()
    lines = [f"{address} {host}\n" for host, address in {"localhost": "127.0.0.1", **addresses}.items()]
    (folder / "hosts").write_text("".join(lines))
    (folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
    (folder / "enter").write_text(_ENTER.format(name=name, folder=folder))
    try:
        ip(f"netns add {namespace}")
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("making network namespaces needs root and iproute2")
    try:
        ip(f"-netns {namespace} link set lo up")
        yield namespace, ["ip", "netns", "exec", namespace, "unshare", "--uts", "--mount", "sh", "-e", folder / "enter"]
    finally:
        wait_until(lambda: not _kill_processes_in(namespace), seconds=30)
        ip(f"netns delete {namespace}")


@contextlib.contextmanager
def two_hosts(folder):
    """host0 and host1 on 10.77.0.0/24. As on Debian, each takes its own name for 127.0.1.1."""
    addresses = {"host0": "10.77.0.1", "host1": "10.77.0.2"}
    with contextlib.ExitStack() as stack:
        made = [stack.enter_context(host(folder / name, name, addresses | {name: "127.0.1.1"})) for name in addresses]
        namespaces, prefixes = zip(*made, strict=True)
        for namespace in namespaces:
            add_dead_end(namespace, "10.99.0.1/24")  # first, so that the first interface is the wrong one
        connect(prefixes, "cable", "10.77.0.{}/24")
        yield prefixes


def add_dead_end(namespace, address):
    """Adds the interface docker0, which leads to no other host."""
    ip(f"-netns {namespace} link add docker0 up type veth peer name docker1")
    ip(f"-netns {namespace} link set docker1 up")
    ip(f"-netns {namespace} address add {address} dev docker0")


def connect(prefixes, interface, addresses):
    """Joins two hosts by a cable. `addresses` has a place for the host's number, counted from 1."""
    namespaces = [prefix[3] for prefix in prefixes]
    ip(f"link add {interface} netns {namespaces[0]} type veth peer name {interface} netns {namespaces[1]}")
    for number, namespace in enumerate(namespaces, 1):
        no_wait = "nodad" if ":" in addresses else ""
        ip(f"-netns {namespace} address add {addresses.format(number)} dev {interface} {no_wait}")
        ip(f"-netns {namespace} link set {interface} up")
    wait_until(
        lambda: all("state UP" in ip(f"-netns {namespace} link show {interface}") for namespace in namespaces),
        seconds=30,
    )


def _kill_processes_in(namespace):
    """Returns the ids of those that were left. The namespace is the test's own, so the test started them all."""
    pids = [int(pid) for pid in ip(f"netns pids {namespace}").split()]
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    return pids
