"""Loops that fetch ahead, reuse a batch or have an optimizer on the side: each is right, or stopped in time."""

import itertools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from accel import AccelError
from tests.support.pool import on
from tests.support.toys import gap, mlp, near, samples, toy, train_plainly


@pytest.mark.parametrize("is_in_model", [False, True])
@on(1, 2, backends=["cpu"])
def test_a_learnt_tensor_with_an_optimizer_of_its_own(make, is_in_model):
    def train(is_set_up, **config):
        acc, model, gain = make(**config), nn.Linear(1, 1), nn.Parameter(torch.ones(()))
        optimizers = [torch.optim.SGD(model.parameters(), 0.1), torch.optim.SGD([gain], 0.1)]
        model.gain = gain if is_in_model else None
        acc.set_up(model, optimizers[: 1 + is_set_up])
        acc.backward_step(0.01 * model(torch.ones(1)).sum() + 0.013 * gain)
        try:
            for optimizer in optimizers:
                optimizer.step()
        except AccelError as error:
            assert gain.item() == 1
            return str(error)
        return gain.item()

    warnings.simplefilter("ignore")  # of the gradient that is thrown away
    assert train(True, precision="fp16") == near(0.9987)
    for config in ({}, {"precision": "fp16"}):
        if make().world_size == 1 and not is_in_model:
            assert train(False, **config) == near(0.9987)
        else:
            assert "set_up(model, [optimizer, other])" in train(False, **config)


@on(2, backends=["cpu"])
def test_an_optimizer_of_the_scripts_own_backward_is_left_alone(make):
    acc, delta = make(), torch.zeros((), requires_grad=True)
    (model, _), attacker = toy(acc), torch.optim.SGD([delta], 1)
    for _ in range(3):
        attacker.zero_grad()
        (2 * delta).backward()
        attacker.step()
        acc.backward_step(model(1) + delta)
        acc.optimizer_step()
    assert delta.item() == -6


def again_and_again(loader):
    while True:
        yield from loader


PREPARE = {"as it is": lambda x: x, "a view": lambda x: x[:, :6], "scaled": lambda x: x / 255}


@pytest.mark.parametrize("prepare", PREPARE)
@on(1, 2, backends=["cpu"])
def test_a_loop_that_fetches_ahead_is_stopped_before_its_first_update(make, prepare):
    acc, model = make(), mlp()
    acc.set_up(model, torch.optim.SGD(model.parameters(), 1))
    batches = again_and_again(acc.set_up_loader(DataLoader(samples(14), 2)))
    (x, y), _ = next(batches), next(batches)
    with pytest.raises(AccelError, match=r"before the loader's latest fetch.*drives=False"):
        acc.backward_step(F.cross_entropy(model(PREPARE[prepare](x)), y))


@on(1, 2, backends=["cpu"])
def test_a_replay_is_stopped(make):
    acc, model = make(), mlp()
    acc.set_up(model, torch.optim.SGD(model.parameters(), 1))

    def train():
        for x, y in itertools.islice(itertools.cycle(acc.set_up_loader(DataLoader(samples(7), 2))), 9):
            acc.backward_step(F.cross_entropy(model(x), y), weight=len(x))
            acc.optimizer_step()

    with pytest.raises(AccelError, match=r"had run out.*itertools\.cycle"):
        train()


@on(1, 2, backends=["cpu"])
def test_a_batch_that_is_passed_over_or_kept_for_a_second_term_is_no_fetch_ahead(make):
    acc, model = make(), mlp()
    acc.set_up(model, torch.optim.SGD(model.parameters(), 1))
    batches = iter(acc.set_up_loader(DataLoader(samples(12), 2)))
    fixed, _ = next(batches)
    for x, y in batches:
        acc.backward_step(F.cross_entropy(model(x), y) + model(fixed).square().mean())
        assert acc.optimizer_step()


@on(1, 2, backends=["cpu"])
def test_inner_epochs_over_one_batch(make):
    acc, model, plain = make(global_batch_size=4), mlp(), mlp()
    acc.set_up(model, torch.optim.SGD(model.parameters(), 0.5))

    def train():
        for x, y in acc.set_up_loader(DataLoader(samples(4), 2)):
            for _ in range(4):
                acc.backward_step(F.cross_entropy(model(x), y))
                acc.optimizer_step()

    if acc.world_size == 2:
        train()
        train_plainly(plain, torch.optim.SGD(plain.parameters(), 0.5), samples(4), 4, epochs=4)
    else:
        with pytest.raises(AccelError, match=r"global_batch_size would count it twice.*the loader can repeat"):
            train()
    assert gap(model, plain) < 1e-6
