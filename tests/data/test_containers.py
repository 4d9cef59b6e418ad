"""Batches keep their classes, and their results join in order."""

import collections
import types
from collections.abc import Mapping

import numpy
import pytest
import torch
from torch.utils.data import DataLoader

import accel
from accel.tensors import join_batches, map_tensors
from tests.support.pool import on

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Named(Mapping):
    """Its constructor takes no dict."""

    __slots__ = ("data", "source")

    def __init__(self, source, x, y):
        self.source, self.data = source, {"x": x, "y": y}

    def __getitem__(self, key):
        return self.data[key]

    def __iter__(self):
        return iter(self.data)

    def __len__(self):
        return len(self.data)


class Pair(tuple):
    def __new__(cls, x, y, source="train"):
        self = super().__new__(cls, (x, y))
        self.x, self.total, self.source = x, x + y, source
        return self


class Scaled(collections.namedtuple("Point", "x y")):
    def __new__(cls, x, y):
        return super().__new__(cls, x, y * 10)


def double(batch):
    return map_tensors(lambda tensor: tensor * 2, batch)


def test_a_batch_keeps_its_class_and_attributes():
    x, y = torch.tensor(1), torch.tensor(2)
    named = double(before := Named("val", x, [y]))
    assert (type(named), named.source, dict(named), before["x"]) == (Named, "val", {"x": 2, "y": [4]}, 1)
    proxy = double(types.MappingProxyType({"x": x, "again": x}))
    assert (type(proxy), dict(proxy)) == (types.MappingProxyType, {"x": 2, "again": 2})
    pair = double(Pair(x, y, "val"))
    assert (type(pair), pair, pair.x is pair[0], pair.total, pair.source) == (Pair, (2, 4), True, 6, "val")
    for batch, expected in [(Scaled(x, y), (2, 40)), (torch.tensor([1, 3]).max(0), (6, 2)), (torch.Size([1]), (1,))]:
        assert (type(double(batch)), tuple(double(batch))) == (type(batch), expected)


def test_a_mapping_that_cannot_be_rebuilt_says_so():
    class Lazy(Named):
        def __getitem__(self, key):
            return torch.tensor(self.data[key])

    with pytest.warns(UserWarning, match="A Lazy becomes a dict"):
        assert double(Lazy("val", 1, 2)) == {"x": 2, "y": 4}


@pytest.mark.torch_version
def test_the_compiler_follows_it_in_one_graph():
    def forward(x):
        return double([x.max(0), Scaled.__base__(x, x), Named("val", x, x)])

    found, point, named = torch.compile(forward, fullgraph=True, backend="eager")(torch.ones(1))
    assert (found.values, point.x, named["x"]) == (2, 2, 2)


@on(2, backends=["cpu"])
def test_they_pass_through_a_loader_and_between_processes(make):
    acc, x = make(), torch.ones(1)
    for batch in (Named("val", x, x), Pair(x, x)):
        assert [type(value) for value in acc.set_up_loader(iter([batch] * 2), train=False)] == [type(batch)]
    assert acc.gather(types.MappingProxyType({"x": x}))["x"].tolist() == [1, 1]


@pytest.mark.parametrize("count", [1, 4, 5])
def test_batches_of_text_and_arrays_join_in_order(count):
    names = tuple(f"n{number}" for number in range(count))
    results = [(x.numpy(), {"name": name}) for x, name in DataLoader(list(enumerate(names)), batch_size=2)]
    for batch_size in (2, None):
        numbers, rest = join_batches(results, batch_size)
        assert (numbers.tolist(), rest) == (list(range(count)), {"name": names})


def test_what_is_no_batch_of_samples_joins_as_before():
    assert join_batches([("a", "A"), ("b", "B")], batch_size=1) == (["a", "b"], ["A", "B"])
    with pytest.warns(UserWarning, match="Pad them"):
        assert len(join_batches([numpy.ones((3, 1)), numpy.ones((3, 2))])) == 2
    with accel.get_accelerator("cpu") as acc:
        assert acc.gather(("a", "b")) == (["a"], ["b"])
        assert type(acc.gather(numpy.ones(2))) is list
