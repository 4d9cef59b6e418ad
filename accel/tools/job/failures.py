"""Says why a job ended, from its processes' exit statuses and the first one's report."""

import json
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path

from accel.comm.launcher_notes import RESTART_STATUS
from accel.errors import AccelError

GRACE_SECONDS = 30  # from the request to stop to the kill
SIGKILL = 9  # a name that Windows lacks


class JobFailedError(AccelError):
    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


class JobSignalledError(JobFailedError):
    def __init__(self, number: int) -> None:
        super().__init__(f"The job was stopped by {signal.Signals(number).name}.", 128 + number)
        self.number = number


def explain(statuses: Mapping[int, int], killed: Sequence[int], report: Path, printed: bool) -> JobFailedError:
    """Blames the first failure, and not a process that was `killed` for outliving it."""
    error = _first_failure({rank: statuses[rank] for rank in statuses if rank not in killed}, report, printed)
    if not killed:
        return error
    return JobFailedError(
        f"{error}\nRank {', '.join(map(str, killed))} was stopped, stuck or busy: it did not end within "
        f"{GRACE_SECONDS} s of SIGTERM, so the launcher killed it.",
        error.status,
    )


def _first_failure(statuses: Mapping[int, int], report: Path, printed: bool) -> JobFailedError:
    # SIGTERM is how the agent stops the processes that were still running.
    causes = {rank: status for rank, status in statuses.items() if status not in (-signal.SIGTERM, RESTART_STATUS)}
    rank, status = min((causes or statuses).items(), key=lambda item: item[1])
    if status >= 0 and report.exists() and report.stat().st_size:
        first = json.loads(report.read_bytes())
        detail = "; its traceback is above." if printed else f":\n{first['traceback'].rstrip()}"
        return JobFailedError(f"Rank {first['rank']} failed first{detail}")
    if status == RESTART_STATUS:
        return JobFailedError(
            "A process on another host was lost. Start the job again, or give --max-restarts.", status
        )
    if status > 255:  # a crash on Windows, whose codes are looked up in hex
        return JobFailedError(f"Rank {rank} exited with status {status} ({status:#x}).")
    if status >= 0:
        return JobFailedError(f"Rank {rank} exited with status {status}.", status)
    hint = " The system does that when memory runs out." if status == -SIGKILL else ""
    return JobFailedError(f"Rank {rank} was killed by {signal.Signals(-status).name}.{hint}", 128 - status)
