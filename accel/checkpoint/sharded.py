"""Format 2, in which each process writes its own shards and reads what it needs, on storage that all share."""

import functools
import heapq
import io
import itertools
import json
import math
import mmap
import re
import tempfile
import time
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from accel.backends.base.runtime import DistributedRuntime
from accel.checkpoint import format
from accel.checkpoint.draft import BackgroundWriter, Draft
from accel.checkpoint.format import (
    Content,
    DamagedError,
    Files,
    check_storable,
    in_file_order,
    serialise,
    tensor_starts,
)
from accel.checkpoint.storage import PART, Place, Storage, explaining_failure
from accel.checkpoint.transfer import Receiver
from accel.comm.communicator import Communicator
from accel.comm.stream import PIECE_BYTES, Destination
from accel.errors import AccelError, first_few
from accel.tensors import as_bytes, copy_to_cpu, size_in_bytes

# The index of a sharded checkpoint: the chunks that make up each tensor, and where in which file each one is.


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
        return Stored(vars(torch)[entry["dtype"]], entry["shape"], [Chunk(*fields) for fields in entry["chunks"]])

    return {file: {name: stored(entry) for name, entry in tensors.items()} for file, tensors in tree.items()}


# Decides which process writes which part of each tensor, so that every number is written once.

_SMALL_BYTES = 2**16  # smaller tensors stay together in rank 0's file, where one request fetches many
_Key = tuple[str, tuple[int, ...], torch.dtype]  # a tensor's label, shape and type, by which all processes know it


class Plan(NamedTuple):
    own: dict[str, Tensor]  # this process's chunks, by label. They are the run's own memory
    tensors: Index  # only on rank 0


def make_plan(runtime: DistributedRuntime, call: str, content: Content, replicated: Collection[Tensor]) -> Plan:
    """Every process must call it, with its own content.

    A shard is written by the first process that holds it. The `replicated` tensors, which are the same on all
    processes, are dealt out. Any other is rank 0's.
    """
    comm, sharding = runtime.accel_comm, runtime.accel_sharding
    keys: dict[Tensor, _Key] = {}  # a tied weight has one
    for file, tensors in content.tensors.items():
        for name, tensor in tensors.items():
            keys.setdefault(tensor, (f"{file.partition('.')[0]}/{name}", tuple(tensor.shape), tensor.dtype))
    whole = {
        key: size_in_bytes(tensor) for tensor, key in keys.items() if tensor in replicated and not comm.is_shard(tensor)
    }
    writers = _deal(comm, call, {key: size for key, size in whole.items() if size >= _SMALL_BYTES})

    def find_own() -> tuple[dict[str, Tensor], dict[_Key, Chunk]]:
        parts: dict[_Key, tuple[Tensor, Sequence[int]]] = {}
        for tensor, key in keys.items():
            if comm.is_shard(tensor):
                is_own = sharding.is_first_copy(tensor) and not _is_unreduced(tensor)
                if is_own and (destination := sharding.destination(tensor)).rows.numel():
                    parts[key] = as_chunk(destination, tensor.ndim)
            elif writers.get(key, 0) == comm.rank and tensor.numel():
                parts[key] = tensor.detach(), [0] * tensor.ndim
        own = {key[0]: part for key, (part, _) in parts.items()}
        check_storable(own)
        starts = tensor_starts(own)
        return own, {key: Chunk(comm.rank, starts[key[0]], at, [*part.shape]) for key, (part, at) in parts.items()}

    own, chunks = comm.run_or_raise_on_all(call, find_own)
    by_rank = comm.gather_nested(call, chunks)

    def make_index() -> Index:
        stored = {tensor: _stored(key, by_rank) for tensor, key in keys.items()}
        return {file: {name: stored[tensor] for name, tensor in of.items()} for file, of in content.tensors.items()}

    return Plan(own, comm.run_or_raise_on_all(call, lambda: {} if comm.rank else make_index()))


def _is_unreduced(shard: Tensor) -> bool:
    """Whether it is a DTensor that stands for a sum over the processes, of which none has any part."""
    return any(placement.is_partial() for placement in getattr(shard, "placements", ()))


def _deal(comm: Communicator, call: str, sizes: Mapping[_Key, int]) -> dict[_Key, int]:
    """Gives each tensor that all processes have to the one with the least to write, from the largest down."""
    first, *others = comm.all_gather_distinct(call, sizes)
    loads, writers = [(0, rank) for rank in range(comm.world_size)], {}
    for key in sorted(first, key=first.__getitem__, reverse=True):
        if all(key in offers for offers in others):
            load, writers[key] = loads[0]
            heapq.heapreplace(loads, (load + first[key], writers[key]))
    return writers


def _stored(key: _Key, by_rank: Sequence[Mapping[_Key, Chunk]]) -> Stored:
    label, shape, dtype = key
    chunks = [offers[key] for offers in by_rank if key in offers]
    are_apart = len({tuple(chunk.offsets) for chunk in chunks}) == len(chunks)
    if not are_apart or sum(math.prod(chunk.sizes) for chunk in chunks) != math.prod(shape):
        raise AccelError(
            f"save() cannot store {label} with sharded=True, since the processes' parts of it do not make up one "
            "tensor. Give every process the same sharded values, split as the model's parameters are."
        )
    return Stored(dtype, shape, chunks)


# Each process adds its file to rank 0's draft, which rank 0 commits once all are there.
# A background thread can make no collective. So there each process leaves a receipt in the draft: an empty file whose
# name says how its write went, so that one listing tells rank 0 about all.

_RECEIPT = re.compile(rf"{re.escape(PART)}of-(?P<rank>\d+)-(?:(?P<size>\d+)-(?P<crc32>\d+)|failed)")
_LONGEST_POLL_SECONDS = 1.0


class ShardWriter:
    """One process's part in one save. `patience` is how many seconds rank 0 waits for another receipt."""

    def __init__(
        self, comm: Communicator, call: str, storage: Storage, content: Content, plan: Plan, patience: float
    ) -> None:
        self._comm, self._call, self._storage, self._patience = comm, call, storage, patience
        self._state, self._own, self._index = content.state, plan.own, plan.tensors

    def write(self, begin: Callable[[], AbstractContextManager[Draft]], background: BackgroundWriter | None) -> Place:
        """Every process must call it. Rank 0 gets its draft from `begin`. Returns the checkpoint's path."""
        comm = self._comm
        on_all = functools.partial(comm.run_or_raise_on_all, self._call)
        if background is not None:
            self._own = on_all(lambda: copy_to_cpu(self._own))
        with ExitStack() as held:
            draft: Draft | None = on_all(lambda: None if comm.rank else held.enter_context(begin()))
            places = comm.all_gather_object(self._call, draft and (draft.folder, draft.target))[0]
            assert places is not None
            folder, target = places
            on_all(lambda: self._check_is_shared(folder, target))
            if background is not None:
                background.start(functools.partial(self._finish_alone, folder, target, draft, held.pop_all()))
                return target
            added = comm.all_gather_object(self._call, on_all(lambda: self._add_own(folder, target)))

            def commit() -> None:
                with held.pop_all():
                    if draft is not None:
                        self._commit(draft, {name: entry for files in added for name, entry in files.items()})

            on_all(commit)
        return target

    def _check_is_shared(self, folder: Place, target: Place) -> None:
        with explaining_failure("write", target):
            if self._comm.rank and not self._storage.has_draft(folder):
                raise AccelError(
                    f"save() with sharded=True needs storage that all processes share, and rank {self._comm.rank} does "
                    f"not see what rank 0 writes to {target.parent}. Use a shared directory or a URL, or sharded=False."
                )

    def _add_own(self, folder: Place, target: Place) -> Files:
        if not self._own:
            return {}
        name, own, self._own = shard_file(self._comm.rank), self._own, {}
        with explaining_failure("write", target):
            parts = serialise(own, in_file_order(own))
            return {name: format.add_file(self._storage, folder / name, parts)}

    def _commit(self, draft: Draft, files: Files) -> None:
        for name, value in ((format.INDEX, encode_index(self._index)), (format.STATE, self._state)):
            files[name] = format.add_file(self._storage, draft.folder / name, [format.as_json(value)])
        draft.commit(files, format.SHARDED)

    def _finish_alone(self, folder: Place, target: Place, draft: Draft | None, held: ExitStack) -> None:
        with held:
            if draft is not None:
                self._commit(draft, self._add_own(folder, target) | self._collect_receipts(draft))
                return
        receipt = f"{PART}of-{self._comm.rank}"
        try:
            for entry in self._add_own(folder, target).values():
                with explaining_failure("write", target):
                    self._storage.add(folder / f"{receipt}-{entry['size']}-{entry['crc32']}", [])
        except BaseException:
            with suppress(OSError):  # rank 0 then waits until its patience ends
                self._storage.add(folder / f"{receipt}-failed", [])
            raise

    def _collect_receipts(self, draft: Draft) -> Files:
        """Waits for the other processes' files, and returns their entries for the manifest."""
        all_stored = (stored for tensors in self._index.values() for stored in tensors.values())
        expected = {chunk.rank for stored in all_stored for chunk in stored.chunks} - {0}
        receipts: dict[int, re.Match[str]] = {}
        last_arrival = time.monotonic()
        while missing := sorted(expected - receipts.keys()):
            if (waited := time.monotonic() - last_arrival) > self._patience:
                raise AccelError(
                    f"Cannot write {draft.target}: rank {first_few([*map(str, missing)])} did not finish writing in "
                    f"{self._patience:g} s more than the others, which is half of the config key timeout. Earlier "
                    "checkpoints are untouched. Check those processes, or raise timeout."
                )
            time.sleep(min(waited / 4, _LONGEST_POLL_SECONDS))
            for found in filter(None, (_RECEIPT.fullmatch(file.name) for file in self._storage.children(draft.folder))):
                if found["size"] is None:
                    raise AccelError(
                        f"Cannot write {draft.target}: rank {found['rank']} failed, and its own error says why. "
                        "Earlier checkpoints are untouched."
                    )
                if int(found["rank"]) not in receipts:
                    receipts[int(found["rank"])], last_arrival = found, time.monotonic()
        for found in receipts.values():
            self._storage.remove_file(draft.folder / found[0])
        return {
            shard_file(rank): {"size": int(found["size"]), "crc32": int(found["crc32"])}
            for rank, found in sorted(receipts.items())
        }


# Reads any part of a sharded checkpoint's tensors, however they were split when they were saved.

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
        for file, tensors in decode_index(self._read_json(format.INDEX)).items():
            empty = {
                name: torch.empty(stored.shape, dtype=stored.dtype, device="meta") for name, stored in tensors.items()
            }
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
                with self._open(shard_file(rank)) as file:
                    for read in of_file:
                        _copy(file, read)
            except OSError as error:
                raise AccelError(
                    f"{self._folder} could be loaded only in part, as reading {shard_file(rank)} failed "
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
        own, offsets = as_chunk(destination, len(stored.shape))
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
    """Fills in outlines with no tensor passing between the processes: each reads its own part."""

    def __init__(self, runtime: DistributedRuntime, call: str, files: ShardFiles) -> None:
        super().__init__(runtime, call, 0)
        self._files = files

    def _fill(self, tensors: Sequence[Tensor], homes: Mapping[Tensor, Tensor]) -> None:
        comm, files, destination = self._comm, self._files, self._sharding.destination
        comm.run_or_raise_on_all(
            self._call, lambda: files.read({tensor: destination(homes[tensor]) for tensor in homes})
        )
        comm.run_or_raise_on_all(self._call, lambda: None if comm.rank else files.check_is_unchanged())


def open_on_all(
    runtime: DistributedRuntime, call: str, storage: Storage, folder: Place, manifest: Mapping[str, Any]
) -> tuple[Content, Receiver]:
    """Verifies a checkpoint, each process a share of it, and returns its outline. If it is damaged, all raise that."""
    comm = runtime.accel_comm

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
    return files.outline, ShardReceiver(runtime, call, files)


def read_whole(storage: Storage, folder: Place, manifest: Mapping[str, Any]) -> Content:
    """As `format.read`. The tensors are put together one at a time in temporary files, and mapped from there."""
    files, mapped = ShardFiles(storage, folder, manifest), {}

    def whole(outline: Tensor) -> Tensor:
        files.read({outline: Destination(tensor := torch.empty_like(outline, device="cpu"))})
        return tensor

    for name, tensors in files.outline.tensors.items():
        with tempfile.TemporaryFile(prefix="accel-whole-") as file:  # Windows could not open it again by its name
            file.writelines(serialise(tensors, map(whole, in_file_order(tensors))))
            file.flush()
            memory = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
        mapped[name] = {
            key: memory[start:][: size_in_bytes(tensors[key])].view(tensors[key].dtype).view(tensors[key].shape)
            for key, start in tensor_starts(tensors).items()
        }
    return Content(files.outline.step, files.outline.state, mapped)
