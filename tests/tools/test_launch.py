"""`accel.launch`, and what `accel run` checks before it starts anything."""

import os
import signal
import threading

import pytest

import accel
from accel.tools.cli import main

pytestmark = pytest.mark.torch_version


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


def test_launch_takes_a_function_from_a_notebook_cell(monkeypatch):
    for name, value in {"PET_NNODES": "2", "PET_NODE_RANK": "1"}.items():  # as in a pod of Kubeflow's
        monkeypatch.setenv(name, value)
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
