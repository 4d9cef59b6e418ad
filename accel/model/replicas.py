"""Keeps the processes' copies of a model alike, and says so when they are not."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from accel import torch_private
from accel.backends.base.device import LocalRuntime
from accel.comm.by_rank import Terms
from accel.comm.communicator import Communicator, digest_of
from accel.errors import AccelError, differ
from accel.introspection import learning_rates

UPDATES_BETWEEN_CHECKS = 100
_ROUNDING = 1e-5


def named_parameters(models: Sequence[nn.Module], optimizers: Sequence[Optimizer] = ()) -> dict[str, Tensor]:
    """The models' parameters by name, and then those that only an optimizer has."""
    names: dict[Tensor, str] = {}
    for prefix, model in _prefixed(models):
        for name, parameter in model.named_parameters(prefix):
            names.setdefault(parameter, name)
    param_groups = (param_group for optimizer in optimizers for param_group in optimizer.param_groups)
    for loose in (param for param_group in param_groups for param in param_group["params"]):
        names.setdefault(loose, f"optimizer parameter {len(names)}")
    return {name: parameter for parameter, name in names.items()}


def named_buffers(models: Sequence[nn.Module], *, saved_only: bool) -> dict[str, Tensor]:
    """The models' buffers by name. `saved_only` leaves out caches, whose shapes may differ between processes."""
    buffers: dict[str, Tensor] = {}
    for prefix, model in _prefixed(models):
        saved = {id(value) for value in model.state_dict(keep_vars=True).values()} if saved_only else None
        buffers |= {
            name: buffer for name, buffer in model.named_buffers(prefix) if saved is None or id(buffer) in saved
        }
    return buffers


class Replicas:
    """The copies of one update group's models, or with no optimizers, of the models that are frozen."""

    def __init__(
        self,
        comm: Communicator,
        runtime: LocalRuntime,
        models: Sequence[nn.Module],
        optimizers: Sequence[Optimizer],
        is_first_copy: Callable[[Tensor], bool],
    ) -> None:
        self._is_first_copy = is_first_copy  # of a shard's part
        self._comm, self._runtime, self._models, self._optimizers = comm, runtime, models, optimizers
        self._size = 0
        self.is_check_due = True

    def measure(self, parameters: Sequence[Tensor]) -> tuple[int, int]:
        """Counts the parameters' numbers, and those that are frozen.

        A change of size makes a check due, as each process draws new rows by itself.
        """
        with torch_private.without_torch_function():
            size = sum(map(Tensor.numel, parameters))
            frozen = sum([param.numel() for param in parameters if not param.requires_grad])
        self._size, self.is_check_due = size, self.is_check_due or size != self._size
        return size, frozen

    def learning_rates(self) -> tuple[float, ...]:
        return learning_rates(self._optimizers)

    @torch.no_grad()
    def reconcile_weights(self, call: str) -> None:
        """Compares the processes' weights by checksum. A difference of rounding is mended, any other reported."""
        self.is_check_due = False
        named = named_parameters(self._models, self._optimizers)
        self._comm.check_shards(call, named)
        if self._comm.topology.shard_size < self._comm.world_size:
            self._compare_copies_of_shards(call, {name: p for name, p in named.items() if self._comm.is_shard(p)})
        parameters = {name: tensor for name, tensor in named.items() if not self._comm.is_shard(tensor)}
        sums = self._read_sums(parameters.values())
        own = dict(zip(parameters, map(repr, sums), strict=True))  # as text, since NaN is not equal to itself
        checksums = self._comm.all_gather_distinct(call, own)
        for name in dict.fromkeys(name for by_name in checksums for name in by_name):
            if differ([by_name.get(name) for by_name in checksums]) and (
                ranks := self._mend_rounding(call, name, parameters.get(name, torch.empty(0)))
            ):
                return self._report_drift(name, ranks)

    def _read_sums(self, tensors: Iterable[Tensor]) -> list[tuple[float, float]]:
        """Each tensor's sum, and that of its sizes, since a sum alone would miss changes that cancel."""
        sums = [
            t.float().sum()
            for tensor in tensors
            for t in (tensor.real if tensor.is_complex() else tensor, tensor.abs())
        ]
        numbers = self._runtime.accel_read(sums)
        return list(zip(numbers[::2], numbers[1::2], strict=True))

    def _compare_copies_of_shards(self, call: str, shards: Mapping[str, Any]) -> None:
        """On a mesh, several processes hold each part of a shard. Reports those that differ by more than rounding."""
        if not shards:
            return
        starts, parts = zip(*(shard.own_part() for shard in shards.values()), strict=True)
        own = [
            (start, part.numel(), *sums)
            for start, part, sums in zip(starts, parts, self._read_sums(parts), strict=True)
        ]
        odd = [number for number, is_alike in enumerate(self._are_copies_alike(call, shards, own)) if not is_alike]
        if not odd:
            return
        names, everyone = [*shards], self._comm.all_gather_object(call, [own[number] for number in odd])
        for name, by_rank in zip((names[number] for number in odd), zip(*everyone, strict=True), strict=True):
            firsts: dict[object, list[float]] = {}
            ranks = []
            for rank, (start, size, *sums) in enumerate(by_rank):
                first = firsts.setdefault((start, size), sums)
                if any(abs(theirs - ours) > _ROUNDING * first[1] for theirs, ours in zip(sums, first, strict=True)):
                    ranks.append(str(rank))
            if ranks:
                return self._report_drift(name, ranks, "that of the first process with the same shard")

    def _are_copies_alike(self, call: str, shards: Mapping[str, Tensor], own: Sequence[object]) -> Iterable[bool]:
        """For each shard, whether all copies of its parts have the same `own`, which takes only sums to tell.

        If they have, the digests of all add up to those of the first copies, times the number of copies.
        """
        digests = numpy.frombuffer(b"".join(digest_of(entry)[:8] for entry in own), numpy.uint64)
        is_first = numpy.array([*map(self._is_first_copy, shards.values())], numpy.uint64)
        terms = Terms((digests, digests * is_first, is_first))
        of_all, of_firsts, firsts = self._comm.poll(call, None, terms).total.sums
        are_alike: Iterable[bool] = of_all == of_firsts * (numpy.uint64(self._comm.world_size) // firsts)
        return are_alike

    def _mend_rounding(self, call: str, name: str, mine: Tensor) -> list[str]:
        """Takes rank 0's values if all are close to them, since hosts of different makes round differently.

        Returns the ranks that are not close.
        """
        theirs = mine.clone()
        self._comm.broadcast_tensors(call, {name: theirs})
        gap, size = self._runtime.accel_read([(mine - theirs).abs().max(), theirs.abs().max()])
        are_close = self._comm.poll(call, gap / (size or 1.0) <= _ROUNDING)
        ranks = [*map(str, are_close.ranks_where(lambda is_close: not is_close))]
        if not ranks:
            mine.copy_(theirs)
        return ranks

    def _report_drift(self, name: str, ranks: list[str], others: str = "rank 0's") -> None:
        finding = f"'{name}' on rank {', '.join(ranks)} differs from {others}."
        advice = "on every process alike, or call acc.broadcast(model) after it."
        if self._optimizers:
            raise AccelError(
                f"The weights have drifted apart: {finding} Make any change to weights or finished gradients {advice}"
            )
        raise AccelError(
            f"In a model with no optimizer, {finding} Load or change its weights {advice} "
            "Do not set up a model that only one process keeps up: register() it."
        )


def _prefixed(models: Sequence[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    return ((f"model {number}" if len(models) > 1 else "", model) for number, model in enumerate(models))
