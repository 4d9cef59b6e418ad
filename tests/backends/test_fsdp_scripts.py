"""Things that scripts do to their weights and graphs, which `fully_shard` alone would get wrong or fail on."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from accel import AccelError
from tests.backends.test_fsdp import Block, Net
from tests.support.pool import on
from tests.support.toys import gap, samples

pytestmark = pytest.mark.torch_version

on_two = on(2, backends=["fsdp"])


class Masked(nn.Linear):
    def forward(self, x):
        self.weight.data *= torch.ones_like(self.weight).tril()
        self.bias.data = self.bias.data.clamp(-0.1, 0.1)
        return super().forward(x)


class Routed(Block):
    def forward(self, x):
        output = super().forward(x)
        self.penalty = self.up(x).square().mean()
        return output


class Descent(torch.optim.SGD):
    def step(self):
        for parameter in (param for param in self.param_groups[0]["params"] if param.grad is not None):
            parameter.data = parameter.data - 0.1 * parameter.grad / (1 + parameter.grad.norm().item())


def gradient_penalty(model, x):
    (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
    return slope.square().mean() + model(x).mean()


def twice_reentrant(model, x):
    x = model.first(x)
    for _ in range(2):
        x = checkpoint(model.blocks[2], x, use_reentrant=True)
    return x.square().mean()


def clip_by_hand(model):
    norm = sum(param.grad.norm().item() ** 2 for param in model.parameters()) ** 0.5
    for weight in model.parameters():
        weight.grad.data = weight.grad.data / norm


def clamp(model):
    for param in model.parameters():
        param.data = param.data.clamp(-0.2, 0.2)


def draw_anew(model):
    torch.manual_seed(3)
    model.head.reset_parameters()


def saliency(model):
    if not torch.distributed.is_initialized() or torch.distributed.get_rank():
        model(x := torch.ones(6, requires_grad=True)).sum().backward(inputs=[x])


def halve_a_gradient(model):
    model.head.weight.register_hook(lambda gradient: gradient / 2)


CASES = {
    "a forward that writes its weights": {"build": lambda model: model.blocks.extend(Masked(7, 7) for _ in range(2))},
    "one that is also recomputed": {
        "build": lambda model: model.blocks.extend(nn.Sequential(Masked(7, 7), nn.Tanh()) for _ in range(2)),
        "config": {"activation_checkpointing": True},
    },
    "a loss kept on a block": {
        "build": lambda model: model.blocks.extend(Routed(7) for _ in range(2)),
        "loss": lambda model, x: model(x).mean() + model.blocks[3].penalty + model.blocks[4].penalty,
    },
    "a gradient penalty": {"loss": gradient_penalty},
    "a block in two reentrant checkpoints": {"loss": twice_reentrant},
    "clipping by hand": {"edit": clip_by_hand},
    "an optimizer that assigns .data": {"optimizer": Descent},
    "assigning .data": {"after": clamp},
    "a seeded initialisation": {"after": draw_anew},
    "a backward that trains nothing": {"after": saliency},
    "a hook on a parameter": {"build": halve_a_gradient},
}


@pytest.mark.parametrize("name", CASES)
@on_two
def test_the_result_is_plain_pytorchs(make, name):
    case = {"loss": lambda model, x: model(x).square().mean(), "optimizer": torch.optim.SGD, **CASES[name]}
    build, edit, after = (case.get(key, id) for key in ("build", "edit", "after"))
    models = []
    for acc in (None, make(**case.get("config", {}))):
        models.append(model := Net())
        build(model)
        optimizer = case["optimizer"](model.parameters(), lr=0.1)
        if acc:
            acc.set_up(model, optimizer)
        for x in samples(12).tensors[0].split(4):
            if acc:
                acc.backward_step(case["loss"](model, x.chunk(2)[acc.rank].clone()))
                acc.finish_gradients()
            else:
                case["loss"](model, x.clone()).backward()
            edit(model)
            optimizer.step()
            optimizer.zero_grad()
            after(model)
    assert gap(models[0], acc.state_dict(model)) < 1e-5


@on_two
def test_a_parameter_from_before_set_up_stands_for_its_shard(make):
    model = Net()
    earlier = model.head.weight
    make().set_up(model)
    earlier.requires_grad = False
    earlier.data.fill_(2)
    assert (model.head.weight.requires_grad, model.head.weight.sum().item(), earlier.shape) == (False, 42, (3, 7))


@on_two
def test_what_cannot_work_is_refused(make):
    acc, model = make(), Net()
    acc.set_up(model)
    weight = model.head.weight
    for action, message in [
        (lambda: weight.register_hook(print), r"Register it before set_up\(\)"),
        (lambda: torch.autograd.grad(model(torch.ones(6)).sum(), weight), "autograd.grad of a sharded parameter"),
        (weight.detach().norm if acc.is_main else acc.barrier, "different calls.*a sum, norm or maximum"),
    ]:
        with pytest.raises(AccelError, match=message):
            action()
    model.head.weight = nn.Parameter(torch.ones(3, 7))
    with pytest.raises(AccelError, match=r"Linear\.weight was replaced after set_up"):
        model(torch.ones(6))
