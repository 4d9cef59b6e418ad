"""The conformance scenarios. Each runs on any number of processes, and returns its distance from plain PyTorch."""

import copy
import math
import random
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.lr_scheduler import ExponentialLR
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from accel.accelerator import Accelerator
from accel.backends import get_accelerator

Make = Callable[..., Accelerator]
BATCH = 4


class Scenario(NamedTuple):
    name: str
    run: Callable[[Make], float]
    arithmetic: str  # what limits its accuracy: "scalar", "matmul" or "half"


SCENARIOS: list[Scenario] = []


def _scenario(name: str, arithmetic: str) -> Callable[[Callable[[Make], float]], None]:
    return lambda run: SCENARIOS.append(Scenario(name, run, arithmetic))


@_scenario("big batch: AdamW, clipping, a schedule, a short last batch", "matmul")
def _big_batch(make: Make) -> float:
    return _against_big_batch(make, lambda parameters: torch.optim.AdamW(parameters, lr=0.01, eps=1e-3))


@_scenario("tied weights and an optimizer with earlier state", "matmul")
def _tied(make: Make) -> float:
    return _against_big_batch(make, lambda parameters: torch.optim.Adagrad(parameters, lr=0.05, eps=1e-2), tied=True)


@_scenario("mixed precision", "half")
def _mixed(make: Make) -> float:
    return _against_big_batch(make, _sgd, precision="mixed", max_loss_scale=1024)


@_scenario("opt_level O2", "half")
def _master_weights(make: Make) -> float:
    return _against_big_batch(make, _sgd, opt_level="O2", max_loss_scale=1024)


@_scenario("unequal token counts, and a NaN of weight 0", "scalar")
def _weights(make: Make) -> float:
    acc = make(accumulation_steps=3)
    model = _set_up_toy(acc)
    batches = [[float(number)] * (number % 3) for number in range(3 * acc.world_size)]
    for tokens in batches[acc.rank :: acc.world_size]:
        count = torch.tensor(len(tokens)).to(acc.device)
        acc.backward_step(model(float(sum(tokens))) / count, weight=count)
        acc.optimizer_step()
    return _distance([_w(acc, model)], [-sum(map(sum, batches)) / sum(map(len, batches))])


@_scenario("clipping after the reduction", "scalar")
def _clipping(make: Make) -> float:
    acc = make(accumulation_steps=2, clip_grad_norm=1)
    model = _set_up_toy(acc)
    # Their mean is 4, so each update is -1. Clipped one by one, they would mostly cancel.
    values = [6.0 * acc.world_size + 4] * acc.world_size + [4.0 - 6 * acc.world_size] * acc.world_size
    for _ in range(3):
        for x in values[2 * acc.rank : 2 * acc.rank + 2]:
            acc.backward_step(model(x))
            step = acc.optimizer_step()
    return _distance([_w(acc, model), step.grad_norm], [-3, 4])


@_scenario("an inf on one process: all skip, and the schedule waits", "scalar")
def _skipping(make: Make) -> float:
    acc, model = make(), _Toy()
    optimizer = torch.optim.Adam(model.parameters(), lr=1, eps=0)  # for a constant gradient, each step is the rate
    _, _, scheduler = acc.set_up(model, optimizer, ExponentialLR(optimizer, 0.5))
    bad = math.inf if acc.rank == acc.world_size - 1 else 1.0
    for x in (bad, 1.0, bad, 1.0):
        acc.backward_step(model(x))
        step = acc.optimizer_step()
        scheduler.step()
    return _distance([_w(acc, model), scheduler.get_last_lr()[0], step.index], [-1.5, 0.25, 2])


@_scenario("unused, late-unfrozen and directly used parameters", "scalar")
def _odd_parameters(make: Make) -> float:
    acc = make()
    first, late, unused = parts = [_Toy(), _Toy().requires_grad_(False), _Toy(start=1)]
    model = nn.ModuleList(parts)
    model.direct = nn.Parameter(torch.zeros(()))
    used = [*first.parameters(), *late.parameters(), model.direct]
    groups: list[dict[str, Any]] = [{"params": used}, {"params": unused.parameters(), "weight_decay": 1}]
    acc.set_up(model, torch.optim.SGD(groups, lr=1))
    for turn in range(4):
        late.requires_grad_(turn >= 2)
        only_on_main = first(float(acc.world_size)) if acc.is_main else 0
        acc.backward_step(only_on_main + late(2.0 * acc.rank + 1) + model.direct)
        acc.optimizer_step()
    return _distance([*(_w(acc, part) for part in parts), model.direct], [-4, -2 * acc.world_size, 1, -4])


@_scenario("two groups, as in a GAN", "scalar")
def _two_groups(make: Make) -> float:
    acc = make(accumulation_steps=3)
    generator, critic = _Toy(start=1), _Toy(start=2)
    optimizers = [acc.set_up(each, torch.optim.SGD(each.parameters(), lr=1))[1] for each in (generator, critic)]
    mean = (acc.world_size + 1) / 2
    for _ in range(3):
        x = acc.rank + 1.0
        acc.backward_step(critic(x), optimizers[1])
        acc.backward_step(critic(generator(x)), optimizers[0])
        acc.backward_step(critic(generator(x).detach()), optimizers[1])
        for optimizer in optimizers:
            acc.optimizer_step(optimizer)
    return _distance([_w(acc, generator), _w(acc, critic)], [1 - 2 * mean, 2 - 2 * mean])


@_scenario("streams of unequal length", "scalar")
def _streams(make: Make) -> float:
    acc = make()
    model = _set_up_toy(acc)
    for x in acc.set_up_loader(DataLoader(_Stream([1, 2, 3] if acc.is_main else [5])), sharded=True):
        acc.backward_step(model(x))
        acc.optimizer_step()
    return _distance([_w(acc, model)], [-(1 + 5 * (acc.world_size - 1)) / acc.world_size - 2 - 3])


@_scenario("shuffle, augmentation and dropout do not depend on the split", "scalar")
def _randomness(make: Make) -> float:
    def draws(acc: Accelerator) -> tuple[Tensor, Tensor]:
        """By batch, what was drawn on the host and on the device. The first epoch runs twice."""
        loader, rows = acc.set_up_loader(DataLoader(_Noisy(6 * BATCH), BATCH, shuffle=True)), []
        for run, epoch in enumerate((0, 1, 0)):
            loader.set_epoch(epoch)
            for turn, x in enumerate(loader):
                row = x.cpu() * F.dropout(torch.ones(BATCH)), torch.rand(BATCH, device=acc.device).cpu()
                rows += [] if loader.is_filler else [((run, turn, acc.rank), row)]
        host, device = zip(*(row for _, row in sorted(acc.gather(rows), key=lambda pair: pair[0])), strict=True)
        return torch.stack(host), torch.stack(device)

    with get_accelerator("cpu", seed=1, rank=0, world_size=1) as lone:
        expected, _ = draws(lone)
    host, device = draws(make(seed=1))
    return _distance([host, device[12:], len(device[:12].unique(dim=0))], [expected, device[:6], 12])


@_scenario("evaluation sees each sample once", "scalar")
def _evaluation(make: Make) -> float:
    acc = make()
    model, _, _ = acc.set_up(_Toy(start=2))
    loader = acc.set_up_loader(DataLoader(TensorDataset(torch.arange(5.0)), batch_size=2), train=False)
    with torch.no_grad():
        results = [x * model(1.0) for (x,) in loader]
    return _distance([loader.gather(results), acc.reduce(sum(map(len, results)), "sum")], [torch.arange(5.0) * 2, 5])


@_scenario("broadcast, reduce and gather", "scalar")
def _collectives(make: Make) -> float:
    acc = make()
    last = acc.world_size - 1
    sent = acc.broadcast(torch.full((2,), 7 if acc.rank == last else math.nan).to(acc.device), last)
    largest = acc.reduce(torch.tensor(acc.rank).to(acc.device), "max")
    joined = acc.gather(torch.full((acc.rank + 1,), acc.rank).to(acc.device))
    counts = torch.arange(acc.world_size)
    return _distance([sent, largest, joined], [torch.full((2,), 7), last, counts.repeat_interleave(counts + 1)])


@_scenario("BatchNorm over all processes", "scalar")
def _sync_batchnorm(make: Make) -> float:
    acc = make(sync_batchnorm=True)
    plain, model = nn.BatchNorm1d(6), nn.BatchNorm1d(6)
    x, _ = _samples(BATCH * acc.world_size).tensors
    (plain(x) * x.flip(1)).square().mean().backward()
    _sgd(plain.parameters()).step()
    acc.set_up(model, _sgd(model.parameters()))
    mine, flipped = acc.to_device((x.split(BATCH)[acc.rank], x.flip(1).split(BATCH)[acc.rank]))
    acc.backward_step((model(mine) * flipped).square().mean())
    acc.optimizer_step()
    return _gap(acc, model, plain)


@_scenario("activation checkpointing changes nothing, with dropout and BatchNorm", "matmul")
def _recomputing(make: Make) -> float:
    def run(recomputes: bool) -> list[Tensor]:
        with make(seed=3, activation_checkpointing=recomputes) as acc:
            layers = ((nn.Linear(6, 6, bias=False), nn.BatchNorm1d(6), nn.Dropout(0.2), nn.Tanh()) for _ in range(2))
            model = nn.Sequential(*(nn.Sequential(*each) for each in layers))
            acc.set_up(model, _sgd(model.parameters()))
            for x, y in acc.set_up_loader(DataLoader(_samples(4 * BATCH * acc.world_size), batch_size=2 * BATCH)):
                acc.backward_step(F.cross_entropy(model(x), y))
                acc.optimizer_step()
            return list(acc.state_dict(model).values())

    return _distance(run(True), run(False))


@_scenario("a stop and resume in the middle of an epoch", "scalar")
def _resume(make: Make) -> float:
    def run(directory: Path, stop_at: int | None) -> tuple[Tensor, int]:
        """The weight, and how many updates this call made."""
        with make(seed=2, accumulation_steps=2) as acc:
            model = _Toy()
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
            _, _, scheduler = acc.set_up(model, optimizer, ExponentialLR(optimizer, 0.9))
            loader = acc.set_up_loader(DataLoader(_Noisy(5 * acc.world_size), shuffle=True))
            acc.load(directory)
            updates = 0
            for x in (x for _ in range(loader.epoch, 2) for x in loader):
                acc.backward_step(model(x * torch.rand(1, device=acc.device)))
                step = acc.optimizer_step()
                scheduler.step()
                updates += step.updated
                if step.index == stop_at:
                    acc.save(directory)
                    break
            return _w(acc, model), updates

    with tempfile.TemporaryDirectory() as folder:  # each process has its own, as if on hosts that share no disk
        (unbroken, _), _, resumed = (run(Path(folder), stop_at) for stop_at in (None, 4, None))
    return _distance(resumed, [unbroken, 2])


class _Toy(nn.Module):
    """With SGD at rate 1, each update subtracts the mean of x from w."""

    def __init__(self, start: float = 0) -> None:
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.full((1, 1), float(start)), freeze=False)  # fsdp shards a layer

    def forward(self, x: float | Tensor) -> Tensor:
        w: Tensor = self.table.weight
        return (w * (x if isinstance(x, Tensor) else torch.tensor([x]).to(w.device))).mean()


class _Stream(IterableDataset[Tensor]):
    def __init__(self, values: list[int]) -> None:
        self._values = values

    def __iter__(self) -> Iterator[Tensor]:
        return (torch.tensor(float(value)) for value in self._values)


class _Noisy(Dataset[Tensor]):
    def __init__(self, length: int) -> None:
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Tensor:
        return index + random.random() + torch.rand(())


def _w(acc: Accelerator, toy: _Toy) -> Tensor:
    weight: Tensor = acc.state_dict(toy)["table.weight"]
    return weight.squeeze()


def _set_up_toy(acc: Accelerator) -> _Toy:
    model = _Toy()
    return acc.set_up(model, torch.optim.SGD(model.parameters(), lr=1))[0]


def _sgd(parameters: Any) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, lr=0.2, momentum=0.5)


def _samples(count: int) -> TensorDataset:
    generator = torch.Generator().manual_seed(0)
    return TensorDataset(torch.randn(count, 6, generator=generator), torch.randint(6, (count,), generator=generator))


def _against_big_batch(make: Make, optimizer_for: Callable[[Any], Any], tied: bool = False, **config: Any) -> float:
    torch.manual_seed(0)
    first, second = nn.Linear(6, 6), nn.Linear(6, 6)
    if tied:
        second.weight = first.weight
    model = nn.Sequential(first, nn.Tanh(), second)
    plain, optimizer = copy.deepcopy(model), optimizer_for(model.parameters())

    with make(accumulation_steps=2, clip_grad_norm=0.5, **config) as acc:
        big = 2 * BATCH * acc.world_size
        dataset = _samples(3 * big + BATCH - 1)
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
    return _distance(list(weights.values()), list(plain.state_dict().values()))


def _gap(acc: Accelerator, model: nn.Module, plain: nn.Module) -> float:
    return _distance(list(acc.state_dict(model).values()), list(plain.state_dict().values()))


def _distance(got: Sequence[Any], expected: Sequence[Any]) -> float:
    """The largest difference: infinite if a shape is wrong or a value is NaN."""
    largest = 0.0 if len(got) == len(expected) else math.inf
    for pair in zip(got, expected, strict=False):
        ours, theirs = (torch.as_tensor(value).detach().cpu().double() for value in pair)
        gap = (ours - theirs).abs().max().item() if ours.shape == theirs.shape else math.inf
        largest = math.inf if math.isnan(gap) else max(largest, gap)
    return largest
