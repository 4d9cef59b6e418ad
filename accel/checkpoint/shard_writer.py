"""Writes format 2, in which each process saves its own shards, on storage that all share."""

import functools
import heapq
import itertools
import math
import re
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import NamedTuple

import torch
from torch import Tensor

from accel.backends.base.runtime import DistributedRuntime
from accel.checkpoint import format
from accel.checkpoint.draft import BackgroundWriter, Draft
from accel.checkpoint.format import (
    Content,
    Files,
    check_storable,
    in_file_order,
    serialise,
    tensor_starts,
)
from accel.checkpoint.index import Chunk, Index, Stored, as_chunk, encode_index, shard_file
from accel.checkpoint.storage import PART, Parts, Place, Storage, explaining_failure
from accel.comm.communicator import Communicator
from accel.comm.heartbeat import BEATS_PER_TIMEOUT, note_progress
from accel.errors import AccelError, first_few
from accel.tensors import copy_to_cpu, size_in_bytes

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
        by_key: dict[_Key, list[Chunk]] = {}
        for key, chunk in itertools.chain.from_iterable(offers.items() for offers in by_rank):
            by_key.setdefault(key, []).append(chunk)
        stored = {tensor: _stored(key, by_key.get(key, [])) for tensor, key in keys.items()}
        return {file: {name: stored[tensor] for name, tensor in of.items()} for file, of in content.tensors.items()}

    return Plan(own, comm.run_or_raise_on_all(call, lambda: {} if comm.rank else make_index()))


def _is_unreduced(shard: Tensor) -> bool:
    """Whether it is a DTensor that stands for a sum over the processes, of which none has any part."""
    return any(placement.is_partial() for placement in getattr(shard, "placements", ()))


def _deal(comm: Communicator, call: str, sizes: Mapping[_Key, int]) -> dict[_Key, int]:
    """Gives each tensor that all processes have to the one with the least to write, from the largest down."""
    first, *others = comm.all_gather_distinct(call, sizes)
    loads, writers = [(0, rank) for rank in range(min(comm.world_size, len(first)))], {}
    for key in sorted(first, key=first.__getitem__, reverse=True):
        if all(key in offers for offers in others):
            load, writers[key] = loads[0]
            heapq.heapreplace(loads, (load + first[key], writers[key]))
    return writers


def _stored(key: _Key, chunks: list[Chunk]) -> Stored:
    label, shape, dtype = key
    are_apart = len({tuple(chunk.offsets) for chunk in chunks}) == len(chunks)
    if not are_apart or sum(math.prod(chunk.sizes) for chunk in chunks) != math.prod(shape):
        raise AccelError(
            f"save() cannot store {label} with sharded=True, since the processes' parts of it do not make up one "
            "tensor. Give every process the same sharded values, split as the model's parameters are."
        )
    return Stored(dtype, shape, chunks)


# Each process adds its file to rank 0's draft, which rank 0 commits once all are there.
# A background thread can make no collective. So there each process leaves a receipt in the draft: an empty file whose
# name says how its write went, so that one listing tells rank 0 about all. A slow one leaves others as it goes.

_RECEIPT = re.compile(
    rf"{re.escape(PART)}of-(?P<rank>\d+)-(?:(?P<size>\d+)-(?P<crc32>\d+)|(?P<failed>failed)|busy-\d+)"
)
_LONGEST_POLL_SECONDS = 0.5
_SECONDS_AFTER_DEATH = 2.0  # the dead process may have finished, and the others go on giving signs of life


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
            places = comm.broadcast_object(self._call, draft and (draft.folder, draft.target))
            assert places is not None
            folder, target = places
            on_all(lambda: self._check_is_shared(folder, target))
            if background is not None:
                background.start(functools.partial(self._finish_alone, folder, target, draft, held.pop_all()))
                return target
            added = comm.gather_nested(self._call, on_all(lambda: self._add_own(folder, target)))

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

    def _add_own(self, folder: Place, target: Place, watch: Callable[[Parts], Parts] = iter) -> Files:
        if not self._own:
            return {}
        name, own, self._own = shard_file(self._comm.rank), self._own, {}
        with explaining_failure("write", target):
            parts = serialise(own, in_file_order(own))
            return {name: format.add_file(self._storage, folder / name, watch(parts))}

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

        def with_signs_of_life(parts: Parts) -> Parts:
            last = time.monotonic()
            for number, part in enumerate(parts):
                yield part
                if time.monotonic() > last + self._patience_now() / BEATS_PER_TIMEOUT:
                    self._storage.add(folder / f"{receipt}-busy-{number}", [])
                    last = time.monotonic()

        try:
            for entry in self._add_own(folder, target, with_signs_of_life).values():
                with explaining_failure("write", target):
                    self._storage.add(folder / f"{receipt}-{entry['size']}-{entry['crc32']}", [])
        except BaseException:
            with suppress(OSError):  # rank 0 then waits until its patience ends
                self._storage.add(folder / f"{receipt}-failed", [])
            raise

    def _has_any_died(self) -> bool:
        return self._comm.survival.lifeline is not None and self._comm.survival.lifeline.is_broken

    def _patience_now(self) -> float:
        return min(self._patience, _SECONDS_AFTER_DEATH) if self._has_any_died() else self._patience

    def _collect_receipts(self, draft: Draft) -> Files:
        """Waits for the other processes' files, and returns their entries for the manifest."""
        all_stored = (stored for tensors in self._index.values() for stored in tensors.values())
        expected = {chunk.rank for stored in all_stored for chunk in stored.chunks} - {0}
        receipts: dict[int, re.Match[str]] = {}
        seen: set[str] = set()
        last_arrival, died_at = time.monotonic(), 0.0
        while missing := sorted(expected - receipts.keys()):
            if self._has_any_died():
                died_at = died_at or time.monotonic()
                if time.monotonic() - max(died_at, last_arrival) > self._patience_now():
                    raise AccelError(
                        f"Cannot write {draft.target}: a process has died, and rank {first_few([*map(str, missing)])} "
                        "did not finish writing. Earlier checkpoints are untouched."
                    )
            if (waited := time.monotonic() - last_arrival) > self._patience:
                raise AccelError(
                    f"Cannot write {draft.target}: rank {first_few([*map(str, missing)])} did not finish writing, and "
                    f"gave no sign of life for {self._patience:g} s, which is half of the config key timeout. "
                    "Earlier checkpoints are untouched. Check those processes, or raise timeout."
                )
            time.sleep(min(waited / 4, _LONGEST_POLL_SECONDS))
            for found in filter(None, (_RECEIPT.fullmatch(file.name) for file in self._storage.children(draft.folder))):
                if found["failed"]:
                    raise AccelError(
                        f"Cannot write {draft.target}: rank {found['rank']} failed, and its own error says why. "
                        "Earlier checkpoints are untouched."
                    )
                if found[0] not in seen:
                    seen.add(found[0])
                    note_progress()
                    last_arrival = time.monotonic()
                if found["size"]:
                    receipts[int(found["rank"])] = found
        with suppress(PermissionError):  # they do no harm
            self._storage.remove_files(draft.folder, sorted(seen))
        return {
            shard_file(rank): {"size": int(found["size"]), "crc32": int(found["crc32"])}
            for rank, found in sorted(receipts.items())
        }
