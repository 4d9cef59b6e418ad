"""Loops that do not read a loader once from start to end, and streams whose state leaves something out."""

import itertools
import random
import warnings
from contextlib import ExitStack

import numpy
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import accel
from tests.support.pool import on
from tests.support.toys import feed, forbid_warnings, near, told, toy


@on(1, 2, backends=["cpu", "ddp"])
def test_a_batch_that_serves_for_several_micro_batches(make, tmp_path):
    forbid_warnings()
    acc = make(accumulation_steps=2)
    model, _ = toy(acc)
    loader = acc.set_up_loader(DataLoader(torch.ones(2 * acc.world_size)))
    assert [int(step.updated) for x in loader for step in feed(acc, model, *[x] * 4)] == [0, 1] * 4

    acc = make(accumulation_steps=4)
    model, _ = toy(acc)
    batches = iter(acc.set_up_loader(DataLoader(torch.ones(2 * acc.world_size))))
    feed(acc, model, *[next(batches)] * 3)
    acc.flush(), acc.save(tmp_path)
    acc = make(accumulation_steps=4)
    model, _ = toy(acc)
    acc.load(tmp_path)
    (x,) = itertools.islice(acc.set_up_loader(DataLoader(torch.ones(2 * acc.world_size))), 1)
    assert [step.updated for step in feed(acc, model, x, x, x)] == [False, False, True]


@pytest.mark.parametrize(("uses", "message"), [((1, 3), "trained on again"), ((4, 1), "its window is still open")])
@on(1)
def test_a_last_batch_that_serves_for_another_number(make, uses, message):
    acc = make(accumulation_steps=4)
    model, _ = toy(acc)
    with told(message):
        for x, count in zip(acc.set_up_loader(DataLoader(torch.ones(2))), uses, strict=True):
            feed(acc, model, *[x] * count)


@on(1, 2, backends=["cpu"])
def test_each_new_pass_after_training_has_a_new_shuffle(make):
    forbid_warnings()
    acc = make(seed=0)
    model, _ = toy(acc)
    loader = acc.set_up_loader(DataLoader(torch.arange(1000.0), batch_size=4, shuffle=True))
    peeked, seen = next(iter(loader)).tolist(), []
    for _ in range(5):
        feed(acc, model, x := next(iter(loader)))
        seen.append(x.tolist())
    assert (seen[0], len(set(map(tuple, seen))), loader.epoch) == (peeked, 5, 4)
    loader.set_epoch(2)
    assert next(iter(loader)).tolist() == seen[2]


@on(1, backends=["cpu"])
def test_a_load_moves_the_loader_that_has_replaced_the_saved_one(make, tmp_path):
    acc = make()
    model, _ = toy(acc)
    batches = iter(acc.set_up_loader(DataLoader(torch.arange(8.0))))
    feed(acc, model, next(batches))
    acc.save(tmp_path)
    next(batches)
    batches = iter(loader := acc.set_up_loader(DataLoader(torch.arange(8.0))))
    acc.load(tmp_path)
    assert next(iter(loader)).item() == 1


@pytest.mark.parametrize("saves", ["after the loop", "on the last batch"])
@on(1, 2, backends=["cpu"])
def test_the_longer_of_two_zipped_loaders(make, tmp_path, saves):
    def run(directory, epochs):
        acc, seen = make(seed=0), []
        model, _ = toy(acc)
        short = acc.set_up_loader(DataLoader(torch.ones(8), batch_size=2))
        long = acc.set_up_loader(DataLoader(torch.arange(32.0), batch_size=2, shuffle=True), drives=False)
        acc.load(directory)
        for _ in range(short.epoch, epochs):
            for x, y in zip(short, long, strict=False):
                feed(acc, model, x + y)
                seen += acc.gather(y).tolist()
                acc.save(directory, keep=1)
            if saves == "after the loop":
                acc.save(directory, keep=1)
        return seen

    forbid_warnings()
    unbroken = run(tmp_path / "a" / "run", 6)
    assert len(set(unbroken)) > 20
    assert run(tmp_path / "b" / "run", 2) + run(tmp_path / "b" / "run", 6) == unbroken


@on(1, 2, backends=["cpu"])
def test_epochs_that_are_cut_short_resume(make, tmp_path):
    def run(epochs):
        acc = make(seed=0)
        model, _ = toy(acc)
        loader = acc.set_up_loader(DataLoader(torch.ones(20), shuffle=True))
        acc.load(tmp_path)
        for epoch in range(loader.epoch, epochs):
            for x in itertools.islice(loader, 5):
                feed(acc, model, x)
            loader.set_epoch(epoch + 1)
            acc.save(tmp_path)
        return model.w.item()

    assert (run(2), run(4)) == near((-10, -20))


@on(1, 2, backends=["cpu"])
def test_text_and_arrays_are_gathered_in_order(make):
    acc, rows = make(), [(number, f"n{number}") for number in range(7)]
    loader = acc.set_up_loader(DataLoader(rows, batch_size=2), train=False)
    numbers, names = loader.gather([(x.numpy(), name) for x, name in loader])
    assert (type(numbers), [*zip(numbers.tolist(), names, strict=True)]) == (numpy.ndarray, rows)


class Buffered(IterableDataset):
    """Shuffles through a buffer, which its state leaves out, as that of the `datasets` library does."""

    def __init__(self, seed=0, size=10):
        self.seed, self.size, self.place, self.passes, self.reads = seed, size, 0, 0, 0

    def __iter__(self):
        buffer, draws = [], random.Random(self.seed + self.passes)
        while self.place < 40 or buffer:
            while self.place < 40 and len(buffer) < self.size:
                buffer.append(float(self.place))
                self.place, self.reads = self.place + 1, self.reads + 1
            yield buffer.pop(draws.randrange(len(buffer)))
        self.place, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"place": self.place, "passes": self.passes}

    def load_state_dict(self, state):
        vars(self).update(state)


def read_two_epochs(make, stream, directory, stop_at=None, **options):
    acc, seen = make(), []
    model, _ = toy(acc)
    loader = acc.set_up_loader(DataLoader(stream, batch_size=2), **options)
    acc.load(directory)
    for _ in range(loader.epoch, 2):
        for x in loader:
            seen += x.tolist()
            if feed(acc, model, x)[0].index == stop_at:
                acc.save(directory)
                return seen
    return seen


@pytest.mark.parametrize(("stop_at", "sharded"), [(3, None), (9, None), (14, None), (23, True)])
@on(1, 2, backends=["cpu"])
def test_a_stream_whose_state_omits_its_buffer_loses_no_row(make, tmp_path, stop_at, sharded):
    forbid_warnings()
    unbroken = read_two_epochs(make, Buffered(), tmp_path / "none", sharded=sharded)
    parts = [read_two_epochs(make, Buffered(), tmp_path / "run", value, sharded=sharded) for value in (stop_at, None)]
    assert parts[0] + parts[1] == unbroken


def test_a_resume_says_why_it_reads_a_stream_again(tmp_path, caplog):
    class Refuses(Buffered):
        def load_state_dict(self, state):
            raise KeyError("place")

    with ExitStack() as stack:

        def make():
            return stack.enter_context(accel.get_accelerator("cpu"))

        read_two_epochs(make, Buffered(), tmp_path, 10)
        for stream, cause in ((Buffered(), "leaves something out"), (Refuses(), "KeyError: 'place'")):
            caplog.clear()
            read_two_epochs(make, stream, tmp_path)
            (line,) = (message for message in caplog.messages if "reads past the 10 batches" in message)
            assert cause in line


class Doubling:
    """Has a switch that its script turns off for the last epochs, as timm's loader has for mixup."""

    doubles = True

    def __iter__(self):
        return iter([torch.ones(1) * (1 + self.doubles)])


def test_an_attribute_that_the_script_sets_reaches_the_loader():
    with accel.get_accelerator("cpu") as acc:
        loader = acc.set_up_loader(plain := Doubling(), train=False)
        assert [*loader] == [2]
        loader.doubles, loader.note = False, "the script's own"
        assert ([*loader], loader.doubles, hasattr(plain, "note")) == ([1], False, False)
        for dataset in (range(4), Buffered()):
            loader = acc.set_up_loader(DataLoader(dataset, batch_size=2))
            loader.collate_fn = len
            assert next(iter(loader)) == 2
            with pytest.raises(ValueError, match="batch_size attribute should not be set"):  # as PyTorch has it
                loader.batch_size = 3


def test_a_loader_s_own_state_is_not_passed_off_as_its_place():
    from torchdata.stateful_dataloader import StatefulDataLoader

    with accel.get_accelerator("cpu") as acc:
        loader = acc.set_up_loader(StatefulDataLoader(range(8)))
        with warnings.catch_warnings(action="error"):
            assert hasattr(loader, "state_dict")
            assert not hasattr(acc.set_up_loader([1], drives=False), "state_dict")
        for call in (loader.state_dict, lambda: loader.load_state_dict({})):
            with pytest.raises(accel.AccelError, match=r"state_dict\(\) does not keep this loader's place"):
                call()


@on(1)
def test_a_stream_that_does_not_repeat_itself(make, tmp_path):
    read_two_epochs(make, Buffered(), tmp_path, 10)
    with pytest.raises(accel.AccelError, match="would lose or repeat samples"):
        read_two_epochs(make, stream := Buffered(seed=5), tmp_path, 11)
    assert stream.reads < 75  # a look or two along each of four ways; one reading past what was seen would add 20
