"""Starts a job's processes, on torch's elastic launcher."""

import io
import json
import logging
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from accel.backends.choice import registered
from accel.comm.rendezvous import raise_file_limit
from accel.errors import AccelError

# Runs `worker.py` on each process through torch's elastic agent, and says how the job ended.

_WORKER = Path(__file__).with_name("worker.py")
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1)
_GRACE_SECONDS = 30  # after a failure, from the agent's SIGTERM to its SIGKILL


class JobFailedError(AccelError):
    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


class JobSignalledError(JobFailedError):
    def __init__(self, number: int) -> None:
        super().__init__(f"The job was stopped by {signal.Signals(number).name}.", 128 + number)
        self.number = number


def run_job(folder: Path, nproc: int, job: Mapping[str, Any], options: Sequence[str] = ()) -> None:
    """Runs `job` on `nproc` processes. `options` are torchrun's; with none that name other hosts, it stays local."""
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.elastic.rendezvous import RendezvousError
    from torch.distributed.launcher.api import elastic_launch

    if nproc < 1:
        raise AccelError(f"nproc must be 1 or more, not {nproc}.")
    arguments = torchrun.parse_args([f"--nproc-per-node={nproc}", f"--log-dir={folder / 'logs'}", *options, "worker"])
    environment = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(max(1, available_cores() // nproc))}
    if (hosts := arguments.nnodes.rpartition(":")[2]).isdecimal():  # one host's agent serves every process's store
        raise_file_limit(nproc * int(hosts))
    store = None
    if arguments.nnodes in ("1", "1:1") and not arguments.rdzv_endpoint and arguments.rdzv_backend == "static":
        wants_port = any(option.startswith("--master-port") for option in options)
        store = _loopback_store(arguments.master_port if wants_port else 0)
        arguments.master_addr, arguments.master_port = "127.0.0.1", store.port
        environment["GLOO_SOCKET_IFNAME"] = os.environ.get("GLOO_SOCKET_IFNAME") or _loopback_interface()
    arguments.master_port = arguments.master_port or 29500
    description = {**job, "launcher": os.getpid(), "environment": environment | job.get("environment", {})}
    (folder / "job.json").write_text(json.dumps(description))

    def pass_on(number: int, _: object) -> None:
        raise SignalException("to be passed to the workers", signal.Signals(number))

    try:
        with _process_left_as_found(environment["OMP_NUM_THREADS"]):
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGUSR1, pass_on)  # SLURM's warning; the agent handles the others itself
            config, _, _ = torchrun.config_from_args(arguments)
            elastic_launch(config, sys.executable)("-u", str(_WORKER), str(folder))
    except ChildFailedError as error:
        raise _explain(error.failures, folder, arguments.max_restarts, job["prints_failure"]) from None
    except SignalException as error:
        raise JobSignalledError(error.sigval) from None
    except (dist.DistError, RendezvousError) as error:
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise JobFailedError(f"The job's hosts could not meet, or lost each other: {cause}") from None
    finally:
        del store


def available_cores() -> int:
    """The cores that this process may run on, less what a container's quota withholds."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, max(1, int(quota) // int(period)))
    except (OSError, ValueError):  # no cgroup, or a quota of "max"
        return cores


def _loopback_store(port: int) -> dist.TCPStore:
    """Starts a store on loopback for the agent to share. Its own would listen on every interface."""
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except (OSError, OverflowError) as error:
        raise AccelError(f"Cannot listen on port {port}: {error}. Leave --master-port out to get a free one.") from None
    port = listener.getsockname()[1]
    return dist.TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
    )


def _loopback_interface() -> str:
    return "lo0" if sys.platform == "darwin" else "lo"


@contextmanager
def _process_left_as_found(threads: str) -> Iterator[None]:
    """Restores the signals, variables and logs that the agent takes over, which a notebook must get back."""
    variables = {name: os.environ.get(name) for name in ("OMP_NUM_THREADS", "TORCHELASTIC_SIGNALS_TO_HANDLE")}
    handlers = {number: signal.getsignal(number) for number in _SIGNALS}
    logs = [logging.getLogger(name) for name in logging.root.manager.loggerDict if "distributed.elastic" in name]
    levels = [log.level for log in logs]
    os.environ["OMP_NUM_THREADS"] = threads  # or torchrun sets 1, with a banner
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


def _explain(failures: Mapping[int, Any], folder: Path, attempt: int, printed: bool) -> JobFailedError:
    """Blames the first failure, and not a process that the agent killed for outliving it."""
    deadline = min(failure.timestamp for failure in failures.values()) + _GRACE_SECONDS - 1  # they are whole seconds
    killed = [
        rank
        for rank, failure in failures.items()
        if failure.exitcode == -signal.SIGKILL and failure.timestamp >= deadline
    ]
    error = _first_failure({rank: failures[rank] for rank in failures if rank not in killed}, folder, attempt, printed)
    if not killed:
        return error
    return JobFailedError(
        f"{error}\nRank {', '.join(map(str, killed))} was stopped, stuck or busy: it did not end within "
        f"{_GRACE_SECONDS} s of SIGTERM, so the launcher killed it.",
        error.status,
    )


def _first_failure(failures: Mapping[int, Any], folder: Path, attempt: int, printed: bool) -> JobFailedError:
    # SIGTERM is how the agent stops the processes that were still running.
    causes = {rank: failure.exitcode for rank, failure in failures.items() if failure.exitcode != -signal.SIGTERM}
    rank, status = min((causes or dict.fromkeys(failures, -signal.SIGTERM)).items(), key=lambda item: item[1])
    report = folder / f"failure-{attempt}"
    if status >= 0 and report.exists() and report.stat().st_size:
        first = json.loads(report.read_text())
        detail = "; its traceback is above." if printed else f":\n{first['traceback'].rstrip()}"
        return JobFailedError(f"Rank {first['rank']} failed first{detail}")
    if status >= 0:
        return JobFailedError(f"Rank {rank} exited with status {status}.", status)
    hint = " The system does that when memory runs out." if status == -signal.SIGKILL else ""
    return JobFailedError(f"Rank {rank} was killed by {signal.Signals(-status).name}.{hint}", 128 - status)


# `accel.launch`: a function on several processes, from a program or a notebook.

T = TypeVar("T")


def launch(fn: Callable[..., T], *args: object, nproc: int = 1) -> list[T]:
    """Runs a function on several new processes of this host, from a program or a notebook.

    Args:
        fn: Calls `get_accelerator` and trains. It is sent by value, with the globals that it uses.
        *args: Its arguments, the same for every process.
        nproc: The number of processes.

    Returns:
        What `fn` returned on each process, in rank order.

    Raises:
        AccelError: `fn` or an argument cannot be sent, or a process failed. The others are then stopped, and the
            message holds the first traceback.

    Example:
        >>> weights = accel.launch(train, 0.01, nproc=2)[0]
    """
    if not callable(fn):
        raise AccelError(f"launch() takes a function, not a {type(fn).__name__}. For a script, use `accel run`.")
    try:
        payload = _pickle_by_value(*((_with_backends, (registered, fn, args)) if registered else (fn, args)))
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise AccelError(
            f"launch() cannot send the function, its arguments or a global that it uses: {error}. "
            "Make open files, accelerators and the like inside the function."
        ) from None
    job = {"kind": "function", "argv": sys.argv, "path": [*map(str, sys.path)], "prints_failure": False}
    try:
        with tempfile.TemporaryDirectory(prefix="accel-") as name:
            folder = Path(name)
            (folder / "function").write_bytes(payload)
            run_job(folder, nproc, job)
            return [_result(folder, rank) for rank in range(nproc)]
    except JobSignalledError as error:
        signal.raise_signal(error.number)  # the workers are gone: now it is the caller's, as Ctrl-C should be
        raise


def _with_backends(backends: dict[str, Any], fn: Callable[..., T], args: tuple[Any, ...]) -> T:
    registered.update(backends)
    return fn(*args)


def _pickle_by_value(fn: Callable[..., Any], args: tuple[Any, ...]) -> bytes:
    """Pickles the call, and then what it took along from a notebook or script, for the worker's own `__main__`."""
    import cloudpickle

    from_main: dict[str, Any] = {}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, type | types.FunctionType) and value.__module__ == "__main__":
                from_main[value.__qualname__] = value
            return super().reducer_override(value)

    file = io.BytesIO()
    pickler = Pickler(file)
    pickler.dump((fn, args))
    pickler.dump(dict(from_main))
    return file.getvalue()


def _result(folder: Path, rank: int) -> Any:
    try:
        return pickle.loads((folder / f"result-{rank}").read_bytes())
    except FileNotFoundError:
        raise AccelError(f"Rank {rank} exited before its function returned. Use return, not sys.exit().") from None
