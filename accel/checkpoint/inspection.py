"""`accel inspect`."""

from pathlib import Path

from accel.checkpoint import format, store
from accel.errors import AccelError


def inspect(path: Path) -> int:
    """Prints a row for each checkpoint, oldest first. Returns 1 if any is not whole."""
    entries = sorted(store.entries(path), key=lambda entry: entry.sequence)
    if not entries:
        raise AccelError(f"There is no checkpoint at {path}. Give one, or the directory that was passed to save().")
    rows = [("checkpoint", "step", "size", "state"), *(_row(entry.path) for entry in entries)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, step, size, state in rows:
        print(f"{name:{widths[0]}}  {step:>{widths[1]}}  {size:>{widths[2]}}  {state}")
    return int(any(state != "whole" for *_, state in rows[1:]))


def _row(folder: Path) -> tuple[str, str, str, str]:
    step, state = "?", "whole"
    try:
        step = str(format.read_manifest(folder)["step"])
        format.verify(folder)
    except format.DamagedError as damage:
        state = f"damaged: {damage}"
    except (AccelError, OSError) as error:
        state = f"unreadable: {error}"
    size = sum(file.stat().st_size for file in folder.glob("*") if file.is_file())
    return folder.resolve().name, step, f"{size / 1e6:.1f} MB" if size >= 1e5 else f"{size / 1e3:.1f} kB", state
