"""One small run with faults to plant in it, and `accel diff` as a function."""

import contextlib
import io
import json
import os
import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import accel
from accel.tools import cli
from tests.support.toys import mlp, samples

FAULT_AT = 4  # the first update of the second epoch
UPDATES = 6


def run(
    make, record, *, fault=None, batch_size=4, dropout=0.2, saves=None, loads=False, save_at=(), stop_at=None, **config
):
    """Two epochs of 14 batches, which is 3 updates of 6, 6 and 2. Returns the model."""
    with make(**{"seed": 0, "global_batch_size": 24, "record": record, **config}) as acc:
        with torch.random.fork_rng([]):  # or that seed would be the shuffle's too
            model = mlp(dropout, seed=int(fault == "initial weights"))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        acc.set_up(model, optimizer, scheduler)
        loader = acc.set_up_loader(DataLoader(samples(54), batch_size=batch_size, shuffle=True))
        index = acc.load(saves)["index"] if loads else 0
        for epoch in range(loader.epoch, 2):
            if fault == "shuffle" and epoch:
                loader.set_epoch(7)
            for x, y in loader:
                now = fault if index + 1 == FAULT_AT else None
                loss = F.cross_entropy(model(x), y)
                acc.backward_step(loss * float("inf") if now == "overflow" else loss)
                plant(now, acc, model, optimizer)
                step = acc.optimizer_step()
                scheduler.step()
                index, fault = step.index, None if step.skipped else fault
                if step and index in save_at:
                    acc.save(saves, extra={"index": index})
                if index == stop_at:
                    return model
    return model


def plant(fault, acc, model, optimizer):
    if fault == "draw" and acc.rank == acc.world_size - 1:
        torch.rand(1, device=acc.device)
    elif fault == "python draw":
        random.random()
    elif fault == "rate":
        optimizer.param_groups[0]["lr"] = 0.01 * 0.9**FAULT_AT
    elif fault == "decay":
        optimizer.param_groups[0]["weight_decay"] = 0.1
    elif fault in GRADIENT_EDITS and acc.finish_gradients():
        model[3].weight.grad.copy_(GRADIENT_EDITS[fault](model[3].weight.grad))
    elif fault == "weights" and acc.finish_gradients():
        with torch.no_grad():
            model[0].weight.mul_(0.9)


GRADIENT_EDITS = {"scaled": lambda grad: grad * 1.01, "negated": torch.neg, "permuted": lambda grad: grad.flip(1)}


def is_main():
    """Whether this is rank 0, whose record is whole once its accelerator has closed."""
    return os.environ.get("RANK", "0") == "0"


def alone(**config):
    return accel.get_accelerator("cpu", **config)


def diff(first, second, *flags):
    """The exit status, and all that was printed."""
    with contextlib.redirect_stdout(out := io.StringIO()), contextlib.redirect_stderr(out):
        return cli.main(["diff", str(first), str(second), *flags]), out.getvalue()


def finding(first, second):
    status, text = diff(first, second, "--json")
    assert status in (0, 1), text
    found = json.loads(text)
    assert found["same"] == (status == 0)
    return found


def lines_of(record):
    """A record's updates, read as any JSON reader would."""
    return [line for line in map(json.loads, record.read_text().splitlines()) if "update" in line]


class Given(nn.Module):
    """Parameters whose gradients are given: those that `forward` gets. The loss is always 0."""

    def __init__(self, tensors):
        super().__init__()
        self.tensors = nn.ParameterList(tensor.clone() for tensor in tensors)

    def forward(self, gradients):
        pairs = zip(self.tensors, gradients, strict=True)
        total = sum((own * given.to(own.device).conj()).sum().real.float() for own, given in pairs)
        return total - total.detach()


def train_on(make, record, initial, updates, **config):
    """SGD on the given gradients, which rank 0 alone supplies: so every split has the same bits."""
    with make(**{"seed": 0, "record": record, **config}) as acc:
        model = Given(initial)
        acc.set_up(model, torch.optim.SGD(model.parameters(), lr=0.5))
        for gradients in updates:
            acc.backward_step(model(gradients), reduction="sum") if acc.is_main else acc.skip_batch()
            acc.optimizer_step()
