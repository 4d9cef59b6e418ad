"""The agent that Windows has in place of torch's. It needs nothing of Windows, so these run anywhere."""

import json
import signal
import threading

import pytest

from accel.tools.cli import main
from accel.tools.job import elastic, plain
from tests.support.jobs import is_running, script, wait_until


@pytest.fixture(autouse=True)
def _plain_agent(monkeypatch, tmp_path):
    monkeypatch.setattr(elastic, "run", plain.run)
    monkeypatch.setattr(plain, "_AFTER_FAILURE_SECONDS", 0.1)
    monkeypatch.chdir(tmp_path)


def test_each_process_gets_its_place_and_a_failure_starts_all_again(tmp_path):
    train = """
        import json, os, pathlib, sys
        names = "RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "TORCHELASTIC_RESTART_COUNT"
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            sys.exit(int(os.environ["RANK"]))
        pathlib.Path(os.environ["RANK"]).write_text(json.dumps([*map(os.environ.get, names), *sys.argv[1:]]))
    """
    assert main(["run", "--nproc", "2", "--max-restarts", "1", script(tmp_path, train), 'a "b" c\\']) == 0
    for rank in "01":
        assert json.loads((tmp_path / rank).read_text()) == [rank, rank, "2", "127.0.0.1", "1", 'a "b" c\\']


STUCK = """
    import os, pathlib, subprocess, sys, time
    if os.environ["RANK"] == "0":
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"])
        for pid in (os.getpid(), child.pid):
            pathlib.Path(f"{pid}.pid").touch()
        time.sleep(100)
    deadline = time.monotonic() + 90
    while len(list(pathlib.Path().glob("*.pid"))) < 2 and time.monotonic() < deadline:
        time.sleep(0.02)
    raise ValueError("the real cause")
"""


def wait_until_gone(folder):
    pids = [path.stem for path in folder.glob("*.pid")]
    assert len(pids) == 2
    wait_until(lambda: not any(map(is_running, pids)), seconds=30)


def test_a_failure_is_named_and_ends_the_others_and_their_children(tmp_path, capfd):
    assert main(["run", "--nproc", "2", script(tmp_path, STUCK)]) == 1
    assert capfd.readouterr().err.splitlines()[-2:] == [
        "ValueError: the real cause",
        "accel: Rank 1 failed first; its traceback is above.",
    ]
    wait_until_gone(tmp_path)


def test_ctrl_c_leaves_no_process(tmp_path, monkeypatch):
    def interrupt():
        wait_until(lambda: len(list(tmp_path.glob("*.pid"))) == 2)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(plain, "GRACE_SECONDS", 0.5)
    threading.Thread(target=interrupt, daemon=True).start()
    assert main(["run", "--nproc", "1", script(tmp_path, STUCK)]) == 128 + signal.SIGINT
    wait_until_gone(tmp_path)
