"""A correct script with a resume, in which each word on the command line plants a fault, or changes a habit."""

import copy
import math
import os
import random
import sys

import numpy
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import accel

words = set(sys.argv[1:])
size = {"accumulation_steps": 2} if "no-size" in words else {"global_batch_size": 32}
size = {} if "own-accumulation" in words else size
if "torch-seed" in words:
    torch.manual_seed(0)
acc = accel.get_accelerator(seed=None if "torch-seed" in words else 0, **size)
inputs = torch.randn(320, 8)
if "unseeded-dataset" in words:
    inputs += torch.from_numpy(numpy.random.default_rng().normal(size=(320, 8))).float()
data = TensorDataset(inputs, (inputs.sum(1) > 0).long())
if words & {"shard-by-rank", "subset-by-rank"}:
    data = Subset(data, range(acc.rank, 320, acc.world_size))
batch_size = 32 // acc.world_size if "split-batch" in words else 8
loader = acc.set_up_loader(DataLoader(data, batch_size, shuffle=True), sharded="shard-by-rank" in words or None)

model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 2))
average = copy.deepcopy(model).requires_grad_(False)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01 * (acc.world_size if "rate" in words else 1))
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1001 // (acc.world_size if "late-rate" in words else 1))
acc.set_up(model, optimizer, scheduler)
if "average" not in words:
    acc.register("average", average, per_process=False)

folder = os.environ.get("CHECKPOINTS", "run")
extra = {} if "no-resume" in words else acc.load(folder) or {}
warmed = 0 if "schedule" in words else extra.get("done", 0)
annealed = 0 if "counter" in words else extra.get("done", 0)
done = 0 if "limit" in words else extra.get("done", 0)
launched, shown = 0, 0.0  # which are meant to start again
own_steps = 4 // acc.world_size if "own-accumulation" in words else 1
edges = torch.eye(3).to_sparse_csr()
if extra and words & {"repeats", "skips"}:
    loader.set_epoch(loader.epoch + 1)
    loader.set_epoch(loader.epoch - ("repeats" in words))

for _epoch in range(0 if "epochs" in words else loader.epoch, 3):
    seen = 0  # as is this
    for number, (x, y) in enumerate(loader, 1):
        if "input-by-rank" in words:
            x = x.roll(acc.rank, 0)
        if "unseeded" in words:
            x = x + random.Random().random() * x.flip(0)
        if "torch-seed" in words:
            x = x + numpy.random.rand() * x.flip(0)
        if "fails" in words and done == 2 and acc.rank == acc.world_size - 1 > 0:
            raise ValueError("the script's own error")
        optimizer.param_groups[0]["weight_decay"] = 0.01 * min(1, warmed / 100)
        loss = F.cross_entropy(model(x), y, label_smoothing=min(0.5, annealed / 50))
        (loss * (acc.world_size if "scale" in words else 1) / own_steps).backward()
        seen += len(x)
        shown = 0.9 * shown + 0.1 * loss.item()
        if math.isnan(shown):
            sys.exit("diverged")
        if "paced" in words:
            done += 1
        if number % own_steps == 0 and (step := acc.optimizer_step()):
            scheduler.step()
            warmed, annealed = warmed + 1, annealed + 1
            done += 1
            launched += 1
            for own, param in zip(average.parameters(), model.parameters(), strict=True):
                own.lerp_(param.detach(), 0.1) if not acc.is_sharded else None
            is_due = acc.should_stop if "preemptible" in words else step.index % 7 == 0
            if is_due and "no-resume" not in words:
                acc.save(folder, keep=1, extra={"done": step.index})
                if "preemptible" in words:
                    sys.exit()
    if done >= 1000:
        break
