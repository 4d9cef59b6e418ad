"""What grows with the number of ranks: on a mocked transport of 1,024, and gloo's paths for many on a few real ones."""

import functools
import math
import os
import pickle
from unittest import mock

import pytest
import torch
from torch import nn

from accel import AccelError
from accel.backends.base.device import LocalRuntime
from accel.comm import gloo, metrics
from accel.comm.communicator import Communicator
from accel.comm.topology import Topology
from accel.comm.transport import SingleProcessTransport
from accel.model.replicas import Replicas
from tests.support.pool import on
from tests.support.toys import feed, toy

pytestmark = pytest.mark.torch_version


class Mocked(SingleProcessTransport):
    """Answers with `answers`, or else as if every rank had sent what this one has."""

    def __init__(self, ranks, answers=None):
        self.sent, self.answers = [], answers
        self.comm = Communicator(self, Topology(world_size=ranks), torch.device("cpu"), 60, ())

    def all_gather_bytes(self, call, message, timeout):
        self.sent.append(message)
        return self.answers or [message] * self.comm.world_size


def reduce_over(values, op, weights):
    recorder = Mocked(1)
    recorder.comm.world_size = 2
    with mock.patch.object(metrics, "_rebuild"):
        for value, weight in zip(values, weights, strict=True):
            metrics.reduce(recorder.comm, value, op, weight)
    assert len(recorder.sent) == len(values)
    return metrics.reduce(Mocked(len(values), recorder.sent).comm, values[0], op, weights[0])


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16", "int64", "uint8", "bool"])
def test_reduce_rounds_as_a_plain_loop_over_the_ranks_does(dtype):
    generator, ranks = torch.Generator().manual_seed(0), 1024 if dtype == "float32" else 70
    for shape in ((), (2, 3)):
        values = list((3 * torch.rand(ranks, *shape, generator=generator)).to(getattr(torch, dtype)))
        weights = [rank % 7 / 3 for rank in range(ranks)]
        weighted = sum(value * weight for value, weight in zip(values, weights, strict=True) if weight)
        for op, given, expected in [
            ("sum", [None] * ranks, sum(value * 1 for value in values)),
            ("mean", [None] * ranks, sum(value * 1 for value in values) / ranks),
            ("mean", weights, weighted / sum(weights)),
            ("max", [None] * ranks, functools.reduce(torch.maximum, values)),
        ]:
            torch.testing.assert_close(reduce_over(values, op, given), expected, atol=0, rtol=0)


def test_the_weights_check_and_reduce_send_one_small_message():
    mocked = Mocked(1024)
    model = nn.Sequential(*(nn.LayerNorm(2) for _ in range(150)))
    Replicas(mocked.comm, LocalRuntime(), [model], ()).reconcile_weights("save()")
    assert (
        metrics.reduce(mocked.comm, {f"metric {n}": torch.tensor(2.0) for n in range(10)}, "sum", 3)["metric 9"] == 6144
    )
    check, reduce = map(len, mocked.sent)
    assert (check < 64, reduce < 160) == (True, True), (check, reduce)


@on(3, backends=["cpu"])
def test_values_of_unlike_forms_and_large_ones_are_reduced_too(make):
    acc = make()
    rank, first = acc.rank, acc.is_main
    assert acc.reduce({"a": 1, "b": 2} if first else {"b": 20, "a": 10}, "sum") == {"a": 21, "b": 42}
    assert acc.reduce(0 if first else torch.tensor([1.5, 2]), "sum").tolist() == [3, 4]
    assert acc.reduce(torch.tensor(2.0), "sum", weight=None if first else 2).item() == 10
    assert acc.reduce(torch.tensor(math.nan if first else rank / 2), "mean", weight=rank > 0).item() == 0.75
    assert acc.reduce(torch.tensor(1.0), "mean", weight=0).isnan()
    with pytest.raises(AccelError, match=r"different shapes \(rank 0: \(1,\); rank 1, 2: \(2,\)\)"):
        acc.reduce(torch.ones(1 if first else 2))
    large, transport = torch.full((2**21,), math.nan if first else float(rank)), acc._comm.transport
    with mock.patch.object(transport, "all_gather_bytes", wraps=transport.all_gather_bytes) as sent:
        assert acc.reduce({"large": large, "small": 1}, "sum", weight=rank)["large"].unique().tolist() == [5]
    assert [len(call.args[1]) < 128 for call in sent.call_args_list] == [True]


@on(3, backends=["cpu"])
def test_only_one_rank_sends_each_value_that_differs(make):
    comm = make()._comm
    with mock.patch.object(comm.transport, "all_gather_bytes", wraps=comm.transport.all_gather_bytes) as sent:
        assert comm.all_gather_distinct("a test", "ab"[comm.rank > 0] * 999) == ["a" * 999, "b" * 999]
    assert (pickle.loads(sent.call_args.args[1])[1] is None) == (comm.rank == 2)


@on(2, 3, backends=["cpu"])
def test_gloo_among_many(make):
    watcher = make()
    with (
        mock.patch("os.posix_fallocate", side_effect=OSError),
        mock.patch.object(gloo, "FEW", 1),
        mock.patch.object(gloo, "FEW", 1),
    ):
        acc = make(timeout=2)
        transport, ranks = acc._comm.transport, range(acc.world_size)
        noise = acc.broadcast(os.urandom(2**17))
        for lengths in ([0, 0, 0], [502, 503, 504], [0, 505, 9], [2**17, 1, 70000]):
            messages = [noise[rank:][:length] for rank, length in zip(ranks, lengths, strict=False)]
            assert transport.all_gather_bytes("a test", messages[acc.rank], math.inf) == messages
        terms = [torch.randn(999, generator=torch.Generator().manual_seed(rank)) for rank in ranks]
        transport.all_reduce("a test", [total := terms[acc.rank].clone()])
        assert total.equal(sum(terms))

        model, _ = toy(acc)
        if acc.rank != 1:
            with pytest.raises(AccelError, match="rank 1 did not make this call"):
                feed(acc, model, 1)
    watcher.barrier()
