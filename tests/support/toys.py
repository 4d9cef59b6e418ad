"""Small models, and plain PyTorch runs to compare with."""

import contextlib
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset


class Toy(nn.Module):
    """A number w = 0 whose per-sample loss is w * x: with SGD at rate 1, each update subtracts the mean of x.

    It is held as four rows of w / 2, so that fsdp has something to split, and a gradient's norm is still that of x.
    On fsdp, every process must read `w` and `grad`.
    """

    def __init__(self, w=0.0):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.full((4, 1), w / 2), freeze=False)

    def forward(self, x):
        return self.loss(x)

    def loss(self, x):
        w = self.table(torch.arange(4, device=self.rows.device)).sum() / 2
        return (w * torch.as_tensor(x, dtype=torch.float32).to(w.device)).mean()

    @property
    def rows(self):
        return self.table.weight

    @property
    def w(self):
        return _number_in(self.rows)

    @property
    def grad(self):
        return None if self.rows.grad is None else _number_in(self.rows.grad).item()


def _number_in(rows):
    rows = (rows.full_tensor() if hasattr(rows, "full_tensor") else rows).detach().cpu()
    torch.testing.assert_close(rows, rows[:1].expand(4, 1), rtol=0, atol=0, equal_nan=True)
    return 2 * rows[0, 0]


class Scalar(nn.Module):
    """The same toy as one scalar: for rules that act on each element, and for what fsdp leaves unsharded."""

    def __init__(self, w=0.0):
        super().__init__()
        self.w = nn.Parameter(torch.tensor(w, dtype=torch.float32))

    def forward(self, x):
        return self.loss(x)

    def loss(self, x):
        return (self.w * torch.as_tensor(x, dtype=torch.float32).to(self.w.device)).mean()


def toy(acc, kind=Toy, **sgd):
    model = kind()
    optimizer = torch.optim.SGD(model.parameters(), **{"lr": 1.0, **sgd})
    acc.set_up(model, optimizer)
    return model, optimizer


def feed(acc, model, *batches):
    """One micro-batch for each argument. Returns the steps."""
    steps = []
    for x in batches:
        acc.backward_step(model(x))
        steps.append(acc.optimizer_step())
    return steps


def near(value):
    return pytest.approx(value, rel=1e-6, abs=1e-6)


def mlp(dropout=0.0, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Dropout(dropout), nn.Linear(16, 3))


def samples(count):
    generator = torch.Generator().manual_seed(1)
    return TensorDataset(torch.randn(count, 6, generator=generator), torch.randint(3, (count,), generator=generator))


def train(acc, model, loader, epochs=2, scheduler=None):
    steps = []
    for _ in range(loader.epoch, epochs):
        for x, y in loader:
            acc.backward_step(F.cross_entropy(model(x), y))
            steps.append(acc.optimizer_step())
            if scheduler:
                scheduler.step()
    return steps


def train_plainly(model, optimizer, dataset, batch_size, epochs=2, scheduler=None, clip=None):
    """The big-batch loop that every split must match. Returns each update's loss and gradient norm."""
    history = []
    for _ in range(epochs):
        for x, y in zip(*(tensor.split(batch_size) for tensor in dataset.tensors), strict=True):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            history.append((loss.item(), nn.utils.clip_grad_norm_(model.parameters(), clip or float("inf")).item()))
            optimizer.step()
            if scheduler:
                scheduler.step()
    return history


def weights_of(model):
    """Without accel. If the model is sharded, every process must ask."""
    own = {key: value.detach() for key, value in model.state_dict(keep_vars=True).items()}
    return {key: value.full_tensor() if hasattr(value, "full_tensor") else value for key, value in own.items()}


def gap(first, second):
    """The largest difference between two models' weights."""
    first, second = (weights_of(value) if isinstance(value, nn.Module) else value for value in (first, second))
    assert list(first) == list(second)
    differences = [(first[key].cpu().double() - second[key].cpu().double()).abs().max() for key in first]
    return torch.stack(differences).max().item()


@contextlib.contextmanager
def told(message):
    """Expects a warning on this process. Others that the same lines draw are let pass."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    assert any(re.search(message, str(warning.message)) for warning in caught), [
        str(warning.message) for warning in caught
    ]


def forbid_warnings():
    warnings.simplefilter("error", UserWarning)
