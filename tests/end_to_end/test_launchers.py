"""`accel run`, and the other commands that start a job."""

import contextlib
import json
import os
import signal
import sys

import pytest

from accel.tools.job import available_cores
from tests.support.jobs import ACCEL, finish, is_running, run, script, started, wait_until

REPORT = """
    import json, os, psutil, sys, torch, accel
    acc = accel.get_accelerator({"backend": "cpu", "seed": 1, "timeout": 90, "accumulation_steps": 2})
    ranks = acc.gather([acc.rank])
    if acc.is_main:
        print(json.dumps({
            "ranks": ranks, "argv": sys.argv[1:], "threads": torch.get_num_threads(),
            "host": os.environ.get("MASTER_ADDR"), "nccl": os.environ.get("NCCL_SOCKET_IFNAME"),
            "listens": sorted({
                each.laddr.ip for process in (psutil.Process(), psutil.Process().parent())
                for each in process.net_connections("tcp") if each.status == psutil.CONN_LISTEN
            }),
            "config": [acc.backend, acc.config.seed, acc.config.timeout, acc.config.accumulation_steps],
            "group": torch.distributed.is_initialized(), "name": __name__, "path": sys.path[0],
        }))
"""


@pytest.mark.torch_version
def test_two_jobs_at_once_with_overrides_and_awkward_arguments(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    train = script(tmp_path, REPORT, "entraîne moi.py")
    (tmp_path / "run.yaml").write_text("seed: 2\ntimeout: 80\ndevice: cpu")
    awkward = ["--nproc", "9", "$(touch x) ${local_rank}", "--", ""]
    overrides = ["--config", tmp_path / "run.yaml", "--set", "backend=NativeDDP", "--set", "RNG_SEED=3"]
    with (
        started(*ACCEL, "run", "--nproc", 2, *overrides, train, *awkward) as first,
        started(*ACCEL, "run", "--nproc", 1, "--rdzv-backend=c10d", "--rdzv-endpoint=localhost:0", train) as second,
    ):
        (out, err), (lone, _) = finish(first), finish(second)
    assert json.loads(out.splitlines()[-1]) == {
        "ranks": [0, 1],
        "argv": awkward,
        "threads": max(1, available_cores() // 2),
        "host": "127.0.0.1",
        "nccl": os.environ["GLOO_SOCKET_IFNAME"],
        "listens": ["127.0.0.1"],
        "config": ["ddp", 3, 80, 2],
        "group": True,
        "name": "__main__",
        "path": str(tmp_path),
    }
    assert err == "accel: backend ddp, 2 processes, device cpu, over gloo, precision fp32\n"
    assert [json.loads(lone.splitlines()[-1])[key] for key in ("group", "listens")] == [True, ["127.0.0.1"]]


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


def test_exit_handlers_know_which_ways_out_are_failures(tmp_path):
    train = """
        import atexit, os, pathlib, signal, sys, time
        from accel.errors import is_failing

        def note():
            pathlib.Path(f"{os.environ['RANK']}-{is_failing()}.left").touch()

        atexit.register(note)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # which the launcher sends after the first failure
        pathlib.Path(f"{os.environ['RANK']}.ready").touch()
        deadline = time.monotonic() + 90
        while len(list(pathlib.Path().glob("*.ready"))) < 4 and time.monotonic() < deadline:
            time.sleep(0.02)
        raise [SystemExit(0), SystemExit(3), KeyboardInterrupt(), MemoryError()][int(os.environ["RANK"])]
    """
    run(*ACCEL, "run", "--nproc", 4, script(tmp_path, train), status=1, cwd=tmp_path)
    assert sorted(path.stem for path in tmp_path.glob("*.left")) == ["0-False", "1-True", "2-True", "3-True"]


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
