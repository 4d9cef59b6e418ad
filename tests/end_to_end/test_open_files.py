"""Real jobs with more sockets than their limit on open files allows at first."""

import json
import sys

import pytest

from tests.support.jobs import run, script

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it counts the sockets in /proc")

RANKS = 20  # more than gloo_gather.FEW
JOB = """
    import json, multiprocessing, os, resource, signal, socket, sys, traceback
    from unittest import mock
    import torch, torch.distributed as dist
    import accel, accel.backends.fsdp.runtime

    def sockets():
        return sum(os.path.realpath(f"/proc/self/fd/{each}").count("socket:") for each in os.listdir("/proc/self/fd"))

    def trains(rank):
        found = {}
        for backend in ("cpu", "ddp", "fsdp"):
            before = sockets()
            with accel.get_accelerator(backend, device="cpu", timeout=120) as acc:
                found[backend] = (sockets() - before) // ranks
                if backend != "fsdp":
                    model = torch.nn.Linear(1, 1, bias=False)
                    acc.set_up(model, torch.optim.SGD(model.parameters()))
                    acc.backward_step(rank * model(torch.ones(1)).sum())
                    found["norm"] = float(acc.optimizer_step())
                acc.barrier()
        return found

    def only_starts(rank):
        accel.get_accelerator("cpu", timeout=3)

    def one_leaves(rank):
        acc = accel.get_accelerator("cpu", timeout=120)
        acc.barrier()
        return acc.close() if rank == 7 else acc.barrier()

    def work(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        try:
            with mock.patch("os.posix_fallocate", side_effect=OSError):  # as between hosts
                result = globals()[sys.argv[1]](rank)
        except accel.AccelError as error:
            result = str(error)
        with open(f"{sys.argv[0]}.{rank}.json", "w") as file:
            json.dump(result, file)
        done.wait(150)

    ranks, soft, hard = map(int, sys.argv[2:])
    done = multiprocessing.get_context("fork").Barrier(ranks)
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    os.environ.update(WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    listener.close()
    for rank in range(ranks):
        if os.fork() == 0:  # a multiprocessing.Process would inherit two open files for each earlier one
            signal.alarm(170)
            try:
                work(rank)
            except BaseException:
                traceback.print_exc()
                done.abort()
            os._exit(0)
    for _ in range(ranks):
        os.wait()
"""


def results(folder, scenario, soft, hard):
    path = script(folder, JOB)
    _, err = run(sys.executable, path, scenario, RANKS, soft, hard)
    assert "Traceback" not in err, err
    return [json.loads((folder / f"train.py.{rank}.json").read_text()) for rank in range(RANKS)]


def test_a_job_starts_under_a_soft_limit_of_one_file_for_each_rank(tmp_path):
    first, *others = results(tmp_path, "trains", RANKS, 1000)
    expected = {"cpu": 2, "ddp": 3, "fsdp": 3, "norm": (RANKS - 1) / 2}  # sockets for each other process
    assert others == [expected] * (RANKS - 1)
    assert first == expected | {"cpu": 3}  # it has begun to serve the store


def test_a_hard_limit_that_is_too_low_is_named(tmp_path):
    first = results(tmp_path, "only_starts", RANKS, RANKS)[0]
    assert f"may have {RANKS} open files" in first
    assert "Raise the hard limit (`ulimit -Hn`) to 1124" in first


def test_every_rank_names_the_one_that_left_though_few_were_waiting_for_it(tmp_path):
    found = results(tmp_path, "one_leaves", 1000, 1000)
    assert found.pop(7) is None
    assert [value for value in found if ": rank 7 did not make this call" not in value] == []
