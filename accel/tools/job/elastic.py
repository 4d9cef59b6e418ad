"""Runs a host's processes through torch's elastic agent, as torchrun does."""

import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch.distributed as dist

from accel.comm.launcher_notes import is_time_wanted, take_host
from accel.comm.lines import keep_alive
from accel.tools.job.failures import GRACE_SECONDS, SIGKILL, JobFailedError, JobSignalledError, explain
from accel.tools.job.options import Options

_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1")  # by name, since Windows imports this too
_OWN_STORE = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"
_POLL_SECONDS = 0.02


def run(command: Sequence[str], nproc: int, options: Options, folder: Path, threads: str, printed: bool) -> None:
    """Raises unless every process ends well. `printed` says that the first to fail prints its own traceback."""
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.elastic.rendezvous import RendezvousError

    def pass_on(number: int, _: object) -> None:
        raise SignalException("to be passed to the workers", signal.Signals(number))

    try:
        with _process_left_as_found(threads, is_elastic=options.min_nodes < options.max_nodes):
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGUSR1, pass_on)  # SLURM's warning; the agent handles the others itself
            while (moved := _run_agent(command, nproc, options, folder)) is not None:
                options = moved
    except ChildFailedError as error:
        failures = error.failures
        deadline = min(failure.timestamp for failure in failures.values()) + GRACE_SECONDS - 1  # in whole seconds
        statuses = {rank: failure.exitcode for rank, failure in failures.items()}
        killed = [rank for rank in failures if statuses[rank] == -SIGKILL and failures[rank].timestamp >= deadline]
        raise explain(statuses, killed, folder / f"failure-{options.max_restarts}", printed) from None
    except SignalException as error:
        raise JobSignalledError(error.sigval) from None
    except (dist.DistError, RendezvousError, OSError, ValueError) as error:
        cause = str(error.__cause__ or error).partition("\n")[0] or type(error).__name__
        if options.is_local:
            raise JobFailedError(f"The job's processes could not be started or watched: {cause}") from None
        raise JobFailedError(
            f"The job's hosts could not meet, or lost each other: {cause}\n"
            "Check that each has started with the same options, and that the address and port can be reached."
        ) from None


def _run_agent(command: Sequence[str], nproc: int, options: Options, folder: Path) -> Options | None:
    """Returns the options for another, if the host of the rendezvous was lost, and the job can go on without it."""
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.rendezvous import RendezvousError
    from torch.distributed.launcher.api import elastic_launch

    own = [f"--nproc-per-node={nproc}", f"--log-dir={folder / 'logs'}"]
    config, _, _ = torchrun.config_from_args(torchrun.parse_args([*own, *options.for_torchrun(), "worker"]))
    with _waiting_for_survivors(folder) as meetings, _minding_the_rendezvous(options, folder):
        try:
            elastic_launch(config, command[0])(*command[1:])
        except (dist.DistError, RendezvousError):
            host = list(meetings.values())[-1] if meetings else None
            if host is None or (moved := options.with_rendezvous_at(*host, restarts=len(meetings))) is None:
                raise
            return moved
    return None


@contextmanager
def _waiting_for_survivors(folder: Path) -> Iterator[dict[object, tuple[str, bool] | None]]:
    """Keeps the agent from killing processes that are saving, which it would after 30 s, and has no option for.

    It yields, for each start of the processes that has ended, where any survivors have met.
    """
    from torch.distributed.elastic.multiprocessing.api import PContext

    meetings: dict[object, tuple[str, bool] | None] = {}
    kill = PContext.close

    def close(context: PContext, death_sig: signal.Signals | None = None, timeout: int = GRACE_SECONDS) -> None:
        if context not in meetings:
            running, deadline = [*filter(_is_running, context.pids().values())], time.monotonic() + timeout
            for pid in running:
                with suppress(ProcessLookupError):
                    os.killpg(pid, death_sig or signal.SIGTERM)
            while any(map(_is_running, running)) and (time.monotonic() < deadline or is_time_wanted(folder)):
                time.sleep(_POLL_SECONDS)
            meetings[context] = take_host(folder)
        kill(context, signal.SIGKILL)

    PContext.close = close  # type: ignore[method-assign, assignment]
    try:
        yield meetings
    finally:
        PContext.close = kill  # type: ignore[method-assign]


@contextmanager
def _minding_the_rendezvous(options: Options, folder: Path) -> Iterator[None]:
    """Once a process is lost, has the system probe the rendezvous's host. torch's store waits for a silent one."""
    has_ended = threading.Event()

    def mind() -> None:
        while not has_ended.wait(1):
            for connection in psutil.Process().net_connections("tcp") if is_time_wanted(folder) else ():
                if connection.raddr and connection.raddr.port == options.rendezvous_port:
                    with suppress(OSError), socket.socket(fileno=os.dup(connection.fd)) as duplicate:
                        keep_alive(duplicate, seconds=2, probes=4)

    if options.min_nodes < options.max_nodes:
        threading.Thread(target=mind, daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()


def _is_running(pid: int) -> bool:
    """Whether a child has yet to end. It leaves the status to the agent."""
    try:
        process = psutil.Process(pid)
        return bool(process.ppid() == os.getpid() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


@contextmanager
def _process_left_as_found(threads: str, *, is_elastic: bool) -> Iterator[None]:
    """Restores the signals, variables and logs that the agent takes over, which a notebook must get back."""
    variables = {
        name: os.environ.get(name) for name in ("OMP_NUM_THREADS", "TORCHELASTIC_SIGNALS_TO_HANDLE", _OWN_STORE)
    }
    handlers = {signal.Signals[name]: signal.getsignal(signal.Signals[name]) for name in _SIGNALS}
    logs = [logging.getLogger(name) for name in logging.root.manager.loggerDict if "distributed.elastic" in name]
    levels = [log.level for log in logs]
    os.environ["OMP_NUM_THREADS"] = threads  # or torchrun sets 1, with a banner
    if is_elastic:  # or every restart would look for the first rank 0's host
        os.environ.setdefault(_OWN_STORE, "1")
    for log in logs:
        log.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for log, level in zip(logs, levels, strict=True):
            log.setLevel(level)
        if threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        for name, value in variables.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
