"""Runs a host's processes through torch's elastic agent, as torchrun does."""

import logging
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch.distributed as dist

from accel.tools.job.failures import GRACE_SECONDS, SIGKILL, JobFailedError, JobSignalledError, explain
from accel.tools.job.options import Options

_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1")  # by name, since Windows imports this too


def run(command: Sequence[str], nproc: int, options: Options, folder: Path, threads: str, printed: bool) -> None:
    """Raises unless every process ends well. `printed` says that the first to fail prints its own traceback."""
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.elastic.rendezvous import RendezvousError
    from torch.distributed.launcher.api import elastic_launch

    own = [f"--nproc-per-node={nproc}", f"--log-dir={folder / 'logs'}"]
    arguments = torchrun.parse_args([*own, *options.for_torchrun(), "worker"])

    def pass_on(number: int, _: object) -> None:
        raise SignalException("to be passed to the workers", signal.Signals(number))

    try:
        with _process_left_as_found(threads):
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGUSR1, pass_on)  # SLURM's warning; the agent handles the others itself
            config, _, _ = torchrun.config_from_args(arguments)
            elastic_launch(config, command[0])(*command[1:])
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


@contextmanager
def _process_left_as_found(threads: str) -> Iterator[None]:
    """Restores the signals, variables and logs that the agent takes over, which a notebook must get back."""
    variables = {name: os.environ.get(name) for name in ("OMP_NUM_THREADS", "TORCHELASTIC_SIGNALS_TO_HANDLE")}
    handlers = {signal.Signals[name]: signal.getsignal(signal.Signals[name]) for name in _SIGNALS}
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
