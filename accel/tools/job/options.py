"""The options that `accel run` shares with torchrun, which crashes on a bad one, or waits for hosts that never come."""

import importlib.metadata
import importlib.util
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from accel.comm.interfaces import LOOPBACK, is_this_host
from accel.config.messages import shorten
from accel.errors import AccelError

OPTIONS = {
    "--nnodes": "hosts: N, or MIN:MAX for an elastic job",
    "--node-rank": "this host's number, with --master-addr",
    "--master-addr": "the address of host 0",
    "--master-port": "a free port on host 0",
    "--rdzv-backend": "c10d, to find the hosts through --rdzv-endpoint",
    "--rdzv-endpoint": "HOST:PORT at which the hosts meet",
    "--rdzv-id": "a name that the job's hosts share",
    "--rdzv-conf": "KEY=VALUE,... for the rendezvous",
    "--local-addr": "this host's address, as the others reach it",
    "--max-restarts": "how often to start the processes again after a failure",
}
_DEFAULT_PORT, _C10D_PORT, _LAST_PORT, _LARGEST = 29500, 29400, 65535, 10**9
_HOST = r"[\w.-]+|[0-9a-fA-F.]*:[0-9a-fA-F.]*:[0-9a-fA-F:.]*"  # a name, or an address of either kind
_BACKENDS = ("static", "c10d", "etcd", "etcd-v2")
# In --rdzv-conf: the least value of each number, the words that the other keys take, and torch's own arguments.
_NUMBERS = dict.fromkeys(("timeout", "join_timeout", "last_call_timeout", "close_timeout", "heartbeat_timeout"), 1)
_NUMBERS |= {"read_timeout": 1, "keep_alive_interval": 1, "keep_alive_max_attempt": 0}
_WORDS = {"is_host": ("true", "false", "1", "0", "t", "f", "yes", "no", "y", "n"), "store_type": ("tcp", "file")}
_RESERVED = ("self", "backend", "endpoint", "run_id", "min_nodes", "max_nodes", "local_addr")


@dataclass(frozen=True)
class Options:
    """Options that have been checked. The defaults are those of a job on this host alone."""

    is_local: bool = True
    min_nodes: int = 1
    max_nodes: int = 1
    node_rank: int = 0
    master_addr: str = LOOPBACK
    master_port: int | None = None
    rdzv_backend: str = "static"
    rdzv_endpoint: str = ""
    rdzv_id: str = "none"
    rdzv_conf: str = ""
    local_addr: str = ""
    max_restarts: int = 0

    @property
    def rendezvous_port(self) -> int:
        return self.master_port or _C10D_PORT

    def for_torchrun(self) -> list[str]:
        """Also those at their defaults, which torchrun would otherwise take from its variables."""
        values = vars(self) | {"nnodes": f"{self.min_nodes}:{self.max_nodes}"}
        values["master_port"] = self.master_port or _DEFAULT_PORT
        passed = [option for option in OPTIONS if option != "--local-addr" or self.local_addr]
        return [f"{option}={values[_field(option)]}" for option in passed]

    def with_rendezvous_at(self, host: str, is_here: bool, *, restarts: int) -> "Options | None":
        """For an elastic job that has lost its rendezvous's host. None if that cannot move, or restart so often."""
        conf = [pair for pair in self.rdzv_conf.split(",") if pair and pair.partition("=")[0].strip() != "is_host"]
        is_served = self.rdzv_backend == "c10d" and not re.search(r"(?i)store_type\s*=\s*file", self.rdzv_conf)
        if not is_served or self.min_nodes == self.max_nodes or restarts > self.max_restarts:
            return None
        endpoint = f"{f'[{host}]' if ':' in host else host}:{self.rendezvous_port}"
        conf_text, left = ",".join([*conf, f"is_host={int(is_here)}"]), self.max_restarts - restarts
        return replace(self, rdzv_endpoint=endpoint, rdzv_conf=conf_text, max_restarts=left)


def read_options(given: Mapping[str, str | None]) -> Options:
    """Checks the options, by their names. As in torchrun, one that is left out comes from its PET_ variable."""
    text = _Text(given)
    least, colon, most = (text.get("--nnodes") or "1").partition(":")
    if not (_is_number(least, 1) and _is_number(most if colon else least, int(least))):
        raise text.refusal("--nnodes", "a number of hosts, such as 2, or MIN:MAX, such as 1:4")
    min_nodes, max_nodes = int(least), int(most or least)
    node_rank, port = text.number("--node-rank", _LARGEST), text.number("--master-port", _LAST_PORT)
    max_restarts = text.number("--max-restarts", _LARGEST) or 0
    master, local_addr = text.host("--master-addr"), text.host("--local-addr")
    backend, conf, rdzv_id = _backend(text), _conf(text), text.get("--rdzv-id") or "none"
    if not re.fullmatch(r"[^/\\]+", rdzv_id) or len(os.fsencode(rdzv_id)) > 200:  # torch names a folder after it
        raise text.refusal("--rdzv-id", "a short name with no slash, such as job7")
    if (node_rank or 0) >= max_nodes:
        raise AccelError(
            f"{text.name('--node-rank')} is {node_rank}, but the job has {max_nodes} host(s), counted from 0. "
            f"Give every host --nnodes with the number of hosts, and each a --node-rank below it."
        )
    endpoint, is_static = text.get("--rdzv-endpoint") or "", backend == "static"
    is_tcp = is_static or (backend == "c10d" and conf.get("store_type", "tcp").lower() == "tcp")
    host = master if is_static else None
    if endpoint and is_tcp:
        host, port = _endpoint(text, needs_port=is_static)

    if max_nodes == 1 and is_tcp and (not (endpoint and host) or is_this_host(host or "")):
        return Options(master_port=port if is_static else None, rdzv_id=rdzv_id, max_restarts=max_restarts)
    if is_tcp and text.get("--nnodes") is None:
        raise AccelError(
            f"{text.name('--rdzv-endpoint')} is on another host, {host}, but the job has only this one. "
            "Give every host --nnodes with the number of hosts, or leave the endpoint out."
        )
    if is_static and min_nodes < max_nodes:
        raise AccelError(
            f"{text.name('--nnodes')} is a range, and so needs hosts that can come and go. "
            "Add --rdzv-backend c10d and --rdzv-endpoint HOST:PORT, or give one number."
        )
    if max_nodes > 1 and (not (host or endpoint) or (is_tcp and port == 0 and (is_static or endpoint))):
        fix = "--master-addr with host 0's address" if is_static else "--rdzv-endpoint HOST:PORT"
        raise AccelError(
            f"The job's hosts do not know where to meet. Give each the same {fix}, and a port other than 0."
        )
    if is_static and node_rank is None and max_nodes > 1 and not is_this_host(host or ""):
        raise AccelError(
            f"This host does not know its number, and {host} does not seem to be its address. "
            f"Give each host its own --node-rank, from 0 to {max_nodes - 1}."
        )
    return Options(
        is_local=False,
        min_nodes=min_nodes,
        max_nodes=max_nodes,
        node_rank=(node_rank or 0) if is_static else 0,
        master_addr=master or LOOPBACK,
        master_port=port,
        rdzv_backend=backend,
        rdzv_endpoint=endpoint,
        rdzv_id=rdzv_id,
        rdzv_conf=text.get("--rdzv-conf") or "",
        local_addr=local_addr or "",
        max_restarts=max_restarts,
    )


class _Text:
    """The options as they were typed, or set in variables."""

    def __init__(self, given: Mapping[str, str | None]) -> None:
        self._given = given

    def name(self, option: str) -> str:
        variable = f"PET_{_field(option).upper()}"
        return variable if self._given.get(option) is None and os.environ.get(variable) else option

    def get(self, option: str) -> str | None:
        value = self._given.get(option) if self.name(option) == option else os.environ[self.name(option)]
        if value is not None and not value.strip() and option not in ("--rdzv-conf", "--rdzv-endpoint"):
            raise AccelError(f"{self.name(option)} is empty. Give it a value, or leave it out.")
        return value and value.strip()

    def number(self, option: str, most: int) -> int | None:
        if (value := self.get(option)) is not None and not _is_number(value, 0, most):
            raise self.refusal(option, f"a whole number from 0 {'up' if most == _LARGEST else f'to {most}'}")
        return None if value is None else int(value)

    def host(self, option: str) -> str | None:
        if (value := self.get(option)) is not None and not re.fullmatch(rf"{_HOST}|\[({_HOST})\]", value):
            raise self.refusal(option, "a host's name or address, with no port")
        return value and value.strip("[]")

    def refusal(self, option: str, wanted: str) -> AccelError:
        return AccelError(f"{self.name(option)} takes {wanted}, not '{shorten(self.get(option) or '')}'.")


def _backend(text: _Text) -> str:
    backend = text.get("--rdzv-backend") or "static"
    if backend not in _BACKENDS and backend not in importlib.metadata.entry_points(group="torchrun.handlers").names:
        raise text.refusal("--rdzv-backend", f"one of {', '.join(_BACKENDS)}")
    if backend in ("etcd", "etcd-v2") and importlib.util.find_spec("etcd") is None:
        raise AccelError(f"The rendezvous {backend} needs python-etcd. Install it, or use --rdzv-backend c10d.")
    return backend


def _conf(text: _Text) -> dict[str, str]:
    """Keys that are not known here pass, since each backend has its own."""
    typed, conf = text.get("--rdzv-conf"), {}
    for pair in typed.split(",") if typed else ():
        key, _, value = (part.strip() for part in pair.partition("="))
        if not (key and value):
            raise text.refusal("--rdzv-conf", "KEY=VALUE pairs between commas, such as join_timeout=600")
        if key in _RESERVED:
            raise AccelError(f"{text.name('--rdzv-conf')} cannot set {key}. Use the option for it: see --help.")
        if key in _NUMBERS and not _is_number(value, _NUMBERS[key]):
            raise text.refusal("--rdzv-conf", f"a whole number from {_NUMBERS[key]} up for {key}")
        if key in _WORDS and value.lower() not in _WORDS[key]:
            raise text.refusal("--rdzv-conf", f"{' or '.join(_WORDS[key][:2])} for {key}")
        conf[key] = value
    return conf


def _endpoint(text: _Text, *, needs_port: bool) -> tuple[str, int | None]:
    endpoint = text.get("--rdzv-endpoint") or ""
    has_port = ":" in endpoint and not endpoint.endswith("]")
    host, port = endpoint.rsplit(":", 1) if has_port else (endpoint, "")
    is_port = _is_number(port, 0, _LAST_PORT) or not (has_port or needs_port)
    if not (is_port and re.fullmatch(rf"{_HOST}|\[({_HOST})\]", host)):
        raise text.refusal("--rdzv-endpoint", f"HOST:PORT, such as host0:29400, with a port up to {_LAST_PORT}")
    return host.strip("[]"), int(port) if port else None


def _is_number(text: str, least: int, most: int = _LARGEST) -> bool:
    return re.fullmatch(r"[0-9]{1,10}", text) is not None and least <= int(text) <= most


def _field(option: str) -> str:
    return option.removeprefix("--").replace("-", "_")
