"""SIGKILL at random moments, and lost hosts, under `accel run`. `make test-kills` makes it 100 kills."""

import os
import random
import statistics
import subprocess
import sys
import time

import pytest
import torch

from tests.end_to_end.killed import TRAIN, after_the_kill, kill, read_diary, training_processes
from tests.recovery.jobs import assert_same_bits
from tests.support.jobs import ACCEL, finish, run, script, started

KILLS, KILLS_IN_A_RUN, EPOCHS = int(os.environ.get("KILLS", 3)), 5, 16


@pytest.fixture(scope="module")
def wanted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    run(sys.executable, script(folder, TRAIN), folder, EPOCHS)
    return torch.load(folder / "weights.pt")


def test_kills_at_random_moments(tmp_path, wanted):
    draw, results = random.Random(0), []
    while count := min(KILLS_IN_A_RUN, KILLS - len(results)):
        (folder := tmp_path / str(len(results))).mkdir()
        options = ["--nproc", draw.choice([2, 3]), "--set", f"backend={draw.choice(['cpu', 'ddp'])}"]
        with started(*ACCEL, "run", *options, "--max-restarts", count, script(folder, TRAIN), folder, EPOCHS) as job:
            killed_at = 0
            for _ in range(count):
                pids = training_processes(folder, killed_at)
                time.sleep(draw.uniform(0, 0.3))  # several updates, and often a save
                killed_at = kill(pids[draw.randrange(len(pids))])
                results.append(after_the_kill(folder, killed_at, pids.values()))
            assert "Traceback" not in finish(job)[1]
        assert_same_bits(torch.load(folder / "weights.pt"), wanted)
    to_save, to_update, repeated = zip(*results, strict=True)
    for name, seconds in (("the save", to_save), ("the next update", to_update)):
        print(f"From the kill to {name}: median {statistics.median(seconds):.2f} s, longest {max(seconds):.2f} s")
    print(f"{KILLS} kills, after {sum(repeated)} of which an update ran again that only the dead process had finished")
    assert set(repeated) <= {0, 1}
    survivors = [entry for folder in tmp_path.iterdir() for entry in read_diary(folder) if entry["event"] == "rescue"]
    assert len(survivors) >= KILLS


@pytest.mark.parametrize(
    ("lost", "how"),
    [
        (0, "killed"),
        pytest.param(1, "killed", marks=pytest.mark.kills),
        (1, "silent"),
        pytest.param(0, "silent", marks=pytest.mark.kills),
    ],
)
def test_a_lost_host(hosts, tmp_path, wanted, lost, how):
    """Host 0 has rank 0, the job's store and the rendezvous."""

    def on_host(number):
        conf = f"is_host={1 - number},last_call_timeout=10,keep_alive_interval=2,read_timeout=15"
        meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "10.77.0.1:29400", "--rdzv-conf", conf]
        options = ["--nnodes", "1:2", "--nproc", 1, "--max-restarts", 1, "--local-addr", f"10.77.0.{number + 1}"]
        train = script(tmp_path, TRAIN, f"train-{number}.py"), tmp_path, EPOCHS
        return started(*hosts[number], *ACCEL, "run", *meeting, *options, "--set", "timeout=20", *train)

    with on_host(0) as first, on_host(1) as second:
        pids, jobs = training_processes(tmp_path, 0), (first, second)
        assert len(pids) == 2
        if how == "silent":
            run(*hosts[lost], "ip", "link", "set", "cable", "down")
        processes = subprocess.check_output(["ip", "netns", "pids", hosts[lost][3]], timeout=30).split()
        killed_at = min(kill(int(pid)) for pid in processes)
        to_save, to_update, repeated = after_the_kill(tmp_path, killed_at, pids.values())
        finish(jobs[1 - lost])
    print(f"Host {lost} {how}: {to_save:.1f} s to the save, and {to_update:.1f} s to the next update")
    assert repeated in (0, 1)
    assert read_diary(tmp_path)[-1]["of"] == 1
    assert_same_bits(torch.load(tmp_path / "weights.pt"), wanted)
