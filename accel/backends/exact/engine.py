"""The engine for `bitwise`: no sum that it makes depends on how the work is split."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from copy import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel.backends.base.engine import DENSE, SPARSE, UNUSED, Engine, EngineContext, check_parameter_counts
from accel.backends.base.gradients import copies, elements
from accel.backends.base.partition import Partition, take_rows
from accel.comm import parts
from accel.comm.by_rank import ByRank, Terms
from accel.comm.communicator import Communicator
from accel.errors import OPTIMIZER_STEP, AccelError
from accel.tensors import Scalar, by_dtype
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
        own = [
            param.grad.coalesce() if param.grad is not None and param.grad.is_sparse else None for param in parameters
        ]
        by_rank = self._comm.all_gather_nested(OPTIMIZER_STEP, own)
        for parameter, gradient, terms in zip(parameters, own, zip(*by_rank, strict=True), strict=True):
            if gradient is not None:
                parameter.grad = None
            for term in (term.coalesce() for term in terms if term is not None):
                earlier = self._sparse.get(parameter)
                self._sparse[parameter] = term if earlier is None else (earlier + term).coalesce()

    def add_dense(self, parameters: Sequence[Tensor]) -> None:
        """Moves one turn's dense gradients from `.grad` into the sum."""
        gradients, rank = self._reduce_scatter(parameters), self._comm.rank
        own = {param: take_rows(gradients[param], self._partition.rows(param, rank)) for param in self._own(parameters)}
        cut = {param: rows for param, rows in own.items() if rows is not gradients[param]}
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
            {param: param.grad for param in parameters if param.grad is not None}, {p: p for p in parameters}
        )
        earlier = {}
        if not self._own_rows.keys().isdisjoint(own):
            earlier = _filled(self._own_rows, {p: take_rows(gradients[p], self._partition.rows(p, rank)) for p in own})
        parts.reduce_scatter(self._comm, OPTIMIZER_STEP, self._partition.parts(gradients), list(earlier.values()))
        return gradients

    def _own(self, parameters: Collection[Tensor]) -> list[Tensor]:
        return [param for param in parameters if self._comm.rank in self._partition.shares(param)]


def _filled(terms: Mapping[Tensor, Tensor], wanted: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
    """A term for each key of `wanted`. One that is missing is like the value there, and -0.0, which changes no bit."""
    missing = {key: torch.empty_like(like) for key, like in wanted.items() if key not in terms}
    for alike in by_dtype(map(elements, missing.values())):
        foreach.zero_(alike)
        foreach.neg_(alike)
    return {key: terms[key] if key in terms else missing[key] for key in wanted}


_ALIGNMENT = 64  # bytes, that of a new tensor


class _Terms(NamedTuple):
    """All that a reduction started from."""

    gradients: dict[Tensor, Tensor]
    earlier_turns: OrderedSum
    earlier_kinds: dict[Tensor, int]
    carried: dict[Tensor, Tensor]


class BitwiseEngine(Engine):
    """Starts each micro-batch with no gradients, and adds those of a turn to an `OrderedSum` as it ends.

    One process does the same, since `.grad +=` would add a micro-batch's several passes one by one.
    """

    def __init__(self, context: EngineContext, *rest: Any) -> None:
        super().__init__(context, *rest)
        self._sum = OrderedSum(self.comm)
        self._earlier_kinds: dict[Tensor, int] = {}  # of this process's gradients in the window's earlier turns
        # A further pass needs a copy of the terms. The first window shows whether the script makes any.
        self._reopens: bool | None = None
        self._terms: _Terms | None = None  # while the gradients are final

    def end_turn(self, call: str) -> None:
        self.reveal()
        own = super().finish_local()[0]
        counts = self.comm.poll(f"{call} inside a window", len(own), Terms(flags=int.from_bytes(own)))
        check_parameter_counts(counts)
        on_any = counts.total.flags.to_bytes(len(own))
        self._earlier_kinds = dict(zip(self.parameters, self._with_earlier_turns(own), strict=True))
        self._sum.add_sparse(self._with_kind(SPARSE, [on_any]))
        self._sum.add_dense(self._with_kind(DENSE, [on_any]))

    def finish_local(self) -> tuple[bytes, Any]:
        if self._reopens is not False:
            self._keep_terms()
        kinds, metadata = super().finish_local()
        return self._with_earlier_turns(kinds), (kinds if SPARSE in kinds else None, metadata)

    def reduce(self, kinds: bytes, metadata: ByRank[Any]) -> float:
        self._sum.add_sparse(self._with_kind(SPARSE, [own for own, _ in metadata.values if own]))
        return super().reduce(kinds, metadata.map(lambda pair: pair[1]))

    def end_reduction(self) -> None:
        super().end_reduction()
        self._sum.clear()
        self._earlier_kinds = {}

    def reopen(self, undo: Scalar, apart: Sequence[Tensor]) -> None:
        """Goes back to the terms themselves, since a batch's passes must be added before the batches are."""
        if self._terms is None:
            raise AccelError(
                "With bitwise, a batch can have a further backward() only if the first update's had one. Add the "
                "losses and call backward() once, or put all but a batch's last under acc.no_sync()."
            )
        self._reopens = True
        self.zero_grad()
        self.hidden, self._sum, self._earlier_kinds, self.carried = self._terms

    def drop(self) -> None:
        super().drop()
        self._sum.clear()
        self._earlier_kinds = {}

    def end_window(self) -> None:
        super().end_window()
        if self._terms is not None:
            self._reopens, self._terms = bool(self._reopens), None

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | ({} if self._reopens is None else {"reopens": self._reopens})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._reopens = state.get("reopens")

    def compute_norm(self) -> Scalar:
        partial_norms: list[Scalar] = []
        for alike in by_dtype(param.grad for param in self.parameters if param.grad is not None):
            for gradients in self._whole(alike):
                partial_norms += self.runtime.accel_partial_norms([_aligned(elements(grad)) for grad in gradients])
        return self.runtime.accel_total_norm(partial_norms)

    def has_gradients(self) -> bool:
        return any(self._earlier_kinds.values()) or super().has_gradients()

    def _keep_terms(self) -> None:
        own = {param: param.grad for param in self.parameters if param.grad is not None}
        gradients = dict(zip(own, copies(list(own.values())), strict=True))
        carried = dict(zip(self.carried, copies(list(self.carried.values())), strict=True))
        self._terms = _Terms(gradients, copy(self._sum), self._earlier_kinds, carried)

    def _all_reduce(self, parameters: Sequence[tuple[Tensor, int]]) -> None:
        self._sum.finish([param for param, kind in parameters if kind == DENSE])

    def _whole(self, gradients: list[Tensor]) -> Iterable[list[Tensor]]:
        """Reduced gradients of one dtype as whole tensors, in the same order, and in as many lists as memory asks."""
        return [gradients]

    def _with_kind(self, kind: int, reported: Sequence[bytes]) -> list[Tensor]:
        """The whole parameters whose gradient is of this kind on any process."""
        columns = zip(self.parameters, zip(*reported, strict=True), strict=False)
        return [param for param, bits in columns if any(kind & one for one in bits) and not self.comm.is_shard(param)]

    def _with_earlier_turns(self, kinds: bytes) -> bytes:
        return bytes(map(max, kinds, (self._earlier_kinds.get(param, UNUSED) for param in self.parameters)))


def _aligned(tensor: Tensor) -> Tensor:
    """Autograd may hand over a view of a larger tensor, and a kernel's order of addition goes by the address."""
    return tensor.clone() if tensor.storage_offset() * tensor.element_size() % _ALIGNMENT else tensor
