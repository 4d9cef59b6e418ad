"""What the survivors of a death tell `accel run` on their host, through files in its job's folder."""

import os
import time
from contextlib import suppress
from pathlib import Path

RESTART_STATUS = 75  # a survivor's, which is EX_TEMPFAIL
VARIABLE = "_ACCEL_NOTES"  # the folder
_DEADLINE, _HOST, _IS_HERE = "deadline", "host", "is-here"


def ask_for_time(seconds: float) -> None:
    """Keeps the launcher from killing this host's processes for so long from now."""
    _write(_DEADLINE, str(time.time() + seconds))


def name_host(address: str, *, is_here: bool) -> None:
    """Says where the survivors have met. Their launchers can meet there too."""
    _write(_HOST, address)
    if is_here:
        _write(_IS_HERE, "")


def is_time_wanted(folder: Path) -> bool:
    try:
        return time.time() < float((folder / _DEADLINE).read_bytes())
    except OSError:
        return False


def take_host(folder: Path) -> tuple[str, bool] | None:
    """Returns any address from `name_host`, and whether it is this launcher's. It clears all notes."""
    host = ((folder / _HOST).read_text("utf-8"), (folder / _IS_HERE).exists()) if (folder / _HOST).exists() else None
    for name in (_DEADLINE, _HOST, _IS_HERE):
        (folder / name).unlink(missing_ok=True)
    return host


def _write(name: str, text: str) -> None:
    if folder := os.environ.get(VARIABLE):
        with suppress(OSError):  # the launcher has gone
            (draft := Path(folder, f"{name}-{os.getpid()}")).write_text(text, "utf-8")
            draft.replace(Path(folder, name))
