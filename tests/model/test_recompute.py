"""`activation_checkpointing`. A conformance scenario holds every backend to the same result with it."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.backends.test_fsdp import Net
from tests.support.pool import ALL_BACKENDS, on
from tests.support.toys import gap, mlp

pytestmark = pytest.mark.torch_version


@on(1, 2, backends=ALL_BACKENDS)
def test_blocks_run_again_in_backward(make):
    acc, model, runs = make(activation_checkpointing=True), Net(), []
    model.blocks[2].norm.register_forward_pre_hook(lambda *_: runs.append(1))
    acc.set_up(model, torch.optim.SGD(model.parameters(), lr=0.1))
    loss = model(torch.ones(6, device=acc.device)).sum()
    assert len(runs) == 1
    acc.backward_step(loss)
    assert len(runs) == 2


@pytest.mark.parametrize("reentrant", [False, True])
@on(1, backends=ALL_BACKENDS)
def test_the_scripts_own_checkpoints_repeat_their_draws(make, reentrant):
    acc, model = make(), nn.Linear(1, 64, bias=False)
    nn.init.ones_(model.weight)
    acc.set_up(model, torch.optim.SGD(model.parameters(), lr=1))
    x = torch.ones(1, device=acc.device, requires_grad=True)
    dropped = checkpoint(lambda x: F.dropout(model(x)), x, use_reentrant=reentrant)
    acc.backward_step(dropped.sum())
    acc.optimizer_step()
    assert dropped.unique().tolist() == [0, 2]
    assert model.weight.flatten().tolist() == (1 - dropped).tolist()


@on(1, backends=["cpu"])
def test_a_buffer_that_the_forward_reads_and_writes(make):
    layers = (nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6)) for _ in range(2))
    model = nn.Sequential(*(nn.Sequential(layer, nn.Tanh()) for layer in layers))
    for name, buffer in model.named_buffers():
        assert name.endswith(("_u", "_v"))
        buffer.normal_()  # far from where its iteration ends, so that each run changes it
    plain = copy.deepcopy(model)
    plain(torch.ones(6)).sum().backward()
    torch.optim.SGD(plain.parameters(), lr=1).step()
    acc = make(activation_checkpointing=True)
    acc.set_up(model, torch.optim.SGD(model.parameters(), lr=1))
    acc.backward_step(model(torch.ones(6)).sum())
    acc.optimizer_step()
    assert gap(model, plain) < 1e-6


class Moody(nn.Module):
    """Its result depends on Python's draws, its own attributes and a list that it adds to."""

    def __init__(self):
        super().__init__()
        self.layer, self.calls = nn.Linear(6, 6), 0

    def forward(self, features):
        self.calls += 1
        features.append((self.layer(sum(features)) * random.random() * self.calls * (1 + self.training)).tanh())
        return features


@on(1, 2, backends=["cpu", "fsdp"])
def test_the_second_run_sees_what_the_first_saw(make):
    def trained(recomputes):
        acc = make(seed=0, activation_checkpointing=recomputes)
        model = nn.Sequential(Moody(), Moody())
        acc.set_up(model, torch.optim.SGD(model.parameters(), lr=1))
        loss = model([torch.ones(6)])[-1].sum()
        model.eval().requires_grad_(False)
        loss = loss + model([loss.expand(6)])[-1].sum()
        model.requires_grad_(True)
        acc.backward_step(loss)
        acc.optimizer_step()
        return acc.state_dict(model) | {"after": torch.tensor([model[0].calls, model[0].training, random.random()])}

    assert gap(trained(True), trained(False)) < 1e-6


@on(1, backends=["cpu"])
def test_a_model_with_no_blocks_draws_a_warning(make):
    with pytest.warns(UserWarning, match="no repeated blocks in Sequential"):
        make(activation_checkpointing=True).set_up(mlp())
