"""Jobs that the real SLURM, OpenMPI and MPICH start, each on a host that the test makes."""

import contextlib
import json
import os
import pty
import re
import select
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.end_to_end.resumable import TRAIN, paused_workers
from tests.support import slurm
from tests.support.hosts import host
from tests.support.jobs import ROOT, finish, run, script, started, wait_until
from tests.support.toys import gap

OPENMPI = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
MPICH = ["mpiexec.mpich"]

# One update of w = 0 on the loss w * (rank + 1), so w ends on minus the mean of 1, 2, ...
REPORT = """
    import json, os, pathlib, sys, time, torch, accel
    acc = accel.get_accelerator("cpu", timeout=90)
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    acc.set_up(model, torch.optim.SGD(model.parameters(), lr=1))
    acc.backward_step(model(torch.tensor([acc.rank + 1.0])))
    acc.optimizer_step()
    places = acc.gather([f"{acc.rank}/{acc.local_rank}"])
    if acc.is_main:
        pathlib.Path(sys.argv[1]).write_text(json.dumps([places, model.weight.item()]))
        deadline = time.monotonic() + 90
        while not all(map(os.path.exists, sys.argv[2:])) and time.monotonic() < deadline:  # for jobs that must overlap
            time.sleep(0.05)
"""
ALONE, TOGETHER = [["0/0"], -1], [["0/0", "1/1"], -1.5]

# In the mode "pause" the script does not ask for handle_signals itself. Each signal that it handles goes in a file.
BATCH_PREAMBLE = """
    import os, signal, sys
    sys.argv[1:] = [os.path.abspath("out"), "pause"]
    signal.set_wakeup_fd(os.open("signals", os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK))
"""


@pytest.fixture(scope="module")
def node():
    with slurm.cluster() as prefix:
        yield prefix


@pytest.fixture
def report(tmp_path):
    """The command that trains, and leaves its result in `tmp_path / "result"`."""
    return [sys.executable, script(tmp_path, REPORT), str(tmp_path / "result")]


def result(folder, name="result"):
    return json.loads((folder / name).read_text())


@pytest.mark.parametrize("mpirun", [OPENMPI, MPICH], ids=["OpenMPI", "MPICH"])
def test_two_mpi_jobs_at_once_need_no_address_or_port(tmp_path, report, mpirun):
    slurm.need(mpirun[0])
    python, train, first = report
    second = tmp_path / "second"
    wrapper = [python, "-c", "import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:]))"]
    with (
        host(tmp_path / "host", "host0", {"host0": "127.0.1.1"}) as (_, prefix),
        started(*prefix, *mpirun, "-n", 2, python, train, first, second) as plain,
        started(*prefix, *mpirun, "-n", 2, *wrapper, python, train, second, first) as wrapped,
    ):
        finish(plain), finish(wrapped)
    assert result(tmp_path) == result(tmp_path, "second") == TOGETHER


@pytest.mark.parametrize("mpi", ["none", "pmi2"])  # with pmi2, srun sets some of MPICH's variables too
def test_srun(node, tmp_path, report, mpi):
    run(*node, "srun", "-n", 2, f"--mpi={mpi}", *report)
    assert result(tmp_path) == TOGETHER


@pytest.mark.parametrize(
    ("launcher", "expected"),
    [([], ALONE), ([*OPENMPI, "-n", "2"], TOGETHER), ([*MPICH, "-n", "2"], TOGETHER)],
    ids=["python", "OpenMPI", "MPICH"],
)
def test_a_command_in_a_batch_script_of_three_tasks(node, tmp_path, report, launcher, expected):
    slurm.need(*launcher[:1])
    run(*node, "sbatch", "-n", 3, "--output=log", f"--wrap={shlex.join([*launcher, *report])}", cwd=tmp_path)
    wait_for_the_queue(node)
    assert (tmp_path / "result").exists(), (tmp_path / "log").read_text()
    assert result(tmp_path) == expected


@pytest.mark.parametrize(
    ("shell", "launcher", "expected"),
    [
        ("srun -n 2 --pty bash --norc", "", ALONE),
        ("srun -n 2 --pty bash --norc", "srun --overlap", TOGETHER),
        ("salloc -n 2", "", ALONE),
    ],
)
def test_a_command_typed_into_a_shell_of_two_tasks(node, tmp_path, report, shell, launcher, expected):
    keyboard, terminal = pty.openpty()
    streams = {"stdin": terminal, "stdout": terminal, "stderr": terminal}
    env = os.environ | {"HOME": str(tmp_path), "SHELL": "/bin/bash", "PROMPT_COMMAND": "echo is-ready"}
    screen = bytearray()

    def watch(condition):
        while select.select([keyboard], [], [], 0)[0]:
            screen.extend(os.read(keyboard, 4096))
        return condition()

    with contextlib.ExitStack() as stack:
        stack.callback(os.close, keyboard), stack.callback(os.close, terminal)
        process = stack.enter_context(subprocess.Popen([*node, "setsid", "--ctty", *shell.split()], env=env, **streams))
        stack.callback(process.kill)
        stack.callback(lambda: print(screen.decode(errors="replace")))
        wait_until(lambda: watch(lambda: b"is-ready" in screen))
        os.write(keyboard, f"{launcher} {shlex.join(report)}; exit\n".encode())
        wait_until(lambda: watch(lambda: process.poll() is not None))
    assert result(tmp_path) == expected


def test_the_docs_batch_script_saves_on_its_signal_and_resumes(node, tmp_path, unbroken):
    (batch,) = re.findall(
        r"^```sh\n(#!/bin/bash\n#SBATCH.*?)^```", (ROOT / "docs/backends.md").read_text(), re.S | re.M
    )
    (tmp_path / "job.sh").write_text(batch)
    script(tmp_path, BATCH_PREAMBLE + TRAIN)
    env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def submit():
        resources = ["--nodes=1", "--ntasks-per-node=2", "--cpus-per-task=1", "--gpus-per-node=0"]
        return run(*node, "sbatch", "--parsable", *resources, "job.sh", cwd=tmp_path, env=env)[0].strip()

    def log_of(job):
        wait_for_the_queue(node)
        log = (tmp_path / f"slurm-{job}.out").read_text()
        assert "JobState=COMPLETED" in run(*node, "scontrol", "show", "job", job)[0], log
        return log

    job = submit()
    paused_workers(tmp_path)
    # Two minutes are now left, so SLURM itself sends the signal, when it next looks at the time limits.
    run(*node, "scontrol", "update", f"JobId={job}", "TimeLimit=2")
    wait_until(lambda: (tmp_path / "signals").read_bytes().count(signal.SIGUSR1) == 2)
    (tmp_path / "go").touch()
    assert "Traceback" not in log_of(job)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["ckpt-000001-step-14"]
    assert not (tmp_path / "weights.pt").exists()
    for path in tmp_path.glob("*.ready"):
        path.unlink()
    log_of(submit())
    assert not list(tmp_path.glob("*.ready")), "it started afresh"
    assert gap(torch.load(tmp_path / "weights.pt"), unbroken) == 0


def wait_for_the_queue(node):
    wait_until(lambda: not run(*node, "squeue", "--noheader")[0].strip())
