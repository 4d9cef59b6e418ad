"""The small models, data and comparisons that the scenarios are made of."""

import copy
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.lr_scheduler import ExponentialLR
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from accel.accelerator import Accelerator

Make = Callable[..., Accelerator]
BATCH = 4
TP_PLAN = {"gate": "colwise", "up": "colwise", "down": "rowwise"}


class Toy(nn.Module):
    """With SGD at rate 1, each update subtracts the mean of x from w."""

    def __init__(self, start: float = 0) -> None:
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.full((1, 1), float(start)), freeze=False)  # fsdp shards a layer

    def forward(self, x: float | Tensor) -> Tensor:
        w: Tensor = self.table.weight
        return (w * (x if isinstance(x, Tensor) else torch.tensor([x]).to(w.device))).mean()


class GatedBlock(nn.Module):
    """A transformer's feed-forward block, which `TP_PLAN` splits."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(6)
        self.gate, self.up, self.down = nn.Linear(6, width), nn.Linear(6, width, bias=False), nn.Linear(width, 6)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        output: Tensor = x + self.down(F.silu(self.gate(normed)) * self.up(normed))
        return output


class Stream(IterableDataset[Tensor]):
    def __init__(self, values: list[int]) -> None:
        self._items = values

    def __iter__(self) -> Iterator[Tensor]:
        return (torch.tensor(float(value)) for value in self._items)


class Noisy(Dataset[Tensor]):
    def __init__(self, length: int) -> None:
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Tensor:
        return index + random.random() + torch.rand(())


def weight_of(acc: Accelerator, toy: Toy) -> Tensor:
    weight: Tensor = acc.state_dict(toy)["table.weight"]
    return weight.squeeze()


def set_up_toy(acc: Accelerator) -> Toy:
    model = Toy()
    return acc.set_up(model, torch.optim.SGD(model.parameters(), lr=1))[0]


def sgd(parameters: Any) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, lr=0.2, momentum=0.5)


def samples(count: int) -> TensorDataset:
    generator = torch.Generator().manual_seed(0)
    return TensorDataset(torch.randn(count, 6, generator=generator), torch.randint(6, (count,), generator=generator))


def against_big_batch(
    make: Make, optimizer_for: Callable[[Any], Any], tied: bool = False, width: int = 0, **config: Any
) -> float:
    """Trains two layers, or with a `width` two gated blocks between them, and one plain process on the whole batch."""
    torch.manual_seed(0)
    first, second = nn.Linear(6, 6), nn.Linear(6, 6)
    if tied:
        second.weight = first.weight
    model = nn.Sequential(first, nn.Tanh(), *(GatedBlock(width) for _ in range(2 if width else 0)), second)
    plain, optimizer = copy.deepcopy(model), optimizer_for(model.parameters())

    with make(accumulation_steps=2, clip_grad_norm=0.5, **config) as acc:
        big = 2 * BATCH * acc.data_size
        dataset = samples(3 * big + BATCH - 1)
        _, _, scheduler = acc.set_up(model, optimizer, ExponentialLR(optimizer, 0.9))
        for x, y in acc.set_up_loader(DataLoader(dataset, batch_size=BATCH)):
            acc.backward_step(F.cross_entropy(model(x), y))
            acc.optimizer_step()
            scheduler.step()
        weights = acc.state_dict(model)

    optimizer = optimizer_for(plain.parameters())
    scheduler = ExponentialLR(optimizer, 0.9)
    for x, y in DataLoader(dataset, batch_size=big):
        optimizer.zero_grad()
        F.cross_entropy(plain(x), y).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
    return distance(list(weights.values()), list(plain.state_dict().values()))


def gap(acc: Accelerator, model: nn.Module, plain: nn.Module) -> float:
    return distance(list(acc.state_dict(model).values()), list(plain.state_dict().values()))


def distance(got: Sequence[Any], expected: Sequence[Any]) -> float:
    """The largest difference: infinite if a shape is wrong or a value is NaN."""
    largest = 0.0 if len(got) == len(expected) else math.inf
    for pair in zip(got, expected, strict=False):
        ours, theirs = (torch.as_tensor(value).detach().cpu().double() for value in pair)
        gap = (ours - theirs).abs().max().item() if ours.shape == theirs.shape else math.inf
        largest = math.inf if math.isnan(gap) else max(largest, gap)
    return largest
