"""Kills during sharded saves, on a disk and in an object store, and jobs that end during a background save."""

import json
import os
import sys

import pytest
import torch

import accel
from tests.support.jobs import ACCEL, run, script

KILLS = """
    import os, random, select, signal, socket, sys, time, torch, torch._dynamo, accel
    import accel.backends.fsdp.runtime

    directory, kills, longest = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])

    def save_for_ever(rank, port, report, blocking, name):
        os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        os.environ["LOCAL_RANK"] = str(rank)
        torch.set_num_threads(1)
        acc = accel.get_accelerator("fsdp", device="cpu", timeout=60)
        model, _, _ = acc.set_up(torch.nn.Linear(500, 500))
        count = (acc.load(directory) or {"count": 0})["count"]
        assert not count or bool((model.weight.to_local() == count).all())
        os.write(report, count.to_bytes(8))  # first what was loaded, then each save that is known to be whole
        while True:
            count += 1
            with torch.no_grad():
                model.weight.fill_(count)
            acc.save(directory, keep=1, extra={"count": count}, sharded=True, blocking=blocking, name=name)
            os.write(report, (count if blocking else count - 1).to_bytes(8))

    random.seed(0)
    returned = 0
    for turn in range(kills + 1):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        pipes, children = [os.pipe() for _ in range(2)], []
        for rank, (_, report) in enumerate(pipes):
            if not (child := os.fork()):
                try:
                    save_for_ever(rank, port, report, turn % 2, sys.argv[4] or None)
                except accel.AccelError as error:  # it has outlived the other
                    print(error, file=sys.stderr, flush=True)
                finally:
                    os._exit(1)
            children.append(child)
        for reports, report in pipes:
            os.close(report)
            assert select.select([reports], [], [], 60)[0]
        time.sleep(random.uniform(0, longest))
        for child in random.sample(children, 2):  # one goes on alone for a moment
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
            time.sleep(random.uniform(0, 0.05))
        counts = []
        for reports, _ in pipes:
            with open(reports, "rb") as file:
                counts.append([int.from_bytes(word) for word in iter(lambda: file.read(8), b"")])
        assert returned <= counts[0][0] == counts[1][0] <= returned + 2, (counts, returned)
        returned = max(map(max, counts))
    print(returned)
"""


@pytest.mark.parametrize(("place", "name"), [("disk", ""), ("s3", ""), ("s3", "best")])
def test_sigkill_at_random_moments_of_a_sharded_save(tmp_path, request, place, name):
    """KILLS=100 makes it the long run."""
    directory, longest = (tmp_path / "out", 0.2) if place == "disk" else (request.getfixturevalue("bucket").url, 2)
    kills = os.environ.get("KILLS", 8)
    out, err = run(
        sys.executable, script(tmp_path, KILLS), directory, kills, longest, name, seconds=60 + 15 * int(kills)
    )
    assert int(out) > 0
    assert "damaged" not in err
    if place == "disk":
        assert len([path for path in directory.iterdir() if path.name != ".accel-lock"]) <= 3


def test_a_job_that_ends_during_a_background_save_to_a_url_finishes_it(tmp_path, bucket):
    train = """
        import sys, threading, torch, accel
        from accel.checkpoint import format

        def add_late(*arguments, add_file=format.add_file):
            threading.Event().wait(1)
            return add_file(*arguments)

        format.add_file = add_late
        acc = accel.get_accelerator("fsdp", device="cpu")
        acc.set_up(torch.nn.Linear(4, 4))
        acc.save(sys.argv[1], sharded=True, blocking=False, extra={"n": 1})
    """
    # Each request looks the name up anew, as one to a real store may: in a thread pool, which exit shuts down.
    options = {"config_kwargs": {"connector_args": {"use_dns_cache": False, "keepalive_timeout": 0.01}}}
    env = {"AWS_ENDPOINT_URL": bucket.endpoint.replace("127.0.0.1", "localhost"), "FSSPEC_S3": json.dumps(options)}
    run(*ACCEL, "run", "--nproc", 2, script(tmp_path, train), bucket.url, env=env)
    with accel.get_accelerator("cpu") as acc:
        acc.set_up(torch.nn.Linear(4, 4))
        assert acc.load(bucket.url) == {"n": 1}
