"""`accel diff`: chooses the comparison, and prints what it finds."""

import errno
import json
import math
import os
from pathlib import Path

from accel.checkpoint import Place
from accel.checkpoint.storage import Storage, explaining_failure
from accel.checkpoint.store import resolve
from accel.config.messages import brief, shorten
from accel.errors import AccelError
from accel.tools.diff.checkpoints import compare_checkpoints
from accel.tools.diff.finding import Finding
from accel.tools.diff.runs import compare_records

_MAX_LINE = 600


def diff(first: str, second: str, as_json: bool, timeout: float) -> int:
    """Returns 0 if the two are the same run to rounding, and else 1."""
    try:
        finding = _compare(resolve(first, timeout), resolve(second, timeout))
    except AccelError as error:
        raise AccelError(printable(str(error))) from None
    is_same = finding.verdict in ("identical", "rounding")
    if as_json:
        fields = {key: None if value == math.inf else value for key, value in vars(finding).items()}
        print(json.dumps({"same": is_same, **fields}, indent=1))
    else:
        print("\n".join(map(printable, _lines(finding))))
    return 0 if is_same else 1


def _compare(first: tuple[Storage, Place], second: tuple[Storage, Place]) -> Finding:
    are_files = [_is_file(*first), _is_file(*second)]
    if are_files[0] != are_files[1]:
        (_, file), (_, folder) = (first, second) if are_files[0] else (second, first)
        raise AccelError(f"{folder} is a folder, and {file} a file. Give two records, or two checkpoints.")
    if not are_files[0]:
        return compare_checkpoints(first, second)
    return compare_records(_on_this_host(*first), _on_this_host(*second))


def _is_file(storage: Storage, path: Place) -> bool:
    try:
        if isinstance(path, Path):
            path.stat()  # which says why not
        elif not storage.exists(storage.locate(path)):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        return not path.is_dir() if isinstance(path, Path) else storage.is_file(path)
    except OSError as error:
        raise AccelError(f"Cannot read {path}: {error.strerror}. Give two records, or two checkpoints.") from None


def _on_this_host(storage: Storage, record: Place) -> Path:
    with explaining_failure("read", record):
        return storage.local_file(record)


def _lines(finding: Finding) -> list[str]:
    lines = [finding.summary]
    if finding.largest_weight_difference is not None:
        lines.append(f"largest weight difference: {finding.largest_weight_difference:.3g}")
    lines += [f"- {note}" for note in finding.notes]
    if finding.settings:
        lines.append("settings that differ (A, B):")
        lines += [f"  {shorten(key)}: {brief(a)}, {brief(b)}" for key, (a, b) in finding.settings.items()]
    return lines


def printable(line: str) -> str:
    """A name from a file may be of any length, and may hold a terminal's control codes."""
    return "".join(
        character if character.isprintable() else ascii(character)[1:-1] for character in shorten(line, _MAX_LINE)
    )
