"""A SLURM cluster of one node, on a test host, with its own key, settings and state in a temporary folder."""

import contextlib
import os
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.hosts import add_dead_end, host
from tests.support.jobs import run, wait_until

_SETTINGS = """
ClusterName=test
SlurmctldHost=node0
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
LaunchParameters=use_interactive_step
SlurmdParameters=config_overrides
NodeName=node0 CPUs=8
PartitionName=all Nodes=node0 Default=YES
"""


def need(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)}: .ci/run names the Debian packages")


@contextlib.contextmanager
def cluster():
    """Yields the prefix that runs a command on the node."""
    need("munged", "slurmctld", "slurmd", "srun")
    with contextlib.ExitStack() as stack:
        # Not pytest's folder, whose path can be too long for a socket.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="accel-slurm-")))
        folder.chmod(0o755)  # munged insists that all may reach its socket
        namespace, prefix = stack.enter_context(host(folder / "host", "node0", {"node0": "10.77.0.1"}))
        add_dead_end(namespace, "10.77.0.1/24")  # with only 127.0.0.1, SLURM's look-ups find nothing
        (folder / "slurm.conf").write_text(_SETTINGS.format(folder=folder))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # unused, but slurmd would look for a mount
        (folder / "spool").mkdir()
        (folder / "munge.key").touch(mode=0o600)
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))
        outer_job = [f"--unset={name}" for name in os.environ if name.startswith(("SLURM", "SBATCH_", "SALLOC_"))]
        prefix = [*prefix, "env", *outer_job, f"SLURM_CONF={folder}/slurm.conf"]

        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        munged = [*prefix, "munged", "--foreground", f"--socket={folder}/munge.socket", *files]
        daemons = [stack.enter_context(_daemon(munged, folder / "munged.log"))]

        def wait_for(condition):
            try:
                wait_until(lambda: any(daemon.poll() is not None for daemon in daemons) or condition(), seconds=60)
                assert all(daemon.poll() is None for daemon in daemons)
            except AssertionError:
                pytest.fail("SLURM did not start:\n" + "".join(log.read_text() for log in folder.glob("*.log")))

        wait_for((folder / "munge.socket").exists)
        for name in ("slurmctld", "slurmd"):
            daemons.append(stack.enter_context(_daemon([*prefix, name, "-D"], folder / f"{name}.log")))
        wait_for(lambda: run(*prefix, "sinfo", "--noheader", "--format=%T")[0].strip() == "idle")
        yield prefix


@contextlib.contextmanager
def _daemon(command, log):
    with log.open("w") as file, subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file) as daemon:
        try:
            yield daemon
        finally:
            daemon.kill()
