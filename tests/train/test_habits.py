"""Habits from plain PyTorch that touch gradients, optimizers or weights: each gives its result, or draws a message."""

import copy
import gc
import logging
import weakref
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
INF = float("inf")


def sam_step(model, optimizer, backward, x, y, finish=lambda: None, radius=0.5):
    backward(F.cross_entropy(model(x), y))
    finish()
    with torch.no_grad():
        norm = torch.stack([param.grad.norm() for param in model.parameters()]).norm()
        moves = [radius * param.grad / norm for param in model.parameters()]
        for parameter, move in zip(model.parameters(), moves, strict=True):
            parameter += move
    optimizer.zero_grad()
    backward(F.cross_entropy(model(x), y))
    with torch.no_grad():
        for parameter, move in zip(model.parameters(), moves, strict=True):
            parameter -= move
    optimizer.step()
    optimizer.zero_grad()


@on(1, 2)
def test_sam(make):
    acc, model, plain = make(), mlp(), mlp()
    optimizer, plain_optimizer = (torch.optim.SGD(module.parameters(), 0.5) for module in (model, plain))
    acc.set_up(model, optimizer)
    forbid_warnings()
    for x, y in DataLoader(samples(22), batch_size=8):
        sam_step(plain, plain_optimizer, torch.Tensor.backward, x, y)
        own = x[acc.rank :: acc.world_size], y[acc.rank :: acc.world_size]

        def backward(loss, count=len(own[0])):  # noqa: B008
            acc.backward_step(loss, weight=count)

        sam_step(model, optimizer, backward, *own, acc.finish_gradients if acc.world_size > 1 else lambda: None)
    assert gap(model, plain) < 1e-6


@on(1)
def test_an_optimizer_inside_another_and_one_for_other_parameters(make):
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups, {})
            self.inner = inner

        def step(self):
            self.inner.step()

    forbid_warnings()
    acc, model, other = make(), Toy(), Toy()
    acc.set_up(model, Wrapper(torch.optim.SGD(model.parameters(), 1)))
    acc.backward_step(model(2))
    other(3).backward()
    torch.optim.SGD(other.parameters(), 1).step()
    acc.optimizer_step()
    assert (model.w.item(), other.w.item()) == near((-2, -3))


def scaled_step(acc, model, optimizer, scaler, x):
    optimizer.zero_grad()
    acc.backward_step(scaler.scale(model(x)))
    scaler.step(optimizer)
    scaler.update()


@on(1)
def test_a_grad_scaler_goes_on_after_an_overflow(make):
    forbid_warnings()
    acc, scaler = make(), torch.amp.GradScaler("cpu")
    model, optimizer = toy(acc)
    for x in (1, INF, 1, 1):
        scaled_step(acc, model, optimizer, scaler, x)
    assert model.w.item() == near(-3)


@on(1, 2, backends=["cpu"])
def test_a_skipped_update_is_logged(make):
    acc = make(precision="fp16", logger=(logger := mock.Mock(logging.Logger)))
    feed(acc, toy(acc)[0], 0.01, INF)
    lines = [call.args[0] % call.args[1:] for call in logger.warning.call_args_list]
    wanted = "update 2 is skipped: its gradient has an inf or NaN (the loss scale is now 32768), and the schedule waits"
    assert lines == [f"accel: {wanted}"] * acc.is_main


@on(1, 2, 3, backends=[backend for backend in ALL_BACKENDS if backend != "xla-spmd"])
def test_a_summed_loss(make):
    forbid_warnings()
    acc = make(global_batch_size=12)
    model, _ = toy(acc)
    steps = []
    for x in acc.set_up_loader(DataLoader(torch.ones(17), batch_size=2)):
        acc.backward_step(model(x) * len(x), reduction="sum")
        steps += filter(None, [acc.optimizer_step()])
    assert (model.w.item(), [float(step) for step in steps], steps[1].loss.item()) == (
        near(-17),
        near([12, 5]),
        near(-60),
    )


@on(1, 2)
def test_sums_and_means_in_turn_under_a_loss_scale(make):
    acc = make(precision="fp16", loss_scale=8)
    model, _ = toy(acc)
    for options in ({"weight": 64}, {"reduction": "sum"}, {"weight": 1000}, {"reduction": "sum"}):
        acc.backward_step(model(1), **options)
        acc.optimizer_step()
    assert model.w.item() == pytest.approx(-2 - 2 * acc.world_size, rel=1e-3)
    acc.backward_step(model(1), reduction="sum")
    for options, message in [
        ({}, "Give all its losses the same"),
        ({"reduction": "none"}, "a 'mean' or a 'sum'"),
        ({"reduction": "sum", "weight": 2}, "only a mean has a weight"),
    ]:
        with pytest.raises(AccelError, match=message):
            acc.backward_step(model(1), **options)


@on(2, backends=["cpu"])
def test_a_sum_on_one_process_and_a_mean_on_another(make):
    acc = make()
    with pytest.raises(AccelError, match="Give all its losses the same"):
        acc.backward_step(toy(acc)[0](1), reduction=("sum", "mean")[acc.rank])


@on(1, 2, backends=["cpu"])
def test_the_scripts_own_accumulation_beside_global_batch_size(make):
    acc = make(global_batch_size=2)
    model, _ = toy(acc)
    batches = iter(acc.set_up_loader(DataLoader(torch.ones(4))))
    acc.backward_step(model(next(batches)))
    acc.backward_step(model(next(batches)))
    with pytest.raises(AccelError, match="updates would be larger than global_batch_size says"):
        acc.optimizer_step()
    assert model.w.item() == 0


@on(1)
def test_two_losses_of_one_batch_are_not_taken_for_that(make):
    forbid_warnings()
    acc = make(accumulation_steps=2)
    model, _ = toy(acc)
    for x in acc.set_up_loader(DataLoader(torch.ones(2))):
        acc.backward_step(model(x))
        feed(acc, model, x)
    assert model.w.item() == near(-2)


@pytest.mark.parametrize("collective", ["gather", "reduce"])
@on(1, 2, backends=["cpu"])
def test_a_collectives_result_inside_a_loss(make, collective, tmp_path):
    forbid_warnings()
    acc, temperature = make(), nn.Parameter(torch.ones(()))
    embeddings = nn.Linear(2, 2)(torch.ones(3, 2))
    joined = getattr(acc, collective)(embeddings)
    torch.save(joined, tmp_path / f"{acc.rank}.pt")
    for metric in (torch.load(tmp_path / f"{acc.rank}.pt"), copy.deepcopy(joined), joined.clone().detach()):
        assert (type(metric), metric.tolist()) == (torch.Tensor, joined.numpy().tolist())
    assert f"{joined.mean():.1f} {joined}".count("tensor(") == 1
    getattr(acc, collective)(embeddings.detach()) * temperature
    model, _ = toy(acc)
    logits = F.normalize(joined) @ joined.T * temperature  # which is harmless while it is only a metric
    with pytest.raises(AccelError, match=r"carries no gradient.*grad=True"):
        acc.backward_step(logits.mean() + model(1))
    assert (model.grad, temperature.grad) == (None, None)


def convolution():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 2), nn.Tanh(), nn.Conv2d(4, 4, 2))


@pytest.mark.parametrize("change", ["layout", "state", "shape"])
@on(1, 2, backends=REPLICATED)
def test_a_change_between_fused_updates(make, change):
    acc, model, plain = make(), convolution(), convolution()
    optimizer, plain_optimizer = (torch.optim.AdamW(module.parameters(), 0.05) for module in (model, plain))
    acc.set_up(model, optimizer)
    x = torch.randn(2, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    for turn in range(6):
        for value, state in ((model, optimizer.state), (plain, plain_optimizer.state)) if turn == 3 else ():
            if change == "layout":
                value.to(memory_format=torch.channels_last)
            elif change == "state":
                own = state[value[0].weight]
                own["exp_avg"] = own["exp_avg"].contiguous(memory_format=torch.channels_last)
            else:
                value[2].weight.data, value[2].bias.data = (
                    value[2].weight.data[:2].clone(),
                    value[2].bias.data[:2].clone(),
                )
                state.clear()
        plain_optimizer.zero_grad()
        plain(x).square().mean().backward()
        plain_optimizer.step()
        if (change, turn, acc.backend, acc.world_size) == ("shape", 3, "ddp", 2):
            with pytest.raises(AccelError, match=r"Resize it before set_up"):
                acc.backward_step(model(x).square().mean())
            return
        feed(acc, lambda x: model(x).square().mean(), x)
    assert gap(model, plain) < 1e-5


@on(1)
def test_a_channels_last_model_resumes_to_the_last_bit(make, tmp_path):
    def run(updates):
        acc, model = make(), convolution().to(memory_format=torch.channels_last)
        acc.set_up(model, torch.optim.AdamW(model.parameters(), 0.05))
        acc.load(tmp_path / "run")
        feed(acc, lambda x: model(x).square().mean(), *[torch.arange(96.0).view(2, 3, 4, 4).sin()] * updates)
        return acc, model

    _, unbroken = run(9)
    run(3)[0].save(tmp_path / "run")
    assert gap(run(6)[1], unbroken) == 0


@on(2, backends=["cpu", "ddp"])  # Apex's DDP, which is built at the first update, gives all rank 0's
def test_new_rows_that_each_process_draws_by_itself_during_training(make):
    acc = make()
    model, _ = toy(acc)
    feed(acc, model, 1, 1)
    model.rows.data = torch.cat([model.rows.data, torch.randn(2, 1)])
    with pytest.raises(AccelError, match=r"call acc\.broadcast\(model\)|Resize it before set_up"):
        feed(acc, model, 1)


@pytest.mark.parametrize("call", ["update", "save"])
@on(2, backends=REPLICATED)
def test_a_teacher_that_only_rank_0_loads(make, tmp_path, call):
    acc, teacher = make(), Toy()
    acc.set_up(teacher)
    student, _ = toy(acc)
    if acc.is_main:
        teacher.load_state_dict(Toy(3).state_dict())
    with pytest.raises(AccelError, match=r"no optimizer, 'table\.weight' on rank 1 differs.*acc\.broadcast"):
        acc.save(tmp_path) if call == "save" else feed(acc, student, 1)


@on(1, 2)
def test_a_resume_with_only_the_optimizer_that_replaced_another(make, tmp_path):
    def add_optimizer(acc, model, momentum):
        optimizer = acc.set_up(model, torch.optim.SGD(model.parameters(), 1, momentum))[1]

        def train(x):
            acc.backward_step(model(x), optimizer)
            return acc.optimizer_step(optimizer)

        return train

    forbid_warnings()
    acc, model = make(), Toy()
    add_optimizer(acc, model, 0.9)(1)
    add_optimizer(acc, model, 0.5)(4)
    acc.save(tmp_path)
    for optimizers in (1, 2):
        acc, model = make(), Toy()
        trainers = [add_optimizer(acc, model, momentum) for momentum in (0.9, 0.5)[-optimizers:]]
        acc.load(tmp_path)
        assert (trainers[-1](1).index, model.w.item()) == (2, near(-8))

    acc, model = make(), Toy()
    add_optimizer(acc, model, 0.9)
    acc.load(tmp_path)
    with pytest.raises(AccelError, match="this one would start afresh"):
        add_optimizer(acc, model, 0.5)


@on(1)
def test_two_optimizers_of_two_models_are_both_needed_to_resume(make, tmp_path):
    acc = make()
    toy(acc), toy(acc), acc.save(tmp_path)
    acc = make()
    toy(acc), acc.set_up(Toy())
    with pytest.raises(AccelError, match=r"holds 2 group\(s\), and 1 are set up"):
        acc.load(tmp_path)


@pytest.mark.parametrize("config", [{}, {"opt_level": "O2", "loss_scale": 1}], ids=str)
@on(1, 2)
def test_each_folds_model_is_freed(make, config):
    earlier = []
    gc.disable()  # as it may as well be, with few new objects
    try:
        for _ in range(3):
            with make(**config) as acc:  # which `make` keeps
                model = mlp()
                acc.set_up(model, torch.optim.AdamW(model.parameters()))
                assert not any(reference() is not None for reference in earlier)
                acc.register("model", model)
                for x, y in acc.set_up_loader(DataLoader(samples(12), batch_size=2)):
                    feed(acc, lambda x, model=model, y=y: F.cross_entropy(model(x), y), x)
            earlier = [weakref.ref(module) for module in (model, model[0], model[0].weight)]
    finally:
        gc.enable()


@pytest.mark.xla
@pytest.mark.skipif("xla" not in ALL_BACKENDS, reason="needs torch_xla: make test-xla")
@on(1, backends=["xla"])
def test_the_scripts_own_move_to_the_cpu(make):
    acc, model, x = make(), mlp(), torch.ones(2, 6)
    acc.set_up(model, torch.optim.SGD(model.parameters()))
    with pytest.raises(AccelError, match=r"input is on cpu, but accel trains on xla.*use acc\.device"):
        model(x)
    model.to("cpu")
    with pytest.raises(AccelError, match="The model is on cpu"):
        model(acc.to_device(x))
    with pytest.raises(AccelError, match="The model is on cpu"):
        acc.backward_step(model(x).mean())


@on(1, 2, backends=["cpu"])
def test_a_training_step_that_the_script_compiles(make):
    acc = make()
    model, optimizer = toy(acc)

    @torch.compile(backend="eager")
    def train(x):
        optimizer.zero_grad()
        acc.backward_step(model(x))
        optimizer.step()

    for x in torch.tensor([[1.0], [2.0]]):
        train(x)
    total = acc.reduce(model(x))
    doubled = torch.compile(lambda value: 2 * value, backend="eager", fullgraph=True)(total)
    assert (model.w.item(), doubled.item(), nn.Parameter(total).item()) == near((-3, -12, -6))


@on(2)
def test_freezing_on_only_one_process(make):
    acc, model = make(), nn.ModuleList([Toy(), Toy()])
    acc.set_up(model, torch.optim.SGD(model.parameters()))
    model[0].requires_grad_(acc.is_main)
    with pytest.raises(AccelError, match="frozen different parameters"):
        feed(acc, lambda x: model[0](x) + model[1](x), 1)
