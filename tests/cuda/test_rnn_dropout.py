"""cuDNN's RNNs draw dropout from a hidden state. The simulation has no cuDNN, so a model of that state stands in."""

from unittest import mock

import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.support.pool import on, simulated_only
from tests.support.toys import samples

pytestmark = simulated_only


class HiddenState:
    """A device's generator, and a second one that restarts from it at the first draw after it was seeded or set."""

    def __init__(self, generator):
        self._generator, self._hidden = generator, None
        self.get_state = generator.get_state

    def manual_seed(self, seed):
        self._generator.manual_seed(seed)
        self._hidden = None

    def set_state(self, state, device=None):
        self._generator.set_state(state)
        self._hidden = None

    def mask(self, like):
        if self._hidden is None:
            self._hidden = torch.Generator().manual_seed(torch.randint(2**62, (), generator=self._generator).item())
        return torch.rand(like.shape, generator=self._hidden).round().to(like.device)


class Block(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.layer, self.draw = nn.Linear(6, 6), draw

    def forward(self, x):
        return self.layer(x) * self.draw(x)


@on(1, backends=["ddp-cuda"])
def test_a_recomputed_block_drops_the_same_units(make):
    state, drawn = HiddenState(torch.cuda.default_generators[0]), []

    def draw(like):
        drawn.append(state.mask(like))
        return drawn[-1]

    with mock.patch.multiple(torch.cuda, default_generators=[state], set_rng_state=state.set_state):
        acc = make(activation_checkpointing=True)
        model = nn.Sequential(Block(draw), Block(draw))
        acc.set_up(model, torch.optim.SGD(model.parameters()))
        x, _ = next(iter(acc.set_up_loader(DataLoader(samples(8), batch_size=8))))
        acc.backward_step(model(x).sum())
        acc.optimizer_step()
    first, second, second_again, first_again = (value.tolist() for value in drawn)
    assert (first_again, second_again) == (first, second)
    assert first != second
