"""Prepares a job's folder, variables and store, and hands it to an agent."""

import dataclasses
import json
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed as dist

from accel.comm import launcher_notes, stores
from accel.comm.interfaces import LOOPBACK, loopback_variables
from accel.comm.open_files import raise_file_limit
from accel.errors import AccelError
from accel.tools.job import elastic, plain
from accel.tools.job.options import Options

_WORKER = Path(__file__).parents[1] / "worker.py"
_STORE_SECONDS = 300


@contextmanager
def job_folder() -> Iterator[Path]:
    """A private folder for the job's files. On Windows, a virus scanner may still have one open at the end."""
    with tempfile.TemporaryDirectory(prefix="accel-", ignore_cleanup_errors=True) as name:
        yield Path(name)


def run_job(folder: Path, nproc: int, job: Mapping[str, Any], options: Options) -> None:
    """Runs `job` on `nproc` processes of this host. With no other hosts, it stays on loopback."""
    if not (options.is_local or stores.HAS_LIBUV):
        raise AccelError(
            "torch's launcher cannot join several hosts on Windows, where its store lacks libuv. Start each process "
            "with python, and with RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT set."
        )
    threads = threads_for(nproc)
    agent = elastic.run if stores.HAS_LIBUV else plain.run
    with _prepared(folder, nproc, job, options, threads) as (command, options):
        agent(command, nproc, options, folder, threads, job["prints_failure"])


@contextmanager
def start_by_hand(
    folder: Path, nproc: int, job: Mapping[str, Any], threads: str
) -> Iterator[tuple[list[str], list[dict[str, str]]]]:
    """Gives a block the command and each rank's variables, with which it may start a job on this host."""
    with _prepared(folder, nproc, job, Options(), threads) as (command, options):
        yield command, plain.variables_by_rank(nproc, options, threads)


def threads_for(nproc: int) -> str:
    """Each process's share of the cores."""
    if not isinstance(nproc, int) or nproc < 1:
        raise AccelError(f"nproc must be 1 or more, not {nproc!r}.")
    return os.environ.get("OMP_NUM_THREADS") or str(max(1, available_cores() // nproc))


@contextmanager
def _prepared(
    folder: Path, nproc: int, job: Mapping[str, Any], options: Options, threads: str
) -> Iterator[tuple[list[str], Options]]:
    environment = {"OMP_NUM_THREADS": threads, launcher_notes.VARIABLE: str(folder)}
    raise_file_limit(nproc * options.max_nodes)  # one host's agent serves every process's store
    store = _loopback_store(options.master_port or 0) if options.is_local else None
    if store is not None:
        options = dataclasses.replace(options, master_addr=LOOPBACK, master_port=store.port)
        environment |= loopback_variables()
    description = {**job, "launcher": os.getpid(), "environment": environment | job.get("environment", {})}
    (folder / "job.json").write_text(json.dumps(description), encoding="utf-8")
    try:
        yield [sys.executable, "-u", str(_WORKER), str(folder)], options
    finally:
        del store


def available_cores() -> int:
    """The cores that this process may run on, less what a container's quota withholds."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_bytes().split()
        return min(cores, max(1, int(quota) // int(period)))
    except (OSError, ValueError):  # no cgroup, or a quota of "max"
        return cores


def _loopback_store(port: int) -> dist.TCPStore:
    """Starts a store for the agent to share. Its own would listen on every interface."""
    try:
        return stores.serve_on_loopback(port, _STORE_SECONDS)
    except OSError as error:
        raise AccelError(f"Cannot listen on port {port}: {error}. Leave the port out to get a free one.") from None
