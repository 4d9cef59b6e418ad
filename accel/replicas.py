"""Keeps the processes' copies of a model alike, and says so when they are not."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from accel import torch_private
from accel.comm.communicator import Communicator, by_rank, differ
from accel.errors import AccelError
from accel.strategies.engine import CALL

CHECK_EVERY = 100


def named_parameters(models: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> dict[str, Tensor]:
    """The models' parameters, and then those that only an optimizer has."""
    names: dict[Tensor, str] = {}
    for prefix, model in _prefixed(models):
        for name, parameter in model.named_parameters(prefix):
            names.setdefault(parameter, name)
    for parameter in (p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]):
        names.setdefault(parameter, f"optimizer parameter {len(names)}")
    return {name: parameter for parameter, name in names.items()}


def named_buffers(models: Sequence[nn.Module], *, saved_only: bool) -> dict[str, Tensor]:
    """Buffers that are not saved are caches, whose shapes may differ between processes once training has begun."""
    buffers: dict[str, Tensor] = {}
    for prefix, model in _prefixed(models):
        saved = {id(value) for value in model.state_dict(keep_vars=True).values()} if saved_only else None
        buffers |= {name: each for name, each in model.named_buffers(prefix) if saved is None or id(each) in saved}
    return buffers


class Replicas:
    def __init__(self, comm: Communicator, models: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> None:
        self._comm, self._models, self._optimizers = comm, models, optimizers
        saved = {id(buffer) for buffer in named_buffers(models, saved_only=True).values()}
        self._watched = {
            f"{path}.{name}": (module, name)
            for prefix, model in _prefixed(models)
            for path, module in model.named_modules(prefix=prefix)
            for name, buffer in module.named_buffers(recurse=False)
            if id(buffer) in saved and not isinstance(module, torch_private.RunningNorm)
        }
        self._marks = self._mark_buffers()

    def changed_buffers(self) -> list[str]:
        """Buffers that training reads and writes, such as a codebook, follow rank 0's at each update."""
        marks = self._mark_buffers()
        return [path for path, mark in marks.items() if mark != self._marks.get(path)]

    def broadcast_buffers(self, changed: Sequence[list[str]]) -> None:
        paths = sorted({path for paths in changed for path in paths})
        if paths:
            self._comm.broadcast_tensors(CALL, {path: getattr(*self._watched[path]) for path in paths})
            self._marks = self._mark_buffers()

    def learning_rates(self) -> tuple[float, ...]:
        rates = (group.get("lr") for optimizer in self._optimizers for group in optimizer.param_groups)
        return tuple(float(rate) for rate in rates if rate is not None and getattr(rate, "is_cpu", True))

    @staticmethod
    def check_learning_rates(rates: Sequence[tuple[float, ...]]) -> None:
        if differ(rates):
            shown = by_rank(", ".join(map(repr, each)) for each in rates)
            raise AccelError(
                f"The learning rates differ between processes ({shown}). Step the scheduler on every process, "
                "and give a plateau scheduler the same metric on all, from acc.reduce(metric, 'mean')."
            )

    @torch.no_grad()
    def check_weights(self) -> None:
        named = named_parameters(self._models, self._optimizers)
        self._comm.check_shards(CALL, named)
        parameters = {name: each for name, each in named.items() if not self._comm.runtime.is_shard(each)}
        # A sum alone would miss changes that cancel.
        sums = [t.float().sum() for p in parameters.values() for t in (p.real if p.is_complex() else p, p.abs())]
        numbers = [*map(repr, self._comm.runtime.read(sums))]  # as text, since NaN is not equal to itself
        checksums = self._comm.all_gather_object(
            CALL, dict(zip(parameters, zip(numbers[::2], numbers[1::2], strict=True), strict=True))
        )
        for name in dict.fromkeys(name for each in checksums for name in each):
            if differ([each.get(name) for each in checksums]):
                self._mend_rounding(name, parameters.get(name, torch.empty(0)))

    def _mend_rounding(self, name: str, mine: Tensor) -> None:
        """Hosts of different makes round differently. That is no fault, so rank 0's values are simply taken."""
        theirs = mine.clone()
        self._comm.broadcast_tensors(CALL, {name: theirs})
        gap, size = self._comm.runtime.read([(mine - theirs).abs().max(), theirs.abs().max()])
        gaps = self._comm.all_gather_object(CALL, gap / (size or 1.0))
        if not all(each <= 1e-5 for each in gaps):
            ranks = ", ".join(str(rank) for rank, each in enumerate(gaps) if not each <= 1e-5)
            raise AccelError(
                f"The weights have drifted apart: '{name}' on rank {ranks} differs from rank 0's. Make any change to "
                "weights or finished gradients on every process alike, or call acc.broadcast(model) after it."
            )
        mine.copy_(theirs)

    def _mark_buffers(self) -> dict[str, tuple[int, int]]:
        buffers = {path: getattr(*place) for path, place in self._watched.items()}
        return {path: (id(each), torch_private.version(each)) for path, each in buffers.items() if each is not None}


def _prefixed(models: Sequence[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    return ((f"model {number}" if len(models) > 1 else "", model) for number, model in enumerate(models))
