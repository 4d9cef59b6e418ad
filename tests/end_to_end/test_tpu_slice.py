"""How processes join on a TPU slice of two hosts with two chips each. There is no TPU: its runtime is a double.

torch_xla's own code lays the slice out, from variables and not from a metadata server. The hosts, the processes and
their messages are real.
"""

import importlib.util
import json
import sys

import pytest

from tests.support.jobs import finish, run, script, started

pytestmark = [
    pytest.mark.xla,
    pytest.mark.skipif(not importlib.util.find_spec("torch_xla"), reason="needs torch_xla: make test-xla"),
]

SLICE = {
    "TPU_ACCELERATOR_TYPE": "v4-8",
    "TPU_HOST_BOUNDS": "1,1,2",
    "TPU_CHIPS_PER_HOST_BOUNDS": "2,1,1",
    "TPU_WORKER_HOSTNAMES": "host0,host1",
}

DOUBLE = """
    import json, multiprocessing, os, pathlib, sys, time, types, torch, accel
    from torch_xla._internal import tpu
    from accel.comm.topology import find_topology
    from accel.backends.xla import replicas

    def initialize_multiprocess(local_rank, local_world_size):
        os.environ.update(PJRT_LOCAL_PROCESS_RANK=str(local_rank), PJRT_LOCAL_PROCESS_COUNT=str(local_world_size))
        tpu.configure_topology(local_rank, local_world_size)

    def all_reduce(tensors):
        folder = pathlib.Path(os.environ["SUMS"])
        (folder / f"{tpu.task_id()}={tensors[0].item()}").touch()
        deadline = time.monotonic() + 60
        while len(shares := list(folder.iterdir())) < 4:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        tensors[0].fill_(sum(int(share.name.partition("=")[2]) for share in shares))

    tpu.num_available_chips = lambda: 2
    replicas.all_reduce = all_reduce
    replicas.pjrt = types.SimpleNamespace(initialize_multiprocess=initialize_multiprocess)
    replicas.xr = types.SimpleNamespace(
        device_type=lambda: "TPU",
        world_size=lambda: len(os.environ["TPU_PROCESS_ADDRESSES"].split(",")),
        global_ordinal=lambda: 3 - tpu.task_id(),  # the runtime promises no order, and here rank 0 is on host1
        local_ordinal=lambda: int(os.environ["PJRT_LOCAL_PROCESS_RANK"]),
        local_process_count=replicas.xr.local_process_count,
        addressable_runtime_device_count=lambda: 1,
    )
"""

JOBS = """
    def work(launcher, local):
        host = tpu.worker_id()
        rank, keywords = 2 * host + local, {}
        os.environ["SUMS"] = launcher
        os.makedirs(launcher, exist_ok=True)
        srun = {"SLURM_JOB_ID": launcher, "SLURM_STEP_ID": 0, "SLURM_STEP_NODELIST": "host[0-1]", "SLURM_NODEID": host}
        variables = {
            "srun": srun | {"SLURM_PROCID": rank, "SLURM_LOCALID": local, "SLURM_STEP_NUM_TASKS": 4,
                            "SLURM_STEP_TASKS_PER_NODE": "2(x2)"},
            "keywords": {"MASTER_ADDR": "host0", "MASTER_PORT": 29500},
            "launch": {},
            "launch with keywords": {"MASTER_PORT": 29501},
            "launch under srun": srun | {"SLURM_PROCID": host, "SLURM_STEP_NUM_TASKS": 2, "MASTER_ADDR": "localhost",
                                         "MASTER_PORT": 29502},
        }[launcher]
        os.environ.update({name: str(value) for name, value in variables.items()})
        if launcher.startswith("launch"):
            initialize_multiprocess(local, 2)  # as torch_xla.launch does
        if launcher.endswith("keywords"):
            keywords = {"rank": rank, "world_size": 4}
        topology = replicas.join(find_topology(**keywords))
        transport = replicas.connect(topology, 60)
        place = [os.environ[name] for name in ("CLOUD_TPU_TASK_ID", "TPU_VISIBLE_CHIPS", "TPU_PROCESS_ADDRESSES")]
        places = transport.poll("test", json.dumps(place).encode(), 60)
        if topology.rank == 0:
            pathlib.Path(f"{launcher}.json").write_bytes(b"[" + b",".join(places) + b"]")
        transport.poll("test", b"", 60)

    for launcher in sys.argv[1:]:
        workers = [multiprocessing.get_context("fork").Process(target=work, args=(launcher, n)) for n in (0, 1)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join(90)
            assert worker.exitcode == 0, launcher
"""


def test_each_launcher_gives_every_process_its_chip_and_finds_rank_0(hosts, tmp_path):
    launchers = ["srun", "keywords", "launch", "launch with keywords", "launch under srun"]
    command = [sys.executable, script(tmp_path, DOUBLE + JOBS), *launchers]
    with (
        started(*hosts[0], *command, env=SLICE | {"TPU_WORKER_ID": "0"}, cwd=tmp_path) as first,
        started(*hosts[1], *command, env=SLICE | {"TPU_WORKER_ID": "1"}, cwd=tmp_path) as second,
    ):
        finish(first), finish(second)
    places = [[str(task), str(task % 2), "host0:8476,host0:8477,host1:8476,host1:8477"] for task in range(4)]
    for launcher in launchers:
        by_rank = places[::-1] if launcher in ("launch", "launch under srun") else places  # XLA's ordinals
        assert json.loads((tmp_path / f"{launcher}.json").read_text()) == by_rank, launcher


def test_a_job_that_leaves_chips_out_is_refused_before_the_runtime_starts(tmp_path):
    jobs = """
    replicas.pjrt = None
    for hosts, size, local_size in json.loads(sys.argv[1]):
        os.environ.update(TPU_WORKER_HOSTNAMES=hosts, RANK="0", WORLD_SIZE=size, LOCAL_WORLD_SIZE=local_size)
        try:
            print(replicas.join(find_topology()).world_size)
        except accel.BackendUnavailableError as error:
            print(error)
    os.environ["TPU_WORKER_HOSTNAMES"] = "a,b"
    for name in ("TPU_PROCESS_BOUNDS", "TPU_HOST_BOUNDS"):  # one host of the slice, on purpose
        os.environ[name] = "1,1,1"
        assert replicas.join(find_topology()).world_size == 1
        del os.environ[name]
    """
    sizes = [["a,b", "1", "1"], ["a,b", "2", "2"], ["a,b", "4", "4"], ["a", "3", "3"], ["a", "1", "1"]]
    out, _ = run(sys.executable, script(tmp_path, DOUBLE + jobs), json.dumps(sizes), env=SLICE)
    *refusals, lone = out.splitlines()
    assert [line.partition(". Start a process per chip")[0] for line in refusals] == [
        f"This TPU slice has {hosts} host(s) of 2 chip(s), "
        f"but the job has {count} process(es), {count} of them on this host"
        for hosts, count in [(2, 1), (2, 2), (2, 4), (1, 3)]
    ]
    assert lone == "1"
