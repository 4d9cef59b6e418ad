"""Reads any part of a sharded checkpoint's tensors, however they were split. Only rank 0 reads the index."""

import functools
import io
import itertools
import json
import math
import mmap
import pickle
import sys
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from accel.backends.base.runtime import DistributedRuntime
from accel.checkpoint import format
from accel.checkpoint.format import (
    Content,
    DamagedError,
    Files,
    in_file_order,
    serialise,
    tensor_starts,
)
from accel.checkpoint.index import Chunk, Stored, as_chunk, decode_index, shard_file
from accel.checkpoint.storage import Place, Storage, explaining_failure
from accel.checkpoint.transfer import Receiver, read_on_all
from accel.comm.heartbeat import note_progress
from accel.comm.stream import PIECE_BYTES, Destination
from accel.errors import AccelError
from accel.tensors import as_bytes

_READ_AHEAD_BYTES = 2**20  # behind a URL, so that small tensors do not take a request each


class _Read(NamedTuple):
    """The part of a saved chunk that begins at `offsets` in it, and the memory of that part's shape to put it in."""

    chunk: Chunk
    dtype: torch.dtype
    offsets: Sequence[int]
    out: Tensor


class ShardIndex:
    """A checkpoint's state and index.

    Attributes:
        outline: The checkpoint's content, whose tensors have no numbers.
    """

    def __init__(self, storage: Storage, folder: Place, manifest: Mapping[str, Any]) -> None:
        self._storage, self._folder, self._manifest = storage, folder, manifest
        self.outline = Content(manifest["step"], self._read_json(format.STATE), {})
        self._stored: dict[Tensor, Stored] = {}
        for file, tensors in decode_index(self._read_json(format.INDEX)).items():
            empty = {
                name: torch.empty(stored.shape, dtype=stored.dtype, device="meta") for name, stored in tensors.items()
            }
            self._stored |= zip(empty.values(), tensors.values(), strict=True)
            self.outline.tensors[file] = empty

    def deal_files(self, count: int) -> list[Files]:
        """The shard files' entries in the manifest, in so many shares."""
        files = self._manifest["files"]
        shards = sorted(files.keys() - {format.INDEX, format.STATE})
        return [{name: files[name] for name in shards[first::count]} for first in range(count)]

    def find(self, tensor: Tensor, rows: tuple[int, int] = (0, sys.maxsize)) -> list[Chunk]:
        """The chunks that have these rows of a tensor of the outline."""
        return self._stored[tensor].with_rows(*rows)

    def check_is_unchanged(self) -> None:
        """Raises if another job has replaced the checkpoint since it was verified, as one may a named snapshot."""
        with explaining_failure("read", self._folder), suppress(DamagedError):
            if format.read_manifest(self._storage, self._folder) == self._manifest:
                return
        raise AccelError(f"{self._folder} could be loaded only in part, as another job has changed it. Load again.")

    def _read_json(self, name: str) -> Any:
        with format.missing_as_damage(name), self._storage.open(self._folder / name) as file:
            text = file.read()
        if zlib.crc32(text) != self._manifest["files"][name]["crc32"]:
            raise DamagedError(f"{name} does not match its checksum")
        return json.loads(text)


class ShardFiles:
    """One process's way to a checkpoint's shard files. Making it verifies those in `to_verify`."""

    def __init__(self, storage: Storage, folder: Place, to_verify: Files) -> None:
        self._storage, self._folder = storage, folder
        self._verified = {name: format.verified_copy(storage, folder / name, to_verify[name]) for name in to_verify}

    @torch.no_grad()
    def read(self, wanted: Iterable[tuple[Tensor, Sequence[Chunk], Destination]]) -> None:
        """Fills each destination from these chunks of an outline's tensor, going through each file once, in order."""
        reads = [read for like, chunks, destination in wanted for read in self._plan(like, chunks, destination)]
        reads.sort(key=lambda read: (read.chunk.rank, read.chunk.start))
        for rank, of_file in itertools.groupby(reads, lambda read: read.chunk.rank):
            try:
                with self._open(shard_file(rank)) as file:
                    for read in of_file:
                        _copy(file, read)
                        note_progress()
            except OSError as error:
                raise AccelError(
                    f"{self._folder} could be loaded only in part, as reading {shard_file(rank)} failed "
                    f"({error.strerror or error}). Check the storage, and that no job is removing it, and load again."
                ) from error

    def read_whole(self, index: ShardIndex, tensors: Sequence[Tensor]) -> list[Tensor]:
        """These tensors of the outline with their numbers, on the host."""
        wholes = [torch.empty_like(tensor, device="cpu") for tensor in tensors]
        self.read(zip(tensors, map(index.find, tensors), map(Destination, wholes), strict=True))
        return wholes

    def _open(self, name: str) -> IO[bytes]:
        file = self._verified[name].open("rb") if name in self._verified else self._storage.open(self._folder / name)
        return io.BufferedReader(file, _READ_AHEAD_BYTES) if isinstance(file, io.RawIOBase) else file

    def _plan(self, like: Tensor, chunks: Sequence[Chunk], destination: Destination) -> Iterator[_Read]:
        if not destination.rows.numel():
            return
        own, offsets = as_chunk(destination, like.ndim)
        for chunk in chunks:  # on the layout that saved it, and for what is not sharded
            if (*chunk.offsets, *chunk.sizes) == (*offsets, *own.shape):
                yield _Read(chunk, like.dtype, [0] * own.ndim, own)
                return
        reads = [*_reshard(Stored(like.dtype, like.shape, [*chunks]), own, offsets)]
        if sum(read.out.numel() for read in reads) != own.numel():
            raise AccelError(f"{self._folder} could be loaded only in part, as its index is not what accel writes.")
        yield from reads


def _reshard(stored: Stored, own: Tensor, offsets: Sequence[int]) -> Iterator[_Read]:
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties, TensorStorageMetadata
    from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

    chunks = {torch.Size(chunk.offsets): chunk for chunk in stored.chunks}
    saved = [ChunkStorageMetadata(at, torch.Size(chunk.sizes)) for at, chunk in chunks.items()]
    metadata = TensorStorageMetadata(TensorProperties(stored.dtype), torch.Size(stored.shape), saved)
    for item in create_read_items_for_chunk_list("", metadata, [ChunkStorageMetadata(torch.Size(offsets), own.shape)]):
        assert item.storage_index.offset is not None
        out = own[_slices(item.dest_offsets, item.lengths)]
        yield _Read(chunks[item.storage_index.offset], stored.dtype, item.storage_offsets, out)


def _copy(file: Any, read: _Read) -> None:
    """Reads whole rows of the chunk: straight into place if they fit as they are, and else a piece at a time."""
    out, row_shape = torch.atleast_1d(read.out), tuple(read.chunk.sizes[1:])
    row_bytes = math.prod(row_shape) * read.dtype.itemsize
    file.seek(read.chunk.start + sum(read.offsets[:1]) * row_bytes)
    is_alike = out.is_cpu and out.is_contiguous() and (out.dtype, out.shape[1:]) == (read.dtype, row_shape)
    for rows in [out] if is_alike else out.split(max(1, PIECE_BYTES // row_bytes)):
        piece = rows if is_alike else torch.empty((len(rows), *row_shape), dtype=read.dtype, device="cpu")
        if file.readinto(as_bytes(piece).numpy().data) != piece.nbytes:
            raise OSError("it was cut short")
        if not is_alike:
            rows.copy_(piece[_slices([0, *read.offsets[1:]], rows.shape)])


def _slices(offsets: Iterable[int], sizes: Iterable[int]) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(offsets, sizes, strict=True))


class ShardReceiver(Receiver):
    """Fills in outlines with no tensor passing between the processes: each asks rank 0 where its part is."""

    def __init__(self, runtime: DistributedRuntime, call: str, files: ShardFiles, index: ShardIndex | None) -> None:
        super().__init__(runtime, call, 0)
        self._files, self._index = files, index

    def read_here(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        assert self._index is not None
        return self._files.read_whole(self._index, tensors)

    def _fill(self, tensors: Sequence[Tensor], homes: Mapping[Tensor, Tensor]) -> None:
        comm, call, index = self._comm, self._call, self._index
        destinations = {tensor: self._sharding.destination(home) for tensor, home in homes.items()}
        stored = {place: tensor for place, tensor in enumerate(tensors) if tensor.is_meta and tensor in homes}
        asked = [(place, *_rows_of(destinations[tensor])) for place, tensor in stored.items()]
        questions = comm.poll(call, None, for_main=pickle.dumps(asked)).for_main

        @functools.cache  # replicas ask the same
        def answer(question: bytes) -> bytes:
            assert index is not None
            found = (index.find(tensors[place], (first, stop)) for place, first, stop in pickle.loads(question))
            return pickle.dumps([[*map(tuple, chunks)] for chunks in found])

        answered = comm.scatter(call, comm.run_or_raise_on_all(call, lambda: [*map(answer, questions)]))

        def read() -> None:
            chunks = ([*map(Chunk._make, fields)] for fields in pickle.loads(answered))
            self._files.read(zip(stored.values(), chunks, map(destinations.__getitem__, stored.values()), strict=True))
            for tensor in homes.keys() - set(stored.values()):  # it was decoded from others, as a complex one is
                destinations[tensor].fill_from(tensor)

        comm.run_or_raise_on_all(call, torch.no_grad()(read))
        comm.run_or_raise_on_all(call, index.check_is_unchanged if index else lambda: None)


def _rows_of(destination: Destination) -> tuple[int, int]:
    return destination.first_row, destination.first_row + len(torch.atleast_1d(destination.rows))


def open_on_all(
    runtime: DistributedRuntime, call: str, storage: Storage, folder: Place
) -> tuple[Content | None, Receiver]:
    """Verifies a checkpoint, each process a share of it. Rank 0 gets its outline. If it is damaged, all raise that."""
    comm = runtime.accel_comm

    def check_is_seen() -> None:
        if not storage.is_file(folder / format.MANIFEST):
            raise AccelError(
                f"{folder} was saved with sharded=True, so all processes read it, and rank {comm.rank} does not "
                "see it. Put it in a directory that all share, or behind a URL."
            )

    def open_index() -> ShardIndex | None:
        check_is_seen()
        return None if comm.rank else ShardIndex(storage, folder, format.read_manifest(storage, folder))

    index = read_on_all(comm, call, folder, open_index)
    to_verify = comm.scatter(call, index.deal_files(comm.world_size) if index else [])
    files = read_on_all(comm, call, folder, lambda: ShardFiles(storage, folder, to_verify))
    return index.outline if index else None, ShardReceiver(runtime, call, files, index)


def read_whole(storage: Storage, folder: Place, manifest: Mapping[str, Any]) -> Content:
    """As `format.read`. The tensors are put together one at a time in temporary files, and mapped from there."""
    index, mapped = ShardIndex(storage, folder, manifest), {}
    files = ShardFiles(storage, folder, index.deal_files(1)[0])

    def whole(outline: Tensor) -> Tensor:
        return files.read_whole(index, [outline])[0]

    for name, tensors in index.outline.tensors.items():
        with tempfile.TemporaryFile(prefix="accel-whole-") as file:  # Windows could not open it again by its name
            file.writelines(serialise(tensors, map(whole, in_file_order(tensors))))
            file.flush()
            memory = mmap.mmap(file.fileno(), 0)
        mapped[name] = {key: _mapped(memory, start, tensors[key]) for key, start in tensor_starts(tensors).items()}
    return Content(index.outline.step, index.outline.state, mapped)


def _mapped(memory: mmap.mmap, start: int, like: Tensor) -> Tensor:
    """With a storage of its own, since `view_as_complex` refuses an odd place in a larger one."""
    if not like.numel():
        return torch.empty_like(like, device="cpu")
    return torch.frombuffer(memory, dtype=like.dtype, count=like.numel(), offset=start).view(like.shape)
