"""`accel diff`: chooses the comparison, and prints what it finds."""

import json
import math
from pathlib import Path

from accel.config.excerpts import brief, shorten
from accel.diff.checkpoints import compare_checkpoints
from accel.diff.finding import Finding
from accel.diff.records import compare_records
from accel.errors import AccelError

_MAX_LINE = 600


def diff(first: Path, second: Path, as_json: bool) -> int:
    """Returns 0 if the two are the same run to rounding, and else 1."""
    try:
        finding = _compare(first, second)
    except AccelError as error:
        raise AccelError(_printable(str(error))) from None
    is_same = finding.verdict in ("identical", "rounding")
    if as_json:
        fields = {key: None if each == math.inf else each for key, each in vars(finding).items()}
        print(json.dumps({"same": is_same, **fields}, indent=1))
    else:
        print("\n".join(map(_printable, _lines(finding))))
    return 0 if is_same else 1


def _compare(first: Path, second: Path) -> Finding:
    try:
        for path in (first, second):
            path.stat()
    except OSError as error:
        raise AccelError(f"Cannot read {path}: {error.strerror}. Give two records, or two checkpoints.") from None
    if first.is_dir() != second.is_dir():
        folder, file = (first, second) if first.is_dir() else (second, first)
        raise AccelError(f"{folder} is a folder, and {file} a file. Give two records, or two checkpoints.")
    return compare_checkpoints(first, second) if first.is_dir() else compare_records(first, second)


def _lines(finding: Finding) -> list[str]:
    lines = [finding.summary]
    if finding.largest_weight_difference is not None:
        lines.append(f"largest weight difference: {finding.largest_weight_difference:.3g}")
    lines += [f"- {note}" for note in finding.notes]
    if finding.settings:
        lines.append("settings that differ (A, B):")
        lines += [f"  {shorten(key)}: {brief(a)}, {brief(b)}" for key, (a, b) in finding.settings.items()]
    return lines


def _printable(line: str) -> str:
    """A name from a file may be of any length, and may hold a terminal's control codes."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in shorten(line, _MAX_LINE))
