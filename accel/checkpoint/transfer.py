"""Moves a checkpoint's tensors between the one process that touches the files and the rest, a tensor at a time."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from accel.checkpoint.tensor_file import read_alone
from accel.peers import Peers
from accel.tensors import leaves, map_tensors

T = TypeVar("T")
Fetch = Callable[[Tensor], Tensor]


def outline(peers: Peers, call: str, value: T, source: int) -> T:
    """`source`'s value. On the other processes, its dense tensors have their shapes, and no numbers yet."""
    if peers.count == 1:
        return value
    own = value if peers.rank == source else None
    mine = map_tensors(lambda each: each.to("meta") if _is_dense(each) else each, own)
    sent: T = peers.meet(call, mine)[source]
    return value if peers.rank == source else sent


def deliver(peers: Peers, call: str, value: T, source: int, targets: Mapping[Tensor, Tensor]) -> T:
    """Fills in an outline. Of a tensor whose target is a shard, each process keeps only its part."""
    runtime = peers.runtime

    def fill(tensor: Tensor) -> Tensor:
        if not _is_dense(tensor):
            return tensor
        if peers.rank == source:
            whole = read_alone(tensor) if runtime.is_sharded else tensor
        else:
            whole = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        runtime.broadcast(call, [whole], source)
        target = targets.get(tensor, tensor)
        return runtime.cut(whole) if runtime.is_shard(target) and target.shape == whole.shape else whole

    filled: T = value if peers.count == 1 else map_tensors(fill, value)
    return filled


def with_wholes(peers: Peers, call: str, tensors: Any, write: Callable[[Fetch], T]) -> T | None:
    """Rank 0 runs `write`, which may fetch the whole of any shard in `tensors`. The others help it until it is done."""
    runtime = peers.runtime
    shards = [each for each in leaves(tensors) if runtime.is_shard(each)]
    if peers.rank:
        while (number := peers.meet(call, None)[0]) is not None:
            runtime.whole(call, shards[number])
        return None
    numbers = {shard: number for number, shard in enumerate(shards)}

    def fetch(tensor: Tensor) -> Tensor:
        if tensor in numbers:
            peers.meet(call, numbers[tensor])
        return runtime.whole(call, tensor)

    try:
        return write(fetch)
    finally:
        peers.meet(call, None)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_quantized
