"""Under each launcher's variables, every process takes a simulated GPU of its own, and the job stays on loopback."""

import json
import os
import socket
import sys

import pytest

from accel.backends.placement import Claim, assign
from tests.support import placed, simulated_cuda
from tests.support.jobs import ROOT, run

needs_simulation = pytest.mark.skipif(bool(simulated_cuda.why_unavailable()), reason="needs the simulated device")
# {r} is the rank, and {o} the other process's.
BY_HAND = "RANK={r} WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT={port}"
OPENMPI = "OMPI_COMM_WORLD_RANK={r} OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_RANK={r} OMPI_COMM_WORLD_LOCAL_SIZE=2"
OPENMPI += " PMIX_NAMESPACE={port}"
SRUN = "SLURM_PROCID={r} SLURM_LOCALID={r} SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=2 SLURM_STEP_ID={port}"
PALS = "PALS_RANKID={r} PALS_LOCAL_RANKID={r} PALS_LOCAL_SIZE=2 PALS_APID={port}"
RUN = {  # the variables, and each rank's GPU
    "no_local_rank": (f"{BY_HAND} ACCELERATORS=2", [0, 1]),
    "pods_of_one_host": (f"{BY_HAND} CUDA_VISIBLE_DEVICES={{o}}", [1, 0]),
    "one_local_rank_for_all": (f"{BY_HAND} LOCAL_RANK=0", [0, 1]),
    "mpirun": (f"{OPENMPI} CUDA_VISIBLE_DEVICES={{r}} ACCELERATORS=2", [0, 1]),
    "mpirun_with_the_own_first": (f"{OPENMPI} CUDA_VISIBLE_DEVICES={{r}},{{o}}", [0, 1]),
    "srun_with_rank": (f"{SRUN} RANK={{r}} WORLD_SIZE=2 CUDA_VISIBLE_DEVICES={{o}}", [1, 0]),
    "srun_with_the_batch_scripts_rank": (f"{SRUN} RANK=0 LOCAL_RANK=0 WORLD_SIZE=2", [0, 1]),
    "pals": (f"{PALS} PMI_RANK={{r}} PMI_SIZE=2 CUDA_VISIBLE_DEVICES={{o}}", [1, 0]),
    "pals_with_pmix": (f"{PALS} WORLD_SIZE=2", [0, 1]),
    "named": (f"{BY_HAND} ACCEL_DEVICE=cuda:{{o}}", [1, 0]),
    "own_choice_for_nccl": (f"{BY_HAND} NCCL_SOCKET_IFNAME=ib", [0, 1]),
}
STOPPED = {
    "one_gpu": (f"{OPENMPI} CUDA_VISIBLE_DEVICES=3", "Ranks 0 and 1 would share one device, cuda:0. Rank 1 sees 1"),
    "one_gpu_under_srun": (f"{SRUN} CUDA_VISIBLE_DEVICES=0", "Ranks 0 and 1 would share one device"),
    "one_name": (f"{BY_HAND} ACCEL_DEVICE=cuda:2", "Leave the index out of device: cuda:2"),
    "pals_with_no_size": (PALS, "Set WORLD_SIZE to mpiexec's -n"),
}


@needs_simulation
def test_each_launchers_variables(tmp_path):
    jobs = {}
    for job, (variables, _) in (RUN | STOPPED).items():
        with socket.create_server(("127.0.0.1", 0)) as free:
            lines = [variables.format(r=r, o=1 - r, port=free.getsockname()[1]) for r in (0, 1)]
        jobs[job] = [dict(pair.split("=") for pair in line.split()) for line in lines]
    simulated_cuda.build()
    unset = {"GLOO_SOCKET_IFNAME": "", "NCCL_SOCKET_IFNAME": "", "NCCL_CONF_FILE": os.devnull}
    _, err = run(sys.executable, "-m", placed.__name__, tmp_path, json.dumps(jobs), cwd=ROOT, env=unset)

    for job, (_, gpus) in RUN.items():
        local_ranks = [0, 0] if job == "one_local_rank_for_all" else [0, 1]
        nccl = "ib" if job == "own_choice_for_nccl" else "lo"
        expected = [{"place": [r, local_ranks[r], gpus[r]], "listens": ["127.0.0.1"], "nccl": nccl} for r in (0, 1)]
        assert placed.results(tmp_path, job) == expected, f"{job}\n{err}"
    for job, (_, message) in STOPPED.items():
        assert [message in result["error"] for result in placed.results(tmp_path, job)] == [True, True], job


@pytest.mark.parametrize(
    ("claims", "expected"),
    [
        ([("ab", 0), ("ab", 1), ("cd", 0), ("cd", 1)], [0, 1, 0, 1]),  # two hosts, or two sockets of one
        ([("ab", 0), ("a", 0)], [1, 0]),
        ([("abc", 0), ("abc", 0), ("abc", 0)], [0, 1, 2]),  # containers that all see the host's devices
        ([("ab", 0), ("ab", 0, True)], [1, 0]),
        ([("ab", 0), ("ab", 1), ("ab", 0)], "Ranks 0 and 2 would share"),
    ],
)
def test_sharing_devices_out(claims, expected):
    found = assign("cuda", [Claim([*devices], wanted, bool(named)) for devices, wanted, *named in claims])
    assert all(expected in each for each in found) if isinstance(expected, str) else found == expected
