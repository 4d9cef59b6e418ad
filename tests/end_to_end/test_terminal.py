"""What the runner shows on a real terminal."""

import os
import pty
import subprocess
import sys
import termios

from tests.support.jobs import ROOT, SECONDS, script


def test_progress_is_a_bar_on_a_terminal(tmp_path):
    train = "from tests.runner.test_runner import *; toy_runner(accel.get_accelerator('cpu')).fit(ones(6), epochs=1)"
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, script(tmp_path, train)], stderr=terminal, env=env, check=True, timeout=SECONDS)
    last = os.read(screen, 65536).decode().strip().split("\r")[-1]
    os.close(screen), os.close(terminal)
    assert last.startswith("epoch 0 100%|")
    assert "| 6/6 [" in last
    assert "loss -5, lr 1" in last
