"""The options of `accel run`, each of which is checked before anything starts."""

import shlex

import pytest

from accel.tools import cli
from accel.tools.job import Options

HERE, THERE = "127.0.0.1", "203.0.113.1"  # the second is reserved for examples, and nothing is sent to it
TWO = f"--nnodes 2 --node-rank 0 --master-addr {HERE}"
C10D = f"--nnodes 2 --rdzv-backend c10d --rdzv-endpoint {HERE}:29400"


@pytest.fixture
def accel_run(monkeypatch):
    """Gives the exit status, and the options with which a job would have started."""

    def run(line):
        jobs = []
        monkeypatch.setattr(cli, "run_job", lambda *arguments: jobs.append(arguments[-1]))
        words = shlex.split(line)
        for variable in [word for word in words if word.startswith("PET_")]:
            monkeypatch.setenv(*variable.split("="))
            words.remove(variable)
        return cli.main(["run", "--nproc", "1", *words, *([] if "-m" in words else [__file__])]), jobs

    return run


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--node-rank 1", "--node-rank is 1, but the job has 1 host(s), counted from 0. Give every host --nnodes"),
        (f"--node-rank 1 --master-addr {THERE}", "Give every host --nnodes"),
        (f"--nnodes 2 --node-rank 2 --master-addr {HERE}", "the job has 2 host(s)"),
        ("PET_NODE_RANK=1", "PET_NODE_RANK is 1"),
        ("PET_NNODES=two", "PET_NNODES takes a number of hosts"),
        *[
            (f"--nnodes={n}", "--nnodes takes")
            for n in ["x", "0", "-1", "1.5", "3:2", "1:", ":2", "1:2:3", "²", "9" * 20]
        ],
        *[
            (f"{option}=''", f"{option} is empty")
            for option in ["--nnodes", "--node-rank", "--master-addr", "--rdzv-id"]
        ],
        *[
            (f"{option}={n}", f"{option} takes a whole")
            for option in ["--node-rank", "--max-restarts"]
            for n in ["x", -1]
        ],
        *[(f"--master-port={port}", "from 0 to 65535") for port in ["x", -1, 65536]],
        *[(f"--{name}-addr={host}", "with no port") for name in ["master", "local"] for host in ["a:1", "'a b'"]],
        ("--nnodes 2 --node-rank 1", "Give each the same --master-addr"),
        (f"{TWO} --master-port 0", "a port other than 0"),
        (f"--nnodes 2 --master-addr {THERE}", "Give each host its own --node-rank"),
        (f"--nnodes 1:2 --master-addr {HERE}", "Add --rdzv-backend c10d"),
        ("--nnodes 2 --rdzv-backend c10d", "Give each the same --rdzv-endpoint"),
        (f"--rdzv-backend c10d --rdzv-endpoint {THERE}:29400", "Give every host --nnodes"),
        ("--rdzv-backend c10", "--rdzv-backend takes one of static, c10d"),
        ("--rdzv-backend etcd", "needs python-etcd"),
        (f"--nnodes 2 --rdzv-endpoint {HERE}", "--rdzv-endpoint takes HOST:PORT"),
        *[(f"{C10D} --rdzv-endpoint {end}", "takes HOST:PORT") for end in ["a:x", "a:", ":1", "a:70000", "tcp://a:1"]],
        (f"{C10D} --rdzv-id a/b", "--rdzv-id takes a short name"),
        *[(f"{C10D} --rdzv-conf {conf}", "takes KEY=VALUE pairs") for conf in ["a", "a=", "=1", "a=1,"]],
        *[(f"{C10D} --rdzv-conf {conf}", "a whole number") for conf in ["timeout=x", "join_timeout=0"]],
        (f"{C10D} --rdzv-conf is_host=maybe", "true or false for is_host"),
        (f"{C10D} --rdzv-conf store_type=udp", "tcp or file for store_type"),
        (f"{C10D} --rdzv-conf backend=c10d", "cannot set backend"),
        *[(f"-m {name}", "There is no module named") for name in ["no_such_module", "''", ".a", "tests/a.py", "os.py"]],
    ],
)
def test_a_bad_one_gets_one_line(accel_run, capsys, line, message):
    assert accel_run(line) == (2, [])
    (printed,) = capsys.readouterr().err.splitlines()
    assert message in printed


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", Options()),
        ("-m json.tool", Options()),
        (f"--nnodes 1 --node-rank 0 --master-addr {THERE} --master-port 1234", Options(master_port=1234)),
        ("--nnodes 1:1 --rdzv-backend c10d --rdzv-endpoint localhost:0 --max-restarts 2", Options(max_restarts=2)),
        ("--rdzv-backend c10d --rdzv-id job7", Options(rdzv_id="job7")),
        (f"--rdzv-endpoint {HERE}:1234", Options(master_port=1234)),
    ],
)
def test_a_job_of_one_host_stays_on_it(accel_run, line, expected):
    assert accel_run(line) == (0, [expected])


@pytest.mark.torch_version
@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (f"--nnodes 2 --master-addr {HERE}", (2, 2, "static", f"{HERE}:29500", "0")),
        ("--nnodes 2 --node-rank 1 --master-addr fd00::1 --master-port 7", (2, 2, "static", "fd00::1:7", "1")),
        ("PET_NNODES=3 PET_NODE_RANK=2 PET_MASTER_ADDR=job-0 PET_MASTER_PORT=7", (3, 3, "static", "job-0:7", "2")),
        ("--nnodes 2 --node-rank 1 --rdzv-endpoint [fd00::1]:7", (2, 2, "static", "[fd00::1]:7", "1")),
        ("--nnodes 1:4 --rdzv-backend c10d --rdzv-endpoint host0 --rdzv-conf x=1", (1, 4, "c10d", "host0", "None")),
        (f"{C10D} --rdzv-conf store_type=file --rdzv-endpoint /a/b", (2, 2, "c10d", "/a/b", "None")),
    ],
)
def test_torchrun_reads_a_good_one_as_it_was_meant(accel_run, tmp_path, line, expected):
    from torch.distributed import run as torchrun

    _, (options,) = accel_run(line)
    config, *_ = torchrun.config_from_args(torchrun.parse_args([*options.for_torchrun(), f"--log-dir={tmp_path}", "a"]))
    found = config.min_nodes, config.max_nodes, config.rdzv_backend, config.rdzv_endpoint
    assert (*found, str(config.rdzv_configs.get("rank"))) == expected
