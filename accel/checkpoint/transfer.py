"""Moves a checkpoint's tensors between the one process that touches the files and the rest, a tensor at a time."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from accel.checkpoint.tensor_file import read_alone
from accel.comm.communicator import Communicator
from accel.tensors import leaves, map_tensors

T = TypeVar("T")
Fetch = Callable[[Tensor], Tensor]


def outline(comm: Communicator, call: str, value: T, source: int) -> T:
    """`source`'s value. On the other processes, its dense tensors have their shapes, and no numbers yet."""
    if comm.world_size == 1:
        return value
    own = value if comm.rank == source else None
    mine = map_tensors(lambda each: each.to("meta") if _is_dense(each) else each, own)
    sent: T = comm.all_gather_object(call, mine)[source]
    return value if comm.rank == source else sent


def deliver(comm: Communicator, call: str, value: T, source: int, targets: Mapping[Tensor, Tensor]) -> T:
    """Fills in an outline. Of a tensor whose target is a shard, each process keeps only its part."""
    runtime = comm.runtime

    def fill(tensor: Tensor) -> Tensor:
        if not _is_dense(tensor):
            return tensor
        if comm.rank == source:
            whole = read_alone(tensor) if runtime.is_sharded else tensor
        else:
            whole = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        runtime.broadcast(call, [whole], source)
        target = targets.get(tensor, tensor)
        return runtime.shard_tensor(whole) if runtime.is_shard(target) and target.shape == whole.shape else whole

    filled: T = value if comm.world_size == 1 else map_tensors(fill, value)
    return filled


def with_full_tensors(comm: Communicator, call: str, tensors: Any, write: Callable[[Fetch], T]) -> T | None:
    """Rank 0 runs `write`, which may fetch the whole of any shard in `tensors`. The others help it until it is done."""
    runtime = comm.runtime
    shards = [each for each in leaves(tensors) if runtime.is_shard(each)]
    if comm.rank:
        while (number := comm.all_gather_object(call, None)[0]) is not None:
            runtime.full_tensor(call, shards[number])
        return None
    numbers = {shard: number for number, shard in enumerate(shards)}

    def fetch(tensor: Tensor) -> Tensor:
        if tensor in numbers:
            comm.all_gather_object(call, numbers[tensor])
        return runtime.full_tensor(call, tensor)

    try:
        return write(fetch)
    finally:
        comm.all_gather_object(call, None)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_quantized
