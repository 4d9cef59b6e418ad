"""Moves a checkpoint's tensors between the one process that touches the files and the rest, a few at a time."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from accel.backends.base.runtime import DistributedRuntime
from accel.checkpoint.format import DamagedError, read_rows
from accel.checkpoint.storage import Place, explaining_failure
from accel.comm.communicator import Communicator
from accel.comm.stream import PIECE_BYTES, Destination, stream
from accel.tensors import copy_to_cpu, in_batches, leaves, map_tensors, size_in_bytes

T = TypeVar("T")
Pairs = Mapping[Tensor, Tensor]


def broadcast_outline(comm: Communicator, call: str, value: T, source: int) -> T:
    """Returns `source`'s value. On the other processes, its dense tensors have their shapes, and no numbers yet."""
    if comm.world_size == 1:
        return value
    own = value if comm.rank == source else None
    mine = map_tensors(lambda tensor: tensor.to("meta") if _is_dense(tensor) else tensor, own)
    sent: T = comm.broadcast_object(call, mine, source)
    return value if comm.rank == source else sent


def read_on_all(comm: Communicator, call: str, folder: Place, read: Callable[[], T]) -> T:
    """`run_or_raise_on_all` for reading a checkpoint. If any process finds it damaged, all raise `DamagedError`."""

    def attempt() -> T | DamagedError:
        try:
            with explaining_failure("read", folder):
                return read()
        except DamagedError as damage:
            return damage

    result: Any = comm.run_or_raise_on_all(call, attempt)
    for fault in filter(None, comm.poll(call, str(result) if isinstance(result, DamagedError) else None).values):
        raise DamagedError(fault)
    found: T = result
    return found


class Receiver:
    """Fills in outlines from the files of rank `source`. No process holds a tensor but in its final place."""

    def __init__(self, runtime: DistributedRuntime, call: str, source: int) -> None:
        self._sharding, self._comm, self._call, self.source = runtime.accel_sharding, runtime.accel_comm, call, source
        # Such a device would compile each piece's copies anew, so it takes whole tensors from the host.
        self._is_on_host, self._offloads = runtime.accel_compiles_every_step, runtime.accel_offloads
        self._carrier = torch.device("cpu") if self._is_on_host else runtime.device

    def receive(
        self,
        outline: T,
        *,
        into: Mapping[Tensor, Tensor] = {},
        like: Mapping[Tensor, Tensor] = {},
        state_of: Mapping[Tensor, Tensor] = {},
        unwanted: Collection[Tensor] = (),
    ) -> T:
        """Returns `outline` with its numbers. Every process must pass the same one, and if one fails, all raise.

        Args:
            outline: From `broadcast_outline`.
            into: For some of its tensors, one of the same shape to overwrite, which takes its place in the result.
            like: For some, one that it is going to be loaded into or kept beside. It arrives as a shard if that is
                one; on that one's device if the types are equal too, and else on the host.
            state_of: The same for an optimizer's tensors, with their parameters.
            unwanted: A set of its tensors that this process leaves as they are.
        """
        tensors = [*dict.fromkeys(leaf for leaf in leaves(outline) if isinstance(leaf, Tensor) and _is_dense(leaf))]

        def find_homes() -> dict[Tensor, Tensor]:
            return {tensor: self._home(tensor, into, like, state_of) for tensor in tensors if tensor not in unwanted}

        homes = self._comm.run_or_raise_on_all(self._call, find_homes)
        self._fill(tensors, homes)
        filled: T = map_tensors(lambda tensor: homes.get(tensor, tensor), outline)
        return filled

    def read_here(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """On rank `source`, these tensors of an outline with their numbers, on the host. It sends nothing."""
        wholes = [torch.empty_like(tensor, device="cpu") for tensor in tensors]
        for tensor, whole in zip(tensors, wholes, strict=True):
            if whole.numel():
                read_rows(tensor, 0, torch.atleast_1d(whole))
        return wholes

    def _fill(self, tensors: Sequence[Tensor], homes: Mapping[Tensor, Tensor]) -> None:
        sent = tensors if self._comm.world_size > 1 else homes
        routes = [(tensor, self._sharding.destination(homes[tensor]) if tensor in homes else None) for tensor in sent]
        self._carry(routes)

    def _carry(self, routes: Sequence[tuple[Tensor, Destination | None]]) -> None:
        stream(self._comm, self._call, routes, source=self.source, carrier=self._carrier, read=read_rows)

    def _home(self, saved: Tensor, into: Pairs, like: Pairs, state_of: Pairs) -> Tensor:
        if saved in into and not self._is_on_host:
            return into[saved]
        model: Any = like.get(saved, state_of.get(saved))
        # A 0-d tensor may be a count of steps, which belongs on the host even beside a 0-d parameter.
        if model is not None and model.shape == saved.shape and saved.ndim and not self._is_on_host:
            device = torch.device("cpu") if saved in state_of and self._offloads else model.device
            if saved in state_of:
                shard = self._sharding.empty_state_like(model, saved.dtype, device)
            else:
                shard = self._sharding.empty_shard_like(model, saved.dtype)
            if shard is not None:
                return shard
            if model.dtype == saved.dtype:
                return torch.empty(saved.shape, dtype=saved.dtype, device=device)
        return torch.empty(saved.shape, dtype=saved.dtype, device="cpu")


class Gatherer:
    """Brings `tensors`, of which some may be shards, to rank 0 in full, as it asks for them.

    Rank 0 calls `full_tensors` and then `finish`, while the other processes are in `serve`.
    """

    def __init__(self, runtime: DistributedRuntime, call: str, tensors: Iterable[Tensor]) -> None:
        self._sharding, self._comm, self._call = runtime.accel_sharding, runtime.accel_comm, call
        self._shards = [tensor for tensor in tensors if runtime.accel_comm.is_shard(tensor)]
        self._numbers = {shard: number for number, shard in enumerate(self._shards)}

    def full_tensors(self, tensors: Sequence[Tensor]) -> Iterator[Tensor]:
        """Gathers a few tensors only when those before have been used. One that is no shard needs no other process."""
        # Small ones go together, since each request is a message among all processes. No batch outgrows the largest.
        for batch in in_batches(tensors, min(PIECE_BYTES, max(map(size_in_bytes, tensors), default=0))):
            if numbers := [self._numbers[tensor] for tensor in batch if tensor in self._numbers]:
                self._comm.poll(self._call, numbers)
            gathered = [self._sharding.full_tensor(self._call, tensor) for tensor in batch]
            if numbers:  # the others now wait for the next request
                self._comm.transport.start_heartbeat(self._call)
            yield from gathered
            del gathered

    def copies_on_host(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Full copies of these tensors, which stay as they are while the run goes on."""
        return dict(zip(tensors, map(copy_to_cpu, self.full_tensors([*tensors.values()])), strict=True))

    def finish(self) -> None:
        self._comm.poll(self._call, None)

    def serve(self) -> None:
        while (numbers := self._comm.poll(self._call, None)[0]) is not None:
            for number in numbers:
                self._sharding.full_tensor(self._call, self._shards[number])


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_quantized
