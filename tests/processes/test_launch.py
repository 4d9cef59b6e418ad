"""`accel run`, `accel.launch`, and the other ways to start a job."""

import contextlib
import json
import os
import signal
import sys
import threading

import pytest

import accel
from accel.cli import main
from accel.launcher.elastic import available_cores
from tests.support.jobs import ACCEL, finish, is_running, run, script, started, wait_until

REPORT = """
    import json, os, sys, torch, accel
    acc = accel.get_accelerator({"backend": "cpu", "seed": 1, "timeout": 90, "accumulation_steps": 2})
    ranks = acc.gather([acc.rank])
    if acc.is_main:
        print(json.dumps({
            "ranks": ranks, "argv": sys.argv[1:], "threads": torch.get_num_threads(),
            "host": os.environ.get("MASTER_ADDR"),
            "config": [acc.backend, acc.config.seed, acc.config.timeout, acc.config.accumulation_steps],
            "group": torch.distributed.is_initialized(), "name": __name__, "path": sys.path[0],
        }))
"""


def test_two_jobs_at_once_with_overrides_and_awkward_arguments(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    train = script(tmp_path, REPORT, "entraîne moi.py")
    (tmp_path / "run.yaml").write_text("seed: 2\ntimeout: 80\ndevice: cpu")
    awkward = ["--nproc", "9", "$(touch x) ${local_rank}", "--", ""]
    overrides = ["--config", tmp_path / "run.yaml", "--set", "backend=NativeDDP", "--set", "RNG_SEED=3"]
    with (
        started(*ACCEL, "run", "--nproc", 2, *overrides, train, *awkward) as first,
        started(*ACCEL, "run", "--nproc", 1, train) as second,
    ):
        (out, err), (lone, _) = finish(first), finish(second)
    assert json.loads(out.splitlines()[-1]) == {
        "ranks": [0, 1],
        "argv": awkward,
        "threads": max(1, available_cores() // 2),
        "host": "127.0.0.1",
        "config": ["ddp", 3, 80, 2],
        "group": True,
        "name": "__main__",
        "path": str(tmp_path),
    }
    assert err == "accel: backend ddp, 2 processes, device cpu, over gloo, precision fp32\n"
    assert json.loads(lone.splitlines()[-1])["group"]


def test_torchrun(tmp_path):
    command = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    out, _ = run(sys.executable, *command, script(tmp_path, REPORT))
    assert json.loads(out.splitlines()[-1])["ranks"] == [0, 1]


def test_slurms_variables(tmp_path):
    job = {"SLURM_JOB_ID": str(os.getpid()), "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    job["SLURM_STEP_NODELIST"] = "127.0.0.[1-2]"
    train = script(tmp_path, REPORT)
    with contextlib.ExitStack() as stack:
        tasks = [stack.enter_context(started(sys.executable, train, env=job | {"SLURM_PROCID": n})) for n in "01"]
        (out, _), _ = map(finish, tasks)
    assert json.loads(out.splitlines()[-1])["ranks"] == [0, 1]


def test_mp_spawn_with_ranks_given_to_set_up_and_no_port(tmp_path):
    train = """
        import torch, accel

        def work(rank):
            for _ in range(2):
                acc = accel.get_accelerator("ddp", device="cpu", timeout=90)
                model = torch.nn.Linear(1, 1, bias=False)
                torch.nn.init.constant_(model.weight, rank)
                acc.set_up(model, torch.optim.SGD(model.parameters(), lr=1), None, rank, 2, rank)
                acc.backward_step(model(torch.tensor([1.0 + 2 * rank])))
                acc.optimizer_step()
                assert (acc.rank, acc.world_size, model.weight.item()) == (rank, 2, -2)
                acc.close()

        if __name__ == "__main__":
            torch.multiprocessing.spawn(work, nprocs=2)
    """
    run(sys.executable, script(tmp_path, train))


def test_the_failing_processs_traceback_comes_first(tmp_path):
    train = """
        import accel
        with accel.get_accelerator("cpu", timeout=90) as acc:
            if acc.rank == 1:
                raise ValueError("the real cause")
            acc.barrier()
    """
    _, err = run(*ACCEL, "run", "--nproc", 2, script(tmp_path, train), status=1)
    assert err.splitlines()[1:3] == ["accel: rank 1 failed first:", "Traceback (most recent call last):"]
    assert err.splitlines()[-2:] == [
        "ValueError: the real cause",
        "accel: Rank 1 failed first; its traceback is above.",
    ]
    assert len(err.splitlines()) == 7


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_no_worker_outlives_the_launcher(tmp_path, number):
    train = """
        import os, pathlib, signal, subprocess, sys, time
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        child = subprocess.Popen(["sleep", "100"])
        for pid in (os.getpid(), child.pid):
            pathlib.Path(sys.argv[1], f"{pid}.pid").touch()
        time.sleep(100)
    """
    with started(*ACCEL, "run", "--nproc", 2, script(tmp_path, train), tmp_path) as launcher:
        wait_until(lambda: len(list(tmp_path.glob("*.pid"))) == 4)
        launcher.send_signal(number)
        wait_until(lambda: not any(is_running(path.stem) for path in tmp_path.glob("*.pid")), seconds=10)
        finish(launcher, -number if number == signal.SIGKILL else 128 + number)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "There is no script at missing.py"),
        (["--set", "bakend=ddp", __file__], "Unknown key 'bakend' in --set. Did you mean 'backend'?"),
        (["--set", "backend=dpp", __file__], "Did you mean 'ddp'?"),
        (["--set", "ddp", __file__], "--set takes KEY=VALUE"),
        (["--config", "missing.toml", __file__], "Cannot read the config file"),
        (["--nproc", "0", __file__], "nproc must be 1 or more"),
    ],
)
def test_mistakes_get_one_line_before_anything_starts(capsys, arguments, message):
    assert main(["run", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_launch_takes_a_function_from_a_notebook_cell():
    cell = {"__name__": "__main__"}  # as in a notebook, no file holds this code
    exec(
        "import accel, torch\n"
        "offset = 10\n"
        "class Box:\n"
        "    pass\n"
        "def work(gain):\n"
        "    acc = accel.get_accelerator('cpu', timeout=90)\n"
        "    assert type(acc.broadcast(Box())) is Box\n"
        "    return acc.reduce(torch.tensor(gain * acc.rank), 'sum') + offset + acc.rank\n",
        cell,
    )
    before = dict(os.environ), signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    assert accel.launch(cell["work"], 3, nproc=2) == [13, 14]
    assert (dict(os.environ), signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == before


def test_launch_reports_the_process_that_failed():
    def raises():
        return 1 / (1 - int(os.environ["RANK"]))

    def is_killed():
        if os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(accel.AccelError, match=r"(?s)Rank 1 failed first.*in raises.*ZeroDivisionError"):
        accel.launch(raises, nproc=2)
    with pytest.raises(accel.AccelError, match="Rank 1 was killed by SIGKILL"):
        accel.launch(is_killed, nproc=2)
    with pytest.raises(accel.AccelError, match="cannot send the function"):
        accel.launch(print, threading.Lock(), nproc=2)
