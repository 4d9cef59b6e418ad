"""Checkpoints on disk: rotation, damage, failed writes, other people's files, and weights alone."""

import argparse
import json
import os
import random
import resource
import shutil
import subprocess
import threading
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
from torch import nn

import accel
from accel import AccelError
from accel.checkpoint import store
from accel.tools.cli import main
from tests.support.pool import on
from tests.support.toys import feed, gap, mlp, toy, weights_of


@pytest.fixture
def acc():
    with accel.get_accelerator("cpu") as acc:
        acc.model, _ = toy(acc, momentum=0.5)
        yield acc


def save_steps(acc, directory, count, **options):
    return [feed(acc, acc.model, 1) and acc.save(directory, extra={"n": n}, **options) for n in range(count)]


def names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_rotation_spares_snapshots_and_other_peoples_files(acc, tmp_path):
    directory = tmp_path / "mes essais, été [1]"
    assert acc.load(directory) is None
    acc.save(directory, name="initial", keep=1)
    assert acc.load(directory) == {}
    (first,) = save_steps(acc, directory, 1)
    for foreign in ("notes.txt", "ckpt-old/model.safetensors", "logs/manifest.json", first / "model-16.safetensors"):
        (directory / foreign).parent.mkdir(exist_ok=True)
        (directory / foreign).write_text("mine")
    save_steps(acc, directory, 3, keep=2)
    save_steps(acc, directory, 2, name="best")

    (left,) = directory.glob("left-from-ckpt-000002-step-1-*")
    assert names(left) == ["model-16.safetensors"]
    kept = ["ckpt-000004-step-3", "ckpt-000005-step-4"]
    assert names(directory) == ["best", *kept, "ckpt-old", "initial", left.name, "logs", "notes.txt"]
    assert [acc.load(directory / name) for name in ("", "best", kept[0], "initial")] == [
        {"n": 2},
        {"n": 1},
        {"n": 1},
        {},
    ]
    assert acc.save(directory).name == "ckpt-000008-step-0"  # the newest, whatever its step


def test_a_kill_between_the_two_renames_of_a_snapshot(acc, tmp_path):
    save_steps(acc, tmp_path, 1, name="best")
    (tmp_path / "best").rename(tmp_path / ".accel-replaced-best")
    assert acc.load(tmp_path / "best") == {"n": 0}
    acc.save(tmp_path)
    assert names(tmp_path) == ["best", "ckpt-000002-step-1"]


def test_the_next_save_clears_what_a_kill_left_and_spares_other_files(acc, tmp_path):
    (best,) = save_steps(acc, tmp_path, 1, name="best")
    shutil.copytree(best, tmp_path / ".accel-replaced-best")
    for number, files in enumerate([["model.safetensors", "state.json"], ["state.json", "notes.txt"]]):
        (scratch := tmp_path / f".accel-scratch-{number:012}").mkdir()
        for name in files:
            (scratch / name).write_text("cut off")
    acc.save(tmp_path)
    (left,) = tmp_path.glob("left-from-*")
    assert (names(tmp_path), names(left)) == (["best", "ckpt-000002-step-1", left.name], ["notes.txt"])


def test_a_snapshot_that_has_lost_its_manifest_is_no_fresh_start(acc, tmp_path):
    (best,) = save_steps(acc, tmp_path, 1, name="best")
    (best / "manifest.json").unlink()
    with pytest.raises(AccelError, match=r"is damaged .*manifest\.json is missing"):
        acc.load(tmp_path)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[random.Random(0).randrange(len(data) // 2, len(data))] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [flip_a_bit, Path.unlink, lambda path: os.truncate(path, path.stat().st_size - 1)])
@pytest.mark.parametrize("file", ["manifest.json", "state.json", "state.safetensors", "model.safetensors"])
def test_a_damaged_checkpoint_is_passed_over(acc, tmp_path, capsys, file, damage):
    acc.save(tmp_path, name="initial")
    older, newer = save_steps(acc, tmp_path, 2)
    assert main(["inspect", str(tmp_path)]) == 0
    damage(newer / file)
    with pytest.warns(UserWarning, match=f"damaged checkpoint, .*step-2: {file}"):
        assert (acc.load(tmp_path), acc.model.w.item()) == ({"n": 0}, -1)
    assert main(["inspect", str(tmp_path)]) == 1
    *_, whole, damaged = (line.split() for line in capsys.readouterr().out.splitlines())
    assert (whole[:2], whole[3:], damaged[4:6]) == ([older.name, "1"], ["kB", "whole"], ["damaged:", file])
    damage(older / file)
    for path in (tmp_path, older):
        with pytest.raises(AccelError, match=r"Every checkpoint .* is damaged"):
            acc.load(path)


def test_a_checkpoint_seen_to_be_damaged_does_not_push_out_a_whole_one(acc, tmp_path):
    older, newer = save_steps(acc, tmp_path, 2)
    flip_a_bit(newer / "model.safetensors")
    with pytest.warns(UserWarning, match="damaged"):
        acc.load(tmp_path)
    acc.save(tmp_path, keep=2)
    assert older.exists()


def test_a_newer_version_is_refused_by_name_and_never_rotated(acc, tmp_path):
    _, newer = save_steps(acc, tmp_path, 2)
    (newer / "manifest.json").write_text(json.dumps({"format": "accel-checkpoint", "version": 7}))
    with pytest.raises(AccelError, match="format version 7, and this accel reads up to 2"):
        acc.load(tmp_path)
    acc.save(tmp_path, keep=1)
    assert newer.exists()


def test_bad_arguments(acc, tmp_path):
    (tmp_path / "mine" / "notes").mkdir(parents=True)
    (tmp_path / "file").touch()
    for call, message in [
        (lambda: acc.save(tmp_path, keep=0), "1 or more"),
        (lambda: acc.save(tmp_path, keep=True), "keep=True. Give a count"),
        (lambda: acc.save(tmp_path, name="../up"), "plain folder name"),
        (lambda: acc.save(tmp_path, name="mine"), "is not a checkpoint, so it is left alone"),
        (lambda: acc.save(tmp_path, extra={"args": argparse.Namespace()}), "the Namespace at extra/args"),
        (lambda: acc.save(tmp_path / "file"), "Cannot write"),
        (lambda: acc.load(tmp_path / "file"), "use load_weights"),
        (lambda: acc.load(tmp_path / "ckpt-000009-step-9"), "There is no checkpoint at"),
        (lambda: acc.register("count", 3), "needs state_dict"),
    ]:
        with pytest.raises(AccelError, match=message):
            call()
    assert names(tmp_path) == ["file", "mine"]


@pytest.mark.parametrize("blocking", [True, False])
@on(2, backends=["ddp"])
def test_a_write_that_fails_on_one_process_raises_on_all(make, tmp_path, blocking):
    acc = make()
    model, _ = toy(acc)
    good = acc.save(tmp_path, keep=1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        if not blocking:
            acc.save(tmp_path, keep=1, blocking=False)
        with pytest.raises(AccelError, match=r"Cannot write .*File too large\. Earlier checkpoints are untouched"):
            acc.save(tmp_path, keep=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert names(tmp_path) == [good.name]
    feed(acc, model, 1)
    assert acc.save(tmp_path, keep=1).exists()


def test_a_full_disk(acc, tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", tmp_path], timeout=30).returncode:
        pytest.skip("mounting a small file system is not allowed here")
    try:
        (good,) = save_steps(acc, tmp_path, 1)
        with pytest.raises(AccelError, match="No space left on device"):
            acc.save(tmp_path, keep=1, extra={"large": torch.ones(2**17)})
        assert (names(tmp_path), acc.load(tmp_path)) == ([good.name], {"n": 0})
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True, timeout=30)


def test_a_background_save_holds_the_state_of_its_call(acc, tmp_path):
    may_write, commit = threading.Event(), store.commit
    with mock.patch.object(store, "commit", lambda *arguments: may_write.wait(60) and commit(*arguments)):
        (path,) = save_steps(acc, tmp_path, 1, blocking=False)
        feed(acc, acc.model, 1)
        assert not path.exists()
        may_write.set()
        acc.load(tmp_path)
    feed(acc, acc.model, 0)
    assert acc.model.w.item() == -1.5
    with mock.patch.object(store, "commit", side_effect=OSError(5, "Input/output error")):
        acc.save(tmp_path, blocking=False)
        with pytest.raises(AccelError, match=r"blocking=False failed.*Input/output error"):
            acc.close()


class Parent(nn.Module):
    def __init__(self, compiled=False):
        super().__init__()
        self.module, tied = nn.Linear(2, 2), nn.Linear(2, 2)
        tied.weight = self.module.weight
        self.tied = torch.compile(tied) if compiled else tied


@on(1, 2)
def test_the_weights_have_the_plain_models_keys_and_load_without_accel(make, tmp_path):
    acc = make()
    model, _, _ = acc.set_up(torch.compile(Parent(compiled=True)))
    plain = Parent()
    plain.load_state_dict(safetensors.torch.load_file(acc.save(tmp_path) / "model.safetensors"))
    assert all(map(torch.equal, weights_of(plain).values(), weights_of(model).values()))
    acc = make()
    other, _, _ = acc.set_up(Parent())
    acc.load(tmp_path)
    assert gap(other, plain) == 0


@on(1, 2, backends=["cpu"])
def test_load_weights_from_every_kind_of_file(make, tmp_path):
    acc = make(seed=0)
    source, _, _ = acc.set_up(Parent())
    state = {key: value.clone() for key, value in source.state_dict().items()}
    paths = [acc.save(tmp_path / "run"), tmp_path / "run", *(tmp_path / name for name in "abcde")]
    if acc.is_main:
        safetensors.torch.save_file({key: state[key] for key in state if key != "tied.weight"}, paths[2])
        torch.save(state, paths[3])
        torch.save({"model": {f"module.{key}": state[key] for key in state}, "args": argparse.Namespace(a=1)}, paths[4])
        torch.save({f"module._orig_mod.{key}": state[key] for key in state}, paths[5])
        torch.save(state, paths[6], _use_new_zipfile_serialization=False)
    for path in paths:
        model = Parent()
        assert acc.load_weights(model, path) == ([], [])
        assert gap(model, source) == 0

    model = nn.ModuleDict({"module": nn.Linear(2, 2), "head": nn.Linear(2, 1, bias=False)})
    with pytest.raises(AccelError, match=r"missing: head\.weight; unexpected: tied\.weight, tied\.bias.*strict=False"):
        acc.load_weights(model, paths[3])
    keys = acc.load_weights(model, paths[3], strict=False)
    assert (keys.missing_keys, keys.unexpected_keys) == (["head.weight"], ["tied.weight", "tied.bias"])
    assert torch.equal(model["module"].bias, source.module.bias)


def test_load_weights_runs_no_code_and_names_bad_files(acc, tmp_path):
    class Trap:
        def __reduce__(self):
            return shutil.rmtree, (str(tmp_path),)

    torch.save({"model": Trap()}, tmp_path / "trap.pt")
    torch.save({"epoch": 3}, tmp_path / "empty.pt")
    (tmp_path / "text.pt").write_text("not weights")
    for name, message in [
        ("trap", "running its code"),
        ("empty", "no state_dict"),
        ("text", "damaged"),
        ("no", "no weights"),
    ]:
        with pytest.raises(AccelError, match=message):
            acc.load_weights(mlp(), tmp_path / f"{name}.pt")
    assert tmp_path.exists()
