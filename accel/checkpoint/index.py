"""The index of a sharded checkpoint: the chunks that make up each tensor, and where in which file each one is."""

import bisect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from accel.comm.stream import Destination


class Chunk(NamedTuple):
    """A rectangular part of a tensor, which is contiguous in its file."""

    rank: int  # whose file it is in
    start: int  # in bytes
    offsets: Sequence[int]
    sizes: Sequence[int]


class Stored(NamedTuple):
    dtype: torch.dtype
    shape: Sequence[int]
    chunks: list[Chunk]

    def with_rows(self, first: int, stop: int) -> list[Chunk]:
        """The chunks that have any of these rows. They must be in order, as `decode_index` leaves them."""
        if not self.shape:
            return self.chunks
        start = bisect.bisect_right(self.chunks, first, key=lambda chunk: chunk.offsets[0] + chunk.sizes[0])
        return self.chunks[start : bisect.bisect_left(self.chunks, stop, start, key=lambda chunk: chunk.offsets[0])]


Index = dict[str, dict[str, Stored]]  # as `Content.tensors` is: by the file that format 1 would have, and by name


def shard_file(rank: int) -> str:
    return f"shard-{rank:05}.safetensors"


def as_chunk(destination: Destination, ndim: int) -> tuple[torch.Tensor, tuple[int, ...]]:
    """A process's part of a tensor with `ndim` axes, and its offset along each. The part must not be empty."""
    offsets = (destination.first_row, destination.first_column, *[0] * ndim)[:ndim]
    return destination.rows if ndim else destination.rows.view(()), offsets


def encode_index(index: Index) -> Any:
    def entry(stored: Stored) -> dict[str, Any]:
        return {"dtype": str(stored.dtype).removeprefix("torch."), "shape": stored.shape, "chunks": stored.chunks}

    return {file: {name: entry(tensor) for name, tensor in tensors.items()} for file, tensors in index.items()}


def decode_index(tree: Any) -> Index:
    def stored(entry: dict[str, Any]) -> Stored:
        chunks = sorted(map(Chunk._make, entry["chunks"]), key=lambda chunk: [*chunk.offsets])
        return Stored(vars(torch)[entry["dtype"]], entry["shape"], chunks)

    return {file: {name: stored(entry) for name, entry in tensors.items()} for file, tensors in tree.items()}
