"""What grows with the number of ranks: on threads and mocks for many, and gloo's paths for many on a few real ones."""

import contextlib
import functools
import math
import operator
import os
import pickle
import queue
import random
import types
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from accel import AccelError
from accel.backends.base.device import LocalRuntime
from accel.comm import gloo, gloo_ops, metrics, tree
from accel.comm.by_rank import NO_TERMS, ByRank, Terms, joined
from accel.comm.communicator import Communicator
from accel.comm.topology import Topology
from accel.comm.transport import SingleProcessTransport
from accel.model.replicas import Replicas
from tests.support.pool import on
from tests.support.toys import feed, gap, mlp, samples, toy, train, train_plainly

pytestmark = pytest.mark.torch_version


def on_threads(count, run):
    """Calls `run(peers)` for each rank. Returns the results, and how many messages each has sent."""
    boxes, sent = defaultdict(queue.Queue), [0] * count
    boxes.update({(one, other): queue.Queue() for one in range(count) for other in range(count)})

    def swap(rank, peer, outgoing, *, expects):
        if outgoing is not None:
            sent[rank] += 1
            boxes[rank, peer].put(outgoing)
        return boxes[peer, rank].get(timeout=30) if expects else b""

    everyone = [types.SimpleNamespace(rank=r, count=count, swap=functools.partial(swap, r)) for r in range(count)]
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, everyone, timeout=60)), sent


@pytest.mark.parametrize("count", [*range(1, 10), 16, 31, 33])
def test_the_tree_gives_all_what_a_plain_list_would(count):
    draws = random.Random(count)
    values = [draws.choice([b"a", b"a", b"a", b"b", b"c"]) for _ in range(count)]
    terms = [Terms((rank, 0.1), 1 << rank % 5, draws.choice([None, draws.random()])) for rank in range(count)]
    source = draws.randrange(count)

    def run(peers):
        rank, parts = peers.rank, [bytes([rank]) for rank in range(count)]
        answers = gloo.poll_by_tree(peers, values[rank], terms[rank], bytes([rank]))
        assert answers.for_main == ([] if rank else parts)
        assert tree.scatter(peers, parts if rank == source else [], source) == parts[rank]
        return answers

    everyone, sent = on_threads(count, run)
    for answers in everyone:
        assert list(answers) == [answers[rank] for rank in range(count)] == values
        assert answers.values == list(dict.fromkeys(values))
        assert answers.terms == everyone[0].terms  # to the last bit
    for value, own in zip(answers.values, answers.terms, strict=True):
        assert own.sums[0] == sum(ranks := answers.ranks_where(value.__eq__))
        assert ranks == [rank for rank in range(count) if values[rank] == value]
    assert answers.total.flags == functools.reduce(operator.or_, (own.flags for own in terms))
    assert answers.total.least == min((own.least for own in terms if own.least is not None), default=None)
    assert max(sent) <= 2 * count.bit_length()


class Mocked(SingleProcessTransport):
    """Answers with what `others` have sent, or else as if every rank had sent what this one has."""

    def __init__(self, ranks, others=None):
        self.sent, self.others, self.bytes = [], others, []
        self.comm = Communicator(self, Topology(world_size=ranks), torch.device("cpu"), 60, ())
        self.rank, self.count = 0, ranks

    def swap(self, peer, outgoing, *, expects):
        self.bytes.append(len(outgoing))
        return outgoing

    def poll(self, call, message, timeout, terms=NO_TERMS, for_main=None):
        self.sent.append(ByRank.of_one(message, pickle.loads(pickle.dumps(terms))))
        return joined(self.others) if self.others else gloo.poll_by_tree(self, message, terms, for_main)


def reduce_over(values, op, weights):
    recorder = Mocked(2)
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


def test_the_weights_check_and_reduce_send_a_few_small_messages_among_16384():
    mocked = Mocked(16384)
    model = nn.Sequential(*(nn.LayerNorm(2) for _ in range(150)))
    Replicas(mocked.comm, LocalRuntime(), [model], (), bool).reconcile_weights("save()")
    values = {f"metric {n}": torch.tensor(2.0) for n in range(10)}
    assert metrics.reduce(mocked.comm, values, "sum", 3)["metric 9"] == 6 * 16384
    assert (len(mocked.bytes), max(mocked.bytes) < 512) == (2 * 14, True), mocked.bytes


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
    with mock.patch.object(transport, "poll", wraps=transport.poll) as sent:
        assert acc.reduce({"large": large, "small": 1}, "sum", weight=rank)["large"].unique().tolist() == [5]
    assert [len(pickle.dumps(call.args)) < 512 for call in sent.call_args_list] == [True]


@on(3, backends=["cpu"])
def test_only_one_rank_sends_each_value_that_differs(make):
    comm = make()._comm
    with mock.patch.object(comm.transport, "poll", wraps=comm.transport.poll) as sent:
        assert comm.all_gather_distinct("a test", "ab"[comm.rank > 0] * 999) == ["a" * 999, "b" * 999]
    assert (pickle.loads(sent.call_args.args[1])[-1] == ()) == (comm.rank == 2)


@contextlib.contextmanager
def as_among_many():
    with mock.patch("os.posix_fallocate", side_effect=OSError), mock.patch.object(gloo, "FEW", 1):
        yield


@on(2, 3, backends=["cpu"])
def test_gloo_among_many(make):
    watcher = make()
    with as_among_many():
        acc = make(timeout=2)
        transport, ranks = acc._comm.transport, range(acc.world_size)
        noise = acc.broadcast(os.urandom(2**17))
        around_a_slot = ([0, 1, length] for length in range(gloo_ops.SLOT - 70, gloo_ops.SLOT))
        for lengths in ([0, 0, 0], [2**17, 1, 70000], *around_a_slot):
            messages = [noise[rank:][:length] for rank, length in zip(ranks, reversed(lengths), strict=False)]
            assert list(transport.poll("a test", messages[acc.rank], math.inf)) == messages
        terms = [torch.randn(999, generator=torch.Generator().manual_seed(rank)) for rank in ranks]
        transport.all_reduce("a test", [total := terms[acc.rank].clone()])
        assert total.equal(sum(terms))

        model, _ = toy(acc)
        if acc.rank != 1:
            with pytest.raises(AccelError, match="rank 1 did not make this call"):
                feed(acc, model, 1)
    watcher.barrier()


class Notes:
    def __init__(self, numbers):
        self.numbers = numbers

    def state_dict(self):
        return {"numbers": self.numbers}

    def load_state_dict(self, state):
        self.numbers = state["numbers"]


@on(2, 3, backends=["ddp", "fsdp"])
def test_among_many_a_run_is_plain_pytorchs_and_a_load_gives_each_only_its_own_part(make, tmp_path):
    def start():
        acc, model = make(global_batch_size=24, record=str(tmp_path / "record")), mlp()
        acc.set_up(model, torch.optim.SGD(model.parameters(), lr=0.1))
        acc.register("small", small := Notes(None))
        acc.register("large", large := Notes(None))
        return acc, model, small, large

    def of_rank(rank, length):
        return torch.randn(length, generator=torch.Generator().manual_seed(rank))

    def received_in_load(acc, path):
        """The bytes of all messages to this process, apart from the model's numbers."""
        received, move = [], gloo_ops.GlooPeers.move

        def watched(peers, peer, outgoing, incoming):
            move(peers, peer, outgoing, incoming)
            received.append(b"" if incoming is None else incoming.numpy().tobytes())

        with mock.patch.object(gloo_ops.GlooPeers, "move", watched):
            acc.load(path)
        return b"".join(received)

    plain = mlp()
    train_plainly(plain, torch.optim.SGD(plain.parameters(), lr=0.1), samples(56), 24)
    with as_among_many():
        acc, model, small, large = start()
        train(acc, model, acc.set_up_loader(DataLoader(samples(56), batch_size=4)))
        small.numbers, large.numbers = of_rank(acc.rank, 50), of_rank(acc.rank + 10, 2**15)
        for sharded in (False, True):
            path, (again, resumed, its_small, its_large) = acc.save(tmp_path / "run", sharded=sharded), start()
            received = received_in_load(again, path)
            assert (its_small.numbers.equal(small.numbers), its_large.numbers.equal(large.numbers)) == (True, True)
            resumed_plainly = mlp()
            resumed_plainly.load_state_dict(again.state_dict(resumed))
            assert gap(resumed_plainly, plain) < 1e-5
            if acc.rank:  # which no other's part passes through, among three
                own = [of_rank(rank + 10, 2**15).numpy().tobytes() in received for rank in range(1, acc.world_size)]
                assert own == [rank == acc.rank for rank in range(1, acc.world_size)]
                assert received.count(b"processes/") <= 12
