"""Saving and resuming where a file that is open or mapped cannot go, and where names and paths differ."""

import gc
import io
import multiprocessing
import os
import sys
import time

import psutil
import pytest
import torch
from safetensors.torch import save_file
from torch.utils.data import DataLoader

import accel
from accel.checkpoint.lock import hold_lock
from accel.tools.cli import main
from tests.support.toys import gap, mlp, samples


def job():
    acc, model = accel.get_accelerator("cpu", seed=0), mlp(dropout=0.2)
    optimizer = torch.optim.AdamW(model.parameters())
    acc.set_up(model, optimizer)
    return acc, model, optimizer, acc.set_up_loader(DataLoader(samples(24), batch_size=4, shuffle=True))


def update(model, optimizer, x):
    model(x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def held_in(folder):
    """The files that this process has open or mapped. Unlike Wine, Windows renames no folder with one."""
    process = psutil.Process()
    files = [*process.open_files(), *process.memory_maps()] if sys.platform == "linux" else []
    return [file.path for file in files if file.path.startswith(str(folder))]


@pytest.mark.parametrize("options", [{}, {"blocking": False}, {"sharded": True}], ids=str)
def test_a_checkpoint_that_was_just_loaded_can_be_rotated_and_replaced(tmp_path, options):
    acc, unbroken, optimizer, loader = job()
    with acc:
        for number, (x, _) in enumerate(loader):
            update(unbroken, optimizer, x)
            for name in (None, "best") if number == 2 else ():
                acc.save(tmp_path, name=name, extra={"table": torch.arange(3)}, **options)

    acc, model, optimizer, loader = job()
    gc.disable()  # nothing may wait for the collector to close a file
    try:
        with acc:
            acc.load_weights(model, tmp_path / "best")
            extras = [acc.load(tmp_path / "best"), acc.load(tmp_path)]
            assert held_in(tmp_path) == []
            for x, _ in loader:
                update(model, optimizer, x)
                last = acc.save(tmp_path, keep=1, **options)
                acc.save(tmp_path, name="best", **options)
    finally:
        gc.enable()
    assert gap(model, unbroken) == 0
    assert [extra["table"].tolist() for extra in extras] == [[0, 1, 2]] * 2
    assert sorted(os.listdir(tmp_path)) == ["best", last.name]
    assert main(["diff", str(last), str(tmp_path / "best")]) == 0


@pytest.mark.parametrize("name", ["weights.safetensors", "weights.pt"])
def test_weights_that_were_just_loaded_can_be_replaced(tmp_path, name):
    acc, model, *_ = job()
    with acc:
        expected = mlp(seed=1)
        (torch.save if name.endswith(".pt") else save_file)(expected.state_dict(), tmp_path / name)
        acc.load_weights(model, tmp_path / name)
        assert held_in(tmp_path) == []
        acc.save_weights(model, tmp_path / "new.safetensors")
        os.replace(tmp_path / "new.safetensors", tmp_path / name)
    assert gap(model, expected) == 0


@pytest.mark.parametrize("other", ["Best", "best.", "best ", "c:best"])
def test_a_snapshot_never_replaces_one_of_another_name(tmp_path, other):
    (tmp_path / "probe" / "best").mkdir(parents=True)
    is_same = (tmp_path / "probe" / other).exists()  # for this disk
    with accel.get_accelerator("cpu") as acc:
        acc.save(tmp_path / "run", name="best", extra={"n": 1})
        if is_same:
            with pytest.raises(accel.AccelError, match=r"Choose another name|plain folder name"):
                acc.save(tmp_path / "run", name=other, extra={"n": 2})
        else:
            assert acc.load(acc.save(tmp_path / "run", name=other, extra={"n": 2})) == {"n": 2}
        assert acc.load(tmp_path / "run" / "best") == {"n": 1}


def test_each_spelling_of_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "my runs"
    spellings = [folder, str(folder), folder.as_posix(), "my runs", f"file:///{folder.as_posix().lstrip('/')}"]
    with accel.get_accelerator("cpu") as acc:
        for spelling in spellings:
            acc.save(spelling)
    assert (os.listdir(tmp_path), len(os.listdir(folder))) == (["my runs"], len(spellings))


def test_the_command_prints_a_name_that_its_encoding_lacks(tmp_path, monkeypatch):
    with accel.get_accelerator("cpu") as acc:
        acc.save(tmp_path, name="最良")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(pipe := io.BytesIO(), "cp1252", write_through=True))
    assert main(["inspect", str(tmp_path)]) == 0
    assert pipe.getvalue().decode().splitlines()[1].split()[::4] == ["\\u6700\\u826f", "whole"]


def hold_the_lock(directory, is_held):
    with hold_lock(directory, 0):
        is_held.set()
        time.sleep(120)


def test_the_lock_keeps_out_another_process_until_its_holder_dies(tmp_path):
    context = multiprocessing.get_context("spawn" if sys.platform != "linux" else "fork")
    holder = context.Process(target=hold_the_lock, args=(tmp_path, is_held := context.Event()))
    holder.start()
    try:
        assert is_held.wait(120)
        with pytest.raises(accel.AccelError, match="Another job has been saving"), hold_lock(tmp_path, 0.1):
            pass
    finally:
        holder.kill()
    with hold_lock(tmp_path, 60) as is_locked:
        assert is_locked
    assert os.listdir(tmp_path) == []
