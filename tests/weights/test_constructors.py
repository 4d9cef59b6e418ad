"""What a constructor does to empty parameters, as timm's models do, against the same model built whole."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch import nn

import accel
from accel import AccelError
from accel.model import tape
from tests.support.pool import ALL_BACKENDS, on
from tests.support.toys import forbid_warnings, gap
from tests.weights.models import built_empty

pytestmark = pytest.mark.torch_version


@pytest.fixture
def acc():
    with accel.get_accelerator("cpu") as acc:
        yield acc


class Window(nn.Module):
    """Like Swin's block, it makes tensors where its weights are."""

    def __init__(self):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(64), nn.Linear(64, 64)
        self.gamma = nn.Parameter(torch.full((64,), 1e-6))
        weight = self.norm.weight
        mask = torch.zeros(64, device=weight.device, dtype=weight.dtype)
        mask[:9] = -100
        self.register_buffer("mask", mask, persistent=False)
        self.register_buffer("steps", torch.arange(64).to(weight) + torch.ones(64).to(weight.device))
        self.register_buffer("table", torch.empty(3))
        self.table.copy_(torch.ones(3, device=weight.device).cumsum(0))
        self.shift = weight.new_ones(64) + torch.ones_like(weight)

    def forward(self, x):
        return x + self.gamma * self.mix(self.norm(x) + self.mask + self.steps)


def _init_weights(module):
    """Like ConvNeXt's: no method of the model's."""
    if isinstance(module, nn.Linear):
        nn.init.trunc_normal_(module.weight, std=0.02)
        module.bias.data.zero_()


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.position = nn.Parameter(torch.randn(16, 64) * 3)
        self.blocks, self.head, self.gate = nn.Sequential(Window(), Window()), nn.Linear(64, 64), nn.Linear(64, 64)
        self.apply(_init_weights)
        self.head.weight.data.mul_(0.001)
        nn.init.orthogonal_(self.gate.weight)
        self.gate.bias.data[:5] = 7
        self.twin = copy.deepcopy(self.head)
        self.init_weights(zero_last=False)

    def init_weights(self, zero_last=True):
        """Like ResNet's, its default is not what the constructor passes."""
        self.blocks[0].norm.weight.data.fill_(2)
        if zero_last:
            nn.init.zeros_(self.blocks[1].norm.weight)


def check_drawn_alike(state, plain):
    for key, theirs in plain.state_dict().items():
        if theirs.ndim == 1:
            assert torch.equal(state[key], theirs), key
        else:
            assert state[key].std().item() == pytest.approx(theirs.std().item(), rel=0.15), key


@on(1, 2, backends=ALL_BACKENDS)
def test_a_model_that_initialises_itself_as_it_is_built(make):
    def initialised(seed_of_build, is_set_up):
        torch.manual_seed(seed_of_build)
        with acc.init_empty():
            model = Vision()
        if is_set_up:
            acc.set_up(model)
        torch.manual_seed(5)
        acc.init_weights(model)
        return model

    forbid_warnings()
    acc, plain = make(), Vision()
    state = acc.state_dict(model := initialised(acc.rank, True))
    check_drawn_alike(state, plain)
    torch.testing.assert_close(state["gate.weight"] @ state["gate.weight"].T, torch.eye(64))
    assert torch.equal(state["twin.weight"], state["head.weight"])
    assert not torch.equal(state["blocks.0.mix.weight"], state["blocks.1.mix.weight"])
    assert torch.equal(model.blocks[1].mask.cpu(), plain.blocks[1].mask)
    assert torch.equal(model.blocks[1].shift, plain.blocks[1].shift)
    with mock.patch("accel.weights.initialising.warn"):  # of the memory
        assert gap(initialised(0, False), state) == 0


def test_copies_and_casts_of_such_a_model(acc):
    with acc.init_empty():
        first, second, third = Vision(), Vision().double(), Vision()
    with acc.init_empty():
        fourth = Vision()
    pickle.dumps(first.blocks[0].gamma)
    acc.init_weights(models := nn.ModuleList([first, second, third.to_empty(device="cpu"), copy.deepcopy(fourth)]))
    for model in models:
        check_drawn_alike(model.float().state_dict(), Vision())
    assert len({model.head.weight[0, 0].item() for model in models}) == 4


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Embedding.from_pretrained(torch.eye(3)),
        lambda: (layer := nn.Linear(3, 3), layer.weight.data.copy_(torch.eye(3)))[0],
        lambda: (layer := nn.Linear(3, 3), nn.init.eye_(layer.weight))[0],
        lambda: (layer := nn.Linear(3, 3), setattr(layer.weight, "data", torch.eye(3)))[0],
        lambda: (layer := nn.Linear(3, 3), setattr(layer, "weight", nn.Parameter(torch.eye(3))))[0],
    ],
)
def test_numbers_that_a_constructor_gives_are_kept(acc, build):
    acc.init_weights(model := built_empty(acc, lambda: build().requires_grad_())[0])
    assert torch.equal(model.weight, torch.eye(3))


def test_a_buffer_that_is_computed_from_a_weight_is_not_made_up(acc):
    with acc.init_empty():
        model = nn.Linear(2, 2)
        grown = model.weight.new_zeros(3, 2)
        grown[:2] = model.weight.data
        model.register_buffer("grown", grown)
    with pytest.raises(AccelError, match="grown on the meta device"):
        acc.set_up(model)


def test_to_empty_keeps_the_buffers(acc):
    with acc.init_empty():
        model = nn.Sequential(nn.Linear(2, 2), nn.Module())
        model[1].register_buffer("steps", torch.arange(99.0), persistent=False)
    acc.init_weights(model.to_empty(device="cpu"))
    assert torch.equal(model[1].steps, torch.arange(99.0))
    assert not any("_apply" in vars(module) for module in model.modules())


def test_an_initialiser_that_the_constructor_leaves_to_the_script_has_the_last_word(acc):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.scale = nn.Linear(2, 2), nn.Parameter(torch.zeros(2))

        def init_weights(self, value=3):
            for param in self.parameters():
                nn.init.constant_(param, value)

    acc.init_weights(model := built_empty(acc, lambda: Model().double())[0])
    assert all((param == 3).all() for param in model.parameters())


@on(1, 2, backends=["cpu", "fsdp"])
def test_a_write_that_cannot_be_repeated_is_an_error(make):
    acc = make()
    with acc.init_empty(), mock.patch.object(tape, "GIVEN_BYTES", 35):
        too_large, late, drawn = nn.Embedding.from_pretrained(torch.eye(3)), nn.Linear(3, 3), nn.Linear(3, 3)
        nn.init.normal_(drawn.weight, generator=torch.Generator())
    nn.init.zeros_(late.weight)
    for model in (too_large, late, drawn):
        acc.set_up(model)
        with pytest.raises(AccelError, match="cannot repeat what was written to weight while"):
            acc.init_weights(model)
        with pytest.raises(AccelError, match="cannot repeat what was written to weight while"):
            acc.init_weights(model, lambda module: None)
        acc.init_weights(model, lambda module: nn.init.eye_(module.weight))
        assert torch.equal(acc.state_dict(model)["weight"], torch.eye(3))
