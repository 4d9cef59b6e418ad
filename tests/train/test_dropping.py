"""Batches that a script leaves out: by zero_grad, by skip_batch, or by catching an exception."""

import itertools
import logging
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from accel import AccelError
from tests.support.pool import ALL_BACKENDS, REPLICATED, on
from tests.support.toys import Toy, feed, forbid_warnings, gap, mlp, near, samples, toy

pytestmark = pytest.mark.torch_version
MAIN_BACKENDS = [backend for backend in ALL_BACKENDS if backend != "xla-spmd"]


def fail(*_, **__):
    raise torch.OutOfMemoryError("made up")


@on(1, 2, backends=MAIN_BACKENDS)
def test_zero_grad_and_continue_drops_the_batch(make):
    acc = make()
    model, optimizer = toy(acc)
    forbid_warnings()
    for x in (1, 1000, 1, 1, 1000, 1000, 1):
        acc.backward_step(model(x))
        if x == 1000:
            optimizer.zero_grad()
            continue
        optimizer.step()
    assert model.w.item() == near(-4)


@on(1, 2)
def test_it_drops_the_whole_window_which_starts_again(make):
    forbid_warnings()
    acc = make(accumulation_steps=2)
    model, optimizer = toy(acc)
    for x in (1, 3, 7, 1000, 3, 5):
        acc.backward_step(model(x))
        if x == 1000:
            optimizer.zero_grad()
        else:
            optimizer.step()
    assert model.w.item() == near(-6)


@on(2)
def test_a_step_after_it_skips_the_update_on_all_whoever_dropped(make):
    forbid_warnings()
    acc = make(accumulation_steps=2, logger=(logger := mock.Mock(logging.Logger)))
    model, optimizer = toy(acc, weight_decay=0.5)
    steps = []
    for number, x in enumerate((1, 3, 9, 9, 9, 9, 2, 2)):
        acc.backward_step(model(x))
        if (number, acc.rank) in ((2, 0), (5, 1)):
            optimizer.zero_grad()
        steps.append(acc.optimizer_step())
    assert ([step.skipped for step in steps[1::2]], model.w.item()) == ([False, True, True, False], near(-3))
    logged = [call.args[0] % call.args[1:] for call in logger.warning.call_args_list]
    assert logged == [f"accel: update 2 is skipped: its gradients were dropped on rank {n}" for n in "01"] * acc.is_main


@on(1, 2)
def test_a_backward_that_is_only_for_the_inputs_gradient(make):
    for steps in (1, 2):
        acc = make(accumulation_steps=steps)
        model, optimizer = toy(acc)

        def train(acc=acc, model=model, optimizer=optimizer):
            for x in acc.set_up_loader(DataLoader(torch.ones(4 * acc.world_size))):
                acc.backward_step(model(1000 * x))
                optimizer.zero_grad()
                feed(acc, model, x)

        if steps == 1:
            train()
            assert model.w.item() == near(-4)
        else:
            with pytest.raises(AccelError, match="dropped the window's earlier micro-batches"):
                train()


@on(1)
def test_dropping_for_only_one_optimizer_of_a_list(make):
    acc, first, second = make(), Toy(), Toy()
    optimizers = [torch.optim.SGD(value.parameters(), lr=1) for value in (first, second)]
    acc.set_up([first, second], optimizers)
    acc.backward_step(first(9) + second(9))
    for optimizer in optimizers:
        optimizer.zero_grad()
    acc.backward_step(first(1))
    optimizers[1].zero_grad()  # which has nothing to drop
    feed(acc, second, 2)
    assert (first.w.item(), second.w.item()) == near((-1, -2))
    acc.backward_step(first(1) + second(1))
    optimizers[1].zero_grad()
    acc.optimizer_step()
    assert (first.w.item(), second.w.item()) == near((-2, -2))
    with acc.no_sync():
        acc.backward_step(first(1) + second(1))
    optimizers[1].zero_grad()
    with pytest.raises(AccelError, match="only some parameters of one set_up"):
        acc.optimizer_step()


@pytest.mark.parametrize("find_unused_parameters", [True, False])
@on(2, backends=MAIN_BACKENDS)
def test_skip_batch(make, find_unused_parameters):
    acc = make(accumulation_steps=2, find_unused_parameters=find_unused_parameters)
    model, _ = toy(acc)
    forbid_warnings()
    steps = []
    for x in [(None, 2, 1, None, None, None, 4, 4), (1, 6, 3, None, None, None, None, 7)][acc.rank]:
        acc.skip_batch() if x is None else acc.backward_step(model(x))
        assert acc.reduce(1, "sum") == 2
        steps.append(acc.optimizer_step())
    assert [step.loss.item() for step in steps[1::2]] == near([0, -6, 0, -25])
    assert ([step.skipped for step in steps[1::2]], model.w.item()) == ([False, False, True, False], near(-10))


@on(1, 2)
def test_a_step_with_no_backward_leaves_its_batch_out(make):
    forbid_warnings()
    acc = make(global_batch_size=4)
    model, optimizer = toy(acc)
    for x in acc.set_up_loader(DataLoader(torch.tensor([1.0, 1, 1, 1, 1000, 2, 4, 6]))):
        if x < 1000:
            acc.backward_step(model(x))
        optimizer.step()
    assert model.w.item() == near(-5)


@on(2)
def test_skip_batch_with_synced_batch_norm(make):
    watcher, acc, model = make(), make(sync_batchnorm=True, timeout=2), nn.BatchNorm1d(2)
    acc.set_up(model, torch.optim.SGD(model.parameters(), 0.5))
    acc.skip_batch()
    assert acc.optimizer_step().skipped
    acc.backward_step(model(torch.randn(3, 2, device=acc.device)).mean())
    assert acc.optimizer_step().grad_norm.item() == pytest.approx(0.5**0.5, abs=1e-5)  # half for each bias
    if acc.is_main:
        with pytest.raises(AccelError, match="pass weight=0"):
            acc.skip_batch()
    else:
        with pytest.raises(AccelError):
            acc.barrier()
    watcher.barrier()


@on(1, 2)
def test_a_continue_after_skip_batch_costs_only_that_update(make):
    acc, model = make(), nn.Linear(1, 1, bias=False)
    acc.set_up(model, torch.optim.SGD(model.parameters(), 1.0))
    for turn, _ in enumerate(acc.set_up_loader(range(2 * acc.world_size))):
        acc.backward_step(model(torch.full((1, 1), 3.0 + turn, device=acc.device)).mean())
        if turn == 0:
            acc.skip_batch()
            continue
        step = acc.optimizer_step()
    assert (step.updated, step.grad_norm.item()) == (True, 4)


@on(1, backends=["cpu"])
def test_zero_grad_still_refuses_a_misspelt_argument(make):
    _, optimizer = toy(make())
    with pytest.raises(TypeError, match="set_to_None"):
        optimizer.zero_grad(set_to_None=False)


@on(1, backends=["cpu"])
def test_a_save_after_another_groups_step_leaves_a_dropped_window_behind(make, tmp_path):
    acc, models = make(), [nn.Linear(1, 1), nn.Linear(1, 1)]
    optimizers = [acc.set_up(model, torch.optim.SGD(model.parameters()))[1] for model in models]
    loader = acc.set_up_loader(range(3))
    for number in loader:
        optimizers[0].zero_grad()
        models[number](torch.ones(1)).sum().backward()
        if number:
            optimizers[1].step()
            acc.save(tmp_path)
            break
    acc.load(tmp_path)
    assert list(loader) == [2]


@on(2, backends=REPLICATED)
def test_a_gradient_that_the_script_has_given_a_graph_takes_a_further_pass(make):
    acc, model = make(), nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    acc.set_up(model, torch.optim.SGD(model.parameters()))
    x = torch.full((1,), 2.0 + 2 * acc.rank, device=acc.device)
    model(x).sum().backward()
    model.weight.grad = model.weight.grad + 0.5 * model.weight
    model(x).sum().backward()
    assert model.weight.grad.item() == 3 + 0.5 + 3


@on(2)
def test_a_layer_that_is_frozen_after_the_forward_gets_no_gradient(make):
    acc, model = make(), blocks()
    acc.set_up(model, torch.optim.SGD(model.parameters()))
    for is_frozen in (False, False, True):
        loss = model(torch.ones(2, 6, device=acc.device)).mean()
        model[0].requires_grad_(not is_frozen)
        loss.backward()
        assert [param.grad is None for param in model.parameters()] == [is_frozen] * 2 + [False] * 6
        acc.optimizer_step()


def blocks():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(3)), nn.Linear(6, 3))


@pytest.mark.parametrize("config", [{}, {"activation_checkpointing": True}], ids=str)
@pytest.mark.parametrize("who", ["all", "all, in different layers", "one"])
@on(2)
def test_an_exception_in_backward(make, who, config):
    forbid_warnings()
    acc, model, plain = make(**config), blocks(), blocks()
    optimizer, plain_optimizer = (torch.optim.AdamW(module.parameters(), 0.05) for module in (model, plain))
    acc.set_up(model, optimizer)
    x, y = samples(8).tensors
    for depth in (None, 1, None, 0, 2, None, 3, None):  # before any DDP reduction, after all of it, and inside it
        if depth is None:
            plain_optimizer.zero_grad()
            F.cross_entropy(plain(x), y).backward()
            plain_optimizer.step()
        elif who == "all, in different layers":
            depth = (depth + acc.rank) % 4
        values = x[acc.rank :: 2].clone().requires_grad_()
        for place, layer in enumerate(model):
            if place == depth and (who != "one" or acc.rank == 1):
                values.register_hook(fail)
            values = layer(values)
        try:
            acc.backward_step(F.cross_entropy(values, y[acc.rank :: 2]))
        except torch.OutOfMemoryError:
            if who != "one":
                optimizer.zero_grad()
                continue
            acc.skip_batch()
        assert acc.optimizer_step().updated == (depth is None)
    assert gap(model, plain) < 1e-5


@on(1, 2)
def test_a_retry_after_a_failed_backward(make):
    forbid_warnings()
    acc = make()
    model, _ = toy(acc)
    for _ in range(3):
        x = torch.tensor(1000.0, requires_grad=True)
        x.register_hook(fail)
        with pytest.raises(torch.OutOfMemoryError):
            acc.backward_step(model(x))
        feed(acc, model, 1)
    assert model.w.item() == near(-3)


@on(2, backends=["fsdp"])
def test_no_memory_to_gather_into(make):
    acc, model, plain = make(), mlp(), mlp()
    acc.set_up(model, torch.optim.SGD(model.parameters(), 0.5))
    optimizer, x = torch.optim.SGD(plain.parameters(), 0.5), torch.ones(2, 6)
    for turn in range(4):
        if turn % 2 and acc.rank:
            allocate = "accel.backends.fsdp.collectives._Collective.allocate"
            with mock.patch(allocate, fail), pytest.raises(torch.OutOfMemoryError):
                model(x)
            acc.skip_batch()
        else:
            acc.backward_step(model(x).square().mean())
        acc.optimizer_step()
        optimizer.zero_grad()
        plain(x).square().mean().backward()
        optimizer.step()
    assert gap(model, plain) < 1e-6


@pytest.mark.parametrize("skipped", [2, 3], ids=["in the middle", "on the last batch"])
@on(2)
def test_continue_on_one_process_is_named_at_once(make, skipped):
    acc = make(timeout=600)
    model, _ = toy(acc)

    def train():
        for number, x in enumerate(acc.set_up_loader(DataLoader(torch.ones(8)))):
            if (number, acc.rank) != (skipped, 1):
                feed(acc, model, x)
        acc.barrier()

    with pytest.raises(AccelError, match=r"call acc\.skip_batch\(\) .* in place of `continue`") as caught:
        train()
    assert "seed" not in str(caught.value)


@on(2)
def test_skipping_groups_that_have_unequal_numbers_of_losses(make):
    acc = make()
    (first, first_optimizer), (second, second_optimizer) = toy(acc), toy(acc)
    for turn in range(4):
        if (turn, acc.rank) == (2, 1):
            acc.skip_batch(first_optimizer), acc.skip_batch(second_optimizer)
        else:
            for model, optimizer, x in (
                (first, first_optimizer, 1),
                (first, first_optimizer, 2),
                (second, second_optimizer, 7),
            ):
                acc.backward_step(model(x), optimizer)
        acc.optimizer_step(first_optimizer), acc.optimizer_step(second_optimizer)
    assert (first.w.item(), second.w.item()) == near((-12, -28))


@on(1)
def test_skip_batch_inside_the_scripts_own_accumulation(make):
    acc = make()
    model, _ = toy(acc)
    acc.backward_step(model(1)), acc.skip_batch(), feed(acc, model, 2)
    assert model.w.item() == near(-3)
    x = next(iter(acc.set_up_loader([torch.ones(1)])))
    acc.skip_batch()
    with pytest.raises(AccelError, match="Skip all of a batch's losses"):
        acc.backward_step(model(x))


@pytest.mark.parametrize("finishes", [True, False])
@on(1, 2)
def test_the_loss_scale_shrinks_though_the_script_drops_each_overflow(make, finishes):
    acc = make(precision="fp16")
    model, optimizer = toy(acc)
    for _ in range(3):
        acc.backward_step(model(float("inf")))
        if finishes:
            acc.finish_gradients()
        optimizer.zero_grad()
        step = acc.optimizer_step()
    assert (step.loss_scale, model.w.item()) == (2**13, 0)


@on(1, 2)
def test_a_step_with_no_backward_as_a_run_starts_or_resumes(make, tmp_path):
    def run(stop_at):
        acc = make(global_batch_size=4)
        model, optimizer = toy(acc)
        loader = acc.set_up_loader(DataLoader(torch.tensor([1000.0, 1, 2, 3, 1000, 2, 4, 6])))
        acc.load(tmp_path)
        for x in itertools.islice(loader, stop_at):
            if x < 1000:
                acc.backward_step(model(x))
            optimizer.step()
        acc.save(tmp_path)
        return model.w.item()

    assert (run(4 // make().world_size), run(None)) == near((-2, -6))


@on(2)
def test_a_process_whose_first_backward_comes_an_update_late(make):
    acc = make()
    model, optimizer = toy(acc)
    for x in acc.set_up_loader(DataLoader(torch.tensor([1000.0, 1, 2, 4, 5, 7]))):
        if x < 1000:
            acc.backward_step(model(x))
        optimizer.step()
    assert model.w.item() == near(-10)
