"""Scripts that would leak, lose or repeat samples are stopped, and those that only look like them are not."""

import itertools
import random

import numpy
import pytest
import torch
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    random_split,
)

from accel import AccelError
from tests.support.pool import on
from tests.support.toys import feed, forbid_warnings, near, toy

VALUES = torch.arange(32.0)


class Own(Dataset):
    def __init__(self, rows, **others):
        self.rows, self.others = rows, others

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return random.SystemRandom().random()


def half():
    return torch.randperm(32)[:16]


@on(2, backends=["cpu"])
def test_a_split_that_differs_between_processes_is_refused(make):
    acc = make(seed=0)
    model, _ = toy(acc)
    leaking = [
        random_split(VALUES, [16, 16])[0],
        Subset(VALUES, half()),
        ConcatDataset([TensorDataset(VALUES), Subset(VALUES, half().tolist())]),
        VALUES[half()],
        TensorDataset(torch.eye(32)[:, None].cumsum(2)[half()]),
        Own(Subset(VALUES, half().numpy())),
        Own([(f"cats/{index}.jpg", 0) for index in half()]),
        Own(range(16), columns={"ids": VALUES[half()].numpy()}),
    ]
    for dataset, options in itertools.product(leaking, ({}, {"train": False})):
        with pytest.raises(AccelError, match="dataset differs between processes"):
            acc.set_up_loader(DataLoader(dataset, 2), **options)
    acc.set_up_loader(DataLoader(resplit := Own(VALUES[:16])))
    resplit.rows = VALUES[half()]
    with pytest.raises(AccelError, match=r"differs between processes, in dataset\.rows"):
        acc.set_up_loader(DataLoader(resplit))
    with pytest.raises(AccelError, match="give different batches"):
        list(acc.set_up_loader(DataLoader(VALUES, sampler=SubsetRandomSampler(half())), train=False))
    with pytest.raises(AccelError, match="not dealing the same batches"):
        feed(acc, model, next(iter(acc.set_up_loader(DataLoader(VALUES, sampler=SubsetRandomSampler(half()))))))
    assert model.w == 0


@on(2, backends=["cpu"])
def test_datasets_that_differ_harmlessly_are_not(make):
    acc = make(seed=0)
    toy(acc)
    cached = Own(range(16), cache=numpy.zeros(16), rank=acc.rank, generator=numpy.random.default_rng())
    harmless = [
        random_split(VALUES, [16, 16], generator=torch.Generator().manual_seed(0))[0],
        Subset(VALUES, random.sample(range(32), 16)),
        Own([f"/scratch/host-{acc.rank}/{index}.jpg" for index in range(16)]),
        Own(VALUES * (1 + 1e-6 * acc.rank), cache=[None if acc.rank else 1] * 32),
        cached,
    ]
    assert [len(acc.set_up_loader(DataLoader(dataset, 8))) for dataset in harmless] == [1, 1, 1, 2, 1]
    cached.others["cache"][acc.rank] = 1
    assert len(acc.set_up_loader(DataLoader(cached, 8))) == 1
    assert [len(acc.set_up_loader(DataLoader(VALUES[half()], 8), sharded=told)) for told in (True, False)] == [2, 1]


@pytest.mark.torch_version
@on(1, 2, backends=["cpu"])
def test_a_loop_over_the_plain_loader(make):
    forbid_warnings()
    for plain in (DataLoader(torch.ones(4)), [torch.ones(1)] * 4):
        acc = make()
        model, _ = toy(acc)
        acc.set_up_loader(plain)
        if acc.world_size == 1:
            assert feed(acc, model, *plain)[-1].index == 4
        else:
            with pytest.raises(AccelError, match=r"loader = acc\.set_up_loader\(loader\)"):
                feed(acc, model, *plain)
            assert model.w == 0

    acc = make()
    model, _ = toy(acc)
    loader = acc.set_up_loader(plain := DataLoader(torch.ones(2 * acc.world_size)))
    feed(acc, model, 1)  # a warm-up
    assert len(list(plain)) == 2 * acc.world_size
    for x in loader:
        feed(acc, model, x)
    acc.set_up_loader(plain := DataLoader(torch.ones(4), sampler=DistributedSampler(range(4), 2, acc.rank)))
    feed(acc, model, *plain)
    assert model.w.item() == near(-5)


@on(2, backends=["cpu"])
def test_an_evaluation_over_the_plain_loader(make):
    acc, plain = make(), DataLoader(torch.ones(4))
    acc.set_up_loader(plain, train=False)
    with pytest.raises(AccelError, match=r"loader = acc\.set_up_loader\(loader, train=False\)"):
        list(plain)
    share = acc.set_up_loader(plain, train=False)
    assert (len(list(plain)), len(list(share))) == (4, 2)  # as for rank 0 alone
    del share
    assert len(list(plain)) == 4


@on(2, backends=["cpu"])
def test_a_validation_loader_without_train_false(make):
    acc = make()
    for samples, seen_at_most, drives in ((7, 3, True), (1, 1, True), (3, 2, False)):
        seen = []
        with pytest.raises(AccelError, match="pass train=False"):
            seen.extend(acc.set_up_loader(DataLoader(VALUES[:samples]), drives=drives))
        assert len(seen) == seen_at_most


@on(2, backends=["cpu"])
def test_a_filler_of_a_loader_beside_the_driver(make):
    def train(driving, beside, *, asks):
        acc = make()
        model, _ = toy(acc)
        side = acc.set_up_loader(DataLoader(torch.ones(beside)), drives=False)
        for y, x in zip(side, acc.set_up_loader(DataLoader(torch.ones(driving))), strict=False):
            feed(acc, model, x + (0 if asks and side.is_filler else y))
        return model.w.item()

    forbid_warnings()
    assert (train(3, 3, asks=False), train(4, 3, asks=True)) == near((-4, -3.5))
    with pytest.raises(AccelError, match="drives=False has a filler"):
        train(4, 3, asks=False)


@on(1, 2, backends=["cpu"])
def test_a_resume_that_also_skips_by_itself(make, tmp_path):
    from accelerate import skip_first_batches

    def start(name):
        acc = make()
        model, _ = toy(acc)
        loader = acc.set_up_loader(DataLoader(VALUES[: 8 * acc.world_size]))
        acc.load(tmp_path / name / "run")
        return acc, model, loader

    for done, is_picky in ((1, False), (3, False), (6, False), (3, True)):
        acc, model, loader = start(name := f"{done} {is_picky}")
        for number, x in enumerate(itertools.islice(loader, done)):
            if number or not is_picky:
                feed(acc, model, x)
        acc.save(tmp_path / name / "run")
        for skip in (lambda loader, count: itertools.islice(loader, count, None), skip_first_batches):
            acc, model, loader = start(name)
            with pytest.raises(AccelError, match="Remove the script's own skipping"):  # noqa: PT012
                for x in itertools.chain(skip(loader, done), (x for _ in range(1) for x in loader)):
                    feed(acc, model, x)
        if done == 3:  # a `continue` on bad batches is another matter
            acc, model, loader = start(name)
            steps = [feed(acc, model, x)[0] for x in itertools.islice(loader, 1 + is_picky, None)]
            assert steps[-1].index == 7 - 2 * is_picky


def read_shards(make, directory, *, gives_up=False):
    acc = make()
    model, _ = toy(acc)
    loader = acc.set_up_loader(DataLoader(VALUES[acc.rank :: acc.world_size]), sharded=True)
    acc.load(directory)
    if gives_up:
        loader.set_epoch(loader.epoch + 1)
    try:
        feed(acc, model, x := next(iter(loader)))
    except AccelError as error:
        return str(error)
    finally:
        acc.save(directory)
    return loader.epoch, x.item()


def test_a_sharded_loader_that_is_resumed_on_another_count(pools, tmp_path):
    def on_split(processes, **arguments):
        return pools.run(processes, __name__, "read_shards", "cpu", {"directory": tmp_path, **arguments})

    assert on_split(2) == [(0, 0), (0, 1)]
    for _ in range(2):  # its save does not make the place look sound
        assert "2 way(s), and now 1" in on_split(1)[0]
    assert on_split(1, gives_up=True) == [(1, 0)]


class Example:
    def __init__(self, number):
        self.number = number


class Windows(torch.utils.data.Dataset):
    def __init__(self, entries, each):
        self.entries, self.each = entries, each

    def __len__(self):
        return len(self.entries) * self.each

    def __getitem__(self, index):
        return index


@on(2, backends=["cpu"])
def test_records_and_entries_with_several_samples_are_compared_too(make):
    acc = make()
    order = torch.arange(16).roll(acc.rank)
    for dataset in (Windows([Example(number) for number in order.tolist()], 1), Windows(order.numpy(), 3)):
        with pytest.raises(AccelError, match=r"differs between processes, in dataset\.entries"):
            acc.set_up_loader(DataLoader(dataset))
