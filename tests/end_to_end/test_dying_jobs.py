"""Kills, signals and vanished hosts, on whole jobs. Each ends in a clear error or a correct run."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest
import torch

from tests.end_to_end.resumable import TRAIN, final_weights, paused_workers
from tests.support.jobs import ACCEL, finish, run, script, started
from tests.support.toys import gap


def test_sigkill_at_random_moments_of_saving(tmp_path):
    """KILLS=100 makes it the long run."""
    kills = """
        import os, random, select, signal, sys, time, torch, torch._dynamo, accel

        def save_for_ever(report):
            torch.set_num_threads(1)
            acc = accel.get_accelerator("cpu")
            model, _, _ = acc.set_up(torch.nn.Linear(500, 500))
            count = (acc.load(sys.argv[1]) or {"count": 0})["count"]
            assert not count or bool((model.weight == count).all())
            while True:
                os.write(report, count.to_bytes(8))  # first what was loaded, then each save that has returned
                count += 1
                torch.nn.init.constant_(model.weight, count)
                acc.save(sys.argv[1], keep=1, extra={"count": count})

        random.seed(0)
        returned = 0
        for _ in range(int(sys.argv[2]) + 1):
            reports, report = os.pipe()
            if not (child := os.fork()):
                save_for_ever(report)
            os.close(report)
            assert select.select([reports], [], [], 60)[0]
            time.sleep(random.uniform(0, 0.1))
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
            with open(reports, "rb") as file:
                counts = [int.from_bytes(word) for word in iter(lambda: file.read(8), b"")]
            assert counts[0] in (returned, returned + 1), (counts[0], returned)
            returned = counts[-1]
        print(returned)
    """
    out, err = run(sys.executable, script(tmp_path, kills), tmp_path / "out", os.environ.get("KILLS", 10))
    assert int(out) > 0
    assert "damaged" not in err
    assert len([path for path in (tmp_path / "out").iterdir() if path.name != ".accel-lock"]) <= 3


@pytest.mark.parametrize(
    ("target", "number"),
    [("one", signal.SIGTERM), ("launcher", signal.SIGUSR1), ("all", signal.SIGTERM)],
)
def test_a_signal_gives_a_whole_checkpoint_and_an_exact_resume(pools, tmp_path, unbroken, target, number):
    command = [*ACCEL, "run", "--nproc", 2, script(tmp_path, TRAIN), tmp_path / "out", "signal"]
    with started(*command) as launcher:
        workers = paused_workers(tmp_path)
        if target == "one":
            os.kill(workers[1], number)
        else:
            launcher.send_signal(number)
        for worker in workers * (target == "all"):
            os.killpg(worker, number)  # with its loader's workers
        with contextlib.suppress(subprocess.TimeoutExpired):
            launcher.wait(1)  # time for it to pass the signal on
        (tmp_path / "go").touch()
        _, err = finish(launcher, 0 if target == "one" else 128 + number)
    assert "Traceback" not in err
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["ckpt-000001-step-14"]
    assert gap(final_weights(pools, tmp_path), unbroken) == 0


@pytest.mark.torch_version
def test_max_restarts_after_a_killed_worker(tmp_path, unbroken):
    run(*ACCEL, "run", "--nproc", 2, "--max-restarts", 1, script(tmp_path, TRAIN), tmp_path / "out", "kill")
    assert gap(torch.load(tmp_path / "weights.pt"), unbroken) == 0


def test_a_dead_process_is_named_with_no_launcher_to_help(tmp_path):
    job = {"SLURM_JOB_ID": str(os.getpid()), "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "127.0.0.1"}
    command = [sys.executable, script(tmp_path, TRAIN), tmp_path / "out", "die"]
    with (
        started(*command, env=job | {"SLURM_PROCID": "0"}) as first,
        started(*command, env=job | {"SLURM_PROCID": "1"}),
    ):
        _, err = finish(first, 1)
    assert "backward_step() on rank 0 gave up" in err
    assert "rank 1 did not make this call. The connection closed" in err


def on_host(hosts, number, tmp_path, mode, *options):
    train = script(tmp_path, TRAIN, f"train-{number}.py")
    return started(*hosts[number], *ACCEL, "run", "--nproc", 1, *options, train, tmp_path / f"disk-{number}", mode)


def test_two_hosts_with_an_elastic_rendezvous(hosts, tmp_path, unbroken):
    def options(number):
        meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "10.77.0.1:29400", "--rdzv-id", "test"]
        return [
            "--nnodes",
            2,
            *meeting,
            "--rdzv-conf",
            f"is_host={1 - number}",
            "--local-addr",
            f"10.77.0.{number + 1}",
        ]

    with (
        on_host(hosts, 0, tmp_path, "unbroken", *options(0)) as first,
        on_host(hosts, 1, tmp_path, "unbroken", *options(1)) as second,
    ):
        finish(first), finish(second)
    assert gap(torch.load(tmp_path / "weights.pt"), unbroken) == 0


def test_a_host_that_vanishes(hosts, tmp_path):
    options = [
        "--nnodes",
        2,
        "--master-addr",
        "10.77.0.1",
        "--master-port",
        29500,
        "--set",
        "timeout=12",
        "--node-rank",
    ]
    with (
        on_host(hosts, 0, tmp_path, "pause", *options, 0) as first,
        on_host(hosts, 1, tmp_path, "pause", *options, 1) as second,
    ):
        paused_workers(tmp_path)
        run(*hosts[1], "ip", "link", "set", "cable", "down")
        (tmp_path / "go").touch()
        (_, with_store), (_, without_store) = finish(first, 1), finish(second, 1)
    assert "backward_step() on rank 0 gave up after 12." in with_store
    assert "rank 1 did not make this call" in with_store
    assert "which rank 0 or its launcher serves, does not answer" in without_store


def test_rank_0_may_run_the_model_as_the_script_ends(tmp_path):
    path = script(
        tmp_path,
        """
        import time, torch, accel
        def main():
            acc = accel.get_accelerator(device="cpu")
            model, _, _ = acc.set_up(torch.nn.Linear(2, 2))
            model.load_state_dict({"weight": torch.eye(2), "bias": torch.ones(2)})
            if acc.is_main:
                time.sleep(1)
                print(model(torch.tensor([1.0, 2.0])).tolist())
        main()
        """,
    )
    assert "[2.0, 3.0]" in run(*ACCEL, "run", "--nproc", 2, "--set", "backend=fsdp", path)[0]


def test_exit_waits_for_a_background_save_and_reports_its_failure(tmp_path):
    train = """
        import resource, sys, torch, accel
        acc = accel.get_accelerator("cpu")
        acc.save(sys.argv[1], blocking=False)
        acc.load(sys.argv[1])
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, 2**24))
        acc.save(sys.argv[1], blocking=False, extra={"large": torch.ones(2**23)})
    """
    _, err = run(sys.executable, script(tmp_path, train), tmp_path / "out", status=1)
    assert "blocking=False failed" in err
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["ckpt-000001-step-0"]
