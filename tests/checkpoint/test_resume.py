"""Exact resume, on the same layout and on any other."""

import collections
import itertools
import random

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from accel import AccelError
from tests.support.pool import ALL_BACKENDS, BACKENDS, marks_for, on
from tests.support.toys import Toy, feed, gap, mlp, near, toy
from tests.tools.check.test_same_run import Augmented


def run(make, directory, stop_at=None, dropout=0.2, workers=0, save_early=False, **config):
    """Three epochs of 3 updates, resuming from `directory`. Returns the weights and what ran."""
    acc = make(**{"seed": 5, "global_batch_size": 24, "clip_grad_norm": 0.5, **config})
    model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Dropout(dropout), nn.Linear(16, 3))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)
    stages = [lr_scheduler.LinearLR(optimizer, total_iters=2), lr_scheduler.MultiStepLR(optimizer, [3, 5], 0.5)]
    each_update, each_epoch = lr_scheduler.SequentialLR(optimizer, stages, [2]), lr_scheduler.StepLR(optimizer, 1, 0.9)
    acc.set_up(model, optimizer, [each_update, each_epoch])
    loader = acc.set_up_loader(DataLoader(Augmented(), batch_size=4, shuffle=True, num_workers=workers))
    events = (acc.load(directory) or {}).get("events", [])
    for epoch in range(loader.epoch, 3):
        for x, y in loader:
            acc.backward_step(F.cross_entropy(model(x), y))
            step = acc.optimizer_step()
            events += [step.index] * step.updated
            if save_early and step.index == stop_at:
                acc.save(directory, extra={"events": events})
                return acc.close()
            each_update.step()
            if step.index == stop_at:
                acc.save(directory, extra={"events": events})
                return acc.close()
        each_epoch.step()
        events.append(f"end {epoch}: {random.random()} {numpy.random.rand()}")
    weights = {key: value.float().tolist() for key, value in acc.state_dict(model).items()}
    acc.close()
    return weights, events


@pytest.mark.parametrize(
    "case",
    [
        {"stop_at": 1},
        {"stop_at": 4, "opt_level": "O2", "loss_scale_growth_interval": 3, "max_loss_scale": 2**17},
        {"stop_at": 4, "precision": "fp16-true", "loss_scale": 256},
    ],
    ids=str,
)
@on(1, 2)
def test_a_resume_on_the_same_layout_is_bit_exact(make, tmp_path, case):
    check_bit_exact(make, tmp_path, case)


@pytest.mark.parametrize(
    "case",
    [{"stop_at": 5, "workers": 1}, {"stop_at": 6}, {"stop_at": 4, "save_early": True}],  # 6 is an epoch's last batch
    ids=str,
)
@on(1, 3, backends=["cpu"])
def test_so_is_one_from_any_place_in_the_loop(make, tmp_path, case):
    check_bit_exact(make, tmp_path, case)


@on(3)
def test_so_is_one_where_the_order_of_a_sum_matters(make, tmp_path):
    check_bit_exact(make, tmp_path, {"stop_at": 4})


def check_bit_exact(make, tmp_path, case):
    unbroken = run(make, tmp_path / "none", **{**case, "stop_at": None})
    run(make, tmp_path / "saved", **case)
    assert run(make, tmp_path / "saved", **{**case, "stop_at": None, "seed": 99}) == unbroken


@pytest.mark.parametrize(
    "backend", [pytest.param(backend, marks=marks_for(backend)) for backend in ALL_BACKENDS if backend != "cpu"]
)
def test_any_backend_and_process_count_loads_any_checkpoint(pools, tmp_path, backend):
    def on_layout(processes, backend, name, **arguments):
        arguments |= {"directory": tmp_path / name, "dropout": 0.2 * (other[1] in BACKENDS)}  # XLA draws its own way
        result = pools.run(processes, __name__, "run", backend, arguments)[0]
        return result and ({key: torch.tensor(value) for key, value in result[0].items()}, result[1])

    other = (3 if backend in BACKENDS else 1, backend)
    weights, events = on_layout(1, "cpu", "none")
    for name, (first, second) in {"there": [(2, "cpu"), other], "back": [other, (2, "cpu")]}.items():
        on_layout(*first, name, stop_at=4)
        resumed_weights, resumed_events = on_layout(*second, name)
        assert gap(resumed_weights, weights) < 1e-5
        assert resumed_events == events


class Counting(Dataset):
    def __init__(self, length=24):
        self.length, self.loaded = length, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.loaded.append(index + 1)
        return torch.tensor(index + 1.0)


def count_to_24(make, directory, batch_size, stop_at=None):
    acc, dataset = make(global_batch_size=6), Counting()
    model, _ = toy(acc)
    acc.load(directory)  # before its loader is set up
    for x in acc.set_up_loader(DataLoader(dataset, batch_size=batch_size)):
        if feed(acc, model, x)[0].index == stop_at:
            return acc.save(directory).name
    return sorted(acc.gather(dataset.loaded)), model.w.item()


@pytest.mark.parametrize(("processes", "batch_size"), [(1, 3), (1, 6), (3, 2)])
@pytest.mark.parametrize("backend", BACKENDS)
def test_only_the_samples_that_were_left_are_loaded(pools, tmp_path, backend, processes, batch_size):
    saved = pools.run(2, __name__, "count_to_24", backend, {"directory": tmp_path, "batch_size": 3, "stop_at": 2})
    assert saved == ["ckpt-000001-step-2"] * 2
    for loaded, w in pools.run(
        processes, __name__, "count_to_24", backend, {"directory": tmp_path, "batch_size": batch_size}
    ):
        assert (loaded, w) == (list(range(13, 25)), near(-50))


@on(1, 2)
def test_a_save_inside_a_window_or_before_a_batchs_backward(make, tmp_path):
    def start():
        acc = make(global_batch_size=6)
        return acc, toy(acc)[0], acc.set_up_loader(DataLoader(Counting()))

    acc, model, loader = start()
    for x in loader:
        if x.item() - acc.rank == 7:
            acc.save(tmp_path / "fetched")
        feed(acc, model, x)
        if x.item() - acc.rank == 9:
            acc.save(tmp_path / "inside")
    for name in ("fetched", "inside"):
        acc, model, loader = start()
        assert acc.load(tmp_path / name) == {}
        loader.set_epoch(0)  # as scripts do
        seen = [x.item() for x in loader if feed(acc, model, x)]
        assert (seen[0], model.w.item()) == (7 + acc.rank, near(-50))


class Numbers(IterableDataset):
    def __init__(self, values):
        self.values, self.reads = values, 0

    def __iter__(self):
        for value in self.values:
            self.reads += 1
            yield torch.tensor(float(value))


class ResumableNumbers(Numbers):
    place = 0

    def __iter__(self):
        while self.place < len(self.values):
            self.place, self.reads = self.place + 1, self.reads + 1
            yield torch.tensor(float(self.values[self.place - 1]))
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("kind", ["replayed", "own state", "torchdata"])
@on(1, 2, backends=["cpu"])
def test_streams_resume(make, tmp_path, kind, sharded):
    def go(stop_at=None, directory=tmp_path):
        acc = make()
        model, _ = toy(acc)
        values = range(100 * acc.rank, 100 * acc.rank + 14 - 11 * acc.rank) if sharded else range(15)
        stream = (Numbers if kind == "replayed" else ResumableNumbers)(values)
        if kind == "torchdata":
            from torchdata.stateful_dataloader import StatefulDataLoader

            loader = StatefulDataLoader(stream, batch_size=2, num_workers=1)
        else:
            loader = DataLoader(stream, batch_size=2)
        loader = acc.set_up_loader(loader, sharded=sharded)
        acc.load(directory)
        for x in loader:
            if feed(acc, model, x)[0].index == stop_at:
                return acc.save(directory)
        return model.w.item(), stream.reads

    (expected, all_reads), _ = go(directory=tmp_path / "none"), go(stop_at=3)
    w, reads = go()
    assert w == expected
    assert reads < all_reads or kind != "own state"


@on(1, 2)
def test_everything_that_was_set_up_is_restored(make, tmp_path):
    def build(seed):
        acc = make(seed=seed)
        generator, frozen, gain = (
            nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)),
            mlp(seed=seed),
            nn.Parameter(torch.rand(())),
        )
        critic = nn.Embedding(3, 2, sparse=True)
        optimizers = [
            torch.optim.Adam([*generator.parameters(), gain]),
            torch.optim.SGD(critic.parameters(), momentum=0.5),
        ]
        for arguments in [(generator, optimizers[0]), (frozen,), (critic, optimizers[1])]:
            acc.set_up(*arguments)
        late = lr_scheduler.ReduceLROnPlateau(optimizers[0], patience=0)
        side = acc.set_up_loader(DataLoader(torch.arange(40.0), shuffle=True), drives=False)
        acc.register("averaged", averaged := acc.broadcast(nn.Linear(1, 1)))

        def go(batches):
            for _, x in zip(range(2), batches, strict=False):
                acc.backward_step(
                    generator(torch.rand(3, 2)).square().mean() * gain * x * random.random(), optimizers[0]
                )
                acc.backward_step(critic(torch.tensor([1])).square().mean(), optimizers[1])
                late.step(acc.flush().loss.item() * -1)
            models = (generator, frozen, critic, averaged)
            return str([gain, late.state_dict()["best"], *(acc.state_dict(model) for model in models)])

        return acc, side, go

    acc, side, go = build(1)
    go(batches := iter(side))
    extra = {
        "best": float("inf"),
        3: (b"\0", {1}),
        "a": numpy.eye(2)[0, 0],
        "path": tmp_path,
        "c": collections.Counter("aab"),
    }
    odd = {"t": torch.ones(2, dtype=torch.complex64), "s": torch.ones(1, 5)[:, 0], "d": collections.defaultdict(list)}
    acc.save(tmp_path, extra=extra | odd)
    expected = go(batches)
    acc, side, go = build(2)
    loaded = acc.load(tmp_path)
    assert (loaded.pop("t").tolist(), loaded.pop("s").tolist(), loaded.pop("d")["new"]) == ([1, 1], [1], [])
    assert (loaded, type(loaded["c"]), type(loaded["a"])) == (extra, collections.Counter, numpy.float64)
    assert go(iter(side)) == expected


@on(1, 2)
def test_what_differs_is_named_and_nothing_is_changed(make, tmp_path):
    def build(model=None, optimizer=torch.optim.SGD, length=24, batch_size=2, scheduled=False):
        acc, model = make(), model or nn.Linear(1, 2)
        optimizer = optimizer(model.parameters(), lr=1)
        acc.set_up(model, optimizer, lr_scheduler.StepLR(optimizer, 1) if scheduled else None)
        return acc, model, acc.set_up_loader(DataLoader(Counting(length), batch_size=batch_size))

    acc, model, loader = build()
    feed(acc, lambda x: model(x[:1]).sum(), next(iter(loader)))
    acc.save(tmp_path)
    for change, message in [
        ({"length": 25}, "dataset of length 24, and this one has 25"),
        ({"batch_size": 3}, "no whole number of batches of size 3"),
        ({"model": nn.Linear(1, 3)}, r"weight is \(2, 1\) there and \(3, 1\) here"),
        ({"model": Toy()}, r"missing: table\.weight; unexpected: (weight, bias|bias, weight)"),
        ({"optimizer": torch.optim.Adam}, r"optimizers \['SGD'\], and this run has \['Adam'\]"),
        ({"optimizer": lambda all, lr: torch.optim.SGD([next(all)], lr)}, "Parameter group 0 differs .* by bias"),
        ({"scheduled": True}, r"schedulers \[\], and this run has \['StepLR'\]"),
    ]:
        acc, model, _ = build(**change)
        before = acc.state_dict(model)
        with pytest.raises(AccelError, match=message):
            acc.load(tmp_path)
        assert gap(model, before) == 0
    with pytest.raises(AccelError, match=r"Call set_up\(\) before load"):
        make().load(tmp_path)


@on(2, backends=["cpu"])
def test_hosts_need_not_share_a_file_system(make, tmp_path):
    acc = make(local_rank=0)  # each process is the first of its host
    model, _ = toy(acc)
    feed(acc, model, 3)
    acc.save(tmp_path / f"host-{acc.rank}")
    assert [path.name for path in tmp_path.iterdir()] == ["host-0"]
    for host in (acc.rank, 1 - acc.rank):  # a restart may put rank 0 on the other host
        feed(acc, model, 1)
        assert acc.load(tmp_path / f"host-{host}") == {}
        assert model.w.item() == -3
    assert acc.load(tmp_path / f"host-{acc.rank}" / "ckpt-000001-step-1") == {}


@on(1, backends=ALL_BACKENDS)
def test_the_devices_generator_resumes_in_a_loop_with_no_loader(make, tmp_path):
    draws = []
    for action in ("nothing", "save", "load"):
        acc = make(seed=int(action == "load"))
        model, _ = toy(acc)
        feed(acc, model, 1)
        if action != "nothing":
            getattr(acc, action)(tmp_path)
        draws.append(torch.rand(3, device=acc.device).tolist())
    assert draws[0] == draws[1] == draws[2]


class Chapters(ResumableNumbers):
    """Each pass gives the next ten's numbers."""

    chapter = 0

    def __iter__(self):
        yield from (10 * self.chapter + value for value in super().__iter__())
        self.chapter += 1

    def state_dict(self):
        return {"place": self.place, "chapter": self.chapter}

    def load_state_dict(self, state):
        vars(self).update(state)


@on(1, 2, backends=["cpu"])
def test_a_streams_state_carries_over_an_epochs_end(make, tmp_path):
    acc = make()
    loader = acc.set_up_loader(DataLoader(Chapters([1, 2])))
    for _ in loader:
        acc.save(tmp_path / "on the last batch")
    acc.save(tmp_path / "after the loop")
    for name in ("on the last batch", "after the loop"):
        acc = make()
        loader = acc.set_up_loader(DataLoader(Chapters([1, 2])))
        acc.load(tmp_path / name)
        assert acc.gather([x.item() for _ in range(loader.epoch, 2) for x in loader]) == [11, 12]


@on(1, backends=["cpu"])
def test_a_peek_keeps_the_position_and_a_load_inside_the_loop_rolls_back(make, tmp_path):
    acc, seen = make(), []
    model, _ = toy(acc)
    loader = acc.set_up_loader(DataLoader(Counting(5)))
    for x in loader:
        feed(acc, model, x)
        seen.append(x.item())
        if seen == [1, 2]:
            acc.save(tmp_path)
        if seen == [1, 2, 3, 4]:
            acc.load(tmp_path)
    assert (seen, model.w.item(), loader.epoch) == ([1, 2, 3, 4, 3, 4, 5], -15, 1)
    acc.load(tmp_path)
    assert next(iter(loader)).item() == 3
    assert [x.item() for x in loader] == [3, 4, 5]


@on(1, backends=["cpu"])
def test_an_epoch_that_the_script_cuts_short_is_not_continued_in_the_next(make, tmp_path):
    def epoch(number, action):
        acc, sampler = make(), DistributedSampler(range(8), 1, 0)
        loader = acc.set_up_loader(DataLoader(range(8), sampler=sampler))
        if action == "load":
            acc.load(tmp_path)
        sampler.set_epoch(number)
        seen = [x.item() for x in itertools.islice(loader, 3)]
        if action == "save":
            acc.save(tmp_path)
        return seen

    epoch(0, "save")
    assert epoch(1, "load") == epoch(1, None)


@on(1, backends=["cpu"])
def test_state_follows_names_and_optimizers_not_order(make, tmp_path):
    def build(order):
        acc, model = make(), nn.ModuleList([Toy(), Toy(), Toy()])
        optimizers = [
            torch.optim.SGD([model[0].rows, model[1].rows][::order], 1, momentum=0.5),
            torch.optim.SGD([model[2].rows], 8),
        ]
        acc.set_up(model, optimizers)
        return acc, model, [lr_scheduler.ExponentialLR(optimizer, 0.5) for optimizer in optimizers[::order]][::order]

    acc, model, _ = build(1)
    feed(acc, lambda x: model[0](2) + model[1](4), 0)
    acc.save(tmp_path)
    acc, model, schedulers = build(-1)
    acc.load(tmp_path)
    feed(acc, lambda x: model[0](0) + model[1](0), 0)
    assert ([part.w.item() for part in model[:2]], [scheduler.base_lrs for scheduler in schedulers]) == (
        [-3, -6],
        [[1], [8]],
    )
