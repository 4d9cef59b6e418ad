"""Scripts that start again into the same trackers lose nothing."""

import subprocess
import sys

import pytest

import accel
from tests.support.toys import feed, toy
from tests.tracking.test_trackers import (
    READERS,
    _local_clients,  # noqa: F401 (a fixture)
    read_jsonl,
    read_tensorboard,
    read_wandb,
    trackers,
)

FILES = ("jsonl", "tensorboard")


def run(folder, steps, value, names=FILES, before=None, saves_at=None, loads=False):
    """Logs after each update, at these steps."""
    with accel.get_accelerator("cpu", trackers=trackers(folder, *names)) as acc:
        model, _ = toy(acc)
        if before:
            acc.log(before)
        if loads:
            acc.load(folder / "run")
        for step in steps:
            feed(acc, model, 1)
            acc.log({"loss": value}, step)
            if step == saves_at:
                acc.save(folder / "run")


def curve(steps, value):
    return [(step, "loss", value) for step in steps]


@pytest.mark.parametrize("before", [None, {"size": 9}])
def test_a_script_that_resumes_from_its_own_files_keeps_its_earlier_steps(tmp_path, before):
    run(tmp_path, range(1, 7), 1, before=before)
    run(tmp_path, range(5, 9), 2, before=before)
    expected = curve(range(1, 5), 1) + curve(range(5, 9), 2)
    assert read_jsonl(tmp_path) == ([(0, "size", 9)] if before else []) + expected
    assert [value for value in read_tensorboard(tmp_path) if value[1] == "loss"] == expected
    assert read_jsonl(tmp_path, "*.replaced") == read_tensorboard(tmp_path, "board/replaced-1") == curve([5, 6], 1)


@pytest.mark.parametrize("steps", [[1, 2], [0, 1], [512, 1024]])
def test_a_rerun_leaves_each_earlier_run_to_be_seen(tmp_path, steps):
    for value in (1, 2, 3):
        run(tmp_path, steps, value)
    assert read_jsonl(tmp_path) == read_tensorboard(tmp_path) == curve(steps, 3)
    assert read_jsonl(tmp_path, "*.replaced") == curve(steps, 1) + curve(steps, 2)
    assert [read_tensorboard(tmp_path, f"board/replaced-{n}") for n in (1, 2)] == [curve(steps, 1), curve(steps, 2)]


def test_what_the_script_writes_to_the_same_board_stays(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    run(tmp_path, [1], 1)
    with SummaryWriter(tmp_path / "board") as writer:
        writer.add_scalar("own", 7, 0)
    run(tmp_path, [1], 2)
    assert set(read_tensorboard(tmp_path)) == {(0, "own", 7), (1, "loss", 2)}


@pytest.mark.parametrize("loads", [False, True])
@pytest.mark.parametrize("scripts", [[[0.5, 0.75, 0.5]], [[0.5], [0.75], [0.5]], [[0.5, 0.75], [0.5]]])
def test_each_call_gives_a_row(tmp_path, scripts, loads):
    for values in scripts:
        with accel.get_accelerator("cpu", trackers=trackers(tmp_path, *FILES)) as acc:
            if loads:
                acc.load(tmp_path / "run")
            for value in values:
                acc.log({"a": value}, 3)
            acc.save(tmp_path / f"run{'' if loads else len(read_jsonl(tmp_path))}")
    assert read_jsonl(tmp_path) == read_tensorboard(tmp_path) == [(3, "a", 0.5), (3, "a", 0.75), (3, "a", 0.5)]


@pytest.mark.parametrize("name", ["jsonl", "wandb", "mlflow"])
def test_a_log_before_the_load_goes_to_the_same_run_and_other_values_are_not_passed_over(tmp_path, name):
    run(tmp_path, [1, 2], 1, [name], before={"size": 9}, saves_at=1, loads=True)
    run(tmp_path, [2, 3], 2, [name], before={"size": 9, "host": 2}, loads=True)
    expected = {(0, "size", 9), (0, "host", 2), *curve([1] if name == "jsonl" else [1, 2], 1), *curve([2, 3], 2)}
    found = READERS[name](tmp_path)  # which also wants one run
    assert (set(found), len(found)) == (expected, len(expected) + (name == "jsonl"))  # whose rows stay whole


@pytest.mark.parametrize("last", ["loss", "val"])
def test_steps_in_two_units_resume_with_no_gap_or_repeat(tmp_path, last):
    def train(folder, until):
        with accel.get_accelerator("cpu", trackers=trackers(folder, *FILES)) as acc:
            model, _ = toy(acc)
            for update in range(1 if acc.load(folder / "run") is None else 5, until):
                acc.log({"loss": feed(acc, model, 1)[0].loss})
                if (update, last) == (4, "loss"):
                    acc.save(folder / "run")
                if update % 2 == (last == "loss"):
                    acc.log({"val": update}, step=update // 2)
                if (update, last) == (4, "val"):
                    acc.save(folder / "run")
        return read_jsonl(folder), sorted(read_tensorboard(folder))

    train(tmp_path / "broken", 8)
    rows, board = train(tmp_path / "broken", 9)
    assert rows == train(tmp_path / "whole", 9)[0]
    assert (board, len(rows)) == (sorted(rows), 12)


@pytest.mark.slow
def test_a_script_that_logs_once_and_just_ends(tmp_path):
    given = trackers(tmp_path, "wandb")
    script = f"import accel; acc = accel.get_accelerator('cpu', trackers={given}); acc.log({{'score': 1}})"
    done = subprocess.run([sys.executable, "-c", script], timeout=120, capture_output=True, text=True)
    assert (done.returncode, done.stderr.splitlines()[1:], read_wandb(tmp_path)) == (0, [], [(0, "score", 1)])
