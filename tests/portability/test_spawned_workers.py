"""Loader workers that are not forked, as on macOS, on Windows and from Python 3.14, in a job that accel starts."""

import json
import multiprocessing
import os
import subprocess
import sys

import pytest

import accel
from tests.support.jobs import ACCEL, ROOT, run, script

# Each of these takes seconds, to import torch in one process after another.
not_in_ci = pytest.mark.skipif(
    sys.platform == "linux" and "LIKE_MACOS" not in os.environ, reason="see `make test-spawn`"
)
METHODS = [method for method in ("spawn", "forkserver") if method in multiprocessing.get_all_start_methods()]
CODE = f"""
import collections, functools, json, torch, accel

Batch = collections.namedtuple("Batch", "total")
GAIN, offset = 2, None

class Data:
    class Numbers(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return GAIN * index + offset

def as_tensor(function):
    @functools.wraps(function)
    def wrapper(items):
        return Batch(torch.tensor(function(items)))
    return wrapper

@as_tensor
def collate(items):
    return sum(items)

def start(worker):
    global offset
    offset = 100

def work(dataset):
    found = []
    with accel.get_accelerator("cpu", timeout=120) as acc:
        for method in {METHODS}:
            options = dict(num_workers=1, collate_fn=collate, worker_init_fn=start, multiprocessing_context=method)
            batches = list(acc.set_up_loader(torch.utils.data.DataLoader(dataset, 2, **options), train=False))
            assert all(type(batch) is Batch for batch in batches)
            found.append([batch.total.item() for batch in batches])
    return found
"""
EXPECTED = [[202, 210]] * len(METHODS)


@pytest.mark.slow
def test_launch_from_a_notebook():
    cell = {"__name__": "__main__"}
    exec(CODE, cell)
    assert accel.launch(cell["work"], cell["Data"].Numbers()) == [EXPECTED]


@not_in_ci
def test_accel_run(tmp_path):
    train = script(tmp_path, CODE + 'if __name__ == "__main__":\n    print(json.dumps(work(Data.Numbers())))')
    assert json.loads(run(*ACCEL, "run", "--nproc", 1, train)[0]) == EXPECTED


@not_in_ci
def test_launch_from_a_script_with_no_guard_and_accel_run_of_a_module(tmp_path):
    script(tmp_path, CODE + "print(json.dumps(accel.launch(work, Data.Numbers())))")
    assert json.loads(run(sys.executable, tmp_path / "train.py")[0]) == [EXPECTED]
    script(tmp_path, CODE + 'if __name__ == "__main__":\n    print(json.dumps(work(Data.Numbers())))')
    assert json.loads(run(*ACCEL, "run", "--nproc", 1, "-m", "train", cwd=tmp_path)[0]) == EXPECTED


@not_in_ci
def test_two_processes_where_not_even_the_c_library_has_shared_memory(tmp_path):
    hiding = ["unshare", "--map-root-user", "--mount", "sh", "-ec", 'mount -t tmpfs -r none /dev/shm; exec "$@"', "-"]
    if sys.platform != "linux" or subprocess.run([*hiding, "true"], timeout=30).returncode:
        pytest.skip("needs a mount namespace")
    train = """
        import os, accel
        from tests.support.toys import feed, toy
        assert not os.access("/dev/shm", os.W_OK)
        for _ in range(2):
            with accel.get_accelerator("cpu", timeout=90) as acc:
                model, _ = toy(acc)
                acc.load("run")
                feed(acc, model, 1 + 2 * acc.rank)
                acc.save("run")
        assert model.w == -4
    """
    path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    _, err = run(*hiding, *ACCEL, "run", "--nproc", 2, script(tmp_path, train), cwd=tmp_path, env={"PYTHONPATH": path})
    assert "2 processes, device cpu, over gloo" in err
