"""gloo finds its way between two hosts that take their own names for loopback, as Debian's do."""

import json
import sys

import pytest

from tests.support.hosts import connect
from tests.support.jobs import ACCEL, finish, script, started

# Each job runs in a fork of its own, so that all share one import of torch.
JOBS = """
    import json, multiprocessing, os, sys, warnings, torch.distributed as dist, accel

    def job(variables):
        os.environ.update(variables)
        if method := os.environ.get("OWN_GROUP"):
            os.environ["GLOO_SOCKET_IFNAME"] = "cable"  # this group stands in for one on NCCL, which finds its own way
            dist.init_process_group("gloo", method, rank=int(os.environ["RANK"]), world_size=2)
            del os.environ["GLOO_SOCKET_IFNAME"]
        with warnings.catch_warnings(record=True) as caught:
            acc = accel.get_accelerator("ddp", device="cpu", timeout=60)
        with acc:
            assert acc.reduce(acc.rank + 1, "sum") == 3
            acc.barrier()
        warned = [str(each.message) for each in caught if "IFNAME" in str(each.message)]
        print(json.dumps([os.environ["GLOO_SOCKET_IFNAME"], warned]), file=sys.stderr, flush=True)

    for port, variables in enumerate(json.loads(sys.argv[1]), 29500):
        os.environ["MASTER_PORT"] = str(port)
        process = multiprocessing.get_context("fork").Process(target=job, args=(variables,))
        process.start()
        process.join(90)
        assert process.exitcode == 0, variables
"""


def run_jobs(hosts, folder, jobs):
    """For each host, each job's interface and warnings."""
    command = [sys.executable, script(folder, JOBS), json.dumps([{"MASTER_ADDR": "host0"} | job for job in jobs])]
    with (
        started(*hosts[0], *command, env={"RANK": "0", "WORLD_SIZE": "2"}) as first,
        started(*hosts[1], *command, env={"RANK": "1", "WORLD_SIZE": "2"}) as second,
    ):
        errors = [finish(process)[1] for process in (first, second)]
    return [[json.loads(line) for line in err.splitlines() if line.startswith('["')] for err in errors]


@pytest.mark.torch_version
def test_each_way_of_choosing_an_interface(hosts, tmp_path):
    connect(hosts, "cable2", "10.78.0.{}/24")
    connect(hosts, "ib0", "10.79.0.{}/24")
    connect(hosts, "six", "fd77::{}/64")
    jobs = [
        ({}, "cable"),
        ({"MASTER_ADDR": "10.78.0.1"}, "cable2"),
        ({"MASTER_ADDR": "fd77::1"}, "six"),
        ({"OWN_GROUP": "env://"}, "cable"),
        ({"OWN_GROUP": "tcp://10.78.0.1:29400"}, "cable2"),
        ({"OWN_GROUP": f"file://{tmp_path}/store"}, "ib0"),  # no master to go by, so NCCL's own first choice
        ({"OWN_GROUP": "env://", "NCCL_SOCKET_IFNAME": "=cable2"}, "cable2"),
        ({"NCCL_SOCKET_IFNAME": "ib"}, "ib0"),
        ({"NCCL_SOCKET_IFNAME": "eth,cable2"}, "cable2"),
        ({"NCCL_SOCKET_IFNAME": "^lo"}, "cable"),  # of several, the one that reaches the master
        ({"NCCL_SOCKET_IFNAME": "^docker,cable"}, "ib0"),
        ({"NCCL_SOCKET_IFNAME": "^=docker0,cable"}, "cable2"),
        ({"NCCL_SOCKET_IFNAME": "ib", "GLOO_SOCKET_IFNAME": "cable2"}, "cable2"),
    ]
    found = run_jobs(hosts, tmp_path, [*(job for job, _ in jobs), {"NCCL_SOCKET_IFNAME": "=cab"}])
    for *usual, (fallback, (warning,)) in found:
        assert usual == [[interface, []] for _, interface in jobs]
        assert fallback == "cable"
        assert warning.startswith("NCCL_SOCKET_IFNAME==cab matches none of the interfaces")
        assert "(docker0, cable, cable2, ib0, six)" in warning


def test_the_docs_command_with_the_masters_name(hosts, tmp_path):
    train = script(tmp_path, "import accel; print(accel.get_accelerator('cpu', timeout=60).gather(['here']))")
    command = [*ACCEL, "run", "--nnodes", 2, "--master-addr", "host0", "--master-port", 29500, "--node-rank"]
    with started(*hosts[0], *command, 0, train) as first, started(*hosts[1], *command, 1, train) as second:
        assert all("['here', 'here']" in finish(process)[0] for process in (first, second))
