"""Scripts that seed once and have one training loader. Their draws are pinned to those of release 0.1.0."""

import random

import numpy
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from tests.support.toys import feed, toy


def draw():
    return [random.randrange(1000), int(numpy.random.randint(1000)), int(torch.randint(1000, ()))]


class Drawing(Dataset):
    def __init__(self, length=10):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.tensor([index, *draw()])


class DrawingStream(IterableDataset):
    def __init__(self, draws=draw):
        self.draws = draws

    def __iter__(self):
        return (torch.tensor([index, *self.draws()]) for index in range(10))


# By name: the loader, what set_up_loader is told, and the config.
SCRIPTS = {
    "key": (lambda acc: DataLoader(Drawing(), 2, shuffle=True), {}, {"seed": 5}),
    "by itself": (lambda acc: DataLoader(Drawing(), 2, shuffle=True), {}, {}),
    "bitwise": (lambda acc: DataLoader(Drawing(), 2, shuffle=True), {}, {"seed": 5, "bitwise": True}),
    "workers": (lambda acc: DataLoader(Drawing(), 2, shuffle=True, num_workers=1), {}, {"seed": 5}),
    "generator": (lambda acc: DataLoader(Drawing(), 2, True, generator=torch.Generator().manual_seed(5)), {}, {}),
    "sampler": (
        lambda acc: DataLoader(Drawing(), 2, sampler=DistributedSampler(Drawing(), acc.world_size, acc.rank)),
        {},
        {"seed": 5},
    ),
    "stream": (lambda acc: DataLoader(DrawingStream(), 2), {}, {"seed": 5}),
    "sharded": (lambda acc: DataLoader(Drawing(), 2, shuffle=True), {"sharded": True}, {"seed": 5}),
    "sharded stream": (
        lambda acc: DataLoader(DrawingStream(lambda: [int(torch.randint(1000, ()))]), 2),
        {"sharded": True},
        {"seed": 5},
    ),
}


def run(make, name, directory=None, stop_at=None):
    """Returns all that this process drew, by the updates that had been made."""
    build, options, config = SCRIPTS[name]
    if "seed" not in config:
        random.seed(5), numpy.random.seed(5), torch.manual_seed(5)
    with make(batches_per_update=2, **config) as acc:
        drawn = [(0, draw())]
        model, _ = toy(acc)
        loader = acc.set_up_loader(build(acc), **options)
        held_out = [acc.set_up_loader(DataLoader(Drawing(size), 2), train=False) for size in (3, 4)]
        drawn.append((0, draw()))
        updates = (acc.load(directory) or {}).get("updates", 0) if directory else 0
        for _ in range(loader.epoch, 3):
            for x in loader:
                drawn.append((updates, x.tolist(), draw()))
                (step,) = feed(acc, model, x)
                updates = step.index
                if step and updates == stop_at:
                    acc.save(directory, extra={"updates": updates})
                    return drawn
            drawn.append((updates, draw()))
            drawn += [(updates, x.tolist(), config.get("bitwise") or draw()) for split in held_out for x in split]
    return drawn
