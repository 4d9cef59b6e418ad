"""A few numbers by which a tensor is known again, however it is split among processes: the record's sketch of it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel.backends.base.backend import Backend
from accel.backends.base.device import Device
from accel.comm.stream import Destination
from accel.tools.record import sketch

_PORTION = 2**22  # numbers at a time, which bounds the copies that a sketch makes
_SAME_TYPE_TOLERANCE = 1e-3  # of the norm. The projections' own rounding depends on the device and the split


class Fingerprint(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    bits: int  # a checksum
    norm: float
    projections: tuple[float, ...]

    def matches(self, other: "Fingerprint") -> bool:
        """Whether both stand for the same numbers: to the last bit, or if their types differ, to rounding."""
        if self.shape != other.shape or (self.dtype == other.dtype and self.bits != other.bits):
            return False
        floats = [each.dtype for each in (self, other) if each.dtype.is_floating_point and self.dtype != other.dtype]
        limit = max([_SAME_TYPE_TOLERANCE, *(2 * torch.finfo(each).eps for each in floats)]) * self.norm
        if not (math.isfinite(self.norm) and math.isfinite(other.norm)):  # as for a mask of -inf
            return repr(self.norm) == repr(other.norm)
        pairs = zip((self.norm, *self.projections), (other.norm, *other.projections), strict=True)
        return all(abs(ours - theirs) <= limit for ours, theirs in pairs)

    def as_dict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True))


def take(backend: Backend, call: str, tensors: Sequence[Tensor]) -> list[Fingerprint]:
    """Every process must call it, with the same tensors."""
    own = backend.comm.run_or_raise_on_all(call, lambda: own_share(backend, tensors))
    return combine(tensors, backend.comm.all_gather_object(call, own))


def own_share(backend: Backend, tensors: Sequence[Tensor]) -> bytes:
    """This process's share of the fingerprints, for `combine`. Of a tensor that is no shard, rank 0's numbers count."""
    comm, strategy = backend.comm, backend.strategy
    own = {
        number: strategy.destination(tensor)
        for number, tensor in enumerate(tensors)
        if (strategy.is_first_copy(tensor) if comm.is_shard(tensor) else comm.rank == 0)
    }
    return _sums(tensors, own, _measuring_device(backend))


def sums_of(backend: Backend, tensors: Sequence[Tensor]) -> bytes:
    """Bytes that stand for whole tensors as this process has them, and that take no copy of those on the host."""
    return _sums(tensors, dict(enumerate(map(Destination, tensors))), _measuring_device(backend))


def of_whole(tensor: Tensor) -> Fingerprint:
    """The fingerprint of a tensor that this process has on the CPU."""
    return combine([tensor], [_sums([tensor], {0: Destination(tensor)}, Device())])[0]


def _measuring_device(backend: Backend) -> Device:
    return Device() if backend.device.compiles_every_step else backend.device


@torch.no_grad()
def _sums(tensors: Sequence[Tensor], own: Mapping[int, Destination], device: Device) -> bytes:
    sketcher, columns, spans = sketch.Sketcher(device), [], []
    for number, part in own.items():
        part = part._replace(rows=part.rows.to(device.torch_device))
        for piece in _pieces(number, tensors[number].shape, part):
            more_columns, more_spans = sketcher.reduce([piece])
            columns += more_columns
            spans += more_spans
    return sketch.sum_blocks(torch.cat(columns, 1).cpu().numpy(), tuple(spans)) if columns else b""


def _pieces(number: int, shape: torch.Size, part: Destination) -> Iterator[sketch.Piece]:
    """Whole rows, with zeros for the columns that other processes hold, since zeros add nothing to a sketch."""
    own, width = torch.atleast_1d(part.rows), shape[1:].numel()
    step = max(1, _PORTION // max(1, width))
    for first in range(0, len(own) if own.numel() else 0, step):
        rows = columns = own[first : first + step]
        if columns.shape[1:] != shape[1:]:
            rows = columns.new_zeros(len(columns), *shape[1:])
            rows.narrow(1, part.first_column, columns.shape[1]).copy_(columns)
        yield sketch.Piece(number, rows, (part.first_row + first) * width, shape.numel())


def combine(tensors: Sequence[Tensor], sums_by_rank: Sequence[bytes]) -> list[Fingerprint]:
    return [
        Fingerprint(tuple(tensor.shape), tensor.dtype, int(bits), float(norm), tuple(projections.tolist()))
        for tensor, (bits, norm, projections) in zip(
            tensors, sketch.combine(sums_by_rank, [1.0] * len(tensors)), strict=True
        )
    ]
