"""The transport between processes that share a Linux host: messages over Unix sockets, and sums in shared memory.

gloo's cost per call is a millisecond or more when every core is busy, however small the call. Here a process sleeps in
`recv`, so it needs no spare core and sees a dead peer at once. Neither the socket nor the memory has a name in any file
system, so a kill leaves nothing behind, and only the job's own processes are handed the memory.
"""

import math
import mmap
import os
import secrets
import socket
import struct
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from accel.comm import sockets
from accel.comm.by_rank import NO_TERMS, ByRank, Terms
from accel.comm.gloo import GlooTransport
from accel.comm.topology import Topology
from accel.comm.transport import Exchange, add_around, in_runs, shaped_like
from accel.errors import differ
from accel.tensors import add_in_order, by_dtype
from accel.torch_private import foreach

SLOT_BYTES = 2 * 2**20  # for each process; small enough to stay in cache between the copy and the sum
SMALL_BYTES = 2**18  # of all processes' terms, up to which each adds them all up itself, and so saves a wait
_TABLES = 4  # for those: two take turns for sums, and two for what is attached to messages
_REMEMBERED_LAYOUTS = 32
_ADVICE = (
    "With sync_batchnorm, every process must make each training forward: "
    "put one that only some make, to draw samples say, under torch.no_grad()."
)
_CALL = "get_accelerator()"


class _Table(NamedTuple):
    """Views for a small sum of tensors of certain shapes. Making them would take longer than the sum."""

    own: list[Tensor]  # this process's row, in those shapes
    rows: Sequence[Tensor]
    total: Tensor  # in this process's own memory
    totals: list[Tensor]  # the same, in those shapes

    def sum_into(self, tensors: Sequence[Tensor]) -> None:
        add_in_order(self.rows, out=self.total)
        foreach.copy_(tensors, self.totals)


class SharedMemoryTransport(GlooTransport):
    """A transport in one host's memory. All fall back on gloo if a process is elsewhere, or memory is short."""

    def __init__(self, session: dist.Store, topology: Topology, timeout: float) -> None:
        super().__init__(session, topology, timeout)
        self._sockets: list[socket.socket] = []  # rank 0's to each other rank, in order; the others' to rank 0
        self._links: list[sockets.Link] = []
        self._slots: dict[torch.dtype, Tensor] = {}
        self._tables: dict[object, _Table] = {}
        self._exchanges = self._messages_sent = 0  # all processes count the same
        self.is_shared = False
        if self._connect(timeout):
            self.is_shared = self._is_among_few = True  # one host's are few enough for its sockets
        else:
            self._disconnect()

    def describe(self, device: torch.device) -> str:
        return "shared memory" if self.is_shared else super().describe(device)

    def attach(self, tensors: Sequence[Tensor]) -> object:
        if not self.is_shared:
            return super().attach(tensors)
        if (table := self._table_for(tensors, 2 + self._messages_sent % 2)) is None:
            return None
        foreach.copy_(table.own, tensors)
        return str(table.total.dtype), table.total.nbytes

    def sum_attached(self, attached: Sequence[Any], tensors: Sequence[Tensor]) -> bool:
        if not self.is_shared:
            return super().sum_attached(attached, tensors)
        table = None if differ(attached) else self._table_for(tensors, 2 + (self._messages_sent - 1) % 2)
        if table is not None:
            table.sum_into(tensors)
        return table is not None

    def poll(
        self, call: str, message: bytes, timeout: float, terms: Terms = NO_TERMS, for_main: bytes | None = None
    ) -> ByRank[bytes]:
        answers = super().poll(call, message, timeout, terms, for_main)
        self._messages_sent += 1
        return answers

    def close(self) -> None:
        self.stop_heartbeat()
        self._disconnect()
        super().close()

    def all_reduce(self, call: str, tensors: Sequence[Tensor]) -> None:
        if not self.is_shared:
            return super().all_reduce(call, tensors)
        with self.watch(call), torch.no_grad():
            for alike in by_dtype(tensors):
                if (table := self._table_for(alike, self._exchanges % 2)) is None:
                    self._sum_in_runs(alike)
                else:
                    foreach.copy_(table.own, alike)
                    self._barrier(len(table.total))
                    table.sum_into(alike)

    def cut(self) -> None:
        super().cut()
        for peer in self._sockets:
            with suppress(OSError):
                peer.shutdown(socket.SHUT_RDWR)

    def all_to_all(self, call: str, exchange: Exchange) -> AbstractContextManager[Sequence[Tensor]]:
        return self._swap(call, exchange) if self.is_shared else super().all_to_all(call, exchange)

    def bytes_per_pair(self, device: torch.device) -> int:
        return SLOT_BYTES // (self._topology.world_size - 1) if self.is_shared else super().bytes_per_pair(device)

    def _all_gather(self, message: bytes, timeout: float) -> list[bytes]:
        return self._exchange(b"m", message, timeout) if self.is_shared else super()._all_gather(message, timeout)

    @contextmanager
    def _swap(self, call: str, exchange: Exchange) -> Iterator[Sequence[Tensor]]:
        """Each process's slot has a box for every other, which reads it in place."""
        rank, count = self._topology.rank, self._topology.world_size
        with self.watch(call):
            slots = self._slots_as(exchange.dtype)

            def box(sender: int, receiver: int, size: int) -> Tensor:
                start = (receiver - sender - 1) % count * (slots.shape[1] // (count - 1))
                return slots[sender, start : start + size]

            for receiver, flats in enumerate(exchange.outgoing):
                if flats:
                    torch.cat(list(flats), out=box(rank, receiver, sum(map(Tensor.numel, flats))))
            self._barrier(0)
            yield [box(sender, rank, size) for sender, size in enumerate(exchange.incoming_sizes)]
            self._barrier(0)

    def _slots_as(self, dtype: torch.dtype) -> Tensor:
        """A row for each process, and one for a total."""
        if not self._sockets:
            raise dist.DistError("Connection closed")
        if dtype not in self._slots:
            slots = self._memory[_TABLES * SMALL_BYTES :]
            self._slots[dtype] = slots.view(dtype).view(self._topology.world_size + 1, -1)
        return self._slots[dtype]

    def _table_for(self, tensors: Sequence[Tensor], number: int) -> _Table | None:
        """For tensors of one dtype, if they are small.

        Two tables take turns: by the time that one is written again, an exchange has shown that all have read it.
        """
        dtype, count = tensors[0].dtype, self._topology.world_size
        key = number, dtype, *[tensor.shape for tensor in tensors]
        if (table := self._tables.get(key)) is not None:
            return table
        length, room = sum(map(Tensor.numel, tensors)), SMALL_BYTES // dtype.itemsize // count
        if length > room or not self._sockets:
            return None
        if len(self._tables) >= _REMEMBERED_LAYOUTS:
            self._tables.clear()
        with torch.inference_mode(False):
            memory = self._memory[number * SMALL_BYTES :][:SMALL_BYTES].view(dtype)
            rows = memory[: count * room].view(count, room)[:, :length].unbind()
            own, total = shaped_like(tensors, rows[self._topology.rank]), torch.empty_like(rows[0])
            table = self._tables[key] = _Table(own, rows, total, shaped_like(tensors, total))
        return table

    def _sum_in_runs(self, tensors: list[Tensor]) -> None:
        slots, dense = self._slots_as(tensors[0].dtype), [tensor.contiguous() for tensor in tensors]
        count, flats = self._topology.world_size, [tensor.view(-1) for tensor in dense]
        room = min(slots.shape[1] // count, math.ceil(sum(map(Tensor.numel, flats)) / count))
        boxes, runs = slots[:, : count * room].unflatten(1, (count, room)), list(in_runs(flats, room))
        for first in range(0, len(runs), count):
            self._sum(runs[first : first + count], boxes)
        for tensor, total in zip(tensors, dense, strict=True):
            if total is not tensor:
                tensor.copy_(total)

    def _sum(self, runs: list[list[Tensor]], boxes: Tensor) -> None:
        """Each process adds the others' terms to one of the runs, in place, and then copies the others' totals.

        `boxes` has a row for each process, and one for the totals, with a box for each run.
        """
        rank, count = self._topology.rank, self._topology.world_size
        sizes = [[piece.numel() for piece in run] for run in runs]
        others = [owner for owner in range(len(runs)) if owner != rank]
        for owner in others:
            torch.cat(runs[owner], out=boxes[rank, owner, : sum(sizes[owner])])
        self._barrier(sum(map(sum, sizes)))
        if rank < len(runs):
            *terms, total = boxes[:, rank, : sum(sizes[rank])].unbind()
            add_around(runs[rank], (), terms[:rank], terms[rank + 1 :])
            torch.cat(runs[rank], out=total)
        self._barrier(0)
        for owner in others:
            foreach.copy_(runs[owner], boxes[count, owner, : sum(sizes[owner])].split_with_sizes(sizes[owner]))

    def _barrier(self, length: int) -> None:
        if differ(self._exchange(b"s", length.to_bytes(8), self._timeout)):
            raise dist.DistError(f"The processes are summing tensors of different sizes. {_ADVICE}")

    def _exchange(self, kind: bytes, message: bytes, timeout: float) -> list[bytes]:
        topology, deadline, self._exchanges = self._topology, time.monotonic() + timeout, self._exchanges + 1
        try:
            if not self._sockets:  # an earlier exchange was interrupted
                raise ConnectionResetError
            messages = sockets.all_gather(self._links, topology.rank, topology.world_size, kind + message, deadline)
        except BaseException as error:
            self._disconnect()  # so that the others stop waiting too
            if isinstance(error, OSError):
                raise dist.DistError("Timed out" if isinstance(error, TimeoutError) else "Connection closed") from error
            raise
        if differ([message[0] for message in messages]):
            raise dist.DistError(f"Some processes are summing tensors, while others are in another call. {_ADVICE}")
        return [message[1:] for message in messages]

    def _connect(self, timeout: float) -> bool:
        rank, count = self._topology.rank, self._topology.world_size
        size = (count + 1) * SLOT_BYTES + _TABLES * SMALL_BYTES
        with ExitStack() as stack:
            offer, descriptor = b"", -1
            with suppress(OSError, AttributeError):  # short of memory, or not Linux
                if rank == 0:
                    descriptor = stack.enter_context(tempfile.TemporaryFile(dir="/dev/shm")).fileno()
                    os.posix_fallocate(descriptor, 0, size)  # now, or a shortage would be a SIGBUS later
                    listener = stack.enter_context(socket.socket(socket.AF_UNIX))
                    listener.bind(address := b"\0accel-" + secrets.token_hex(16).encode())
                    listener.listen(count)
                    offer = address
            offer = self.poll(_CALL, offer, timeout)[0]
            ticket = secrets.token_bytes(16) if offer else b""
            if rank and offer:
                try:
                    self._sockets.append(socket.socket(socket.AF_UNIX))
                    self._sockets[0].settimeout(sockets.as_socket_timeout(timeout))
                    self._sockets[0].connect(offer)
                    self._sockets[0].sendall(ticket)
                except OSError:  # on another host
                    ticket = b""
            tickets = self.poll(_CALL, b"near" if ticket else b"", timeout, for_main=ticket)
            if not all(tickets.values):
                return False
            is_ready = b""
            with suppress(OSError, ValueError, IndexError):
                if rank == 0:
                    self._admit(listener, tickets.for_main[1:], descriptor)
                else:
                    descriptor = socket.recv_fds(self._sockets[0], 1, 1)[1][0]
                    stack.callback(os.close, descriptor)
                self._memory = torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)
                self._links, is_ready = [*map(sockets.Link, self._sockets)], b"ready"
        if not is_ready:
            self._disconnect()
        return all(self.poll(_CALL, is_ready, timeout).values)

    def _admit(self, listener: socket.socket, tickets: Sequence[bytes], descriptor: int) -> None:
        """Hands the memory to the ranks, all queued by now. A caller of another user, or with no ticket, fails it."""
        listener.setblocking(False)
        by_ticket = {}
        for _ in tickets:
            self._sockets.append(caller := listener.accept()[0])
            _, user, _ = struct.unpack("3i", caller.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            by_ticket[caller.recv(16, socket.MSG_DONTWAIT) if user == os.geteuid() else b""] = caller
        if by_ticket.keys() != set(tickets):
            raise PermissionError
        self._sockets = [by_ticket[ticket] for ticket in tickets]
        for peer in self._sockets:
            socket.send_fds(peer, [b"."], [descriptor])

    def _disconnect(self) -> None:
        for peer in self._sockets:
            with suppress(OSError):
                peer.shutdown(socket.SHUT_RDWR)  # forked loader workers hold it open too
            peer.close()
        self._sockets, self._links, self._slots, self._tables, self._memory = [], [], {}, {}, torch.empty(0)
