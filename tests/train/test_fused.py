"""The fused update gives the plain one's result, and steps aside where it would not."""

import copy
import types

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adagrad, Adam, AdamW, RMSprop
from torch.optim.lr_scheduler import StepLR
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

import accel
from tests.support.toys import Toy, feed, gap, mlp, near, samples, train, train_plainly

pytestmark = pytest.mark.torch_version

OPTIMIZERS = [
    (AdamW, {"lr": 0.01}, True),
    (AdamW, {"lr": 0.01, "amsgrad": True, "maximize": True}, True),
    (AdamW, {"lr": 0.01, "fused": True}, True),
    (Adam, {"lr": 0.01, "weight_decay": 0.1}, True),
    (SGD, {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}, True),
    (SGD, {"lr": 0.1, "momentum": 0.9, "dampening": 0.5, "maximize": True}, True),
    (Adagrad, {"lr": 0.1, "lr_decay": 0.1, "weight_decay": 0.1}, True),
    (AdamW, {"lr": 0.01, "fused": False}, False),
    (AdamW, {"lr": 0.01, "foreach": True}, False),
    (type("Subclass", (AdamW,), {}), {"lr": 0.01}, False),
    (RMSprop, {"lr": 0.01}, False),
]


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(("optimizer_class", "options", "has_kernel"), OPTIMIZERS)
def test_same_result_on_either_path(optimizer_class, options, has_kernel, fused):
    plain, model = mlp(), mlp()
    plain_optimizer, optimizer = (optimizer_class(module.parameters(), **options) for module in (plain, model))
    train_plainly(plain, plain_optimizer, samples(50), 12, clip=0.3)
    with accel.get_accelerator("cpu", fused=fused, accumulation_steps=3, clip_grad_norm=0.3) as acc:
        acc.set_up(model, optimizer)
        with torch.profiler.profile() as profile:
            train(acc, model, acc.set_up_loader(DataLoader(samples(50), batch_size=4)))
    assert gap(model, plain) < 1e-5
    torch.testing.assert_close(optimizer.state_dict()["state"], plain_optimizer.state_dict()["state"])
    assert optimizer.state_dict()["param_groups"] == plain_optimizer.state_dict()["param_groups"]
    ran = {event.name for event in profile.events()}
    assert any(name.startswith("aten::_fused_") for name in ran) == options.get("fused", fused and has_kernel)
    if fused and has_kernel:  # clipping rides in the kernel, and only each epoch's short last update is normalised
        assert [event.name for event in profile.events()].count("aten::_foreach_mul_") == 2


def test_momentum_for_a_parameter_that_joins_late():
    with accel.get_accelerator("cpu") as acc:
        model = nn.ModuleList([Toy(), Toy()])
        acc.set_up(model, SGD(model.parameters(), lr=1, momentum=0.5))
        feed(acc, model[0], 1)
        feed(acc, lambda x: model[0](x) + model[1](x), 1, 1)
    assert (model[0].w.item(), model[1].w.item()) == near((-4.25, -2.5))


def test_state_that_is_laid_out_unlike_its_parameter():
    def update(model, optimizer, backward):
        backward(model(x).square().mean())
        optimizer.step()
        optimizer.zero_grad()

    x, plain = torch.randn(2, 3, 4, 4), nn.Conv2d(3, 4, 2)
    plain_optimizer = AdamW(plain.parameters(), lr=0.1)
    update(plain, plain_optimizer, torch.Tensor.backward)
    model = copy.deepcopy(plain).to(memory_format=torch.channels_last)
    with accel.get_accelerator("cpu") as acc:
        _, optimizer, _ = acc.set_up(model, AdamW(model.parameters(), lr=0.1))
        optimizer.load_state_dict(copy.deepcopy(plain_optimizer.state_dict()))
        update(model, optimizer, acc.backward_step)
    update(plain, plain_optimizer, torch.Tensor.backward)
    assert gap(model, plain) < 1e-5


def test_a_step_hook_sees_final_gradients():
    with accel.get_accelerator("cpu", accumulation_steps=2) as acc:
        model, seen = Toy(), []
        _, optimizer, _ = acc.set_up(model, SGD(model.parameters(), lr=1))
        optimizer.register_step_pre_hook(lambda *_: seen.append(model.grad))
        feed(acc, model, 1, 3)
    assert seen == [2]


def test_autograd_still_notices_weights_that_changed_before_backward():
    with accel.get_accelerator("cpu") as acc:
        model = mlp()
        acc.set_up(model, AdamW(model.parameters()))
        old, new = (model(torch.ones(6)).mean() for _ in range(2))
        acc.backward_step(new)
        acc.optimizer_step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            acc.backward_step(old)


@pytest.mark.parametrize("how", ["on the instance", "under a scheduler", "global hook"])
def test_a_step_that_the_script_has_wrapped_always_runs(how, request):
    model, calls = Toy(), []
    optimizer = AdamW(model.parameters())

    def step(self):
        calls.append(1)
        AdamW.step(self)

    if how == "global hook":
        request.addfinalizer(register_optimizer_step_post_hook(lambda *_: calls.append(1)).remove)
    else:
        optimizer.step = types.MethodType(step, optimizer)
    with accel.get_accelerator("cpu") as acc:
        acc.set_up(model, optimizer, StepLR(optimizer, 1) if how == "under a scheduler" else None)
        feed(acc, model, 1, 1, 1)
    assert len(calls) == 3
