"""What `accel check` runs."""

import copy
import functools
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
from accel.backends.choice import get_accelerator
from accel.errors import NotOfferedError

# The small models, data and comparisons that the scenarios are made of.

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


# The conformance scenarios. Each runs on any number of processes, and returns its distance from plain PyTorch.


class Scenario(NamedTuple):
    name: str
    run: Callable[[Make], float | None]  # None if the backend does not offer what it tries
    arithmetic: str  # what limits its accuracy: "exact", "scalar", "matmul" or "half"


SCENARIOS: list[Scenario] = []


def _scenario(name: str, arithmetic: str) -> Callable[[Callable[[Make], float | None]], None]:
    return lambda run: SCENARIOS.append(Scenario(name, run, arithmetic))


@_scenario("big batch: AdamW, clipping, a schedule, a short last batch", "matmul")
def _big_batch(make: Make) -> float:
    return against_big_batch(make, lambda parameters: torch.optim.AdamW(parameters, lr=0.01, eps=1e-3))


@_scenario("tied weights and an optimizer with earlier state", "matmul")
def _tied(make: Make) -> float:
    return against_big_batch(make, lambda parameters: torch.optim.Adagrad(parameters, lr=0.05, eps=1e-2), tied=True)


@_scenario("mixed precision", "half")
def _mixed(make: Make) -> float:
    return against_big_batch(make, sgd, precision="mixed", max_loss_scale=1024)


@_scenario("opt_level O2", "half")
def _master_weights(make: Make) -> float:
    return against_big_batch(make, sgd, opt_level="O2", max_loss_scale=1024)


@_scenario("unequal token counts, and a NaN of weight 0", "scalar")
def _weights(make: Make) -> float:
    acc = make(accumulation_steps=3)
    model = set_up_toy(acc)
    batches = [[float(number)] * (number % 3) for number in range(3 * acc.world_size)]
    for tokens in batches[acc.rank :: acc.world_size]:
        count = torch.tensor(len(tokens)).to(acc.device)
        acc.backward_step(model(float(sum(tokens))) / count, weight=count)
        acc.optimizer_step()
    return distance([weight_of(acc, model)], [-sum(map(sum, batches)) / sum(map(len, batches))])


@_scenario("clipping after the reduction", "scalar")
def _clipping(make: Make) -> float:
    acc = make(accumulation_steps=2, clip_grad_norm=1)
    model = set_up_toy(acc)
    # Their mean is 4, so each update is -1. Clipped one by one, they would mostly cancel.
    values = [6.0 * acc.world_size + 4] * acc.world_size + [4.0 - 6 * acc.world_size] * acc.world_size
    for _ in range(3):
        for x in values[2 * acc.rank : 2 * acc.rank + 2]:
            acc.backward_step(model(x))
            step = acc.optimizer_step()
    return distance([weight_of(acc, model), step.grad_norm], [-3, 4])


@_scenario("an inf on one process: all skip, and the schedule waits", "scalar")
def _skipping(make: Make) -> float:
    acc, model = make(), Toy()
    optimizer = torch.optim.Adam(model.parameters(), lr=1, eps=0)  # for a constant gradient, each step is the rate
    _, _, scheduler = acc.set_up(model, optimizer, ExponentialLR(optimizer, 0.5))
    bad = math.inf if acc.rank == acc.world_size - 1 else 1.0
    for x in (bad, 1.0, bad, 1.0):
        acc.backward_step(model(x))
        step = acc.optimizer_step()
        scheduler.step()
    return distance([weight_of(acc, model), scheduler.get_last_lr()[0], step.index], [-1.5, 0.25, 2])


@_scenario("unused, late-unfrozen and directly used parameters", "scalar")
def _odd_parameters(make: Make) -> float:
    acc = make()
    first, late, unused = parts = [Toy(), Toy().requires_grad_(False), Toy(start=1)]
    model = nn.ModuleList(parts)
    model.direct = nn.Parameter(torch.zeros(()))
    used = [*first.parameters(), *late.parameters(), model.direct]
    param_groups: list[dict[str, Any]] = [{"params": used}, {"params": unused.parameters(), "weight_decay": 1}]
    acc.set_up(model, torch.optim.SGD(param_groups, lr=1))
    for turn in range(4):
        late.requires_grad_(turn >= 2)
        only_on_main = first(float(acc.world_size)) if acc.is_main else 0
        acc.backward_step(only_on_main + late(2.0 * acc.rank + 1) + model.direct)
        acc.optimizer_step()
    return distance([*(weight_of(acc, part) for part in parts), model.direct], [-4, -2 * acc.world_size, 1, -4])


@_scenario("two groups, as in a GAN", "scalar")
def _two_groups(make: Make) -> float:
    acc = make(accumulation_steps=3)
    generator, critic = Toy(start=1), Toy(start=2)
    optimizers = [acc.set_up(model, torch.optim.SGD(model.parameters(), lr=1))[1] for model in (generator, critic)]
    mean = (acc.world_size + 1) / 2
    for _ in range(3):
        x = acc.rank + 1.0
        acc.backward_step(critic(x), optimizers[1])
        acc.backward_step(critic(generator(x)), optimizers[0])
        acc.backward_step(critic(generator(x).detach()), optimizers[1])
        for optimizer in optimizers:
            acc.optimizer_step(optimizer)
    return distance([weight_of(acc, generator), weight_of(acc, critic)], [1 - 2 * mean, 2 - 2 * mean])


@_scenario("streams of unequal length", "scalar")
def _streams(make: Make) -> float:
    acc = make()
    model = set_up_toy(acc)
    for x in acc.set_up_loader(DataLoader(Stream([1, 2, 3] if acc.is_main else [5])), sharded=True):
        acc.backward_step(model(x))
        acc.optimizer_step()
    return distance([weight_of(acc, model)], [-(1 + 5 * (acc.world_size - 1)) / acc.world_size - 2 - 3])


@_scenario("shuffle, augmentation and dropout do not depend on the split", "scalar")
def _randomness(make: Make) -> float:
    def draws(acc: Accelerator) -> tuple[Tensor, Tensor]:
        """By batch, what was drawn on the host and on the device. The first epoch runs twice."""
        loader, rows = acc.set_up_loader(DataLoader(Noisy(6 * BATCH), BATCH, shuffle=True)), []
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
    return distance([host, device[12:], len(device[:12].unique(dim=0))], [expected, device[:6], 12])


@_scenario("evaluation sees each sample once", "scalar")
def _evaluation(make: Make) -> float:
    acc = make()
    model, _, _ = acc.set_up(Toy(start=2))
    loader = acc.set_up_loader(DataLoader(TensorDataset(torch.arange(5.0)), batch_size=2), train=False)
    with torch.no_grad():
        results = [x * model(1.0) for (x,) in loader]
    return distance([loader.gather(results), acc.reduce(sum(map(len, results)), "sum")], [torch.arange(5.0) * 2, 5])


@_scenario("broadcast, reduce and gather", "scalar")
def _collectives(make: Make) -> float:
    acc = make()
    last = acc.world_size - 1
    sent = acc.broadcast(torch.full((2,), 7 if acc.rank == last else math.nan).to(acc.device), last)
    largest = acc.reduce(torch.tensor(acc.rank).to(acc.device), "max")
    joined = acc.gather(torch.full((acc.rank + 1,), acc.rank).to(acc.device))
    counts = torch.arange(acc.world_size)
    return distance([sent, largest, joined], [torch.full((2,), 7), last, counts.repeat_interleave(counts + 1)])


@_scenario("BatchNorm over all processes", "scalar")
def _sync_batchnorm(make: Make) -> float:
    acc = make(sync_batchnorm=True)
    plain, model = nn.BatchNorm1d(6), nn.BatchNorm1d(6)
    x, _ = samples(BATCH * acc.world_size).tensors
    (plain(x) * x.flip(1)).square().mean().backward()
    sgd(plain.parameters()).step()
    acc.set_up(model, sgd(model.parameters()))
    mine, flipped = acc.to_device((x.split(BATCH)[acc.rank], x.flip(1).split(BATCH)[acc.rank]))
    acc.backward_step((model(mine) * flipped).square().mean())
    acc.optimizer_step()
    return gap(acc, model, plain)


@_scenario("activation checkpointing changes nothing, with dropout and BatchNorm", "matmul")
def _recomputing(make: Make) -> float:
    def run(recomputes: bool) -> list[Tensor]:
        with make(seed=3, activation_checkpointing=recomputes) as acc:
            layers = ((nn.Linear(6, 6, bias=False), nn.BatchNorm1d(6), nn.Dropout(0.2), nn.Tanh()) for _ in range(2))
            model = nn.Sequential(*(nn.Sequential(*modules) for modules in layers))
            acc.set_up(model, sgd(model.parameters()))
            for x, y in acc.set_up_loader(DataLoader(samples(4 * BATCH * acc.world_size), batch_size=2 * BATCH)):
                acc.backward_step(F.cross_entropy(model(x), y))
                acc.optimizer_step()
            return list(acc.state_dict(model).values())

    return distance(run(True), run(False))


@_scenario("a stop and resume in the middle of an epoch", "scalar")
def _resume(make: Make) -> float:
    def run(directory: Path, stop_at: int | None) -> tuple[Tensor, int]:
        """The weight, and how many updates this call made."""
        with make(seed=2, accumulation_steps=2) as acc:
            model = Toy()
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
            _, _, scheduler = acc.set_up(model, optimizer, ExponentialLR(optimizer, 0.9))
            loader = acc.set_up_loader(DataLoader(Noisy(5 * acc.world_size), shuffle=True))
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
            return weight_of(acc, model), updates

    with tempfile.TemporaryDirectory() as folder:  # each process has its own, as if on hosts that share no disk
        (unbroken, _), _, resumed = (run(Path(folder), stop_at) for stop_at in (None, 4, None))
    return distance(resumed, [unbroken, 2])


@_scenario("batches per update that do not divide among the processes", "scalar")
def _fillers(make: Make) -> float:
    with make() as first:
        per_update = first.world_size + 1
    acc, values = make(batches_per_update=per_update), torch.arange(2.0 * per_update + 1)
    model = set_up_toy(acc)
    for x in acc.set_up_loader(DataLoader(TensorDataset(values))):
        acc.backward_step(model(*x))
        acc.optimizer_step()
    return distance([weight_of(acc, model)], [-sum(window.mean() for window in values.split(per_update))])


@_scenario("bitwise, with shard_optimizer: the last bit of one process", "exact")
def _bitwise(make: Make) -> float | None:
    def run(acc: Accelerator) -> list[Tensor]:
        layers = ((nn.Linear(width, 50), nn.BatchNorm1d(50), nn.Dropout(0.2), nn.Tanh()) for width in (6, 50))
        model = nn.Sequential(*(nn.Sequential(*modules) for modules in layers))
        acc.set_up(model, torch.optim.AdamW(model.parameters(), lr=0.1))
        for x, y in acc.set_up_loader(DataLoader(samples(3 * BATCH * config["batches_per_update"] - 1), BATCH, True)):
            acc.backward_step(F.cross_entropy(model(x), y), weight=(y + 1).sum())
            acc.optimizer_step()
        return list(acc.state_dict(model).values())

    if not _accepts(make, bitwise=True, batches_per_update=1):
        return None
    with make() as first:
        config: dict[str, Any] = {"bitwise": True, "batches_per_update": first.world_size + 1, "clip_grad_norm": 0.5}
    with get_accelerator("ddp", device=str(first.device), rank=0, world_size=1, seed=4, **config) as lone:
        expected = run(lone)
    return distance(run(make(seed=4, shard_optimizer=True, **config)), expected)


@_scenario("a mesh: sharded within sets, and replicated across them", "matmul")
def _hybrid(make: Make) -> float | None:
    return _on_mesh(make, "shard_size", is_partial=True)


@_scenario("a mesh: tensor parallel and sharded", "matmul")
def _tensor_and_sharded(make: Make) -> float | None:
    return _on_mesh(make, "tensor_parallel", is_partial=True)


@_scenario("a mesh: tensor parallel over all processes", "matmul")
def _tensor(make: Make) -> float | None:
    return _on_mesh(make, "tensor_parallel", is_partial=False)


def _on_mesh(make: Make, key: str, *, is_partial: bool) -> float | None:
    """Sets `key` to the process count, or if `is_partial` to its smallest factor. None if the job has no such mesh."""
    with make() as first:
        count, factors = first.world_size, [size for size in range(2, first.world_size) if first.world_size % size == 0]
        if not first.is_sharded or (is_partial and not factors):
            return None
    size = factors[0] if is_partial else count
    if not _accepts(make, **{key: size}):  # this torch is too old for it
        return None
    adamw = functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-3)
    config: dict[str, Any] = {key: size, "tp_plan": TP_PLAN}
    return against_big_batch(make, adamw, tied=True, width=3 * size, **config)


def _accepts(make: Make, **config: object) -> bool:
    """Whether the backend offers what these config keys ask for. Any other error is the scenario's failure."""
    try:
        make(**config).close()
    except NotOfferedError:
        return False
    return True
