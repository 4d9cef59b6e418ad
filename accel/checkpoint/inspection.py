"""`accel inspect`."""

from contextlib import suppress

from accel.checkpoint import format, store
from accel.checkpoint.storage import Storage, explaining_failure
from accel.checkpoint.url import Place
from accel.errors import AccelError


def inspect(storage: Storage, path: Place) -> int:
    """Prints a row for each checkpoint, oldest first. Returns 1 if any is not whole."""
    with explaining_failure("read", path):
        entries = sorted(store.entries(storage, path), key=lambda entry: entry.sequence)
    if not entries:
        raise AccelError(f"There is no checkpoint at {path}. Give one, or the directory that was passed to save().")
    rows = [("checkpoint", "step", "size", "state"), *(_row(storage, entry.path) for entry in entries)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, step, size, state in rows:
        print(f"{name:{widths[0]}}  {step:>{widths[1]}}  {size:>{widths[2]}}  {state}")
    return int(any(state != "whole" for *_, state in rows[1:]))


def _row(storage: Storage, folder: Place) -> tuple[str, str, str, str]:
    step, state = "?", "whole"
    try:
        step = str(format.read_manifest(storage, folder)["step"])
        format.verify(storage, folder)
    except format.DamagedError as damage:
        state = f"damaged: {damage}"
    except (AccelError, OSError) as error:
        state = f"unreadable: {error}"
    size = 0
    with suppress(OSError):  # the state says that it is unreadable
        size = sum(storage.size(file) for file in storage.children(folder) if storage.is_file(file))
    return folder.resolve().name, step, f"{size / 1e6:.1f} MB" if size >= 1e5 else f"{size / 1e3:.1f} kB", state
