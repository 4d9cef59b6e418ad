"""A script that trains one update on the simulated CUDA device, and writes down where it ran and listened.

`placed.py FOLDER` is one process of a job. `placed.py FOLDER JOBS` forks the processes of one job after another, so
that all share one import of torch. JOBS is JSON: for each job, the variables of each process that runs on this host.
"""

import json
import os
import sys
from pathlib import Path

import psutil
import torch

import accel
from tests.support import simulated_cuda
from tests.support.toys import feed, toy


def train():
    with accel.get_accelerator("ddp", timeout=60) as acc:
        model, _ = toy(acc)
        feed(acc, model, 2 * acc.rank + 1)
        assert model.w == -acc.world_size, "the mean of 1, 3, ..."
        shown = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7").split(",")
        sockets = psutil.Process().net_connections("tcp")
        return {
            "place": [acc.rank, acc.local_rank, int(shown[model.rows.device.index])],  # the GPU, as the host counts
            "listens": sorted({each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}),
            "nccl": os.environ.get("NCCL_SOCKET_IFNAME"),
        }


def report(file, variables):
    os.environ.update(variables)
    try:
        result = [train() for _ in range(int(os.environ.get("ACCELERATORS", 1)))][-1]
    except accel.AccelError as error:
        result = {"error": str(error)}
    Path(file).write_text(json.dumps(result))


def results(folder, job="job"):
    """What the processes of a job wrote, in rank order."""
    found = [json.loads(path.read_text()) for path in Path(folder).glob(f"{job}-*.json")]
    return sorted(found, key=lambda result: result.get("place", []))


if __name__ == "__main__":
    simulated_cuda.install()
    torch.set_num_threads(1)
    folder, *jobs = sys.argv[1:]
    if not jobs:
        report(f"{folder}/job-{os.getpid()}.json", {})
    for job, processes in json.loads(jobs[0]).items() if jobs else ():
        pids = []
        for variables in processes:
            if (pid := os.fork()) == 0:  # not multiprocessing, whose children accel takes for those of mp.spawn
                try:
                    report(f"{folder}/{job}-{os.getpid()}.json", variables)
                except BaseException:
                    sys.excepthook(*sys.exc_info())
                os._exit(0)
            pids.append(psutil.Process(pid))
        assert not psutil.wait_procs(pids, timeout=90)[1], f"{job} hangs"
