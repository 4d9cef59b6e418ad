"""The files that metrics go to. Each is added to, until `rewind` has it forget what it has from some step on."""

import json
import math
from pathlib import Path

Row = dict[str, float]  # with its "step"


class JsonLines:
    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path, self._earlier = path, path.read_bytes().splitlines(keepends=True) if path.exists() else []
        self._known = set(self._earlier)
        self._file = open(path, "ab")  # noqa: SIM115 (until close)
        if self._earlier and not self._earlier[-1].endswith(b"\n"):  # a kill has cut it short
            self._file.write(b"\n")

    def rewind(self, step: int) -> None:
        """Moves an earlier run's rows from `step` on to NAME.replaced, and drops all written since it was opened."""
        lines, self._earlier, self._known = self._earlier, [], set()
        kept = next((number for number, line in enumerate(lines) if not _step_of(line) < step), len(lines))
        if lines[kept:]:  # they may be another run's, which must not be lost
            with open(self._path.with_name(f"{self._path.name}.replaced"), "ab") as aside:
                aside.write(b"".join(lines[kept:]).rstrip(b"\n") + b"\n")
        self._file.truncate(sum(map(len, lines[:kept])))

    def write(self, row: Row) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in row.items()}  # JSON has no NaN
        if (line := f"{json.dumps(finite)}\n".encode()) not in self._known:  # as when a finished run is started again
            self._file.write(line)
            self._file.flush()

    def close(self) -> None:
        self._file.close()


def _step_of(line: bytes) -> float:
    try:
        return float(json.loads(line)["step"]) if line.endswith(b"\n") else math.inf
    except (ValueError, KeyError, TypeError):
        return math.inf


class TensorBoard:
    def __init__(self, directory: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(directory))

    def rewind(self, step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        assert self._writer.file_writer is not None
        for _ in range(2):  # TensorBoard takes a folder's first for the start, and not for a restart
            self._writer.file_writer.add_event(Event(step=step, session_log=SessionLog(status=SessionLog.START)))

    def write(self, row: Row) -> None:
        for name, value in row.items():
            if name != "step":
                self._writer.add_scalar(name, value, row["step"])
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
