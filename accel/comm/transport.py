"""The protocol that carries bytes and tensors between processes."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel.comm.by_rank import NO_TERMS, ByRank, Terms
from accel.comm.lifeline import Lifeline
from accel.torch_private import foreach

_CHUNK_BYTES = 32 * 2**20
_LEAST_BYTES_PER_PAIR = 2**20


class Exchange(NamedTuple):
    """One process's side of an all-to-all. Its entries for itself are empty."""

    outgoing: Sequence[Sequence[Tensor]]  # by rank, the flat tensors that it gets, end to end
    incoming_sizes: list[int]  # by rank, how many numbers come from it
    dtype: torch.dtype
    device: torch.device

    def run(self, all_to_all_single: Callable[[Tensor, Tensor, list[int], list[int]], object]) -> Sequence[Tensor]:
        """Makes the exchange with a collective of torch.distributed's. Returns what has come from each rank."""
        received = torch.empty(sum(self.incoming_sizes), dtype=self.dtype, device=self.device)
        sent = torch.cat([flat for flats in self.outgoing for flat in flats] or [received[:0]])
        outgoing_sizes = [sum(map(Tensor.numel, flats)) for flats in self.outgoing]
        all_to_all_single(received, sent, self.incoming_sizes, outgoing_sizes)
        return received.split_with_sizes(self.incoming_sizes)


class Transport(ABC):
    """Collectives over all processes. None waits longer than its timeout, and `call` names the caller in errors."""

    lifeline: Lifeline | None = None  # of the transport that has joined the processes, if it can outlive one

    @abstractmethod
    def poll(
        self, call: str, message: bytes, timeout: float, terms: Terms = NO_TERMS, for_main: bytes | None = None
    ) -> ByRank[bytes]:
        """Returns every process's message, and their reduced terms. It stays on the host, so it stalls no device.

        Where the messages are alike, its cost grows with the logarithm of the process count.
        """

    @abstractmethod
    def all_reduce(self, call: str, tensors: Sequence[Tensor]) -> None:
        """Sums dense tensors over the processes, in place."""

    @abstractmethod
    def broadcast(self, call: str, tensors: Sequence[Tensor], source: int) -> None:
        """Overwrites dense tensors with those of rank `source`."""

    @abstractmethod
    def all_to_all(self, call: str, exchange: Exchange) -> AbstractContextManager[Sequence[Tensor]]:
        """Gives a block the flat tensor that each rank has sent. It may overwrite those, and must not keep them."""

    @abstractmethod
    def bytes_per_pair(self, device: torch.device) -> int:
        """The most that one process may send to another in one `all_to_all`."""

    @abstractmethod
    def watch(self, call: str) -> AbstractContextManager[None]:
        """Turns the failure of a library's own collective into an error that names the missing ranks."""

    @abstractmethod
    def describe(self, device: torch.device) -> str:
        """What carries the tensors of `device`, for the start line."""

    @abstractmethod
    def close(self) -> None:
        """Ends the connections. A second call does nothing."""

    def scatter(self, call: str, parts: Sequence[bytes], source: int) -> bytes:
        """Returns this process's one of the parts that rank `source` has. Like the next two, it needs several."""
        raise NotImplementedError

    def send(self, call: str, flat: Tensor, rank: int) -> None:
        """Sends a flat CPU tensor to one other process, which must `receive` it."""
        raise NotImplementedError

    def receive(self, call: str, flat: Tensor, rank: int) -> None:
        raise NotImplementedError

    def start_heartbeat(self, call: str) -> None:
        """Keeps the processes that are in a `poll` waiting, beyond their timeout, until this one's next collective."""
        return

    def stop_heartbeat(self) -> None:
        return

    def attach(self, tensors: Sequence[Tensor]) -> object:
        """What the very next message must carry for `sum_attached`. None where a collective of their own is quicker.

        The tensors are dense, on the CPU, of one dtype, and have no graph.
        """
        return None

    def sum_attached(self, attached: Sequence[Any], tensors: Sequence[Tensor]) -> bool:
        """Sums the tensors in place, given what `attach` returned on each process, unless those do not match."""
        return False

    def leave_last_message(self, message: bytes) -> None:
        """Leaves bytes for `collect_last_messages`, once. It waits for no other process, which may never come."""
        return

    def collect_last_messages(self, timeout: float) -> list[bytes] | None:
        """On rank 0, what the others have left, in rank order. None if any is late, which breaks no connection."""
        return None

    def serve_until_idle(self, call: str) -> None:
        """Takes part in the collectives of other processes' forwards, if those have any, until none is running one."""
        return


class SingleProcessTransport(Transport):
    """A job of one process, in which every collective is already done."""

    def poll(
        self, call: str, message: bytes, timeout: float, terms: Terms = NO_TERMS, for_main: bytes | None = None
    ) -> ByRank[bytes]:
        return ByRank.of_one(message, terms, () if for_main is None else [for_main])

    def all_reduce(self, call: str, tensors: Sequence[Tensor]) -> None:
        return

    def broadcast(self, call: str, tensors: Sequence[Tensor], source: int) -> None:
        return

    def all_to_all(self, call: str, exchange: Exchange) -> AbstractContextManager[Sequence[Tensor]]:
        return nullcontext(exchange.run(lambda *_: None))

    def bytes_per_pair(self, device: torch.device) -> int:
        return sys.maxsize

    def watch(self, call: str) -> AbstractContextManager[None]:
        return nullcontext()

    def describe(self, device: torch.device) -> str:
        return "nothing"

    def close(self) -> None:
        return


class TransportWrapper(Transport):
    """Passes every call on to `inner`. A backend subclasses it to add to some of them."""

    def __init__(self, inner: Transport) -> None:
        self.inner = inner

    def poll(
        self, call: str, message: bytes, timeout: float, terms: Terms = NO_TERMS, for_main: bytes | None = None
    ) -> ByRank[bytes]:
        return self.inner.poll(call, message, timeout, terms, for_main)

    def scatter(self, call: str, parts: Sequence[bytes], source: int) -> bytes:
        return self.inner.scatter(call, parts, source)

    def send(self, call: str, flat: Tensor, rank: int) -> None:
        self.inner.send(call, flat, rank)

    def receive(self, call: str, flat: Tensor, rank: int) -> None:
        self.inner.receive(call, flat, rank)

    def start_heartbeat(self, call: str) -> None:
        self.inner.start_heartbeat(call)

    def stop_heartbeat(self) -> None:
        self.inner.stop_heartbeat()

    def all_reduce(self, call: str, tensors: Sequence[Tensor]) -> None:
        self.inner.all_reduce(call, tensors)

    def broadcast(self, call: str, tensors: Sequence[Tensor], source: int) -> None:
        self.inner.broadcast(call, tensors, source)

    def all_to_all(self, call: str, exchange: Exchange) -> AbstractContextManager[Sequence[Tensor]]:
        return self.inner.all_to_all(call, exchange)

    def bytes_per_pair(self, device: torch.device) -> int:
        return self.inner.bytes_per_pair(device)

    def attach(self, tensors: Sequence[Tensor]) -> object:
        return self.inner.attach(tensors)

    def sum_attached(self, attached: Sequence[Any], tensors: Sequence[Tensor]) -> bool:
        return self.inner.sum_attached(attached, tensors)

    def watch(self, call: str) -> AbstractContextManager[None]:
        return self.inner.watch(call)

    def describe(self, device: torch.device) -> str:
        return self.inner.describe(device)

    def leave_last_message(self, message: bytes) -> None:
        self.inner.leave_last_message(message)

    def collect_last_messages(self, timeout: float) -> list[bytes] | None:
        return self.inner.collect_last_messages(timeout)

    def close(self) -> None:
        self.inner.close()


def share_of_chunk(count: int) -> int:
    """The bytes for each of `count` processes in an all-to-all: a small buffer in all, and not too many launches."""
    return max(_CHUNK_BYTES // count, _LEAST_BYTES_PER_PAIR)


def shaped_like(tensors: Sequence[Tensor], flat: Tensor) -> list[Tensor]:
    """Views of `flat` in the shapes of the tensors, which it holds end to end."""
    return [part.view(tensor.shape) for part, tensor in zip(split_like(flat, tensors), tensors, strict=True)]


def split_like(flat: Tensor, run: Sequence[Tensor]) -> Sequence[Tensor]:
    """Views of `flat` for the flat tensors that it holds end to end."""
    return flat.split_with_sizes([piece.numel() for piece in run])


def add_around(
    own: Sequence[Tensor], earlier: Sequence[Tensor], before: Sequence[Tensor], after: Sequence[Tensor]
) -> None:
    """Leaves in `own` the sum earlier + before + own + after, from left to right. a + b and b + a round alike."""
    if before:
        if earlier:
            foreach.add_(split_like(before[0], own), earlier)
        for term in before[1:]:
            before[0].add_(term)
        earlier = split_like(before[0], own)
    if earlier:
        foreach.add_(own, earlier)
    for term in after:
        foreach.add_(own, split_like(term, own))


def in_runs(flats: Sequence[Tensor], room: int) -> Iterator[list[Tensor]]:
    """The flat tensors in runs of at most `room` elements, cut where need be."""
    pieces: list[Tensor] = []
    left = room
    for flat in flats:
        while flat.numel() >= left:
            yield [*pieces, flat[:left]]
            pieces, flat, left = [], flat[left:], room
        if flat.numel():
            pieces.append(flat)
            left -= flat.numel()
    if pieces:
        yield pieces


@torch.no_grad()
def in_chunks(tensors: Sequence[Tensor], collective: Callable[[Tensor], object]) -> None:
    """Runs an in-place collective over flat copies of the tensors, a few at a time to bound the extra memory."""

    def run(chunk: list[Tensor]) -> None:
        if len(chunk) == 1 and chunk[0].is_contiguous():
            collective(chunk[0].view(-1))
            return
        flat = torch.cat([tensor.reshape(-1) for tensor in chunk])
        collective(flat)
        foreach.copy_(chunk, shaped_like(chunk, flat))

    chunks: dict[torch.dtype, list[Tensor]] = {}
    sizes: dict[torch.dtype, int] = {}
    for tensor in tensors:
        # Through .data, so that a graph which saved a buffer can still run backward.
        tensor = torch.view_as_real(tensor.data) if tensor.is_complex() else tensor.data
        if sizes.get(tensor.dtype, 0) + tensor.nbytes > _CHUNK_BYTES and tensor.dtype in chunks:
            run(chunks.pop(tensor.dtype))
            del sizes[tensor.dtype]
        if tensor.numel():
            chunks.setdefault(tensor.dtype, []).append(tensor)
            sizes[tensor.dtype] = sizes.get(tensor.dtype, 0) + tensor.nbytes
    for chunk in chunks.values():
        run(chunk)
