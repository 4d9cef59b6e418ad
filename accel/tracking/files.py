"""The files that metrics go to. Each opens at a step, and forgets what an earlier run wrote from that step on."""

import json
import math
import os
from pathlib import Path

Row = dict[str, float]  # with its "step"


class JsonLines:
    def __init__(self, path: Path, from_step: int) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
        kept = next((number for number, line in enumerate(lines) if not _step_of(line) < from_step), len(lines))
        if lines[kept:]:  # they may be another run's, which must not be lost
            with open(path.with_name(f"{path.name}.replaced"), "ab") as aside:
                aside.write(b"".join(lines[kept:]).rstrip(b"\n") + b"\n")
            os.truncate(path, sum(map(len, lines[:kept])))
        self._file = open(path, "a", encoding="utf-8")  # noqa: SIM115 (until close)

    def write(self, row: Row) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in row.items()}  # JSON has no NaN
        print(json.dumps(finite), file=self._file, flush=True)

    def close(self) -> None:
        self._file.close()


def _step_of(line: bytes) -> float:
    try:
        return float(json.loads(line)["step"]) if line.endswith(b"\n") else math.inf
    except (ValueError, KeyError, TypeError):
        return math.inf


class TensorBoard:
    def __init__(self, directory: Path, from_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(directory), purge_step=from_step)

    def write(self, row: Row) -> None:
        for name, value in row.items():
            if name != "step":
                self._writer.add_scalar(name, value, row["step"])
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
