"""Simulated GPUs under the real srun, and on two hosts with Kubeflow's variables."""

import json
import shlex
import sys

import pytest

from tests.support import placed, simulated_cuda, slurm
from tests.support.jobs import ROOT, finish, run, started

pytestmark = pytest.mark.skipif(bool(simulated_cuda.why_unavailable()), reason="needs the simulated device")
PLACED = [sys.executable, "-m", placed.__name__]


@pytest.fixture(autouse=True)
def _built():
    simulated_cuda.build()


def test_kubeflows_variables(hosts, tmp_path):
    def command(rank):
        # Early releases of its operator tell rank 0 that the master is localhost.
        pod = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_PORT": "23456", "MASTER_ADDR": "host0"}
        early = pod | {"MASTER_ADDR": "host0" if rank else "localhost", "MASTER_PORT": "23457"}
        jobs = {"one": [pod | {"CUDA_VISIBLE_DEVICES": "0"}], "eight": [early]}
        return *hosts[rank], *PLACED, tmp_path, json.dumps(jobs)

    with started(*command(0), cwd=ROOT) as first, started(*command(1), cwd=ROOT) as second:
        err = finish(first)[1] + finish(second)[1]
    for job in ("one", "eight"):
        found = [(result.get("place"), result.get("nccl")) for result in placed.results(tmp_path, job)]
        assert found == [([0, 0, 0], None), ([1, 0, 0], None)], err


def test_srun_with_rank_exported_and_one_gpu_each(tmp_path):
    variables = "RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS CUDA_VISIBLE_DEVICES=$((5 - SLURM_LOCALID))"
    with slurm.cluster() as node:
        run(*node, "srun", "-n", 2, "sh", "-c", f"{variables} {shlex.join([*PLACED, str(tmp_path)])}", cwd=ROOT)
    expected = [{"place": [rank, rank, 5 - rank], "listens": ["127.0.0.1"], "nccl": "lo"} for rank in (0, 1)]
    assert placed.results(tmp_path) == expected
