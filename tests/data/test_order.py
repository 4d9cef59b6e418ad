"""An order that is drawn as one array is the one that torch's sampler yields, and is dealt as a walk would deal it."""

import itertools
from unittest import mock

import pytest
import torch
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader

from accel.data import indexed
from accel.data.order import Order, draw_order
from tests.support.pool import on

pytestmark = pytest.mark.torch_version

SAMPLES = range(100, 123)
SAMPLERS = {
    "in order": lambda _: data.SequentialSampler(SAMPLES),
    "shuffled": lambda generator: data.RandomSampler(SAMPLES, generator=generator),
    "a few": lambda generator: data.RandomSampler(SAMPLES, num_samples=9, generator=generator),
    "a subset": lambda generator: data.SubsetRandomSampler([7, 3, 20, 11, 2], generator=generator),
    "weighted": lambda generator: data.WeightedRandomSampler(SAMPLES, 30, generator=generator),
    "distributed": lambda _: data.DistributedSampler(SAMPLES, 1, 0, seed=3),
    "distributed in order": lambda _: data.DistributedSampler(SAMPLES, 1, 0, shuffle=False),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_it_is_the_samplers_own(name):
    for has_generator, batching in itertools.product((False, True), (None, (4, False), (4, True), (50, True))):
        found = []
        for draw in (list, lambda sampler, batching=batching: draw_order(sampler, is_batched=bool(batching))):
            torch.manual_seed(1)
            sampler = SAMPLERS[name](torch.Generator().manual_seed(2) if has_generator else None)
            order = draw(BatchSampler(sampler, *batching) if batching else sampler)
            found.append([order[number] for number in range(len(order))])
        assert found[0] == found[1]


@on(2, backends=["cpu"])
def test_a_process_looks_only_at_its_own_batches_and_gets_those_of_a_walk(make, tmp_path):
    def epoch(name, train):
        with make(batches_per_update=3, seed=0) as acc:
            loader = DataLoader(range(99), 4, sampler=SAMPLERS[name](None), collate_fn=list)
            loader = acc.set_up_loader(loader, train=train)
            return [(batch, loader.is_filler) for batch in loader]

    for name, train in itertools.product(("shuffled", "weighted", "a subset"), (True, False)):
        with mock.patch.object(indexed, "draw_order", return_value=None):
            walked = epoch(name, train)
        assert epoch(name, train) == walked

    acc = make()
    loader = acc.set_up_loader(DataLoader(range(10_000), 2, shuffle=True))
    batches = iter(loader)
    next(itertools.islice(batches, 2000, None))
    acc.save(tmp_path)
    batch = next(batches)
    with mock.patch.object(Order, "__getitem__", autospec=True, side_effect=Order.__getitem__) as looks:
        acc.load(tmp_path)
        assert next(iter(loader)).equal(batch)
    assert looks.call_count < 40
    with mock.patch.object(indexed, "draw_order", return_value=None):
        acc.load(tmp_path)
        assert next(iter(loader)).equal(batch)
