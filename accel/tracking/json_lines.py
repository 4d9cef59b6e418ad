"""Rows as lines of JSON. Images, the hyperparameters and what a restart takes out are in files beside them."""

import itertools
import json
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from accel.tracking.restarts import Entry, Restart, put_hyperparameters, write_whole
from accel.tracking.rows import Row, digest, hyperparameters_in, is_number, plain


class JsonLines:
    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path, self._file = path, open(path, "a+b")  # noqa: SIM115 (until close)
        self._hyperparameters = path.with_name(f"{path.name}.hyperparameters.json")
        if size := os.fstat(self._file.fileno()).st_size:
            self._file.seek(size - 1)
            if self._file.read(1) != b"\n":  # a kill, or a full disk, has cut it short
                self._append([Entry(math.inf, b"\n")])

    def restart(self, restart: Restart) -> None:
        """Moves what is written anew to NAME.replaced."""
        lines = self._path.read_bytes().splitlines(keepends=True) if self._path.is_file() else []
        found = [Entry(_step_of(line), line) for line in lines]
        wanted, replaced, is_own_run = restart.plan(found, self._as_line)
        if replaced and not is_own_run:
            put_hyperparameters(self._hyperparameters, restart.hyperparameters)
        if replaced:
            with open(self._path.with_name(f"{self._path.name}.replaced"), "ab") as aside:
                aside.writelines(entry.content for entry in replaced)
        same = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(found, wanted, strict=False)))
        if same < len(found):
            self._file.truncate(sum(map(len, lines[:same])))
        self._append(wanted[same:])

    def write(self, row: Row) -> None:
        if (hyperparameters := hyperparameters_in(row)) is None:
            self._append(self._as_line(row))
        else:
            put_hyperparameters(self._hyperparameters, hyperparameters)

    def close(self) -> None:
        self._file.close()

    def _append(self, entries: Iterable[Entry]) -> None:
        self._file.writelines(entry.content for entry in entries)
        self._file.flush()

    def _as_line(self, row: Row) -> list[Entry]:
        """First it stores the row's images, so that no line names a file that is not there."""
        values = {name: self._as_json(value) for name, value in plain(row).items()}
        return [Entry(row["step"], f"{json.dumps(values)}\n".encode())]

    def _as_json(self, value: Any) -> Any:
        if is_number(value):
            return value if math.isfinite(value) else None  # JSON has no NaN
        if isinstance(value, str) or value["type"] != "image":
            return value
        name = f"{self._path.name}.media/{digest(value)}.png"  # by content, so a resume overwrites none
        if not (path := self._path.parent / name).is_file():
            write_whole(path, value["png"])
        return {"type": "image", "width": value["width"], "height": value["height"], "path": name}


def _step_of(line: bytes) -> float:
    try:
        return float(json.loads(line).get("step", 0))
    except (ValueError, AttributeError, TypeError):
        return math.inf
