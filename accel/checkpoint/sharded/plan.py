"""Decides which process writes which part of each tensor, so that every number is written once."""

import heapq
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from accel.backends.base.backend import Backend
from accel.checkpoint import tensor_file
from accel.checkpoint.format import Content
from accel.checkpoint.sharded.index import Chunk, Index, Stored, as_chunk
from accel.comm.communicator import Communicator
from accel.errors import AccelError
from accel.tensors import size_in_bytes

_SMALL_BYTES = 2**16  # smaller tensors stay together in rank 0's file, where one request fetches many
_Key = tuple[str, tuple[int, ...], torch.dtype]  # a tensor's label, shape and type, by which all processes know it


class Plan(NamedTuple):
    own: dict[str, Tensor]  # this process's chunks, by label. They are the run's own memory
    tensors: Index  # only on rank 0


def make_plan(backend: Backend, call: str, content: Content, replicated: Collection[Tensor]) -> Plan:
    """Every process must call it, with its own content.

    A shard is written by the first process that holds it. The `replicated` tensors, which are the same on all
    processes, are dealt out. Any other is rank 0's.
    """
    comm, strategy = backend.comm, backend.strategy
    keys: dict[Tensor, _Key] = {}  # a tied weight has one
    for file, tensors in content.tensors.items():
        for name, tensor in tensors.items():
            keys.setdefault(tensor, (f"{file.partition('.')[0]}/{name}", tuple(tensor.shape), tensor.dtype))
    whole = {key: size_in_bytes(each) for each, key in keys.items() if each in replicated and not comm.is_shard(each)}
    writers = _deal(comm, call, {key: size for key, size in whole.items() if size >= _SMALL_BYTES})

    def find_own() -> tuple[dict[str, Tensor], dict[_Key, Chunk]]:
        parts: dict[_Key, tuple[Tensor, Sequence[int]]] = {}
        for tensor, key in keys.items():
            if comm.is_shard(tensor):
                is_own = strategy.is_first_copy(tensor) and not _is_unreduced(tensor)
                if is_own and (destination := strategy.destination(tensor)).rows.numel():
                    parts[key] = as_chunk(destination, tensor.ndim)
            elif writers.get(key, 0) == comm.rank and tensor.numel():
                parts[key] = tensor.detach(), [0] * tensor.ndim
        own = {key[0]: part for key, (part, _) in parts.items()}
        tensor_file.check(own)
        starts = tensor_file.starts(own)
        return own, {key: Chunk(comm.rank, starts[key[0]], at, [*part.shape]) for key, (part, at) in parts.items()}

    own, chunks = comm.run_or_raise_on_all(call, find_own)
    by_rank = comm.gather_nested(call, chunks)

    def make_index() -> Index:
        stored = {tensor: _stored(key, by_rank) for tensor, key in keys.items()}
        return {file: {name: stored[each] for name, each in of.items()} for file, of in content.tensors.items()}

    return Plan(own, comm.run_or_raise_on_all(call, lambda: {} if comm.rank else make_index()))


def _is_unreduced(shard: Tensor) -> bool:
    """Whether it is a DTensor that stands for a sum over the processes, of which none has any part."""
    return any(each.is_partial() for each in getattr(shard, "placements", ()))


def _deal(comm: Communicator, call: str, sizes: Mapping[_Key, int]) -> dict[_Key, int]:
    """Gives each tensor that all processes have to the one with the least to write, from the largest down."""
    first, *others = comm.all_gather_distinct(call, sizes)
    loads, writers = [(0, rank) for rank in range(comm.world_size)], {}
    for key in sorted(first, key=first.__getitem__, reverse=True):
        if all(key in each for each in others):
            load, writers[key] = loads[0]
            heapq.heapreplace(loads, (load + first[key], writers[key]))
    return writers


def _stored(key: _Key, by_rank: Sequence[Mapping[_Key, Chunk]]) -> Stored:
    label, shape, dtype = key
    chunks = [each[key] for each in by_rank if key in each]
    are_apart = len({tuple(each.offsets) for each in chunks}) == len(chunks)
    if not are_apart or sum(math.prod(each.sizes) for each in chunks) != math.prod(shape):
        raise AccelError(
            f"save() cannot store {label} with sharded=True, since the processes' parts of it do not make up one "
            "tensor. Give every process the same sharded values, split as the model's parameters are."
        )
    return Stored(dtype, shape, chunks)
