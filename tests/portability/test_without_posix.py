"""accel on a Python that lacks what Windows' lacks. `make test-windows` runs the real one, but CI does not."""

import sys

import pytest

from tests.support.jobs import run, script

JOB = """
    import os, select, signal, socket, sys
    import filelock, psutil, torch, torch._dynamo  # on Linux, these need what follows

    for name in ("fcntl", "resource", "termios", "pty", "pwd", "grp"):
        sys.modules[name] = None
    for module, names in {
        os: "fork register_at_fork killpg getpgid setsid geteuid getuid sched_getaffinity sched_yield posix_fallocate "
        "pread pwrite fchmod statvfs sysconf O_DIRECTORY",
        signal: "SIGHUP SIGQUIT SIGUSR1 SIGUSR2 SIGKILL SIGPIPE SIGALRM pthread_sigmask siginterrupt alarm",
        socket: "AF_UNIX MSG_NOSIGNAL MSG_DONTWAIT SO_PEERCRED",
        select: "poll epoll",
    }.items():
        for name in names.split():
            vars(module).pop(name, None)

    import accel, accel.tools.cli

    for x in (1.0, 2.0):
        with accel.get_accelerator("cpu") as acc:
            model = torch.nn.Linear(1, 1, bias=False)
            torch.nn.init.zeros_(model.weight)
            acc.set_up(model, torch.optim.SGD(model.parameters(), lr=1, momentum=0.5))
            acc.load("run")
            acc.backward_step(model(torch.tensor([x])))
            acc.optimizer_step()
            assert not acc.should_stop
            acc.save("run", keep=1)
    print(model.weight.item(), *os.listdir("run"))
    sys.exit(accel.tools.cli.main(["inspect", "run"]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it takes things away from Linux")
def test_import_save_and_resume(tmp_path):
    out, _ = run(sys.executable, script(tmp_path, JOB), cwd=tmp_path)
    assert out.splitlines()[0] == "-3.5 ckpt-000002-step-2"  # -1, and then -(0.5 * 1 + 2)
