"""Real commands, each with a timeout."""

import contextlib
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
ACCEL = [sys.executable, "-m", "accel"]
SECONDS = 180


def script(folder, text, name="train.py"):
    (folder / name).write_text(textwrap.dedent(text), encoding="utf-8")
    return str(folder / name)


@contextlib.contextmanager
def started(*command, env=None, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*map(str, command)], env={**os.environ, **(env or {})}, **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(process, status=0, seconds=SECONDS):
    out, err = process.communicate(timeout=seconds)
    assert process.returncode == status, f"{out}\n{err}"
    return out, err


def run(*command, status=0, seconds=SECONDS, **options):
    with started(*command, **options) as process:
        return finish(process, status, seconds)


def wait_until(condition, seconds=SECONDS):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.02)


def is_running(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
