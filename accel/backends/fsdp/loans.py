"""In PyTorch a `state_dict`'s tensors are the model's own, and scripts write to them. Here they are copies, so such a
write is brought home before the model's tensor is next used.
"""

import weakref
import zlib
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from accel import torch_private
from accel.backends.fsdp.mesh import local, slices_of
from accel.errors import AccelError
from accel.tensors import as_bytes


class _Loan:
    """One copy of a model's tensor. It is held until it has been looked at once, since the script may drop it."""

    def __init__(self, own: Tensor, copy: Tensor) -> None:
        self.own, self.copy = own, weakref.ref(copy)
        self._held: tuple[Tensor, int] | None = copy, self._checksum(copy)  # a write through `.data` shows only there
        self._versions = self._count_writes(copy)

    def bring_home(self, copy: Tensor) -> None:
        held, self._held = self._held, None
        own_writes, writes = self._count_writes(copy)
        is_counted = writes != self._versions[1]
        if not is_counted and (held is None or held[1] == self._checksum(copy)):
            return
        is_stale = own_writes != self._versions[0]
        if not is_stale:
            local(self.own).data.copy_(self._own_part(copy))
            if is_counted:  # and so alike on all processes that have made the write
                torch.autograd.graph.increment_version(self.own)
        self._versions = self._versions[0] if is_stale else self._count_writes(copy)[0], writes
        if is_stale:
            raise AccelError(
                "The script has written to a tensor of an earlier model.state_dict(), and the model has changed since. "
                "In PyTorch that is the model's own tensor, and on fsdp a copy. To keep a copy, clone() it; to change "
                "the model, take its state_dict() anew."
            )

    def _count_writes(self, copy: Tensor) -> tuple[int, int]:
        return torch_private.version(self.own), torch_private.version(copy)

    def _own_part(self, copy: Tensor) -> Tensor:
        return copy.detach()[slices_of(self.own)] if isinstance(self.own, DTensor) else copy.detach()

    def _checksum(self, copy: Tensor) -> int:
        return zlib.crc32(as_bytes(self._own_part(copy).clone()).numpy().data)


_loans: dict[int, list[_Loan]] = {}  # by the id of the model's tensor


def lend(own: Tensor, copy: Tensor) -> None:
    if type(copy) is Tensor and copy.layout == torch.strided and copy.numel() and not copy.is_quantized:
        with torch_private.without_torch_function():
            _loans.setdefault(id(own), []).append(_Loan(own, copy))


def collect(tensors: Iterable[Tensor] | None = None) -> None:
    """Gives these tensors, or all, what has been written to their copies. It sends nothing."""
    if not _loans:
        return
    with torch_private.without_torch_function():
        for key in [*_loans] if tensors is None else _loans.keys() & map(id, tensors):
            for loan in _loans[key]:
                if (copy := loan.copy()) is not None:
                    loan.bring_home(copy)
                del copy
            _loans[key] = [loan for loan in _loans[key] if loan.copy() is not None]
            if not _loans[key]:
                del _loans[key]


def forget() -> None:
    _loans.clear()
