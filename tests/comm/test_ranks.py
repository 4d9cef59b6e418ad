"""Ranks from keywords and from each launcher's variables."""

import os

import pytest

from accel import AccelError
from accel.comm.interfaces import loopback_variables, matches_nccl_pattern
from accel.comm.rendezvous import open_session
from accel.comm.stores import first_host
from accel.comm.topology import find_local_world_size, find_topology
from tests.support.jobs import started

TORCHRUN = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1"}
SBATCH = {"SLURM_PROCID": "2", "SLURM_NTASKS": "4", "SLURM_LOCALID": "0"}
SRUN = {**SBATCH, "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "3"}
MPIRUN = {"OMPI_COMM_WORLD_RANK": "6", "OMPI_COMM_WORLD_SIZE": "7", "OMPI_COMM_WORLD_LOCAL_RANK": "2"}
MPICH = {"PMI_RANK": "3", "PMI_SIZE": "4", "MPI_LOCALRANKID": "1"}
PALS = {"PALS_RANKID": "5", "PALS_LOCAL_RANKID": "1", "PALS_LOCAL_SIZE": "4"}


@pytest.mark.parametrize(
    ("variables", "keywords", "expected"),
    [
        ({}, {}, (0, 1, 0)),
        ({}, {"local_rank": -1}, (0, 1, 0)),
        ({}, {"rank": 1, "world_size": 2}, (1, 2, 1)),
        (TORCHRUN, {}, (5, 8, 1)),
        (TORCHRUN, {"rank": 3, "world_size": 4, "local_rank": 0}, (3, 4, 0)),
        (SBATCH, {}, (0, 1, 0)),
        (SRUN, {}, (2, 3, 0)),
        (SRUN | TORCHRUN, {}, (5, 8, 1)),
        (SRUN | MPIRUN, {}, (6, 7, 2)),
        (MPICH, {}, (3, 4, 1)),
        (SRUN | MPICH, {}, (3, 4, 1)),
        (SRUN | {"PMI_RANK": "2", "PMI_SIZE": "3"}, {}, (2, 3, 0)),
        (SRUN | {"RANK": "2", "WORLD_SIZE": "3"}, {}, (2, 3, 0)),
        (SRUN | {"RANK": "0", "WORLD_SIZE": "3"}, {}, (2, 3, 0)),  # exported once, by the batch script
        (SRUN | {"RANK": "0", "WORLD_SIZE": "3", "LOCAL_RANK": "0", "TORCHELASTIC_RUN_ID": "a"}, {}, (0, 3, 0)),
        (SRUN | {"RANK": "0", "WORLD_SIZE": "1"}, {}, (0, 1, 0)),
        (SRUN | PALS, {}, (2, 3, 0)),  # srun on a Cray
        (PALS | {"PMI_RANK": "5", "PMI_SIZE": "8"}, {}, (5, 8, 1)),
        (PALS | {"WORLD_SIZE": "8"}, {}, (5, 8, 1)),
        (PALS | {"RANK": "5", "WORLD_SIZE": "8"}, {}, (5, 8, 1)),
        (PALS | {"RANK": "0", "WORLD_SIZE": "1"}, {}, (0, 1, 0)),
        (PALS, {"world_size": 8}, (5, 8, 1)),
        ({"PALS_RANKID": "0", "PALS_LOCAL_SIZE": "1"}, {}, (0, 1, 0)),
    ],
)
def test_where_ranks_come_from(monkeypatch, variables, keywords, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    ranks = find_topology(**keywords)
    assert (ranks.rank, ranks.world_size, ranks.local_rank) == expected


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, None),
        (TORCHRUN, None),
        (TORCHRUN | {"LOCAL_WORLD_SIZE": "4"}, 4),
        (MPIRUN | {"OMPI_COMM_WORLD_LOCAL_SIZE": "3"}, 3),
        (MPICH | {"MPI_LOCALNRANKS": "2"}, 2),
        (SRUN | {"SLURM_STEP_NUM_TASKS": "11", "SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "SLURM_NODEID": "1"}, 4),
        (SRUN | {"SLURM_STEP_NUM_TASKS": "11", "SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "SLURM_NODEID": "2"}, 3),
        (SRUN | TORCHRUN | {"SLURM_STEP_TASKS_PER_NODE": "1(x3)"}, None),  # srun started torchrun
        (SRUN | TORCHRUN | {"SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_TASKS_PER_NODE": "4(x2)"}, 4),  # RANK by hand
    ],
)
def test_how_many_processes_share_the_host(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert find_local_world_size(find_topology()) == expected


@pytest.mark.parametrize(("is_interactive", "world_size"), [(True, 1), (False, 3)])
def test_a_command_under_srun_with_a_terminal(monkeypatch, is_interactive, world_size):
    with started("sleep", 60, process_group=0 if is_interactive else None) as shell:
        for name, value in (SRUN | {"SLURM_PTY_PORT": "1", "SLURM_TASK_PID": str(shell.pid)}).items():
            monkeypatch.setenv(name, value)
        assert find_topology().world_size == world_size


@pytest.mark.parametrize("variables", [MPIRUN | {"OMPI_COMM_WORLD_LOCAL_SIZE": "3"}, MPICH | {"MPI_LOCALNRANKS": "2"}])
def test_mpi_on_several_hosts_asks_for_the_master(monkeypatch, variables):
    for name, value in (variables | {"MASTER_ADDR": "", "MASTER_PORT": ""}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(AccelError, match="Set MASTER_ADDR and MASTER_PORT"):
        open_session(find_topology(), timeout=1)


def test_ranks_that_cannot_be():
    with pytest.raises(AccelError, match="does not fit"):
        find_topology(rank=2, world_size=2)
    with pytest.raises(AccelError, match="no rank"):
        find_topology(world_size=2)


@pytest.mark.parametrize(
    ("node_list", "host"), [("gpu[07-09,12],big1", "gpu07"), ("a,b[1-2]", "a"), ("r[1-2]n[03,05]-ib", "r1n03-ib")]
)
def test_slurms_first_host(node_list, host):
    assert first_host(node_list) == host


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("", "eth1 eth10 ib0 docker0"),
        ("eth", "eth1 eth10"),
        ("eth1", "eth1 eth10"),
        ("=eth1", "eth1"),
        ("=eth", ""),
        ("ib,eth10,", "eth10 ib0"),
        ("=ib0,eth1", "eth1 ib0"),
        ("^docker,eth1", "ib0"),
        ("^=docker0,eth1", "eth10 ib0"),
        ("ib0:1", "ib0"),
    ],
)
def test_nccl_socket_ifname_is_read_as_nccl_reads_it(pattern, expected):
    assert [
        name for name in ("eth1", "eth10", "ib0", "docker0") if matches_nccl_pattern(name, pattern)
    ] == expected.split()


@pytest.mark.parametrize(
    ("setting", "is_left_alone"),
    [("NCCL_DEBUG=INFO", False), ("NCCL_SOCKET_IFNAME=ib", True), ("NCCL_COMM_ID=a:1", True)],
)
@pytest.mark.parametrize("is_in_file", [False, True])
def test_nccl_goes_to_loopback_unless_the_user_has_chosen(monkeypatch, tmp_path, setting, is_left_alone, is_in_file):
    (tmp_path / "nccl.conf").write_text(f"# NCCL_SOCKET_IFNAME=eth\n{setting if is_in_file else ''}\n")
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "nccl.conf"))
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    if not is_in_file:
        monkeypatch.setenv(*setting.split("="))
    assert loopback_variables() == ({} if is_left_alone else {"NCCL_SOCKET_IFNAME": os.environ["GLOO_SOCKET_IFNAME"]})
