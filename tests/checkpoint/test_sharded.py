"""With `sharded=True` each process writes its own shards, and format 1's promises hold."""

import functools
import json
import os
import resource
import shutil
import threading
from contextlib import chdir, contextmanager, nullcontext
from unittest import mock

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import DataLoader

from accel import AccelError
from accel.checkpoint import format, shard_reader, shard_writer
from accel.checkpoint.local import LocalStorage
from accel.tools.cli import main
from tests.checkpoint import test_resume
from tests.checkpoint.test_files import flip_a_bit, names
from tests.checkpoint.test_streaming import odd_model
from tests.support.pool import ALL_BACKENDS, layouts, on
from tests.support.toys import feed, gap, mlp, samples, told, toy, train, train_plainly

pytestmark = pytest.mark.torch_version
OPTIMIZERS = {
    "AdamW": functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-3),
    "Adafactor": functools.partial(torch.optim.Adafactor, eps=(1e-6, 1e-3)),  # its state has other shapes
}


def small_pieces():
    """Toy tensors are then dealt out and read in pieces, as large ones are."""
    return mock.patch.multiple(shard_writer, _SMALL_BYTES=64), mock.patch.multiple(shard_reader, PIECE_BYTES=40)


def one_more_epoch(make, directory, optimizer="AdamW", build=mlp, **config):
    """Resumes, trains, saves, and returns the weights."""
    dealing, reading = small_pieces()
    with make(global_batch_size=12, **config) as acc, dealing, reading:
        model = build()
        acc.set_up(model, OPTIMIZERS[optimizer](model.parameters()))
        loader = acc.set_up_loader(DataLoader(samples(24), batch_size=1))
        acc.load(directory)
        train(acc, model, loader, loader.epoch + 1)
        acc.save(directory, keep=1, sharded=True, blocking=loader.epoch % 2)
        weights = {key: tensor.tolist() for key, tensor in acc.state_dict(model).items()}
    return weights


def assert_goes_on_as_plain(pools, directory, stages, optimizer="AdamW", build=mlp):
    for processes, backend, config in stages:
        arguments = {"directory": directory, "optimizer": optimizer, "build": build, **config}
        weights = pools.run(processes, __name__, "one_more_epoch", backend, arguments)[0]
    plain = build()
    train_plainly(plain, OPTIMIZERS[optimizer](plain.parameters()), samples(24), 12, len(stages))
    assert gap({key: torch.tensor(tensor) for key, tensor in weights.items()}, plain) < 1e-5
    (last,) = directory.iterdir()
    assert (last.name, main(["inspect", str(last)])) == (f"ckpt-{len(stages):06}-step-{2 * len(stages)}", 0)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_run_goes_on_as_plain_pytorch_across_backends_and_counts(pools, tmp_path, optimizer):
    zero = {"shard_optimizer": True}
    stages = [(3, "fsdp", {}), (2, "fsdp", {}), (3, "ddp", zero), (2, "ddp", zero), (1, "cpu", {}), (2, "apex", {})]
    assert_goes_on_as_plain(pools, tmp_path, [*stages, (3, "fsdp", {}), (2, "ddp", {})], optimizer)


@pytest.mark.parametrize(("processes", "backend"), layouts([1, 2], ["cpu", *ALL_BACKENDS[4:]]))
def test_also_on_the_other_backends(pools, tmp_path, processes, backend):
    assert_goes_on_as_plain(pools, tmp_path, [(2, "fsdp", {}), (processes, backend, {}), (1, "cpu", {})])


def test_with_bitwise_that_is_to_the_last_bit(pools, tmp_path):
    def run(directory, *stages):
        for processes, backend, config in stages:
            arguments = {"directory": tmp_path / directory, "bitwise": True, **config}
            weights = pools.run(processes, __name__, "one_more_epoch", backend, arguments)[0]
        return weights

    moving = run("a", (3, "fsdp", {}), (2, "ddp", {"shard_optimizer": True}), (2, "fsdp", {}))
    assert moving == run("b", *[(1, "cpu", {})] * 3)
    assert main(["diff", str(tmp_path / "a"), str(tmp_path / "b")]) == 0


@on(2, backends=["apex", "fsdp"])
def test_a_resume_on_the_same_layout_is_bit_exact(make, tmp_path):
    def make_sharded(**config):
        acc = make(**config)
        acc.save = functools.partial(acc.save, sharded=True)
        return acc

    case = {"stop_at": 4, "opt_level": "O2", "loss_scale_growth_interval": 3, "max_loss_scale": 2**17}
    test_resume.check_bit_exact(make_sharded, tmp_path, case)
    assert next(tmp_path.glob("saved/*/index.json"))


def put_together(checkpoint, file):
    """As the docs describe the format, with no accel."""
    tensors = {}
    for name, entry in json.loads((checkpoint / "index.json").read_text())[file].items():
        tensors[name] = whole = torch.zeros(entry["shape"], dtype=getattr(torch, entry["dtype"]))
        for rank, start, offsets, sizes in entry["chunks"]:
            part = whole[tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))]
            raw = (checkpoint / f"shard-{rank:05}.safetensors").read_bytes()[start : start + part.nbytes]
            part.copy_(torch.frombuffer(bytearray(raw), dtype=whole.dtype).view(sizes))
    return tensors


def assert_holds_what_format_1_does(acc, directory, tied_bytes=0):
    with small_pieces()[0]:
        sharded, whole = acc.save(directory, name="sharded", sharded=True), acc.save(directory, name="whole")
    expected = {path.name: safetensors.torch.load_file(path) for path in whole.glob("*.safetensors")}
    torch.testing.assert_close({file: put_together(sharded, file) for file in expected}, expected, rtol=0, atol=0)
    assert (sharded / "state.json").read_text() == (whole / "state.json").read_text()
    written = [safetensors.torch.load_file(path) for path in sharded.glob("shard-*")]
    sizes = [sum(tensor.nbytes for file in files for tensor in file.values()) for files in (written, expected.values())]
    assert sizes[0] == sizes[1] - tied_bytes
    return len(written)


@pytest.mark.parametrize("shard_optimizer", [False, True])
@on(3, backends=["ddp", "fsdp"])
def test_each_process_writes_a_part_and_nothing_twice(make, tmp_path, shard_optimizer):
    def set_up(seed):
        acc, model, teacher = make(shard_optimizer=shard_optimizer), odd_model(seed), nn.Linear(20, 20)
        model.forward = lambda x: (model[1](x) * model[2](x)).sum() * model.scale
        acc.set_up(model, torch.optim.AdamW(model.parameters()))
        acc.set_up(teacher)
        acc.register("own", own := nn.Embedding.from_pretrained(torch.full((9, 9), acc.rank + seed + 0.0)))
        return acc, model, own

    acc, model, _ = set_up(1)
    feed(acc, model, torch.ones(40))
    assert assert_holds_what_format_1_does(acc, tmp_path, tied_bytes=5 * 40 * 4) == 3
    assert main(["diff", str(tmp_path / "sharded"), str(tmp_path / "whole")]) == 0
    (first, first_model, own), (second, second_model, _) = set_up(2), set_up(2)
    first.load(tmp_path / "sharded")
    second.load_weights(second_model, tmp_path / "sharded")
    acc.load(tmp_path / "whole")
    assert own.weight.unique().tolist() == [1 + acc.rank]
    torch.testing.assert_close(second.state_dict(second_model)["1.weight"], acc.state_dict(model)["1.weight"])
    for value, its_model in ((acc, model), (first, first_model)):
        feed(value, its_model, torch.ones(40))
    saved, loaded = acc.state_dict(model), first.state_dict(first_model)
    del saved["3.offset"], loaded["3.offset"]  # which blends in what it had
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0)


@on(2, backends=["fsdp"])
def test_a_damaged_checkpoint_is_passed_over(make, tmp_path):
    acc = make()
    model, _ = toy(acc, momentum=0.5)
    for file in ("manifest.json", "index.json", "state.json", "shard-00000.safetensors", "shard-00001.safetensors"):
        for damage in (flip_a_bit, os.unlink, lambda path: os.truncate(path, path.stat().st_size - 1)):
            directory = tmp_path / f"{file}-{damage.__name__}"
            older, w = acc.save(directory, sharded=True, extra={"n": 0}), model.w.item()
            feed(acc, model, 1)
            newer = acc.save(directory, sharded=True)
            if acc.is_main:
                damage(newer / file)
            with told(f"damaged checkpoint, .*{file}") if acc.is_main else nullcontext():
                assert (acc.load(directory), model.w.item()) == ({"n": 0}, w)
            assert [main([*command, str(newer)]) for command in (["inspect"], ["diff", str(older)])] == [1, 2]
            with pytest.raises(AccelError, match=r"Every checkpoint .* is damaged"):
                acc.load(newer)
            last = acc.save(directory, keep=2)
            assert names(directory) == [older.name, newer.name, last.name]
    last = acc.save(directory, keep=1, sharded=True)
    assert names(directory) == [newer.name, last.name]


@contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@on(3, backends=["fsdp"])
def test_a_write_that_fails_on_one_process_raises_on_all(make, tmp_path):
    acc = make()
    acc.set_up(mlp())
    good = acc.save(tmp_path, keep=1, sharded=True)
    for rank, blocking in [(0, True), (2, True), (0, False), (2, False)]:
        with files_of_at_most(50) if acc.rank == rank else nullcontext():
            if not blocking:
                acc.save(tmp_path, keep=1, sharded=True, blocking=False)
            with pytest.raises(AccelError, match="File too large" if acc.rank == rank else "Cannot write"):
                acc.save(tmp_path, keep=1, sharded=True)
        acc.barrier()
        assert names(tmp_path) == [good.name]
        acc.barrier()
    with pytest.raises(AccelError, match=r"different options \(rank 0: sharded=True.*rank 1, 2: sharded=False"):
        acc.save(tmp_path, sharded=acc.is_main)


@on(2, backends=["fsdp"])
def test_a_background_save_holds_the_state_of_its_call_and_waits_for_every_process(make, tmp_path):
    acc = make()
    model, _ = toy(acc, momentum=0.5)
    feed(acc, model, 1)
    may_write, add_file = threading.Event(), format.add_file
    held_back = mock.patch.object(format, "add_file", lambda *given: may_write.wait(60) and add_file(*given))
    with held_back if acc.rank else nullcontext():
        path = acc.save(tmp_path, sharded=True, blocking=False)
        feed(acc, model, 1)
        assert not any(acc.gather([path.exists()]))
        may_write.set()
        acc.load(tmp_path)
    feed(acc, model, 0)
    assert (model.w.item(), len(names(path))) == (-1.5, 5)

    hasty = make(timeout=4)
    toy(hasty)
    with mock.patch.object(LocalStorage, "add", side_effect=OSError(5, "Gone")) if acc.rank else nullcontext():
        hasty.save(tmp_path, sharded=True, blocking=False, keep=1)
        with pytest.raises(AccelError, match="Gone" if acc.rank else "rank 1 did not finish writing.* for 2 s"):
            hasty.close()
    acc.barrier()
    assert names(tmp_path) == [path.name]


@on(2, backends=["ddp"])
def test_storage_that_is_not_shared_is_named(make, tmp_path):
    acc = make()
    toy(acc)
    (host := tmp_path / str(acc.rank)).mkdir()
    path = acc.save(tmp_path / "0" / "run", sharded=True)
    with chdir(host), pytest.raises(AccelError, match="all processes read it, and rank 1 does not see it"):
        acc.load("run")
    with pytest.raises(AccelError, match="needs storage that all processes share, and rank 1 does not see"):
        acc.save("memory://of-each-process", sharded=True)
    assert (acc.load("memory://of-each-process"), acc.load(path)) == (None, {})


@on(2, backends=["fsdp"])
def test_a_snapshot_that_another_job_replaces_during_a_load_is_an_error(make, tmp_path):
    acc = make()
    model, _ = toy(acc)
    best = acc.save(tmp_path, name="best", sharded=True)
    feed(acc, model, 1)
    better = acc.save(tmp_path, name="better", sharded=True)

    def replace_and_read(*arguments, read=shard_reader.ShardReceiver._fill):
        if acc.is_main:
            shutil.copytree(better, best, dirs_exist_ok=True)
        acc.barrier()
        read(*arguments)

    with (
        mock.patch.object(shard_reader.ShardReceiver, "_fill", replace_and_read),
        pytest.raises(AccelError, match="Load again"),
    ):
        acc.load(best)
