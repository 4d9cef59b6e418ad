"""A scheduler's calls mean what they do in one plain process."""

import contextlib
import gc
import warnings

import pytest
import torch
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import accel
from accel import AccelError
from tests.support.pool import on
from tests.support.toys import Toy, feed, forbid_warnings, near, told, toy

pytestmark = pytest.mark.torch_version


def rate(optimizer):
    return optimizer.param_groups[0]["lr"]


def allow_only_torchs_warning():
    forbid_warnings()
    warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step\(\)` before")


@on(1)
def test_winding_forward_before_training(make):
    allow_only_torchs_warning()
    acc, model = make(accumulation_steps=2), Toy()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.8)
    _, _, scheduler = acc.set_up(model, optimizer, lr_scheduler.ExponentialLR(optimizer, 0.5))
    for _ in range(3):
        scheduler.step()
    for _ in range(4):
        feed(acc, model, 1)
        scheduler.step()
    assert (model.w.item(), rate(optimizer)) == near((-0.15, 0.025))


@pytest.mark.parametrize("place", ["top", "before the step", "with finished gradients"])
@pytest.mark.parametrize("steps", [1, 3])
@on(1)
def test_a_warm_up_that_steps_before_the_optimizer(make, tmp_path, steps, place):
    def run(updates):
        acc, model = make(accumulation_steps=steps), Toy()
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        _, _, scheduler = acc.set_up(model, optimizer, lr_scheduler.LambdaLR(optimizer, lambda n: n / 1000))
        acc.load(tmp_path)
        rates = []
        for _ in range(updates * steps):
            if place == "top":
                scheduler.step()
            acc.backward_step(model(1))
            if place == "before the step" or (place != "top" and acc.finish_gradients()):
                scheduler.step()
            rates += [rate(optimizer)] * acc.optimizer_step().updated
        acc.save(tmp_path)
        return rates

    allow_only_torchs_warning()
    assert run(3) + run(2) == near([0.001, 0.002, 0.003, 0.004, 0.005])


@pytest.mark.parametrize("built", ["before", "after"])
@on(1)
def test_a_scheduler_behind_gc_freeze(make, built):
    acc, model = make(accumulation_steps=4), Toy()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)

    def build():
        stages = [lr_scheduler.ConstantLR(optimizer, 1, 1), lr_scheduler.ExponentialLR(optimizer, 0.5)]
        return lr_scheduler.SequentialLR(optimizer, stages, [1])

    scheduler = build() if built == "before" else None
    acc.set_up(model, optimizer)
    scheduler = scheduler or build()
    gc.freeze()
    for _ in range(12):
        feed(acc, model, 1)
        scheduler.step()
    assert (model.w.item(), rate(optimizer)) == near((-2.5, 0.25))
    assert gc.get_freeze_count()


@on(1)
def test_a_scheduler_that_is_stepped_only_during_warm_up_resumes(make, tmp_path):
    forbid_warnings()
    acc, model = make(), Toy()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    _, _, scheduler = acc.set_up(model, optimizer, lr_scheduler.ExponentialLR(optimizer, 2))
    for update in range(4):
        feed(acc, model, 1)
        if update < 3:
            scheduler.step()
        acc.save(tmp_path)
    acc.load(tmp_path)
    assert rate(optimizer) == 8


@on(1)
def test_calls_that_begin_in_the_middle_of_a_window(make):
    acc = make(accumulation_steps=2)
    model, optimizer = toy(acc)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
    feed(acc, model, 1, 1)
    feed(acc, model, 1)
    scheduler.step()
    feed(acc, model, 1)
    with pytest.raises(AccelError, match="would be one step ahead"):
        scheduler.step()


def linear_from_transformers(optimizer, length):
    from transformers import get_linear_schedule_with_warmup

    return get_linear_schedule_with_warmup(optimizer, 1, length)


SIZED = {
    "cosine": lr_scheduler.CosineAnnealingLR,
    "one cycle": lambda optimizer, length: lr_scheduler.OneCycleLR(optimizer, 1, total_steps=length),
    "sequential": lambda optimizer, length: lr_scheduler.SequentialLR(
        optimizer,
        [lr_scheduler.LinearLR(optimizer, total_iters=3), lr_scheduler.PolynomialLR(optimizer, length - 3)],
        [3],
    ),
    "accel's": accel.optim.warmup_schedule,
    "transformers'": linear_from_transformers,
    "steps": lr_scheduler.StepLR,
    "milestones": lambda optimizer, length: lr_scheduler.MultiStepLR(optimizer, [length]),
    "lambda": lambda optimizer, length: lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / length),
}


@pytest.mark.parametrize("kind", SIZED)
@on(1, 2, backends=["cpu"])
def test_a_schedule_that_is_sized_by_the_plain_loader(make, kind):
    def run(length):
        acc, plain = make(global_batch_size=2), DataLoader(torch.ones(6))
        (model, optimizer), loader = toy(acc), acc.set_up_loader(plain)
        scheduler = SIZED[kind](optimizer, 4 * length(plain, loader))
        for x in loader:
            feed(acc, model, x)
            scheduler.step()

    with told(r"counts 24 steps, which is 4 x len\(loader\).*an epoch has 3.*updates_per_epoch"):
        run(lambda plain, _: len(plain))
    forbid_warnings()
    run(lambda _, loader: loader.updates_per_epoch)


@on(2, backends=["cpu"])
def test_the_runner_knows_how_long_its_schedule_should_be(make):
    def run(length):
        model = Toy()
        optimizer = torch.optim.SGD(model.parameters())
        scheduler = lr_scheduler.CosineAnnealingLR(optimizer, length)
        accel.Runner(make(), model, optimizer, scheduler, step=Toy.__call__).fit(DataLoader(torch.ones(6)), epochs=2)

    with pytest.raises(AccelError, match="counts 12 steps"):
        run(12)
    forbid_warnings()
    run(6)


@pytest.mark.parametrize("kind", SIZED)
@on(1, backends=["cpu"])
def test_a_schedule_that_is_sized_by_the_set_up_loader_is_stopped(make, kind):
    def run(length, **config):
        acc = make(**config)
        (model, optimizer), loader = toy(acc), acc.set_up_loader(DataLoader(torch.ones(8)))
        scheduler = SIZED[kind](optimizer, 3 * length(loader))
        for x in loader:
            feed(acc, model, x)
            scheduler.step()

    forbid_warnings()
    has_no_length = kind in ("steps", "milestones", "lambda")
    for config in ({"global_batch_size": 2}, {"accumulation_steps": 2})[: 1 + has_no_length]:
        with pytest.raises(AccelError, match=r"3 x len\(loader\).*updates_per_epoch"):
            run(len, **config)
        run(lambda loader: len(loader) // 2, **config)
    run(len)


@pytest.mark.parametrize("divides", [True, False])
@on(1, 2, backends=["cpu"])
def test_a_script_that_may_have_divided_by_accumulation_steps(make, divides):
    forbid_warnings()
    acc = make(accumulation_steps=2)
    (model, optimizer), loader = toy(acc), acc.set_up_loader(DataLoader(torch.ones(8)))
    scheduler = lr_scheduler.CosineAnnealingLR(optimizer, 4 * len(loader) // (2 if divides else 1))
    for x in (x for _ in range(4) for x in loader):
        feed(acc, model, x)
        scheduler.step()
    with contextlib.nullcontext() if divides else told(r"which is 4 x len\(loader\)"):
        acc.close()


@on(1)
def test_calls_that_begin_at_a_skipped_update(make):
    acc = make()
    model, optimizer = toy(acc)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
    for number, x in enumerate((1, float("inf"), 1, 1)):
        feed(acc, model, x)
        if number:
            scheduler.step()
    assert rate(optimizer) == 0.125


@on(1, backends=["cpu"])
def test_a_new_parameter_group_does_not_miss_a_step_that_was_put_off(make):
    acc, model = make(accumulation_steps=2), torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD([model.weight], lr=1.0)
    acc.set_up(model, optimizer, scheduler := torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
    for number, x in enumerate(acc.set_up_loader([torch.ones(1, 1)] * 4)):
        model(x).sum().backward()
        optimizer.step()
        if number == 3:
            with pytest.raises(accel.AccelError, match=r"Add the group after scheduler\.step"):
                optimizer.add_param_group({"params": [model.bias]})
        if number > 1:  # so its first call comes inside a window
            scheduler.step()
        model.zero_grad()
    optimizer.add_param_group({"params": [model.bias]})
    assert [group["lr"] for group in optimizer.param_groups] == [0.5, 1.0]
