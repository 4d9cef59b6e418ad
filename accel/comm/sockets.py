"""An all-gather of bytes over connected Unix sockets, between rank 0 and each other rank."""

import os
import select
import socket
import struct
import time
from collections.abc import Sequence

_LENGTH = struct.Struct("!Q")
_SPIN_SECONDS = 0.0005
_LONGEST_WAIT = 2**31 // 1000  # seconds, or 24 days: a socket counts milliseconds in 32 bits
_SHORT = 4096  # bytes. A socket has room for several such messages, so that sending one never waits for its reader


class Link:
    """One end of a socket that carries whole messages. A wait ends in `TimeoutError` at its deadline."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._connection, self._unread = connection, bytearray()
        self._arrival = select.poll()
        self._arrival.register(connection, select.POLLIN)

    def send(self, messages: Sequence[bytes], deadline: float) -> None:
        data = b"".join([_LENGTH.pack(len(message)) + message for message in messages])
        try:
            sent = self._connection.send(data, socket.MSG_NOSIGNAL)
        except BlockingIOError:
            sent = 0
        if sent < len(data):
            self._connection.settimeout(as_socket_timeout(deadline - time.monotonic()))
            self._connection.sendall(memoryview(data)[sent:], socket.MSG_NOSIGNAL)
            self._connection.setblocking(False)

    def receive(self, deadline: float) -> bytes:
        unread, end = self._unread, _LENGTH.size
        while len(unread) < end or len(unread) < (end := _LENGTH.size + _LENGTH.unpack_from(unread)[0]):
            self._wait(deadline)
            if not (part := self._connection.recv(_SHORT if end == _LENGTH.size else 2**18)):
                raise ConnectionResetError
            unread += part
        message = bytes(unread[_LENGTH.size : end])
        del unread[:end]
        return message

    def _wait(self, deadline: float) -> None:
        # Waking an idle core can take longer than the wait. Yielding lets any process that needs this core have it.
        sleep_at = time.monotonic() + _SPIN_SECONDS
        while not self._arrival.poll(0):
            if (now := time.monotonic()) < sleep_at:
                os.sched_yield()
                continue
            seconds = as_socket_timeout(deadline - now)
            if not self._arrival.poll(seconds and 1000 * seconds):
                raise TimeoutError


def all_gather(links: Sequence[Link], rank: int, count: int, message: bytes, deadline: float) -> list[bytes]:
    """Returns the messages of `count` processes. Rank 0 has a link to each other rank, and those have one to it."""
    if rank:
        links[0].send([message], deadline)
        messages = [links[0].receive(deadline) for _ in range(count - 1)]
        messages.insert(rank, message)
        return messages
    *others, last = links
    messages = [message, *[link.receive(deadline) for link in others]]
    # The last rank lacks only these, so it need not wait for its own message to come and go.
    is_early = sum(map(len, messages)) < _SHORT
    if is_early:
        last.send(messages, deadline)
    messages.append(last.receive(deadline))
    for peer, link in enumerate(others if is_early else links, 1):
        link.send([*messages[:peer], *messages[peer + 1 :]], deadline)
    return messages


def as_socket_timeout(seconds: float) -> float | None:
    """A timeout that a socket can count, however short or long."""
    return max(seconds, 0.001) if seconds < _LONGEST_WAIT else None
