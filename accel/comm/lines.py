"""A TCP connection that carries lines of JSON. Unlike gloo's, it outlives a third process."""

import json
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

_GREETING_SECONDS = 10.0


class Lines:
    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        self._connection, self._unread = connection, b""

    @classmethod
    def to(cls, address: Sequence[Any], seconds: float) -> Self:
        return cls(socket.create_connection((address[0], address[1]), min(seconds, 2**20)))

    def fileno(self) -> int:
        return self._connection.fileno()

    def send(self, message: object) -> None:
        """A failure shows at the next `read`."""
        with suppress(OSError):
            self._connection.sendall(_encoded(message), getattr(socket, "MSG_NOSIGNAL", 0))

    def read(self) -> list[Any]:
        """Waits for bytes, and returns the messages that they complete. Raises OSError once the other end is gone."""
        if not (arrived := self._connection.recv(2**16)):
            raise ConnectionResetError
        *lines, self._unread = (self._unread + arrived).split(b"\n")
        return [*map(json.loads, lines)]

    def has_sent(self, secret: str) -> bool:
        """Whether the first message is this one. If not, it closes the connection, having parsed nothing."""
        wanted, arrived = _encoded(secret), b""
        with suppress(OSError):
            self._connection.settimeout(_GREETING_SECONDS)
            while len(arrived) < len(wanted) and (part := self._connection.recv(len(wanted) - len(arrived))):
                arrived += part
            self._connection.settimeout(None)
        if arrived != wanted:
            self.close()
        return arrived == wanted

    def keep_alive(self, seconds: int, probes: int) -> None:
        keep_alive(self._connection, seconds, probes)

    def hang_up(self) -> None:
        """Ends any `read`, here and at the other end."""
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._connection.close()


def keep_alive(connection: socket.socket, seconds: int, probes: int) -> None:
    """Has the system probe the other host, and fail the connection after so many probes in a row with no answer."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {"TCP_KEEPIDLE": seconds, "TCP_KEEPINTVL": seconds, "TCP_KEEPCNT": probes}
    options["TCP_USER_TIMEOUT"] = 1000 * seconds * (probes + 1)  # probes stop while a message is unanswered
    for name in options.keys() & vars(socket).keys():  # each system has only some
        connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), options[name])


def _encoded(message: object) -> bytes:
    return json.dumps(message).encode() + b"\n"
