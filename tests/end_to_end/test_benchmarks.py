"""The speed benchmark runs, and its contenders end on the same weights. No time is judged here."""

import importlib.util
import json
import sys

import pytest

from tests.support.jobs import ROOT, run


@pytest.mark.xla
def test_every_backend_is_run_or_listed_as_not_run(tmp_path):
    command = [ROOT / "benchmarks" / "speed.py", "--workload", "tiny", "--rounds", 2, "--out", tmp_path / "speed.json"]
    has_xla = importlib.util.find_spec("torch_xla") is not None
    layout = ["--nproc", 1, "--backend", "xla"] if has_xla else ["--nproc", 2]
    run(sys.executable, *command, *layout, "--variant", "accumulate")
    rows = json.loads((tmp_path / "speed.json").read_text())["rows"]
    assert {row["backend"] for row in rows if "not_run" in row} - {"apex"} == (set() if has_xla else {"xla"})
    for row in (row for row in rows if "not_run" not in row):
        assert row["contenders"]["accel"]["weight_gap"] < 1e-3
        assert (row["contenders"]["accel"]["collectives"] > 0) == (row["processes"] > 1)
