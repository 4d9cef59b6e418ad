"""A two-tower model with a contrastive loss, and its runs with and without accel."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

PAIRS = TensorDataset(*torch.randn(2, 27, 6, generator=torch.Generator().manual_seed(1)))  # updates of 12, 12 and 3


class Towers(nn.Module):
    """Its loss has a learnt temperature, and a layer that fsdp shards."""

    def __init__(self, dropout=0.0, norm=nn.Identity):
        super().__init__()
        torch.manual_seed(0)
        self.towers = nn.ModuleList(
            nn.Sequential(nn.Linear(6, 8, bias=False), norm(8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 5))
            for _ in range(2)
        )
        self.head, self.dropout = nn.Linear(5, 4), nn.Dropout(dropout)
        self.log_scale = nn.Parameter(torch.tensor(1.0))

    def forward(self, *pair):
        return tuple(tower(x) for tower, x in zip(self.towers, pair, strict=True))

    def embed(self, pair):
        return self(*pair)

    def loss(self, first, second):
        first, second = (F.normalize(self.dropout(self.head(value))) for value in (first, second))
        logits, labels = self.log_scale.exp() * first @ second.T, torch.arange(len(first), device=first.device)
        return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.2, momentum=0.9)


def plainly(model, batches=None):
    """Trains on whole batches, and returns each update's loss and gradient norm."""
    optimizer, history = sgd(model), []
    for pair in batches or DataLoader(PAIRS, 12):
        optimizer.zero_grad()
        (loss := model.loss(*model(*pair))).backward()
        history += [loss.item(), nn.utils.clip_grad_norm_(model.parameters(), 1).item()]
        optimizer.step()
    return history


def by_joint(acc, model, pair):
    acc.backward_joint(model.embed, pair, model.loss)


def by_gather(acc, model, pair):
    acc.backward_step(model.loss(*acc.gather(model(*pair), grad=True)))


def with_accel(acc, model, backward, batch_size=2, epochs=1):
    acc.set_up(model, sgd(model))
    loader, history = acc.set_up_loader(DataLoader(PAIRS, batch_size)), []
    for pair in (pair for _ in range(epochs) for pair in loader):
        backward(acc, model, pair)
        if step := acc.optimizer_step():
            history += [step.loss.item(), step.grad_norm.item()]
    return history
