"""A script in which a word on the command line plants a bottleneck. With `advised`, it follows the advice."""

import sys
import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import accel

words = set(sys.argv[1:])
is_advised = "advised" in words


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        if "data" in words and index % batch_size == 0:
            time.sleep(0.15)
        return torch.full((width,), index % 7.0), index % 10


width, batch_size = (2048, 64 if is_advised else 2) if "large" in words else (512, 512)
acc = accel.get_accelerator()
model = nn.Sequential(
    *(layer for _ in range(4) for layer in (nn.Linear(width, width), nn.ReLU())), nn.Linear(width, 10)
)
optimizer = torch.optim.AdamW(model.parameters())
acc.set_up(model, optimizer)
loader = DataLoader(Samples(), batch_size, num_workers=2 * ("data" in words and is_advised))
for number, (x, y) in enumerate(acc.set_up_loader(loader)):
    logits = x
    for layer in model if "by-layer" in words else [model]:
        logits = layer(logits)
    F.cross_entropy(logits, y).backward()
    optimizer.step()
    optimizer.zero_grad()
    if ("script" in words or ("straggler" in words and acc.rank == 1)) and not (is_advised and number % 100):
        time.sleep(0.15)  # the slow line
