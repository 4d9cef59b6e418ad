"""Runs one host's processes without torch's elastic agent, for Windows.

There the agent's store needs libuv, which torch lacks, and it stops a worker with a Ctrl-C to the whole console.
"""

import os
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from accel.comm.launcher_notes import is_time_wanted, take_host
from accel.tools.job.failures import GRACE_SECONDS, JobSignalledError, explain
from accel.tools.job.options import Options

_POLL_SECONDS = 0.05
_AFTER_FAILURE_SECONDS = 5  # nothing can ask the others to stop, but they may notice by themselves


def run(command: Sequence[str], nproc: int, options: Options, folder: Path, threads: str, printed: bool) -> None:
    """Raises unless every process ends well. `printed` says that the first to fail prints its own traceback."""
    for attempt in range(options.max_restarts + 1):
        if not (statuses := _attempt(command, variables_by_rank(nproc, options, threads, attempt), folder)):
            return
    raise explain(statuses, [], folder / f"failure-{options.max_restarts}", printed)


def variables_by_rank(nproc: int, options: Options, threads: str, attempt: int = 0) -> list[dict[str, str]]:
    """As torchrun sets them."""
    shared = {
        "WORLD_SIZE": nproc,
        "LOCAL_WORLD_SIZE": nproc,
        "GROUP_RANK": 0,
        "MASTER_ADDR": options.master_addr,
        "MASTER_PORT": options.master_port,
        "OMP_NUM_THREADS": threads,
        "TORCHELASTIC_RUN_ID": options.rdzv_id,
        "TORCHELASTIC_MAX_RESTARTS": options.max_restarts,
        "TORCHELASTIC_RESTART_COUNT": attempt,
        "TORCHELASTIC_USE_AGENT_STORE": True,
    }
    by_rank = ({**shared, "RANK": rank, "LOCAL_RANK": rank} for rank in range(nproc))
    return [{name: str(value) for name, value in own.items()} for own in by_rank]


def _attempt(command: Sequence[str], by_rank: Sequence[dict[str, str]], folder: Path) -> dict[int, int]:
    """Returns the exit status of each rank that failed first."""
    workers: list[subprocess.Popen[bytes]] = []
    try:
        for own in by_rank:
            workers.append(subprocess.Popen(command, env=os.environ | own))
        while None in (statuses := [worker.poll() for worker in workers]) and not any(statuses):
            time.sleep(_POLL_SECONDS)
        _wait(workers, _AFTER_FAILURE_SECONDS)
        while is_time_wanted(folder) and any(worker.poll() is None for worker in workers):
            time.sleep(_POLL_SECONDS)
        take_host(folder)
        return {rank: status for rank, status in enumerate(statuses) if status}
    except KeyboardInterrupt:  # the console has sent it to the workers too
        with suppress(KeyboardInterrupt):
            _wait(workers, GRACE_SECONDS)
        raise JobSignalledError(signal.SIGINT) from None
    finally:
        for worker in workers:
            _kill_with_children(worker)
        _wait(workers, GRACE_SECONDS)


def _wait(workers: Sequence["subprocess.Popen[bytes]"], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while any(worker.poll() is None for worker in workers) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _kill_with_children(worker: "subprocess.Popen[bytes]") -> None:
    if worker.poll() is None:
        children = []
        with suppress(psutil.Error):
            children = psutil.Process(worker.pid).children(recursive=True)
        worker.kill()
        for child in children:
            with suppress(psutil.Error):
                child.kill()
