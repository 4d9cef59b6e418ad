"""Reads any part of a sharded checkpoint's tensors, however they were split when they were saved."""

import io
import itertools
import json
import math
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from accel.backends.base.backend import Backend
from accel.checkpoint import format, tensor_file
from accel.checkpoint.format import Content, DamagedError
from accel.checkpoint.sharded import index
from accel.checkpoint.sharded.index import Chunk, Stored
from accel.checkpoint.storage import Storage, explaining_failure
from accel.checkpoint.transfer import Courier
from accel.checkpoint.url import Place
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


class ShardFiles:
    """One process's view of a checkpoint. Making it verifies every `count`th shard file, from the `first` on.

    Attributes:
        outline: The checkpoint's content, whose tensors have no numbers: `read` gets those.
    """

    def __init__(
        self, storage: Storage, folder: Place, manifest: Mapping[str, Any], first: int = 0, count: int = 1
    ) -> None:
        self._storage, self._folder, self._manifest = storage, folder, manifest
        shards = sorted(manifest["files"].keys() - {format.INDEX, format.STATE})[first::count]
        self._verified = {
            name: format.verified_copy(storage, folder / name, manifest["files"][name]) for name in shards
        }
        self.outline = Content(manifest["step"], self._read_json(format.STATE), {})
        self._stored: dict[Tensor, Stored] = {}
        for file, tensors in index.decode(self._read_json(format.INDEX)).items():
            empty = {name: torch.empty(each.shape, dtype=each.dtype, device="meta") for name, each in tensors.items()}
            self._stored |= zip(empty.values(), tensors.values(), strict=True)
            self.outline.tensors[file] = empty

    @torch.no_grad()
    def read(self, destinations: Mapping[Tensor, Destination]) -> None:
        """Fills each destination from its tensor of the outline, going through each file once and in order."""
        reads: list[_Read] = []
        for tensor, destination in destinations.items():
            if tensor.is_meta:
                reads += self._plan(self._stored[tensor], destination)
            else:  # it was decoded from others, as a complex one is
                destination.fill_from(tensor)
        reads.sort(key=lambda read: (read.chunk.rank, read.chunk.start))
        for rank, of_file in itertools.groupby(reads, lambda read: read.chunk.rank):
            try:
                with self._open(index.shard_file(rank)) as file:
                    for read in of_file:
                        _copy(file, read)
            except OSError as error:
                raise AccelError(
                    f"{self._folder} could be loaded only in part, as reading {index.shard_file(rank)} failed "
                    f"({error.strerror or error}). Check the storage, and that no job is removing it, and load again."
                ) from error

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

    def _open(self, name: str) -> IO[bytes]:
        file = self._verified[name].open("rb") if name in self._verified else self._storage.open(self._folder / name)
        return io.BufferedReader(file, _READ_AHEAD_BYTES) if isinstance(file, io.RawIOBase) else file

    def _plan(self, stored: Stored, destination: Destination) -> Iterator[_Read]:
        if not destination.rows.numel():
            return
        own, offsets = index.as_chunk(destination, len(stored.shape))
        for chunk in stored.chunks:  # on the layout that saved it, and for what is not sharded
            if (*chunk.offsets, *chunk.sizes) == (*offsets, *own.shape):
                yield _Read(chunk, stored.dtype, [0] * own.ndim, own)
                return
        reads = [*_reshard(stored, own, offsets)]
        if sum(read.out.numel() for read in reads) != own.numel():
            raise AccelError(f"{self._folder} could be loaded only in part, as its index is not what accel writes.")
        yield from reads


def _reshard(stored: Stored, own: Tensor, offsets: Sequence[int]) -> Iterator[_Read]:
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties, TensorStorageMetadata
    from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

    chunks = {torch.Size(each.offsets): each for each in stored.chunks}
    saved = [ChunkStorageMetadata(at, torch.Size(each.sizes)) for at, each in chunks.items()]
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


class ShardCourier(Courier):
    """Fills in outlines with no tensor passing between the processes: each reads its own part."""

    def __init__(self, backend: Backend, call: str, files: ShardFiles) -> None:
        super().__init__(backend, call, 0)
        self._files = files

    def _fill(self, tensors: Sequence[Tensor], homes: Mapping[Tensor, Tensor]) -> None:
        comm, files, destination = self._comm, self._files, self._strategy.destination
        comm.run_or_raise_on_all(self._call, lambda: files.read({each: destination(homes[each]) for each in homes}))
        comm.run_or_raise_on_all(self._call, lambda: None if comm.rank else files.check_is_unchanged())


def open_on_all(
    backend: Backend, call: str, storage: Storage, folder: Place, manifest: Mapping[str, Any]
) -> tuple[Content, Courier]:
    """Verifies a checkpoint, each process a share of it, and returns its outline. If it is damaged, all raise that."""
    comm = backend.comm

    def open_own() -> ShardFiles | str:
        with explaining_failure("read", folder):
            if not storage.is_file(folder / format.MANIFEST):
                raise AccelError(
                    f"{folder} was saved with sharded=True, so all processes read it, and rank {comm.rank} does not "
                    "see it. Put it in a directory that all share, or behind a URL."
                )
            try:
                return ShardFiles(storage, folder, manifest, comm.rank, comm.world_size)
            except DamagedError as damage:
                return str(damage)

    files = comm.run_or_raise_on_all(call, open_own)
    for fault in filter(None, comm.all_gather_object(call, files if isinstance(files, str) else None)):
        raise DamagedError(fault)
    assert isinstance(files, ShardFiles)
    return files.outline, ShardCourier(backend, call, files)


def read_whole(storage: Storage, folder: Place, manifest: Mapping[str, Any]) -> Content:
    """As `format.read`. The tensors are put together one at a time in temporary files, and mapped from there."""
    files, mapped = ShardFiles(storage, folder, manifest), {}

    def whole(outline: Tensor) -> Tensor:
        files.read({outline: Destination(tensor := torch.empty_like(outline, device="cpu"))})
        return tensor

    for name, tensors in files.outline.tensors.items():
        with tempfile.NamedTemporaryFile(prefix="accel-whole-") as file:
            file.writelines(tensor_file.serialise(tensors, map(whole, tensor_file.in_file_order(tensors))))
            file.flush()
            mapped[name] = tensor_file.read(Path(file.name))
    return Content(files.outline.step, files.outline.state, mapped)
