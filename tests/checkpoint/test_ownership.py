"""A run removes and replaces only its own checkpoints."""

import logging
import random
import secrets
import shutil

import fsspec
import numpy
import pytest
import torch

import accel
from accel import AccelError
from accel.checkpoint import store
from accel.checkpoint.store import resolve
from tests.support.jobs import ROOT
from tests.support.pool import on
from tests.support.toys import Scalar, feed, toy

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(params=["disk", "memory"])
def directory(request, tmp_path):
    return str(tmp_path / "run") if request.param == "disk" else f"memory://{secrets.token_hex(4)}/run"


def job(label, *directories, resume=None, saves=3, **options):
    """Each job has the same seed."""
    with accel.get_accelerator("cpu", seed=0) as acc:
        if resume:
            acc.load(resume)
        for number in range(saves):
            for directory in directories:
                acc.save(directory, keep=2, extra={"n": f"{label}{number}"}, **options)
        acc.save(directories[0], name="best", extra={"n": f"{label} best"}, **options)


def loaded(path):
    with accel.get_accelerator("cpu") as acc:
        return acc.load(path)["n"]


def held(directory):
    return sorted(loaded(entry.path) for entry in store.entries(*resolve(directory, 60)))


@pytest.mark.parametrize("options", [{}, {"sharded": True, "blocking": False}, {"blocking": False}], ids=str)
def test_a_rerun_leaves_the_earlier_run_whole_and_a_resume_goes_on_with_the_later(directory, caplog, options):
    job("a", directory, **options)
    with caplog.at_level(logging.INFO, "accel"):
        job("b", directory, **options)
    assert held(directory) == ["a best", "a1", "a2", "b best", "b1", "b2"]
    aside = resolve(directory, 60)[1] / "best-earlier-000004"
    assert f"best was another run's, and is now {aside}" in caplog.text
    assert caplog.text.count("holds another run's checkpoints") == 1
    assert [loaded(directory + name) for name in ("", "/best", "/best-earlier-000004")] == ["b2", "b best", "a best"]
    job("c", directory, resume=directory, saves=1, **options)
    job("d", directory, resume=directory, **options)
    assert held(directory) == ["a best", "a1", "a2", "d best", "d1", "d2"]


def test_on_an_object_store(bucket):
    for label in "ab":
        job(label, bucket.url, saves=1)
    assert (held(bucket.url), loaded(f"{bucket.url}/best")) == (["a best", "a0", "b best", "b0"], "b best")


def test_two_runs_from_one_checkpoint_are_two_runs_and_a_mirror_is_one(directory):
    job("base", f"{directory}/base")
    for label in "ab":
        job(label, f"{directory}/tuned", resume=f"{directory}/base")
    for label in "cd":
        job(label, f"{directory}/tuned", f"{directory}/mirror", resume=f"{directory}/tuned")
    assert held(f"{directory}/tuned") == ["a best", "a1", "a2", "d best", "d1", "d2"]
    assert held(f"{directory}/mirror") == ["d1", "d2"]


def test_another_run_does_not_stand_in_for_a_damaged_one(directory):
    job("a", directory)
    job("b", directory, saves=1)
    system, path = fsspec.url_to_fs(directory)
    system.rm_file(f"{path}/ckpt-000005-step-0/state.json")
    with pytest.raises(AccelError, match=r"Every checkpoint of the latest run .* is damaged"):
        loaded(directory)


def test_a_checkpoint_of_a_release_belongs_to_the_run_that_loads_it(tmp_path):
    def save(directory, resume=None):
        with accel.get_accelerator("cpu") as acc:
            _, optimizer = toy(acc, Scalar, momentum=0.5)
            acc.register("layer", torch.nn.Linear(1, 1, bias=False))
            _scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
            if resume:
                acc.load(resume)
            acc.save(directory, keep=1)
        return (directory / "ckpt-000001-step-1").exists()

    for name in "abc":
        shutil.copytree(
            ROOT / "tests/promises/checkpoints/version-1",
            tmp_path / name / "ckpt-000001-step-1",
        )
    a, b, c = (tmp_path / name for name in "abc")
    assert [save(a), save(a, resume=a), save(b, resume=c), save(c, resume=c)] == [True, True, True, False]


def test_the_identity_moves_no_generator(tmp_path):
    def draws(saves):
        with accel.get_accelerator("cpu", seed=0) as acc:
            for _ in range(saves):
                acc.save(tmp_path)
            return random.random(), numpy.random.rand(), torch.rand(()).item()

    assert draws(0) == draws(1)


def test_a_save_to_the_checkpoint_that_was_resumed(directory):
    job("a", directory)
    with accel.get_accelerator("cpu") as acc:
        acc.load(resumed := f"{directory}/ckpt-000003-step-0")
        for number in range(3):  # of which the second removes it
            acc.save(resumed, keep=2, extra={"n": f"b{number}"})
        with pytest.raises(AccelError, match=r"is a checkpoint itself.*name='best'"):
            acc.save(f"{directory}/best")
    assert held(directory) == ["a best", "b1", "b2"]


@on(2, backends=["fsdp"])
def test_on_several_processes(make, tmp_path):
    for x, sharded, resumes in [(1, True, False), (2, True, False), (4, False, True)]:
        acc = make(seed=0)
        model, _ = toy(acc)
        if resumes:
            acc.load(tmp_path)
        feed(acc, model, x)
        for name in (None, "best"):
            acc.save(tmp_path, keep=1, name=name, sharded=sharded, blocking=False)
        acc.save(tmp_path / "other")  # which waits for those
    weights = {}
    for path in sorted({*tmp_path.iterdir()} - {tmp_path / "other"}):
        acc.load(path)
        weights[path.name] = model.w.item()
    assert weights == {"best": -6, "best-earlier-000002": -1, "ckpt-000001-step-1": -1, "ckpt-000005-step-2": -6}


@on(2, backends=["cpu", "fsdp"])
def test_a_call_on_the_main_process_alone_is_named(make, tmp_path):
    for name, arguments in [("save", [tmp_path]), ("load", [tmp_path]), ("reduce", [1.0]), ("barrier", [])]:
        acc = make()
        model, _ = toy(acc)
        with pytest.raises(AccelError, match=rf"Every process must call {name}\(\), so not under `if acc") as caught:
            getattr(acc, name)(*arguments) if acc.is_main else feed(acc, model, 1)
        assert "skip_batch" not in str(caught.value)
