"""Each recipe in the docs gives the weights of the plain script that it stands for, with no warning."""

import contextlib
import copy
import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import accel
from tests.support.jobs import ROOT
from tests.support.pool import on
from tests.support.toys import forbid_warnings, gap, mlp, samples


def code_under(page, heading):
    section = (ROOT / "docs" / page).read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return re.findall(r"^```python\n(.*?)^```", section, re.S | re.M)


NAMES = ["scaler", "by hand", "sum", "sam", "inner epochs", "carried state", "reinforcement", "folds", "bad sample"]
CODE = code_under("adopting.md", "Recipes") + code_under("training.md", "Skipping a batch")
RECIPES = dict(zip(NAMES, CODE, strict=True))


def run(name, acc, model, **names):
    forbid_warnings()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if "acc.set_up(" not in RECIPES[name]:
        acc.set_up(model, optimizer)
    if "train_loader" in names and "set_up_loader" not in RECIPES[name]:
        names["loader"] = acc.set_up_loader(names["train_loader"])
    names |= {"accel": accel, "torch": torch, "nn": nn, "F": F, "acc": acc, "model": model, "optimizer": optimizer}
    exec(RECIPES[name], names)
    return names


def descend(model, loss):
    model.zero_grad()
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()


def sharpness_aware_descent(model, x, y):
    ahead = copy.deepcopy(model)
    grads = torch.autograd.grad(F.cross_entropy(ahead(x), y), ahead.parameters())
    norm = torch.cat([grad.flatten() for grad in grads]).norm()
    for param, grad in zip(ahead.parameters(), grads, strict=True):
        param.data += 0.05 * grad / norm
    grads = torch.autograd.grad(F.cross_entropy(ahead(x), y), ahead.parameters())
    for param, grad in zip(model.parameters(), grads, strict=True):
        param.data -= 0.1 * grad


def refuse_nan(_, inputs):
    if inputs[0].isnan().any():
        raise ValueError


@pytest.mark.parametrize("name", ["scaler", "by hand", "sum", "sam", "bad sample"])
@on(1, 2)
def test_a_loop_over_a_loader(make, name):
    x, y = samples(22).tensors
    if name == "bad sample":
        x[12:16] = math.nan
    model, plain = mlp(), mlp()
    for own_x, own_y in zip(x.split(8), y.split(8), strict=True):
        kept = own_x.isfinite().all(1)
        if name == "sam":
            sharpness_aware_descent(plain, own_x, own_y)
        else:
            descend(
                plain, F.cross_entropy(plain(own_x[kept]), own_y[kept], reduction="sum" if name == "sum" else "mean")
            )
    acc = make(global_batch_size=8)
    model[3].register_forward_pre_hook(refuse_nan)
    run(name, acc, model, train_loader=DataLoader(TensorDataset(x, y), 8 // acc.world_size if name == "sam" else 4))
    assert gap(model, plain) < 1e-6


@on(1, 2)
def test_inner_epochs(make):
    model, plain, dataset = mlp(), mlp(), samples(32)
    for indices in torch.randperm(32, generator=torch.Generator().manual_seed(0)).split(16):
        x, y = dataset[indices]
        for _ in range(4):
            descend(plain, F.cross_entropy(plain(x), y))
    run("inner epochs", make(global_batch_size=16), model, dataset=dataset, global_batch_size=16, DataLoader=DataLoader)
    assert gap(model, plain) < 1e-6


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.rnn, self.head = nn.Embedding(5, 4), nn.GRU(4, 4, batch_first=True), nn.Linear(4, 5)

    def forward(self, x, state):
        outputs, state = self.rnn(self.embedding(x), state)
        return self.head(outputs), state


@on(1, 2)
def test_a_carried_state(make):
    model, plain, state = Recurrent(), Recurrent(), None
    sequences = torch.randint(5, (3, 11))
    for start in range(0, 10, 4):
        logits, state = plain(sequences[:, :-1][:, start : start + 4], None if state is None else state.detach())
        descend(plain, F.cross_entropy(logits.flatten(0, 1), sequences[:, start + 1 : start + 5].flatten()))
    run("carried state", make(), model, sequences=sequences, context=4)
    assert gap(model, plain) < 1e-6


@on(1, 2)
def test_reinforcement_learning(make):
    def collect_episode(seed):
        x, y = samples(3 + 4 * seed).tensors
        return x, y, x.sum(1)

    acc, model, plain = make(), mlp(), mlp()
    x, y, returns = map(torch.cat, zip(*map(collect_episode, range(acc.world_size)), strict=True))
    for _ in range(3):
        descend(plain, -(plain(x).log_softmax(1)[range(len(y)), y] * (returns - returns.mean())).mean())
    run("reinforcement", acc, model, collect_episode=collect_episode, updates=3, reward_threshold=99)
    assert gap(model, plain) < 1e-6


@on(2, backends=["cpu", "fsdp"])
def test_folds(make, tmp_path):
    with contextlib.chdir(tmp_path):
        run("folds", acc := make(), mlp(), cfg=acc.config)
    assert [len(list(tmp_path.glob(f"runs/fold-{fold}/*/model*"))) for fold in range(2)] == [1, 1]
