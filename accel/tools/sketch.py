"""Four numbers that stand for a tensor, and that add up over its shards.

One is a checksum of its bits. The others are its norm and two projections on fixed random directions, whose differences
estimate the distance between two tensors. A tensor is cut into blocks at fixed places: the device reduces many tensors'
blocks in a launch, weighting each number by its place in the block, and the host weights each block by its own place.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from accel.backends.base.device import LocalRuntime

SKETCH = numpy.dtype([("bits", "<u4"), ("norm", "<f4"), ("projections", "<f4", 2)])
_SUMS = numpy.dtype([("number", "<u4"), ("bits", "<u4"), ("square", "<f8"), ("projections", "<f8", 2)])
_NARROW, _WIDE, _LARGE_TENSOR = 256, 4096, 2**16  # wide blocks leave the host less to do, and narrow ones pad less
_LANES = 32  # a block's bits are first summed in so many columns, which needs no copy of it
_CACHED_NUMBERS = 2**19  # what a CPU's cache holds between one pass and the next
_PORTIONS = 4  # on other devices, which copy so large a fraction at a time


class Piece(NamedTuple):
    """Some of a tensor's numbers."""

    number: int  # which tensor they belong to
    values: Tensor  # real and dense
    start: int  # where they begin in the flattened tensor
    full_size: int


class Span(NamedTuple):
    """The blocks that one piece touches."""

    number: int
    first_block: int
    blocks: int


class Sketcher:
    """Reduces pieces to four numbers a block, on the device and with no wait for it."""

    def __init__(self, runtime: LocalRuntime) -> None:
        self._runtime, self.device = runtime, runtime.device
        self._weights: dict[tuple[int, torch.dtype], list[Tensor]] = {}
        self._zeros: dict[torch.dtype, Tensor] = {}

    def reduce(self, pieces: Sequence[Piece]) -> tuple[list[Tensor], list[Span]]:
        """Returns int32 tensors of four rows and a column for each block, and the spans that the columns make up."""
        device_type, limit, alone_from = self._runtime.device.type, _CACHED_NUMBERS, _LARGE_TENSOR
        if device_type != "cpu":  # where a launch costs more than a copy
            limit = alone_from = max(_LARGE_TENSOR, sum(piece.values.numel() for piece in pieces) // _PORTIONS)
        alike: dict[tuple[int, torch.dtype], list[Piece]] = {}
        for piece in pieces:
            alike.setdefault((_WIDE if piece.full_size >= _LARGE_TENSOR else _NARROW, piece.values.dtype), []).append(
                piece
            )
        columns: list[Tensor] = []
        spans: list[Span] = []
        with torch.autocast(device_type, enabled=False):
            for (width, dtype), listed in alike.items():
                if dtype not in self._zeros:
                    self._zeros[dtype] = listed[0].values.new_zeros(_WIDE)
                most_blocks, zeros = -(-limit // width), self._zeros[dtype]
                for parts in _portions(listed, width, most_blocks, alone_from=alone_from, zeros=zeros, spans=spans):
                    columns.append(self._reduce_blocks(parts, width))
        return columns, spans

    def _reduce_blocks(self, parts: list[Tensor], width: int) -> Tensor:
        blocks = (torch.cat(parts) if len(parts) > 1 else parts[0]).view(-1, width)
        blocks = blocks if blocks.dtype == torch.float64 else blocks.float()
        key = blocks.shape[1], blocks.dtype
        if key not in self._weights:
            self._weights[key] = [self._runtime.to_device(weights) for weights in _weights_in_a_block(*key)]
        multipliers, *directions = self._weights[key]
        # Two products with a vector, as one with a matrix may run in TF32.
        measures = [torch.linalg.vector_norm(blocks, dim=1), *(torch.mv(blocks, direction) for direction in directions)]
        lanes = blocks.view(torch.int32).view(len(blocks), -1, _LANES).sum(1, dtype=torch.int32)
        bits = lanes.mul_(multipliers).sum(1, dtype=torch.int32)
        return torch.stack([bits, *(measure.float().view(torch.int32) for measure in measures)])


def _portions(
    pieces: Sequence[Piece], width: int, limit: int, alone_from: int, zeros: Tensor, spans: list[Span]
) -> Iterator[list[Tensor]]:
    """Lists of flat tensors that make up `limit` blocks at most, with zeros around each piece. Adds to `spans`."""
    parts: list[Tensor] = []
    room = limit
    for number, values, start, _ in pieces:
        flat, left = values.contiguous().view(-1), values.numel()
        is_alone = left >= alone_from  # a portion that is all of one tensor needs no copy
        if parts and is_alone:
            yield parts
            parts, room = [], limit
        while left:
            first_block, before = divmod(start, width)
            taken = min(left, room * width - before)
            blocks = -(-(before + taken) // width)
            after = blocks * width - before - taken
            if before:
                parts.append(zeros[:before])
            parts.append(flat if taken == left else flat[:taken])
            if after:
                parts.append(zeros[:after])
            spans.append(Span(number, first_block, blocks))
            start, left, room = start + taken, left - taken, room - blocks
            if left:
                flat = flat[taken:]
            if is_alone or not room:
                yield parts
                parts, room = [], limit
    if parts:
        yield parts


@numpy.errstate(all="ignore")  # an overflow's gradients are inf or NaN
def sum_blocks(columns: NDArray[numpy.int32], spans: tuple[Span, ...]) -> bytes:
    """This process's sums for each span, from what `Sketcher.reduce` returned."""
    sums = numpy.zeros(len(spans), _SUMS)
    if spans:
        sums["number"], starts, multipliers, signs = _weights_of_blocks(spans)
        measures = columns[1:].view(numpy.float32).astype(numpy.float64)
        sums["bits"] = numpy.add.reduceat(columns[0].view(numpy.uint32) * multipliers, starts, dtype=numpy.uint32)
        sums["square"] = numpy.add.reduceat(measures[0] ** 2, starts)
        sums["projections"] = numpy.add.reduceat(measures[1:] * signs, starts, axis=1).T
    return sums.tobytes()


@numpy.errstate(all="ignore")
def combine(sums_by_rank: Sequence[bytes], factors: Sequence[float]) -> NDArray[Any]:
    """The sketch of each tensor times its factor, from every process's `sum_blocks`. The bits are taken as they are."""
    sums, count = numpy.frombuffer(b"".join(sums_by_rank), _SUMS), len(factors)
    sketches = numpy.zeros(count, SKETCH)
    numpy.add.at(sketches["bits"], sums["number"], sums["bits"])
    sketches["norm"] = numpy.sqrt(numpy.bincount(sums["number"], sums["square"], count)) * factors
    for axis in range(2):
        sketches["projections"][:, axis] = numpy.bincount(sums["number"], sums["projections"][:, axis], count) * factors
    return sketches


def _weights_in_a_block(width: int, dtype: torch.dtype) -> list[Tensor]:
    """An odd multiplier for each lane, so that changes to two do not cancel, and two directions of variance 1."""
    multipliers = _hash(numpy.arange(_LANES), 0) | 1
    directions = [(_hash(numpy.arange(width), stream) / 2**31 - 1) * 3**0.5 for stream in (1, 2)]
    return [
        torch.from_numpy(multipliers.view(numpy.int32)),
        *(torch.from_numpy(direction).to(dtype) for direction in directions),
    ]


@functools.lru_cache(maxsize=4)
def _weights_of_blocks(spans: tuple[Span, ...]) -> tuple[NDArray[Any], ...]:
    """Each span's tensor and first column; each block's odd multiplier and two signs."""
    numbers, first_blocks, counts = numpy.array(spans).T
    starts = counts.cumsum() - counts
    blocks = numpy.arange(counts.sum()) + (first_blocks - starts).repeat(counts)
    signs = numpy.stack([(_hash(blocks, stream) & 1).astype(numpy.int8) * 2 - 1 for stream in (4, 5)])
    return numbers, starts, _hash(blocks, 3) | 1, signs


def _hash(places: NDArray[Any], stream: int) -> NDArray[numpy.uint32]:
    """SplitMix64's upper half. A library's generator could change between releases, and records must still compare."""
    state = (places.astype(numpy.uint64) * 8 + (stream + 1)) * numpy.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> 30)) * numpy.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> 27)) * numpy.uint64(0x94D049BB133111EB)
    upper: NDArray[numpy.uint32] = (state >> 32).astype(numpy.uint32)
    return upper
