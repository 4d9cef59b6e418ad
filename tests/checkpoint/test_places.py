"""Paths that are no run's directory, and directories that two jobs share."""

import errno
import io
import json
import logging
import multiprocessing
import os
import pickle
import time
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader

import accel
from accel import AccelError
from accel.checkpoint import local, lock
from accel.runner import Checkpoint, Runner
from accel.tools.cli import main
from tests.support.pool import on
from tests.support.toys import Toy, mlp

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def acc(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with accel.get_accelerator("cpu") as acc:
        yield acc


@pytest.mark.parametrize("form", [Path, lambda url: Path(url).resolve()])
@pytest.mark.parametrize("url", ["memory://run", "s3://bucket/run", "file:///run", "https://host.invalid/model.pt"])
def test_a_url_that_pathlib_has_mangled_is_refused(acc, capsys, url, form):
    for call in (acc.save, acc.load, lambda path: acc.load_weights(mlp(), path)):
        with pytest.raises(AccelError, match="is a URL"):
            call(form(url))
    assert main(["inspect", str(form(url))]) == 2
    assert "is a URL" in capsys.readouterr().err
    assert not os.listdir()


def test_the_runner_refuses_such_a_url_before_it_trains(acc):
    model = Toy()
    optimizer, hooks = torch.optim.SGD(model.parameters(), lr=1), [Checkpoint(Path("cache::my-store://run"))]
    with pytest.raises(AccelError, match="is a URL"):
        Runner(acc, model, optimizer, step=lambda model, x: model(x), hooks=hooks).fit(DataLoader([1.0]), epochs=1)
    assert model.w.item() == 0


@pytest.mark.parametrize("directory", ["12:30:00", "runs/note:/a", "run:1"])
def test_a_colon_alone_makes_no_url(acc, directory):
    acc.save(directory)
    assert acc.load(directory) == {}


def test_a_snapshot_name_that_load_would_pass_over_is_refused(acc):
    with pytest.raises(AccelError, match="plain folder name"):
        acc.save("run", name="left-from-here")


@pytest.fixture
def runs(acc):
    acc.save("runs/first")
    acc.save("run", name="best")
    acc.save("run", name="fold-1")
    acc.save("numbered")
    own = ["log.txt", "tokens.bin", "config.yaml", "training_args.bin", "class_weights.pt", "base/model.safetensors"]
    others = ["hub/model.safetensors", "state/optimizer.bin", "state/random_states_0.pkl", "torch/resnet50.pth"]
    others += ["project/checkpoints/checkpoint_3/pytorch_model.bin", "dcp/saved/__0_0.distcp", "timm/last.pth.tar"]
    others += ["lit/lightning_logs/version_0/checkpoints/epoch=0-step=9.ckpt", "trainer/checkpoint-5/optimizer.pt"]
    others += ["by hand/checkpoint"]
    for file in (*(f"logged/{name}" for name in own), f"killed/.accel-scratch-{0:012}/model.safetensors", *others):
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        Path(file).touch()
    Path("empty.ckpt").mkdir()


@pytest.mark.parametrize(
    "path",
    ["new/run", "runs/second", "runs/first2", "run/last", "run/fold-2", "numbered/tuned", "lr0.1"]  # noqa: RUF005
    + ["logged", "killed", "empty.ckpt"],
)
def test_a_fresh_start_is_logged(acc, runs, caplog, path):
    with caplog.at_level(logging.INFO, "accel"):
        assert acc.load(path) is None
    assert f"accel: no checkpoint at {Path(path).absolute()} yet, so nothing is loaded" in caplog.messages


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        ("run/bset", r"Did you mean .*run/best\?"),
        ("runs/first/latest", r"give .*runs/first\."),
        ("runs", "Did you mean .*runs/first"),
        ("model.pt", "looks like a file's name"),
        ("hub", r"holds model\.safetensors.*load_weights"),
        ("state", r"holds optimizer\.bin, random_states_0\.pkl"),
        ("project", r"checkpoint_3 holds pytorch_model\.bin"),
        *((folder, "holds") for folder in ("torch", "dcp", "timm", "lit", "trainer", "by hand")),
    ],
)
def test_a_near_miss_or_another_librarys_files_are_no_fresh_start(acc, runs, path, advice):
    with pytest.raises(AccelError, match=f"found no checkpoint.*{advice}.*To start afresh"):
        acc.load(path)


def test_a_resume_is_true_and_a_dict(acc):
    acc.save("run")
    extra = acc.load("run")
    assert (bool(extra), isinstance(extra, dict), extra, json.dumps(extra)) == (True, True, {}, "{}")
    assert pickle.loads(pickle.dumps(extra)) == {}
    extra["epoch"] = 3
    acc.save("run", extra=extra)
    assert (acc.load("run"), type(acc.load("run"))) == ({"epoch": 3}, dict)


@pytest.mark.parametrize("level", [None, logging.INFO, logging.ERROR])
def test_the_start_line_is_shown_once_after_basic_config_unless_that_asks_for_errors_only(level):
    root = logging.RootLogger(logging.WARNING)
    with mock.patch.object(logging, "root", root), mock.patch.object(logging.getLogger("accel"), "parent", root):
        logging.basicConfig(stream=(stream := io.StringIO()), level=level)
        root.setLevel(root.level)  # which clears the loggers' caches
        accel.get_accelerator("cpu").close()
    logging.root.setLevel(logging.root.level)
    assert stream.getvalue().count("accel: backend cpu") == (level != logging.ERROR)


@on(2, backends=["cpu"])
def test_only_rank_0_logs_and_all_refuse_a_dead_end(make, tmp_path):
    acc = make(logger=(logger := mock.Mock()))
    assert acc.load(tmp_path / "new") is None
    assert sum("no checkpoint" in call.args[0] for call in logger.info.call_args_list) == acc.is_main
    if acc.is_main:
        (tmp_path / "file").touch()
        (tmp_path / "moved").mkdir()
        for link in ("link", "moved/ckpt-000001-step-1"):
            (tmp_path / link).symlink_to("unmounted")
    for path in ("link", "link/run", "moved", "file/run"):
        with pytest.raises(AccelError, match=r"leads nowhere|file is a file"):
            acc.load(tmp_path / path)


@on(2, backends=["cpu"])
def test_two_jobs_in_one_directory_are_told_and_lose_no_save(make, tmp_path):
    both = make()
    with mock.patch.dict(os.environ, clear=True), mock.patch("torch.distributed.is_initialized", return_value=False):
        job = make()
    assert job.world_size == 1
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        for number in range(10):
            both.barrier()
            last = job.save(tmp_path, keep=1, extra={"n": number}, blocking=number % 2 == 1)
    both.barrier()
    assert any("Another job is saving to" in str(message.message) for message in told)
    assert job.load(last) == {"n": 9}
    assert len(list(tmp_path.iterdir())) == 2


def test_a_save_that_is_stuck_is_named_and_left_alone(tmp_path):
    (scratch := tmp_path / f".accel-scratch-{0:012}").mkdir()
    with lock.hold_lock(tmp_path, 0), accel.get_accelerator("cpu", timeout=0.1) as acc:
        with pytest.raises(AccelError, match="Another job has been saving"):
            acc.save(tmp_path)
        assert scratch.exists()


def hold_the_lock(directory, is_held):
    with lock.hold_lock(directory, 0):
        is_held.set()
        time.sleep(60)


def test_neither_a_killed_job_nor_a_forked_worker_keeps_the_lock(tmp_path):
    fork = multiprocessing.get_context("fork")
    job = fork.Process(target=hold_the_lock, args=(tmp_path, is_held := fork.Event()))
    job.start()
    assert is_held.wait(60)
    job.kill()
    job.join(60)
    with accel.get_accelerator("cpu", timeout=20) as acc:
        assert [acc.save(tmp_path)] == list(tmp_path.iterdir())

    with lock.hold_lock(tmp_path, 0):
        worker = fork.Process(target=lambda: os._exit(len(lock._descriptors)))
        worker.start()
        worker.join(60)
    assert worker.exitcode == 0


def test_a_file_system_without_locks(acc, tmp_path):
    for number, age in enumerate([0, 3600]):
        (scratch := tmp_path / f".accel-scratch-{number:012}").mkdir()
        os.utime(scratch, (time.time() - age,) * 2)
    with mock.patch("filelock.lock_descriptor", side_effect=OSError(errno.ENOSYS, "Function not implemented")):
        path = acc.save(tmp_path)
        assert sorted(os.listdir()) == [f".accel-scratch-{0:012}", path.name]
        with (
            mock.patch.object(local, "_write_durably", side_effect=OSError(errno.ENOENT, "No such file")),
            pytest.raises(AccelError, match="Another job or program changed"),
        ):
            acc.save(tmp_path)


@on(1, 2, backends=["cpu"])
def test_every_process_gets_the_list_of_checkpoints(make, tmp_path):
    acc, directory = make(), tmp_path / "run"
    acc.set_up(mlp())
    assert acc.list_checkpoints(directory) == []
    first, best, second = acc.save(directory), acc.save(directory, name="best"), acc.save(directory)
    assert acc.list_checkpoints(directory / ".." / "run") == [path.resolve() for path in (second, first, best)]
    with pytest.raises(AccelError, match="is a file"):
        acc.list_checkpoints(first / "manifest.json")
