"""Runs at a rate that amplifies rounding, each with some of what could make it depend on the split."""

import math
import random

import numpy
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

VOCABULARY, WIDTH, LENGTH = 37, 18, 7  # none is a multiple of a vector, or of 4 processes


class Sentences(Dataset):
    """Of unequal lengths, padded with -100, and with draws from all three generators."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        tokens = (index * torch.arange(LENGTH + 1) + torch.randint(2, (LENGTH + 1,)) + random.randrange(2)) % VOCABULARY
        return tokens[:-1], tokens[1:].masked_fill(torch.arange(LENGTH) > numpy.random.randint(LENGTH), -100)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.query, self.key, self.value = nn.LayerNorm(WIDTH), *(nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x, memory):
        """Every block uses `memory` twice, so the order in which its gradients are added shows."""
        scores = self.query(self.norm(x)) @ self.key(memory).mT
        return x + F.dropout(scores.float().softmax(-1).to(scores.dtype) @ self.value(memory), 0.1, self.training)


class Transformer(nn.Module):
    """With tied weights, a scalar, a block that only some batches run, and a head that none does."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.unused, self.temperature = nn.Linear(WIDTH, 3), nn.Parameter(torch.tensor(0.3))
        self.head.weight = self.embed.weight

    def forward(self, tokens, skips=False):
        x = memory = self.embed(tokens)
        for block in self.blocks[::2] if skips else self.blocks:
            x = block(x, memory)
        return self.head(x) * self.temperature


def language_model(acc, *, epochs=1, optimizer_for=None, workers=0, directory=None, stop_at=None):
    """23 batches to an epoch, the last of one sample. Returns the state of the model and optimizer, and each step."""
    model = Transformer()
    optimizer = (optimizer_for or (lambda parameters: torch.optim.AdamW(parameters, 0.03)))(model.parameters())
    _, _, scheduler = acc.set_up(model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999))
    loader = acc.set_up_loader(DataLoader(Sentences(45), 2, shuffle=True, num_workers=workers))
    if directory:
        acc.load(directory)
    steps = []
    for tokens, labels in (batch for _ in range(loader.epoch, epochs) for batch in loader):
        logits = model(tokens, skips=random.random() < 0.4) + numpy.random.normal(0, 0.1)
        acc.backward_step(F.cross_entropy(logits.flatten(0, 1), labels.flatten()), weight=(labels >= 0).sum())
        step = acc.optimizer_step()
        scheduler.step()
        if step.loss is not None:
            steps.append([step.index, step.skipped, step.loss_scale, step.loss.item(), step.grad_norm.item()])
        if step and step.index == stop_at:
            acc.save(directory)
            break
    return outcome(acc, model, optimizer) | {"steps": torch.tensor(steps, dtype=torch.float64).nan_to_num(math.pi)}


def classifier(acc, *, layout=torch.contiguous_format):
    """BatchNorm of each kind, one of them run twice in a forward."""
    blocks = (
        nn.Sequential(nn.Conv2d(5, 5, 3, padding=1), nn.BatchNorm2d(5, momentum=value), nn.GELU())
        for value in (0.3, None)
    )
    twice, by_instance = nn.BatchNorm2d(5), nn.InstanceNorm2d(5, track_running_stats=True)
    model = nn.Sequential(twice, *blocks, twice, by_instance, nn.Flatten(), nn.Linear(45, 3)).to(memory_format=layout)
    _, optimizer, _ = acc.set_up(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))
    loader = acc.set_up_loader(DataLoader(images(), 3))
    for x, y in (batch for _ in range(2) for batch in loader):
        acc.backward_step(F.cross_entropy(model(x), y))
        acc.optimizer_step()
    return outcome(acc, model, optimizer)


def images():
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(5, 3, 3, generator=generator) + number % 3, number % 3) for number in range(38)]


def outcome(acc, model, optimizer):
    state = acc.state_dict(optimizer)["state"]
    return acc.state_dict(model) | {
        f"{key} of {number}": torch.as_tensor(value)
        for number in sorted(state)
        for key, value in sorted(state[number].items())
        if value is not None
    }


def differences(first, second):
    """The keys of the tensors whose bits differ. torch.equal alone takes -0.0 for 0.0."""
    assert list(first) == list(second)

    def is_same(ours, theirs):
        return torch.equal(ours, theirs) and torch.equal(ours.signbit(), theirs.signbit())

    return [key for key in first if not is_same(first[key].to_dense(), second[key].to_dense())]
