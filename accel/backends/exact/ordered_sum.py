"""Adds up an update's gradients in the order of its batches, whichever processes have made them."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from accel.backends.base.gradients import copies, elements
from accel.backends.base.partition import Partition, take_rows
from accel.comm import parts
from accel.comm.communicator import Communicator
from accel.errors import OPTIMIZER_STEP
from accel.tensors import by_dtype
from accel.torch_private import foreach


class OrderedSum:
    """A window's sum so far, of which each process keeps a part. All must pass the same parameters to each call."""

    def __init__(self, comm: Communicator) -> None:
        self._comm, self._partition = comm, Partition(comm.world_size)
        self._own_rows: dict[Tensor, Tensor] = {}  # by parameter
        self._sparse: dict[Tensor, Tensor] = {}  # these are summed apart, and whole on every process

    def add_sparse(self, parameters: Sequence[Tensor]) -> None:
        """Moves one turn's sparse gradients from `.grad` into the sum."""
        if not parameters:
            return
        self._sparse = dict(self._sparse)  # a copy of this sum keeps the earlier one
        own = [each.grad.coalesce() if each.grad is not None and each.grad.is_sparse else None for each in parameters]
        by_rank = self._comm.all_gather_nested(OPTIMIZER_STEP, own)
        for parameter, gradient, terms in zip(parameters, own, zip(*by_rank, strict=True), strict=True):
            if gradient is not None:
                parameter.grad = None
            for term in (each.coalesce() for each in terms if each is not None):
                earlier = self._sparse.get(parameter)
                self._sparse[parameter] = term if earlier is None else (earlier + term).coalesce()

    def add_dense(self, parameters: Sequence[Tensor]) -> None:
        """Moves one turn's dense gradients from `.grad` into the sum."""
        gradients, rank = self._reduce_scatter(parameters), self._comm.rank
        own = {each: take_rows(gradients[each], self._partition.rows(each, rank)) for each in self._own(parameters)}
        cut = {each: rows for each, rows in own.items() if rows is not gradients[each]}
        self._own_rows |= own | dict(zip(cut, copies(list(cut.values())), strict=True))  # a view would keep the rest
        for parameter in parameters:
            parameter.grad = None

    def finish(self, parameters: Sequence[Tensor]) -> None:
        """Adds the last turn to all the window's dense gradients, and puts the whole sums in `.grad`."""
        gradients = self._reduce_scatter(parameters)
        self._own_rows = {}
        parts.all_gather(self._comm, OPTIMIZER_STEP, self._partition.parts(gradients))
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        for parameter, total in self._sparse.items():
            parameter.grad = gradients[parameter].add_(total) if parameter in gradients else total
        self.clear()

    def clear(self) -> None:
        self._own_rows, self._sparse = {}, {}

    def _reduce_scatter(self, parameters: Sequence[Tensor]) -> dict[Tensor, Tensor]:
        """Returns the turn's gradients by parameter, with the sum so far in this process's rows."""
        self._partition.deal(parameters, may_cut=True)
        rank, own = self._comm.rank, self._own(parameters)
        gradients = _filled(
            {each: each.grad for each in parameters if each.grad is not None}, {p: p for p in parameters}
        )
        earlier = {}
        if not self._own_rows.keys().isdisjoint(own):
            earlier = _filled(self._own_rows, {p: take_rows(gradients[p], self._partition.rows(p, rank)) for p in own})
        parts.reduce_scatter(self._comm, OPTIMIZER_STEP, self._partition.parts(gradients), list(earlier.values()))
        return gradients

    def _own(self, parameters: Collection[Tensor]) -> list[Tensor]:
        return [each for each in parameters if self._comm.rank in self._partition.shares(each)]


def _filled(terms: Mapping[Tensor, Tensor], wanted: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
    """A term for each key of `wanted`. One that is missing is like the value there, and -0.0, which changes no bit."""
    missing = {key: torch.empty_like(like) for key, like in wanted.items() if key not in terms}
    for alike in by_dtype(map(elements, missing.values())):
        foreach.zero_(alike)
        foreach.neg_(alike)
    return {key: terms[key] if key in terms else missing[key] for key in wanted}
