"""A weight of 0 on the device leaves its batch out, NaNs too, though gradients are masked many at a time."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.pool import CUDA_BACKENDS, on
from tests.support.toys import gap


class WithoutGradient(torch.autograd.Function):
    """Brings autograd to a parameter with nothing to add."""

    @staticmethod
    def forward(ctx, parameter):
        return parameter.new_zeros(())

    @staticmethod
    def backward(ctx, gradient):
        return None


class Mixed(nn.Module):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.kind, self.extra = kind, nn.Parameter(torch.ones(3))
        self.convolution = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        self.layers = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        self.wide = nn.Parameter(torch.ones(3, dtype=torch.float64))
        if kind == "a hook":
            self.extra.register_post_accumulate_grad_hook(lambda _: None)

    def forward(self, x, number):
        x = self.convolution(x).mean((2, 3)) * self.wide.float()
        if self.kind == "reentrant":  # each layer gets two gradients in one pass
            x = checkpoint(self.layers, checkpoint(self.layers, x, use_reentrant=True), use_reentrant=True)
        elif self.kind != "branches" or number % 5 < 2:
            x = self.layers(x)
        if self.kind == "no gradient" and number % 3 == 2:
            return x + WithoutGradient.apply(self.extra)
        return x * self.extra if self.kind != "branches" or number % 4 else x


def batch(number):
    """Inputs, and a mask that has no token in every fourth batch or so, whose activations are NaN too."""
    x = torch.randn(4, 2, 3, 3, generator=torch.Generator().manual_seed(number))
    tokens = (number * 7 + number // 6) % 4
    return x if tokens else x * torch.nan, torch.arange(4) < tokens


@pytest.mark.parametrize("kind", ["plain", "branches", "reentrant", "no gradient", "a hook"])
@on(1, 2, backends=CUDA_BACKENDS)
def test_token_weights_match_one_large_batch(make, kind):
    acc, plain = make(accumulation_steps=3), Mixed(kind)
    model, ranks = copy.deepcopy(plain) if kind != "a hook" else Mixed(kind), range(acc.world_size)
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    acc.set_up(model, torch.optim.SGD(model.parameters(), lr=0.1))
    for update in range(8):
        numbers = range(3 * update, 3 * update + 3)
        for number in numbers:
            x, mask = acc.to_device(batch(number + 101 * acc.rank))
            losses = model(x, number + acc.rank * (kind == "branches")).square().sum(1)
            acc.backward_step((losses * mask).sum() / mask.sum(), weight=mask.sum())
            step = acc.optimizer_step()
        batches = [
            (*batch(number + 101 * rank), number + rank * (kind == "branches")) for number in numbers for rank in ranks
        ]
        losses = torch.cat([plain(x, number).square().sum(1)[mask] for x, mask, number in batches if mask.any()])
        optimizer.zero_grad()
        losses.mean().backward()
        optimizer.step()
        assert step.loss.item() == pytest.approx(losses.mean().item(), rel=1e-4)
    assert gap(model, plain) < 1e-5


@on(2, backends=["ddp-cuda"])
def test_the_scripts_own_weight_is_left_as_it_was(make):
    acc, model = make(), nn.Linear(1, 1)
    acc.set_up(model, torch.optim.SGD(model.parameters()))
    weight = torch.tensor(3.0, device=acc.device)
    acc.backward_step(model(weight[None]), weight=weight)
    acc.optimizer_step()
    assert weight.item() == 3
