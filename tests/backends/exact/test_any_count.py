"""An update has the same batches on any number of processes, whether or not that divides them."""

import itertools
import logging

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import accel
from accel import AccelError, ConfigError
from tests.support.pool import ALL_BACKENDS, on
from tests.support.toys import feed, forbid_warnings, near, toy

VALUES = torch.arange(1.0, 24.0)  # 12 batches of 2, but for the last


class Counting(IterableDataset):
    """A stream with a state of its own."""

    def __init__(self, values):
        self.values, self.place = values, 0

    def __iter__(self):
        while self.place < len(self.values):
            self.place += 1
            yield self.values[self.place - 1]
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def set_up_loader(acc, kind):
    batches = list(VALUES.split(2))
    if kind.startswith("sharded"):
        own = batches[acc.rank :: acc.world_size]
        return acc.set_up_loader(own if kind == "sharded" else Counting(own), sharded=True)
    loaders = {
        "map": DataLoader(VALUES, 2),
        "batch sampler": DataLoader(VALUES, batch_sampler=[tensor.tolist() for tensor in torch.arange(23).split(2)]),
        "no batch size": DataLoader(batches, batch_size=None),
        "stream": DataLoader(Counting(VALUES), 2),
    }
    return acc.set_up_loader(loaders[kind])


KINDS = ["map", "batch sampler", "no batch size", "stream", "sharded", "sharded stream"]


def means(per_update):
    """Worked out on paper: each update of the toy subtracts the mean of its samples."""
    return [tensor.mean().item() for tensor in VALUES.split(2 * per_update)]


@on(2, 3, backends=ALL_BACKENDS)
def test_every_kind_of_loader(make):
    forbid_warnings()
    for kind, per_update in itertools.product(KINDS, (1, 5)):
        with make(batches_per_update=per_update) as acc:
            if acc.backend != "cpu" and kind != "map":
                continue
            model, _ = toy(acc)
            loader = set_up_loader(acc, kind)
            steps = [feed(acc, model, x)[0] for x in loader]
            assert [step.grad_norm.item() for step in steps if step] == near(means(per_update)), (kind, per_update)
            assert model.w.item() == near(-sum(means(per_update)))
            if "stream" not in kind:
                assert (len(loader), loader.updates_per_epoch) == (len(steps), len(means(per_update)))


def go_on(make, directory, kind, per_update, updates):
    acc = make(batches_per_update=per_update)
    model, _ = toy(acc)
    loader, norms = set_up_loader(acc, kind), []
    forbid_warnings()
    acc.load(directory)
    for x in (x for _ in range(loader.epoch, 2) for x in loader):
        norms += [step.grad_norm.item() for step in feed(acc, model, x) if step]
        if len(norms) == updates:
            break
    acc.save(directory)
    return norms


@pytest.mark.parametrize(("kind", "per_update"), [*((kind, 5) for kind in KINDS), ("sharded stream", 2)])
def test_a_job_that_loses_a_process_goes_on_with_the_same_run(pools, tmp_path, kind, per_update):
    arguments, norms = {"directory": tmp_path, "kind": kind, "per_update": per_update}, []
    counts = itertools.cycle([3] if kind.startswith("sharded") else [3, 2, 1])  # shards belong to one process count
    for _, count in zip(2 * means(per_update), counts, strict=False):
        norms += pools.run(count, __name__, "go_on", "cpu", arguments | {"updates": 1})[0]
    assert norms == near(2 * means(per_update))


@on(3, backends=["cpu"])
def test_a_loader_beside_the_driver_keeps_its_pairs(make):
    forbid_warnings()
    acc = make(global_batch_size=8)
    model, _ = toy(acc)
    side = acc.set_up_loader(DataLoader(VALUES.flip(0), 2), drives=False)
    for x, y in zip(acc.set_up_loader(DataLoader(VALUES, 2)), side, strict=True):
        feed(acc, model, x * y)
    assert model.w.item() == near(-sum(tensor.mean().item() for tensor in (VALUES * VALUES.flip(0)).split(8)))


@on(3, backends=["cpu"])
def test_the_log_says_what_the_fillers_waste(make):
    lines = []
    logger = logging.Logger("own")
    logger.info = lines.append
    make(batches_per_update=6, logger=logger)
    make(batches_per_update=5, logger=logger)
    acc = make(global_batch_size=8, logger=logger)
    for _ in range(2):
        acc.set_up_loader(DataLoader(VALUES, 2))
    if acc.is_main:
        assert ["fillers" in line for line in lines] == [False, True, False, True]
        assert lines[1].endswith(
            "5 batch(es) per update on 3 processes: 1 of every 6 are fillers, which waste 17% of the work"
        )
        assert lines[3].endswith("2 of every 6 are fillers, which waste 33% of the work")


@on(2, backends=["cpu"])
def test_with_no_loader_the_count_must_divide(make):
    acc = make(batches_per_update=4)
    model, _ = toy(acc)
    assert [bool(step) for step in feed(acc, model, 1, 3)] == [False, True]
    acc = make(batches_per_update=3)
    model, _ = toy(acc)
    with pytest.raises(AccelError, match="do not divide among 2 processes"):
        feed(acc, model, 1)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"batches_per_update": 4, "accumulation_steps": 2}, "batches_per_update 4 means accumulation_steps 4"),
        ({"batches_per_update": 4, "global_batch_size": 6}, "means batches_per_update 3 at batch size 2, not 4"),
        ({"global_batch_size": 7}, "not a multiple of the loader's batch size, 2. Use 8"),
    ],
)
def test_sizes_that_disagree(config, message):
    with pytest.raises(ConfigError, match=message), accel.get_accelerator("cpu", **config) as acc:
        acc.set_up_loader(DataLoader(VALUES, 2))
