"""The script's own seeding counts whenever it comes, and the run is the same on any split and after a resume."""

import json
import random
import zlib
from unittest import mock

import numpy
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from accel import AccelError, randomness
from accel.randomness import seed_of
from tests.data import released_draws
from tests.data.released_draws import Drawing, draw
from tests.support.pool import on
from tests.support.toys import feed, forbid_warnings, toy

# Checksums of what release 0.1.0 drew: on one process, and on each of two.
RELEASED = {
    "key": [2374016376, 1993502442, 3682681359],
    "by itself": [2374016376, 1993502442, 3682681359],
    "bitwise": [1491300619, 2984943989, 3685214357],
    "workers": [2374016376, 1993502442, 3682681359],
    "generator": [3858723313, 304035169, 396866991],
    "sampler": [572373377, 1661447536, 3971934406],
    "stream": [1977774180, 418956622, 2484349217],
    "sharded": [3914190927, 2266852048, 2952392024],
    "sharded stream": [3791916869, 2980174491, 1043669514],
}


@on(1, 2, backends=["cpu"])
def test_a_script_that_seeds_once_draws_what_the_release_drew(make):
    with make() as acc:
        place = acc.world_size - 1 + acc.rank
        for name, checksums in RELEASED.items():
            assert zlib.crc32(json.dumps(released_draws.run(make, name)).encode()) == checksums[place], name


@pytest.mark.torch_version
def test_the_mark_on_a_seed_changes_no_draw():
    torch.manual_seed(2**50 + 3)
    state, expected = torch.get_rng_state(), torch.randn(40)
    for seed_marked in (
        lambda: randomness.seed_and_mark(2**50 + 3),
        lambda: (torch.set_rng_state(state), randomness.mark_seed()),
    ):
        seed_marked()
        assert (randomness.unseen_seed(), randomness.torch_seed()) == (None, 2**50 + 3)
        assert torch.equal(randomness.unmarked_torch_state(), state)
        assert torch.equal(torch.randn(40), expected)


def test_a_twisters_seed_is_read_from_its_state():
    def read(seed, draws):
        python, legacy = random.Random(seed), numpy.random.RandomState(seed and seed % 2**32)
        python.getrandbits(32 * draws), legacy.rand(draws)
        return seed_of(python.getstate()[1][:624]), seed_of(legacy.get_state()[1])

    found = [read(seed, 0) for seed in (0, 1, 2**40 + 2)]
    assert [read(seed, 5000) for seed in (0, 1, 2**40 + 2)] == found
    assert len({one for pair in found for one in pair} - {None}) == 6
    assert read(None, 5) == (None, None)


def script(make, way, number, directory=None, stop_at=None):
    """Three epochs of two updates, which bring `number` in by one way. Returns each batch with its body's draw."""
    forbid_warnings()
    acc, seen, generator = make(seed=0, batches_per_update=2), [], torch.Generator()

    def at(place, seed=number):
        if way == place or (way == f"{place}, on rank 0" and acc.is_main):
            torch.manual_seed(seed)
        if way == f"{place}, by rank":
            torch.manual_seed(seed + acc.rank)

    def build():
        return acc.set_up_loader(DataLoader(Drawing(8), 2, shuffle=True, generator=generator))

    model, _ = toy(acc)
    at("after set_up")
    if way == "generator":
        generator.manual_seed(number + acc.rank)
    loader = None if way.startswith("new") else build()
    at("before load")
    saved = directory and acc.load(directory)
    at("after load")
    for epoch in range(saved["epoch"] if saved else 0, 3):
        at("each epoch", number + 10 * epoch)
        if way == "generator each epoch":
            generator.manual_seed(number + 10 * epoch)
        if way.startswith("new"):
            loader = build()
        if way == "new loaders, set_epoch":
            loader.set_epoch(epoch)
        side = acc.set_up_loader(DataLoader(Drawing(8), 2, shuffle=True), drives=False) if way == "new pairs" else None
        for x, *beside in zip(loader, *filter(None, [side]), strict=True):
            seen += acc.gather([[x.tolist(), torch.rand(()).item(), [part.tolist() for part in beside]]])
            if step := feed(acc, model, x)[0]:
                if step.index == 2:
                    at("in the loop")
                if step.index == stop_at:
                    acc.save(directory, extra={"epoch": epoch})
                    return seen
        at("between epochs", number + 10 * epoch)
        if stop_at == f"after {epoch}":
            acc.save(directory, extra={"epoch": epoch + 1})
            return seen
    return seen


SEEDING = [
    *("after set_up", "after set_up, by rank", "before load", "after load", "after load, by rank"),
    *("each epoch", "each epoch, by rank", "between epochs, on rank 0", "generator", "generator each epoch"),
    *("in the loop", "in the loop, by rank", "in the loop, on rank 0"),
]
NEW_LOADERS = ["new loaders", "new loaders, set_epoch", "new pairs"]


def run_ways(make, ways, number, directory=None, stop_at=None):
    return {way: script(make, way, number, directory and directory / way / "run", stop_at) for way in ways}


def on_split(pools, processes, ways, number, **arguments):
    return pools.run(processes, __name__, "run_ways", "cpu", {"ways": ways, "number": number, **arguments})[0]


def test_seeding_and_new_loaders_count_on_any_split(pools):
    ways = ["no seeding", *SEEDING, *NEW_LOADERS]
    zero, other = on_split(pools, 1, ways, 0), on_split(pools, 1, SEEDING, 1)
    assert on_split(pools, 2, ways, 0) == zero
    assert on_split(pools, 2, ["in the loop, on rank 0"], 1).items() <= other.items()
    for way in SEEDING:
        (batch, body, _), (other_batch, other_body, _) = zero[way][-1], other[way][-1]
        assert (batch != other_batch, body != other_body) == (True, "generator" not in way), way
    assert zero["in the loop"][:4] == other["in the loop"][:4]
    assert zero["new loaders"] == zero["new loaders, set_epoch"] == zero["no seeding"] == zero["after set_up"]
    assert len({str(beside) for *_, beside in zero["new pairs"]}) == 12


@pytest.mark.parametrize(
    ("ways", "stop_at", "processes"),
    [
        (["each epoch, by rank", "in the loop, on rank 0", "generator each epoch", "new loaders"], 3, 1),
        (["between epochs, on rank 0", "new pairs"], "after 0", 2),
        *(
            pytest.param([*SEEDING, *NEW_LOADERS], stop_at, processes, marks=pytest.mark.slow)
            for stop_at in (2, 3, "after 0")  # 2 is an epoch's last batch
            for processes in (1, 2)
        ),
    ],
)
def test_and_after_a_resume(pools, tmp_path, ways, stop_at, processes):
    before = on_split(pools, 2, ways, 1, directory=tmp_path, stop_at=stop_at)
    after = on_split(pools, processes, ways, 1, directory=tmp_path)
    for way, unbroken in on_split(pools, 1, ways, 1).items():
        assert before[way] + after[way] == unbroken, way


@on(1, 2, backends=["cpu"])
def test_a_seed_inside_an_epoch_counts_from_the_next_update_on(make):
    def draws(number):
        acc, seen = make(seed=0, batches_per_update=2), []
        model, _ = toy(acc)
        for x in acc.set_up_loader(DataLoader(torch.arange(8.0), shuffle=True)):
            seen += acc.gather([(x.item(), torch.rand(()).item())])
            if len(seen) == 2:
                torch.manual_seed(number)
            feed(acc, model, x)
        return seen

    pairs = list(zip(draws(1), draws(2), strict=True))
    assert [(one[0] == other[0], one[1] == other[1]) for one, other in pairs] == [(True, True)] * 2 + [
        (True, False)
    ] * 6


@on(1, 2, backends=["cpu"])
def test_a_late_seed_makes_an_unseeded_script_repeatable(make):
    def run():
        torch.seed()
        acc = make()
        toy(acc)
        loader = acc.set_up_loader(DataLoader(Drawing(8), 2, shuffle=True))
        torch.manual_seed(3)
        return [(x.tolist(), torch.rand(()).item()) for x in loader]

    assert run() == run()


@on(2, backends=["cpu"])
def test_one_process_may_peek_and_a_state_that_is_put_back_is_no_seeding(make):
    def run(looks):
        acc, seen = make(seed=0), []
        model, _ = toy(acc)
        loader = acc.set_up_loader(DataLoader(Drawing(8), 2, shuffle=True))
        if looks and acc.is_main:
            next(iter(loader))
        acc.barrier()
        state = torch.get_rng_state()
        for _ in range(2):
            for x in loader:
                seen.append((x.tolist(), torch.rand(()).item()))
                feed(acc, model, x)
                if looks:
                    with torch.random.fork_rng(devices=[]):
                        torch.manual_seed(7)
                    torch.set_rng_state(state)
        return seen

    assert run(looks=True) == run(looks=False)


@on(2, backends=["cpu"])
def test_generators_that_the_script_seeds_apart_stay_apart(make):
    with make() as first:
        rank = first.rank
    for config in ({}, {"seed": 3}):
        random.seed(3 + rank), numpy.random.seed(3 + rank), torch.manual_seed(3 + rank)
        expected = [draw() for _ in range(3)]
        random.seed(3 + rank), numpy.random.seed(3 + rank), torch.manual_seed(3 + rank)
        assert draw() == expected[0]
        with make(**config) as acc:
            assert draw() == expected[1]
            toy(acc)
            assert draw()[:2] == expected[2][:2]
    with make(seed=3) as acc:  # the key starts anew where nothing has been seeded since
        assert len(set(map(tuple, acc.gather([draw()])))) == 1
        numpy.random.seed(rank)
        random.random() if rank else None  # a draw is no seeding
        toy(acc)
        assert [len(set(column)) for column in zip(*acc.gather([draw()]), strict=True)] == [1, 2, 2]


def draw_after_load(make, directory):
    with make(seed=0) as acc:
        toy(acc)
        numpy.random.seed(1 + acc.rank)
        acc.load(directory)
        acc.save(directory)
        return draw()


def test_they_stay_apart_in_a_resume_on_more_processes(pools, tmp_path):
    pools.run(1, __name__, "draw_after_load", "cpu", {"directory": tmp_path})
    draws = pools.run(2, __name__, "draw_after_load", "cpu", {"directory": tmp_path})
    assert [len(set(column)) for column in zip(*draws, strict=True)] == [1, 2, 2]


def augment_at_test_time(make, directory):
    acc, passes = make(seed=0), []
    toy(acc)
    loader = acc.set_up_loader(DataLoader(Drawing(5), 2), train=False)
    for number in range((acc.load(directory) or {}).get("passes", 0), 6):
        if number == 3:
            loader = acc.set_up_loader(DataLoader(Drawing(5), 2), train=False)
        if number > 3:
            torch.manual_seed(1)
        loaded, in_body = loader.gather([(x, torch.rand(len(x))) for x in loader])
        passes.append((str(loaded.tolist()), str(in_body.tolist())))
        if number == 1:
            acc.save(directory, extra={"passes": 2})
    return passes


def test_each_pass_over_an_evaluation_loader_draws_anew(pools, tmp_path):
    def passes_on(processes, name):
        return pools.run(processes, __name__, "augment_at_test_time", "cpu", {"directory": tmp_path / name / "run"})[0]

    passes = passes_on(1, "one")
    assert ([len(set(column)) for column in zip(*passes, strict=True)], passes[4]) == ([5, 5], passes[5])
    assert (passes_on(2, "two"), passes_on(2, "one"), passes_on(1, "two")) == (passes, passes[2:], passes[2:])


class Files(IterableDataset):
    def __init__(self, rank, shuffle):
        self.rank, self.shuffle = rank, shuffle

    def __iter__(self):
        files = list(range(12))
        if self.shuffle == "torch":
            files = torch.randperm(12).tolist()
        else:
            {"python": random.shuffle, "numpy": numpy.random.shuffle}[self.shuffle](files)
        for file in files[self.rank :: 2]:
            yield torch.tensor([file, random.random(), numpy.random.rand(), torch.rand(())])


@on(2, backends=["cpu"])
def test_a_sharded_stream_shuffles_its_files_alike_and_augments_apart(make):
    acc = make(seed=0)
    for shuffle, workers in (("python", 0), ("numpy", 0), ("torch", 0), ("python", 1), ("torch", 1)):
        loader = acc.set_up_loader(DataLoader(Files(acc.rank, shuffle), num_workers=workers), sharded=True)
        epochs = [acc.gather(torch.cat(list(loader))) for _ in range(2)]
        assert epochs[0][:, 0].tolist() != epochs[1][:, 0].tolist()
        for rows in epochs:
            assert sorted(rows[:, 0].tolist()) == list(range(12))
            assert (rows[1:6, 1:] != rows[7:, 1:]).all()


@on(2, backends=["cpu"])
def test_a_sharded_stream_resumes_also_from_a_pass_that_did_not_start_alike(make, tmp_path):
    def run(directory):
        acc, seen = make(seed=0), []
        model, _ = toy(acc)
        acc.load(directory)
        for x in acc.set_up_loader(DataLoader(Files(acc.rank, "python")), sharded=True):
            seen.append(x.tolist())
            if feed(acc, model, x)[0].index == 2:
                acc.save(directory)
        return seen

    for starts_alike in (True, False):  # release 0.1.0's did not
        with mock.patch("accel.data.iterable.may_draw_its_split", return_value=starts_alike):
            unbroken = run(directory := tmp_path / str(starts_alike) / "run")
        assert run(directory) == unbroken[2:]


@on(1, backends=["cpu"])
def test_a_sharded_loader_with_a_generator_resumes_in_a_later_epoch(make, tmp_path):
    def run(stop_at=None):
        acc, seen = make(), []
        model, _ = toy(acc)
        plain = DataLoader(torch.arange(6.0), shuffle=True, generator=torch.Generator().manual_seed(1))
        loader = acc.set_up_loader(plain, sharded=True)
        acc.load(tmp_path)
        for x in (x for _ in range(loader.epoch, 2) for x in loader):
            seen.append(x.item())
            if feed(acc, model, x)[0].index == stop_at:
                acc.save(tmp_path)
        return seen

    unbroken = run(stop_at=8)
    assert (run(), unbroken[:6] == unbroken[6:]) == (unbroken[8:], False)


class OwnGenerator(Dataset):
    def __init__(self, generator=None):
        self.generator = generator

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.generator = self.generator or numpy.random.default_rng(get_worker_info().seed)
        return self.generator.random()


@on(2, backends=["cpu"])
def test_workers_have_other_seeds_in_each_process(make):
    acc = make(seed=0)
    draws = torch.cat(list(acc.set_up_loader(DataLoader(OwnGenerator(), num_workers=1))))
    assert len(acc.gather(draws).unique()) == 8


@on(1, 2, backends=["cpu"])
def test_bitwise_refuses_a_dataset_with_a_generator_of_its_own(make):
    with make(bitwise=True, batches_per_update=2) as acc:
        for dataset, workers in ((OwnGenerator(random.Random(0)), 0), (OwnGenerator(), 2)):
            with pytest.raises(AccelError, match=r"bitwise.*generator or a state of its own"):
                next(iter(acc.set_up_loader(DataLoader(dataset, 2, num_workers=workers))))
