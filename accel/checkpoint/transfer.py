"""Moves a checkpoint's tensors between the one process that touches the files and the rest, a tensor at a time."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from accel.backend import Backend
from accel.checkpoint.tensor_file import read_alone
from accel.comm.communicator import Communicator
from accel.tensors import map_tensors

T = TypeVar("T")


def broadcast_outline(comm: Communicator, call: str, value: T, source: int) -> T:
    """Returns `source`'s value. On the other processes, its dense tensors have their shapes, and no numbers yet."""
    if comm.world_size == 1:
        return value
    own = value if comm.rank == source else None
    mine = map_tensors(lambda each: each.to("meta") if _is_dense(each) else each, own)
    sent: T = comm.all_gather_object(call, mine)[source]
    return value if comm.rank == source else sent


def deliver(backend: Backend, call: str, value: T, source: int, targets: Mapping[Tensor, Tensor]) -> T:
    """Fills in an outline. Of a tensor whose target is a shard, each process keeps only its part."""
    comm = backend.comm

    def fill(tensor: Tensor) -> Tensor:
        if not _is_dense(tensor):
            return tensor
        if comm.rank == source:
            full = read_alone(tensor) if comm.topology.shard_size > 1 else tensor
        else:
            full = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        comm.transport.broadcast(call, [full], source)
        target = targets.get(tensor, tensor)
        return backend.strategy.shard(full) if comm.is_shard(target) and target.shape == full.shape else full

    filled: T = value if comm.world_size == 1 else map_tensors(fill, value)
    return filled


class Gatherer:
    """Brings `tensors`, of which some may be shards, to rank 0 in full, as it asks for each.

    Rank 0 calls `full_tensors` and then `finish`, while the other processes are in `serve`.
    """

    def __init__(self, backend: Backend, call: str, tensors: Iterable[Tensor]) -> None:
        self._strategy, self._comm, self._call = backend.strategy, backend.comm, call
        self._shards = [tensor for tensor in tensors if backend.comm.is_shard(tensor)]
        self._numbers = {shard: number for number, shard in enumerate(self._shards)}

    def full_tensors(self, tensors: Sequence[Tensor]) -> Iterator[Tensor]:
        """Gathers each tensor only when the one before has been used. One that is no shard needs no other process."""
        for tensor in tensors:
            if tensor in self._numbers:
                self._comm.all_gather_object(self._call, self._numbers[tensor])
                yield self._strategy.full_tensor(self._call, tensor)
            else:
                yield tensor

    def finish(self) -> None:
        self._comm.all_gather_object(self._call, None)

    def serve(self) -> None:
        while (number := self._comm.all_gather_object(self._call, None)[0]) is not None:
            self._strategy.full_tensor(self._call, self._shards[number])


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_quantized
