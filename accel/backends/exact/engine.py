"""The engine for `bitwise`: no sum that it makes depends on how the work is split."""

from collections.abc import Iterable, Sequence
from copy import copy
from typing import Any, NamedTuple

from torch import Tensor

from accel.backends.base.engine import DENSE, SPARSE, UNUSED, Engine, check_parameter_counts
from accel.backends.base.gradients import copies, elements
from accel.backends.exact.ordered_sum import OrderedSum
from accel.tensors import Scalar, by_dtype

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

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._sum = OrderedSum(self.comm)
        self._earlier_kinds: dict[Tensor, int] = {}  # of this process's gradients in the window's earlier turns
        self._terms: _Terms | None = None  # while the gradients are final

    def end_turn(self, call: str) -> None:
        self.reveal()
        own = super().finish_local()[0]
        kinds_by_rank = self.comm.all_gather_object(f"{call} inside a window", own)
        check_parameter_counts(kinds_by_rank)
        self._earlier_kinds = dict(zip(self.parameters, self._with_earlier_turns(own), strict=True))
        self._sum.add_sparse(self._with_kind(SPARSE, kinds_by_rank))
        self._sum.add_dense(self._with_kind(DENSE, kinds_by_rank))

    def finish_local(self) -> tuple[bytes, Any]:
        self._keep_terms()
        kinds, metadata = super().finish_local()
        return self._with_earlier_turns(kinds), (kinds if SPARSE in kinds else None, metadata)

    def reduce(self, kinds_by_rank: Sequence[bytes], metadata: Sequence[Any]) -> float:
        self._sum.add_sparse(self._with_kind(SPARSE, [kinds for kinds, _ in metadata if kinds]))
        return super().reduce(kinds_by_rank, [inner for _, inner in metadata])

    def end_reduction(self) -> None:
        super().end_reduction()
        self._sum.clear()
        self._earlier_kinds = {}

    def reopen(self, undo: Scalar, apart: Sequence[Tensor]) -> None:
        """Goes back to the terms themselves, since a batch's passes must be added before the batches are."""
        assert self._terms is not None
        self.zero_grad()
        self.hidden, self._sum, self._earlier_kinds, self.carried = self._terms

    def drop(self) -> None:
        super().drop()
        self._sum.clear()
        self._earlier_kinds = {}

    def end_window(self) -> None:
        super().end_window()
        self._terms = None

    def compute_norm(self) -> Scalar:
        partial_norms: list[Scalar] = []
        for alike in by_dtype(each.grad for each in self.parameters if each.grad is not None):
            for gradients in self._whole(alike):
                partial_norms += self.runtime.accel_partial_norms([_aligned(elements(each)) for each in gradients])
        return self.runtime.accel_total_norm(partial_norms)

    def has_gradients(self) -> bool:
        return any(self._earlier_kinds.values()) or super().has_gradients()

    def _keep_terms(self) -> None:
        own = {param: param.grad for param in self.parameters if param.grad is not None}
        gradients = dict(zip(own, copies(list(own.values())), strict=True))
        carried = dict(zip(self.carried, copies(list(self.carried.values())), strict=True))
        self._terms = _Terms(gradients, copy(self._sum), self._earlier_kinds, carried)

    def _all_reduce(self, parameters: Sequence[tuple[Tensor, int]]) -> None:
        self._sum.finish([each for each, kind in parameters if kind == DENSE])

    def _whole(self, gradients: list[Tensor]) -> Iterable[list[Tensor]]:
        """Reduced gradients of one dtype as whole tensors, in the same order, and in as many lists as memory asks."""
        return [gradients]

    def _with_kind(self, kind: int, kinds_by_rank: Sequence[bytes]) -> list[Tensor]:
        """The whole parameters whose gradient is of this kind on any process."""
        columns = zip(self.parameters, zip(*set(kinds_by_rank), strict=True), strict=False)
        return [parameter for parameter, kinds in columns if kind in kinds and not self.comm.is_shard(parameter)]

    def _with_earlier_turns(self, kinds: bytes) -> bytes:
        return bytes(map(max, kinds, (self._earlier_kinds.get(each, UNUSED) for each in self.parameters)))


def _aligned(tensor: Tensor) -> Tensor:
    """Autograd may hand over a view of a larger tensor, and a kernel's order of addition goes by the address."""
    return tensor.clone() if tensor.storage_offset() * tensor.element_size() % _ALIGNMENT else tensor
