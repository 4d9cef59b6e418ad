"""Forwards that are not plain calls: under torch.func, or with autocast off in mixed precision."""

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch.autograd import forward_ad

from accel import AccelError
from tests.backends.test_fsdp import Net, on_two
from tests.backends.test_fsdp_whole import X, with_sgd
from tests.support.toys import gap

pytestmark = pytest.mark.torch_version


def with_dual_numbers(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x))).tangent


TRANSFORMS = {
    "jvp": lambda model, x: func.jvp(model, (x,), (x,))[1],
    "vmap": lambda model, x: func.vmap(model)(x),
    "grad": lambda model, x: func.vmap(func.grad(lambda row: model(row).sum()))(x),
    "dual numbers": with_dual_numbers,
}


@pytest.mark.parametrize("name", TRANSFORMS)
@on_two
def test_a_transform_gives_pytorchs_values_and_gradients(make, name):
    transform, acc = TRANSFORMS[name], make()
    (plain, plain_optimizer), (model, optimizer) = with_sgd(None, Net(depth=2)), with_sgd(acc, Net(depth=2))
    for _ in range(2):
        with torch.no_grad():
            torch.testing.assert_close(transform(model, X), transform(plain, X))
        plain_optimizer.zero_grad()
        transform(plain, X).square().mean().backward()
        plain_optimizer.step()
        acc.backward_step(transform(model, X.chunk(2)[acc.rank]).square().mean())
        optimizer.step()
    assert gap(model, plain) < 1e-5


@on_two
def test_functional_call(make):
    def slopes(model, weights):
        return func.grad(lambda given: func.functional_call(model, given, X).sum())(weights)

    acc, plain, model = make(), Net(depth=2), Net(depth=2)
    acc.set_up(model)
    doubled = {name: 2 * param.detach() for name, param in plain.named_parameters()}
    shards = {name: 2 * param.detach() for name, param in model.named_parameters()}
    some = {"head.bias": torch.ones(3)}
    for ours, theirs in [(doubled, doubled), (shards, doubled), (some, some), ({}, {})]:
        torch.testing.assert_close(func.functional_call(model, ours, X), func.functional_call(plain, theirs, X))
    torch.testing.assert_close(slopes(model, doubled), slopes(plain, doubled))
    with pytest.raises(AccelError, match=r"functional_call.*acc\.state_dict\(model\)"):
        slopes(model, shards)
    with pytest.raises(AccelError, match=r"functional_call\(\), detach"):
        func.functional_call(model, dict(plain.named_parameters()), X)
    torch.testing.assert_close(model(X), plain(X))


class Adapter(nn.Module):
    """Reads its layers' weights from outside them, as peft's LoRA layers do."""

    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Linear(6, 2), nn.Linear(2, 6)

    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            hidden = self.down(x.to(self.down.weight.dtype))
        self.up.weight.data.clamp_(-0.25, 0.25)
        return F.linear(hidden, self.up.weight)


@on_two
def test_layers_that_read_each_others_weights_with_autocast_off(make):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(Adapter(), Adapter()).bfloat16().float()

    plain, model = build(), build()
    make(precision="bf16").set_up(model)
    torch.testing.assert_close(model[1](model[0](X)), plain(X))
    assert gap(model, plain) == 0
    torch.testing.assert_close(model(X), plain(X), atol=0.02, rtol=0)
