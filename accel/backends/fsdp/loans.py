"""In PyTorch a `state_dict`'s tensors are the model's own, and scripts write to them. Here they are copies, so such a
write is brought home before the model's tensor is next used.
"""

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
    """One copy of a model's tensor. It is held until the script has dropped it, and all views of it."""

    def __init__(self, own: Tensor, copy: Tensor, *, is_from_device: bool) -> None:
        self.own, self._copy, self.storage = own, copy.detach(), copy.untyped_storage()
        self._is_from_device, self._versions = is_from_device, self._count_writes()
        self._first_checksum: int | None = self._checksum()  # a write through NumPy shows only there

    def is_out(self) -> bool:
        return torch_private.count_users(self.storage) > 1

    def bring_home(self) -> None:
        first, self._first_checksum = self._first_checksum, None
        own_writes, writes = self._count_writes()
        is_counted, is_stale = writes != self._versions[1], own_writes != self._versions[0]
        if not is_counted and (first is None or first == self._checksum()):
            return
        if is_stale or self._is_from_device:  # there, `.cpu()` gives PyTorch's scripts a copy, and here the same tensor
            self._versions = self._versions[0], writes
            raise AccelError(
                "The script has written to a tensor of an earlier model.state_dict(). In PyTorch that is the model's "
                "own, and on fsdp a copy on the host. To edit a copy, clone() it; to change the model, write to its "
                "parameters, or call load_state_dict()."
            )
        local(self.own).data.copy_(self._own_part())
        if is_counted:  # and so alike on all processes that have made the write
            torch.autograd.graph.increment_version(self.own)
        self._versions = self._count_writes()

    def _count_writes(self) -> tuple[int, int]:
        return torch_private.version(self.own), torch_private.version(self._copy)

    def _own_part(self) -> Tensor:
        return self._copy[slices_of(self.own)] if isinstance(self.own, DTensor) else self._copy

    def _checksum(self) -> int:
        return zlib.crc32(as_bytes(self._own_part().clone()).numpy().data)


_loans: dict[int, list[_Loan]] = {}  # by the id of the model's tensor
_lent: set[int] = set()  # the addresses of the copies' memory


def lend(own: Tensor, copy: Tensor, *, is_from_device: bool) -> None:
    if type(copy) is Tensor and copy.layout == torch.strided and copy.numel() and not copy.is_quantized:
        with torch_private.without_torch_function():
            _loans.setdefault(id(own), []).append(loan := _Loan(own, copy, is_from_device=is_from_device))
        _lent.add(loan.storage.data_ptr())


def is_lent(tensor: Tensor) -> bool:
    if not _lent or type(tensor) is not Tensor or tensor.layout != torch.strided or torch_private.is_in_transform():
        return False
    return tensor.is_cpu and tensor.untyped_storage().data_ptr() in _lent


def collect(tensors: Iterable[Tensor] | None = None) -> None:
    """Gives these tensors, or all, what has been written to their copies. It sends nothing."""
    if not _loans:
        return
    with torch_private.without_torch_function():
        for key in [*_loans] if tensors is None else _loans.keys() & map(id, tensors):
            for loan in [*_loans[key]]:
                loan.bring_home()
                if not loan.is_out():
                    _loans[key].remove(loan)
                    _lent.discard(loan.storage.data_ptr())
            if not _loans[key]:
                del _loans[key]


def forget() -> None:
    _loans.clear()
    _lent.clear()
