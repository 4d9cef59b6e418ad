"""The speed benchmark runs, and its contenders end on the same weights. No time is judged here."""

import importlib.util
import json
import re
import sys

import pytest

from accel.tools.scenarios import SCENARIOS
from tests.support.jobs import ROOT, run, started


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


def test_the_scale_benchmark_counts_and_models():
    out, _ = run(sys.executable, ROOT / "benchmarks" / "scale.py", "--quick")
    assert re.search(r"\nddp, update, messages, all +3\n", out)
    assert re.search(r"\n 16,384: .* 28 swaps", out)


def test_the_gpu_report_in_rehearsal(tmp_path):
    command = [sys.executable, ROOT / "benchmarks" / "gpu_report.py", "--rehearse", "--out", tmp_path]
    with started(*command) as process:
        out, _ = process.communicate(timeout=590)
    report = (tmp_path / "report.md").read_text()
    assert (process.returncode, report in out) == (0, True), report
    assert report.startswith("# accel on the CPU, as a rehearsal")
    count = sum(not scenario.name.startswith("a mesh") for scenario in SCENARIOS)
    assert f"| `ddp` | 2 processes, device cpu, over gloo | {count} of {count} |" in report
    assert re.search(r"\n(1 passed, 0 failed, 0|0 passed, 0 failed, 1) skipped", report)
    assert re.search(r"\| `ddp` \| fp32 \| tiny \| [\d.]+ \| [\d.]+ \(", report)


def test_the_gpu_report_says_what_is_missing(tmp_path):
    command = [ROOT / "benchmarks" / "gpu_report.py", "--out", tmp_path]
    assert "lacks torch cloudpickle" in run(sys.executable, "-S", *command, status=2)[1]
    assert "sees no GPU" in run(sys.executable, *command, env={"CUDA_VISIBLE_DEVICES": ""}, status=2)[1]


def test_the_command_runs_from_a_tree_that_is_not_installed():
    hide = "import importlib.metadata as m; m.Distribution.discover = lambda **_: iter([])"
    out, _ = run(sys.executable, "-c", f"{hide}; from accel.tools.cli import main; main(['config'])")
    assert out.startswith("accelerator:")


@pytest.mark.parametrize(
    "command",
    [
        ["mesh.py", "--layout", "tensor-sharded", "--width", 48, "--rounds", 2],
        ["joint.py", "--workload", "tiny", "--rounds", 2],
    ],
    ids=lambda command: command[0],
)
def test_other_benchmarks_give_a_ratio(command):
    out, _ = run(sys.executable, ROOT / "benchmarks" / command[0], *command[1:])
    assert re.search(r"\d\.\d\d \(.+ to .+\)", out)
