"""The runs whose checkpoints are in tests/promises/checkpoints. Changing one would cut it off from its checkpoint.

The release of format 1 ran each on two processes: with `stop_at=4` for the checkpoint, which is in the middle of the
second epoch, and from start to end for `weights.safetensors`.
"""

import random

import numpy
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset

import accel
from accel.runner import EMA, EarlyStopping, Hook, Metrics, Progress


class Noisy(Dataset):
    def __len__(self):
        return 34

    def __getitem__(self, index):
        x = torch.arange(6.0).mul(index + 1).sin()
        return x * random.uniform(0.5, 1.5) + numpy.random.rand() + torch.rand(6), index % 3


class Masked(nn.Module):
    """Dropout by way of torch.rand, whose draws are the same on every make of CPU."""

    def forward(self, x):
        return x * (torch.rand(x.shape) > 0.2) if self.training else x


def network():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), Masked(), nn.Linear(8, 3))


def by_hand(make, directory, stop_at=None):
    """Two update groups, a parameter outside the models and a registered object."""
    acc = make(seed=5, global_batch_size=12, clip_grad_norm=0.5)
    model, probe, temperature = network(), nn.Linear(3, 1), nn.Parameter(torch.ones(()))
    optimizer = torch.optim.AdamW([*model.parameters(), temperature], lr=0.02, eps=1e-4)
    _, _, scheduler = acc.set_up(model, optimizer, lr_scheduler.CosineAnnealingLR(optimizer, 9))
    _, probe_optimizer, _ = acc.set_up(probe, torch.optim.SGD(probe.parameters(), lr=0.1, momentum=0.9))
    loader = acc.set_up_loader(DataLoader(Noisy(), batch_size=2, shuffle=True))
    acc.register("counts", counts := nn.BatchNorm1d(1, affine=False))
    acc.load(directory)
    for _ in range(loader.epoch, 3):
        for x, y in loader:
            logits = model(x) * temperature
            acc.backward_step(F.cross_entropy(logits, y), optimizer)
            acc.backward_step((probe(logits.detach())[:, 0] - y).square().mean(), probe_optimizer)
            step = acc.optimizer_step(optimizer)
            acc.optimizer_step(probe_optimizer)
            scheduler.step()
            counts.num_batches_tracked += step.updated
            if step.index == stop_at:
                return acc.save(directory, name="checkpoint", extra={"note": "é"})
    weights = acc.state_dict(model) | {f"probe.{key}": value for key, value in acc.state_dict(probe).items()}
    return weights | {"temperature": temperature.detach(), "updates": counts.num_batches_tracked}


class SaveAndStop(Hook):
    priority = 99

    def __init__(self, directory, stop_at):
        self.directory, self.stop_at = directory, stop_at

    def on_restore(self, runner):
        runner.acc.load(self.directory)

    def on_update_end(self, runner):
        if runner.updates == self.stop_at:
            runner.save(self.directory, name="checkpoint")
            runner.stop()


def on_the_runner(make, directory, stop_at=None):
    """The runner, with each hook that has a state."""
    acc, model = make(seed=6, global_batch_size=12), network()
    optimizer = accel.optim.build_optimizer(model, lr=0.02, eps=1e-4)
    scheduler = accel.optim.warmup_schedule(optimizer, 9, warmup=2)
    hooks = [EMA(0.5), Metrics(3, callback=id), EarlyStopping(patience=9), Progress(enabled=False)]

    def step(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    runner = accel.Runner(acc, model, optimizer, scheduler, step=step, hooks=[*hooks, SaveAndStop(directory, stop_at)])
    history = runner.fit(DataLoader(Noisy(), 2, shuffle=True), DataLoader(Noisy(), 6), epochs=3)
    return acc.state_dict(model) | {"history": torch.tensor([[row["loss"], row["val_loss"]] for row in history])}
