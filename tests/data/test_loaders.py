"""Dealing batches out, fillers, streams and evaluation."""

import collections
import dataclasses
import itertools
import random

import numpy
import pytest
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler, IterableDataset, get_worker_info

from accel import AccelError, ConfigError
from tests.support.pool import on
from tests.support.toys import feed, near, toy


class Stream(IterableDataset):
    def __init__(self, values):
        self.values = values

    def __iter__(self):
        return map(float, self.values)


def dealt(acc, loader):
    """One epoch's samples from all processes, in the order of their turns."""
    mine = [[] if loader.is_filler else batch.tolist() for batch in loader]
    turns = zip(*acc.gather([mine]), strict=True)
    return [value for turn in turns for batch in turn for value in batch]


@pytest.mark.parametrize("kind", ["map", "stream", "list", "subclass"])
@on(1, 2, 3)
def test_batches_are_dealt_in_turn_with_fillers(make, kind):
    class Doubling(DataLoader):
        def __iter__(self):
            return (2 * batch for batch in super().__iter__())

    acc = make()
    model, _ = toy(acc)
    values = torch.arange(7.0)
    loader = acc.set_up_loader(
        {
            "map": DataLoader(values, batch_size=2),
            "stream": DataLoader(Stream(range(7)), batch_size=2),
            "list": list(values.split(2)),
            "subclass": Doubling(values / 2, batch_size=2),
        }[kind]
    )
    assert dealt(acc, loader) == list(range(7))
    assert loader.epoch == 1
    for x in loader:
        acc.backward_step(model(x), weight=len(x))  # a filler's is zero all the same
        acc.optimizer_step()
    assert model.w.item() == near({1: -13.5, 2: -6.5, 3: -8.5}[acc.world_size])
    if kind == "stream":
        with pytest.raises(TypeError, match="unknown length"):
            len(loader)
    else:
        assert len(loader) == {1: 4, 2: 2, 3: 2}[acc.world_size]


@pytest.mark.parametrize(("second", "expected"), [([5], -8), ([], -6)])
@on(2)
def test_sharded_streams_of_unequal_length(make, second, expected):
    acc = make()
    model, _ = toy(acc)
    loader = acc.set_up_loader(DataLoader(Stream(([1, 2, 3], second)[acc.rank]), batch_size=1), sharded=True)
    steps = [feed(acc, model, x)[0] for x in loader]
    assert (steps[-1].index, model.w.item()) == (3, near(expected))


@on(2)
def test_loaders_that_differ_between_processes_are_refused(make):
    class Unseeded:
        def __iter__(self):
            return iter(random.Random(acc.rank).sample(range(8), 8))

    for loader in (DataLoader(torch.arange(8.0), sampler=Unseeded()), "stream"):
        acc = make()
        model, _ = toy(acc)
        loader = acc.set_up_loader(DataLoader(Stream([acc.rank] * 4)) if loader == "stream" else loader)
        with pytest.raises(AccelError, match="pass sharded=True"):
            feed(acc, model, next(iter(loader)))
    with pytest.raises(AccelError, match=r"length differs.*rank 0: 3; rank 1: 4"):
        acc.set_up_loader(DataLoader(range(3 + acc.rank)))


@on(1, 2, 3)
def test_the_users_sampler_keeps_its_order_and_sees_each_epoch(make):
    class Backwards:
        def __init__(self):
            self.seen = []

        def set_epoch(self, epoch):
            self.seen.append(epoch)

        def __iter__(self):
            return iter(range(7, -1, -1))

        def __len__(self):
            return 8

    acc = make()
    loader = acc.set_up_loader(DataLoader(range(8), sampler=Backwards(), batch_size=2))
    assert dealt(acc, loader) == dealt(acc, loader) == [7, 6, 5, 4, 3, 2, 1, 0]
    loader.set_epoch(5)
    dealt(acc, loader)
    assert (loader.sampler.seen, loader.epoch, loader.batch_size) == ([0, 1, 5], 6, 2)


@on(1, 3)
def test_a_distributed_sampler_is_not_split_twice(make):
    acc = make()
    whole = DistributedSampler(range(10), 1, 0, seed=4)
    sampler = DistributedSampler(range(10), acc.world_size, acc.rank, seed=4)
    loader = acc.set_up_loader(DataLoader(range(10), batch_sampler=BatchSampler(sampler, 2, drop_last=False)))
    for epoch in (0, 1, 77):
        whole.set_epoch(epoch)
        if epoch == 77:
            sampler.set_epoch(epoch)  # the line that DDP scripts have
        assert dealt(acc, loader) == list(whole)


@on(1, 2)
def test_the_shuffle_follows_the_epoch(make):
    acc = make(seed=1)
    generator = torch.Generator().manual_seed(acc.rank)
    loader = acc.set_up_loader(DataLoader(range(20), batch_size=2, shuffle=True, generator=generator))
    first, second = dealt(acc, loader), dealt(acc, loader)
    assert first != second
    assert sorted(first) == sorted(second) == list(range(20))
    loader.set_epoch(1)
    next(iter(loader))
    assert dealt(acc, loader) == second  # a new iter restarts the epoch
    collections.deque(zip(range(len(loader)), loader, strict=False))  # reads every batch, but never asks for more
    next(iter(loader))
    assert loader.epoch == 3


@on(1, 2)
def test_the_default_weight_counts_samples_not_the_first_axis(make):
    acc = make(global_batch_size=8)
    for dataset in ([1.0, 2.0, 3.0, 6.0, 8.0], Stream([1, 2, 3, 6, 8])):
        model, optimizer = toy(acc)
        for x in acc.set_up_loader(DataLoader(dataset, batch_size=4, collate_fn=lambda xs: torch.tensor([xs]))):
            acc.backward_step(model(x), optimizer)
            acc.optimizer_step(optimizer)
        assert model.w.item() == near(-4)


@on(1, 2, 3)
def test_evaluation_sees_every_sample_once(make):
    acc = make()
    for batch_size in (1, 2, 5):
        loader = acc.set_up_loader(DataLoader(torch.arange(5.0), batch_size=batch_size), train=False)
        results = [{"x": x, "names": [f"n{int(number)}" for number in x.tolist()]} for x in loader]
        assert len(results) == len(loader)
        joined = loader.gather(results)
        assert (joined["x"].tolist(), joined["names"]) == ([0, 1, 2, 3, 4], ["n0", "n1", "n2", "n3", "n4"])
        mine = torch.cat([torch.empty(0), *(result["x"].cpu() for result in results)])
        assert acc.reduce(len(mine), "sum") == 5
        assert acc.reduce(mine.mean(), "mean", weight=len(mine)).item() == near(2)
    with pytest.raises(AccelError, match="one result per batch"):
        loader.gather([1, 2])


@on(1, 2)
def test_a_collective_inside_an_evaluation_loop(make):
    acc = make()
    loader = acc.set_up_loader(DataLoader(range(4)), train=False)
    for _ in loader:
        with pytest.raises(AccelError, match=r"loader\.gather\(results\) after the loop"):
            acc.reduce(1, "sum")
        break
    assert acc.reduce(1, "sum") == acc.world_size


@on(2)
def test_evaluation_uses_the_statistics_of_all_processes(make):
    acc = make()
    model, _, _ = acc.set_up(nn.BatchNorm1d(1, momentum=1))
    model(torch.tensor([[1.0], [3.0]]) + 10 * acc.rank)
    assert [model.running_mean.item() for _ in acc.set_up_loader(DataLoader(range(2)), train=False)] == [(2 + 12) / 2]


@on(1, 2)
def test_side_loaders_and_fetching_ahead(make):
    acc = make(accumulation_steps=4)
    model, _ = toy(acc)
    main = acc.set_up_loader(DataLoader(torch.ones(8)))
    side = acc.set_up_loader(DataLoader(torch.ones(2)), drives=False)
    steps = [feed(acc, model, x + y)[0] for x, y in zip(main, itertools.cycle(side))]
    assert (steps[-1].index, model.w.item()) == (2 // acc.world_size, near(-4 / acc.world_size))

    batches = iter(main)
    loss = model(next(batches))
    next(batches)
    with pytest.raises(AccelError, match="pass drives=False"):
        acc.backward_step(loss)
    with pytest.raises(AccelError, match="only one can drive"):
        list(zip(main, acc.set_up_loader(DataLoader(range(8))), strict=True))


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Record:
    values: torch.Tensor
    name: str


@on(1)
def test_nested_batches_keep_their_containers(make):
    acc = make()
    one = torch.ones(2)
    packed = nn.utils.rnn.pack_sequence([one])
    batch = collections.OrderedDict(a=Pair(one, [one, "text"]), b=collections.UserDict(c=Record(one, "r")), d=packed)
    (got,) = acc.set_up_loader([batch])
    assert [type(tensor) for tensor in (got, got["a"], got["b"], got["d"])] == [
        type(tensor) for tensor in (batch, *batch.values())
    ]
    assert {tensor.device for tensor in (got["a"].left, got["a"].right[0], got["b"]["c"].values, got["d"].data)} == {
        acc.device
    }
    assert (got["a"].right[1], got["b"]["c"].name, got["d"].batch_sizes.is_cpu) == ("text", "r", True)


class Tagged(Dataset):
    tag = None

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index == 3:
            raise KeyError("a bad sample")
        return self.tag


def tag_dataset(_):
    get_worker_info().dataset.tag = 7


@on(1)
def test_workers_see_the_users_dataset_and_its_errors_arrive(make):
    batches = iter(make().set_up_loader(DataLoader(Tagged(), num_workers=1, worker_init_fn=tag_dataset)))
    assert [next(batches).item() for _ in range(3)] == [7, 7, 7]
    with pytest.raises(KeyError, match="a bad sample"):
        next(batches)


@on(1, 2)
def test_empty_and_unusable_loaders(make):
    acc = make()
    once = acc.set_up_loader(iter([torch.ones(1)]))
    assert len([x for x in once if once.is_filler]) == acc.rank
    for call, message in [
        (lambda: acc.set_up_loader(DataLoader([])), "empty.*dataset has samples"),
        (lambda: acc.set_up_loader(DataLoader(range(3), batch_size=4, drop_last=True)), "empty.*lower batch_size"),
        (lambda: list(acc.set_up_loader(DataLoader(Stream([])))), "empty"),
        (lambda: list(acc.set_up_loader(DataLoader(Stream([])), sharded=True)), "empty"),
        (lambda: list(acc.set_up_loader(DataLoader(Stream([])), train=False)), "empty"),
        (lambda: list(once), "read only once"),
        (lambda: acc.set_up_loader(Tagged()), "Wrap it in a DataLoader"),
        (lambda: acc.set_up_loader(once), "already set up"),
    ]:
        with pytest.raises(AccelError, match=message):
            call()


@on(2)
def test_global_batch_size_errors(make):
    acc = make(global_batch_size=10)
    model, _ = toy(acc)
    with pytest.raises(ConfigError, match=r"Call set_up_loader"):
        feed(acc, model, 1)
    with pytest.raises(ConfigError, match=r"10 is not a multiple of the loader's batch size, 3\. Use 9"):
        acc.set_up_loader(DataLoader(range(20), batch_size=3))
    with pytest.raises(ConfigError, match="means accumulation_steps 5"):
        make(global_batch_size=10, accumulation_steps=2).set_up_loader(DataLoader(range(20)))


@pytest.mark.parametrize("seed", [3, None])
@on(2)
def test_generators_agree_until_set_up_and_then_only_torchs_differ(make, seed):
    def agree():
        draws = acc.gather([(torch.rand(()).item(), random.random(), numpy.random.rand())])
        return [first == second for first, second in zip(*draws, strict=True)]

    torch.seed(), random.seed(), numpy.random.seed()
    acc = make(seed=seed)
    assert agree() == [True, True, True]
    toy(acc)
    assert agree() == [False, True, True]

    class Drawing(Dataset):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return sum(random.random() + numpy.random.rand() for _ in range(index + 1))

    for _ in (loader := acc.set_up_loader(DataLoader(Drawing(), shuffle=True))):
        assert (agree(), loader.samples_in_batch <= 1) == ([False, True, True], True)


@on(1)
def test_each_driving_loader_has_its_own_window_length(make):
    acc = make(global_batch_size=8)
    model, _ = toy(acc)
    loaders = [acc.set_up_loader(DataLoader(torch.ones(16), batch_size=size)) for size in (2, 8)]
    assert [sum(feed(acc, model, x)[0].updated for x in loader) for loader in loaders] == [2, 2]


@on(2)
def test_batches_whose_weight_is_unknown_are_refused(make):
    acc = make()
    model, _ = toy(acc)
    with pytest.raises(AccelError, match=r"In place of itertools\.cycle"):
        feed(acc, model, *itertools.islice(itertools.cycle(acc.set_up_loader(DataLoader(torch.ones(2)))), 2))


@on(1)
def test_the_scripts_own_set_epoch_is_followed(make):
    class Phased(list):
        def set_epoch(self, number):
            self.phase = number

    dataset = Phased(range(4))
    loader, draws = make().set_up_loader(DataLoader(dataset)), set()
    for number in (5, 6, 7):
        dataset.set_epoch(number)
        next(iter(loader))
        draws.add(torch.rand(()).item())
        assert dataset.phase == number
    assert len(draws) == 3


@on(1)
def test_a_stream_that_refills_one_tensor(make):
    buffer = torch.zeros(1)
    assert [x.item() for x in make().set_up_loader(buffer.fill_(value) for value in range(4))] == [0, 1, 2, 3]
