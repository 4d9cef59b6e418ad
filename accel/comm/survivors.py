"""The meeting of the processes that are left after a death. It needs neither rank 0 nor the job's store.

A few ranks keep a port open for it. All go to the first of those that answers, which runs the rounds in a thread.
"""

import selectors
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from accel.comm import launcher_notes
from accel.comm.lines import Lines
from accel.comm.topology import Topology

ROUND_SECONDS = 20.0  # after which a round goes ahead without those who are busy
_CONNECT_SECONDS = 2.0
_KEEP_ALIVE = 2, 5


def meeting_ranks(count: int) -> list[int]:
    """The loss of one process, or of one host of several, leaves at least one of these."""
    return sorted({0, 1, count // 2, count - 1})


class Round(NamedTuple):
    name: str  # that no other round has
    said: dict[int, Any]  # by rank
    busy: list[int]  # the ranks that are alive, and have said nothing


class Survivors:
    """`spread` is the time within which all survivors hear of the death."""

    def __init__(
        self,
        topology: Topology,
        places: Sequence[Sequence[Any]],
        secret: str,
        listener: socket.socket | None,
        spread: float,
    ) -> None:
        self._rank, self._secret = topology.rank, secret
        self._places = list(zip(meeting_ranks(topology.world_size), places, strict=True))
        self._link: Lines | None = None
        self._is_connecting = threading.Lock()
        if listener is not None and listener.fileno() >= 0:
            chair = _Chair(listener, secret, topology, spread)
            threading.Thread(target=chair.run, name="accel-survivors", daemon=True).start()

    def come(self) -> Lines | None:
        """Has the others wait for this process. Returns None if there is nowhere left to meet."""
        with self._is_connecting:
            while self._link is None and self._places:
                rank, address = self._places.pop(0)
                with suppress(OSError):
                    link = Lines.to(address, _CONNECT_SECONDS)
                    link.keep_alive(*_KEEP_ALIVE)
                    link.send(self._secret)
                    link.send(self._rank)
                    if link.has_sent(self._secret):
                        self._link = link
                        launcher_notes.name_host(address[0], is_here=rank == self._rank)
            return self._link

    def exchange(self, message: object) -> Round | None:
        """Says something, and waits for the round's end. Returns None if there is nowhere left to meet."""
        while (link := self.come()) is not None:
            link.send([message])
            try:
                while not (answers := link.read()):
                    pass
            except OSError:
                link.close()
                self._link = None
                continue
            name, said, busy = answers[0]
            return Round(name, dict(said), busy)
        return None

    def leave(self) -> None:
        self._places = []
        if self._link is not None:
            self._link.hang_up()


class _Chair:
    """Ends a round once all who have come have spoken, or hung up, and no more are to be expected."""

    def __init__(self, listener: socket.socket, secret: str, topology: Topology, spread: float) -> None:
        self._listener, self._secret, self._topology, self._spread = listener, secret, topology, spread
        self._selector = selectors.DefaultSelector()
        self._ranks: dict[Lines, int] = {}
        self._said: dict[Lines, Any] = {}
        self._rounds = 0
        self._last_arrival = self._round_start = 0.0

    def run(self) -> None:
        with self._selector, suppress(OSError, ValueError):  # the listener closes with the accelerator
            self._selector.register(self._listener, selectors.EVENT_READ)
            while self._listener.fileno() >= 0:
                for key, _ in self._selector.select(0.05):
                    self._hear(key.fileobj) if isinstance(key.fileobj, Lines) else self._admit()
                if self._said and self._is_round_over():
                    self._answer()
        for link in self._ranks:
            link.hang_up()

    def _admit(self) -> None:
        if (link := Lines(self._listener.accept()[0])).has_sent(self._secret):
            link.keep_alive(*_KEEP_ALIVE)
            link.send(self._secret)
            self._selector.register(link, selectors.EVENT_READ)
            self._last_arrival = time.monotonic()

    def _hear(self, link: Lines) -> None:
        try:
            messages = link.read()
        except OSError:
            self._selector.unregister(link)
            self._ranks.pop(link, None)
            self._said.pop(link, None)
            return link.close()
        for message in messages:
            if isinstance(message, int):
                self._ranks[link] = message
            else:
                self._round_start = self._round_start if self._said else time.monotonic()
                self._said[link] = message[0]

    def _is_round_over(self) -> bool:
        now = time.monotonic()
        have_all_come = len(self._ranks) >= self._topology.world_size - 1 or now > self._last_arrival + self._spread
        return have_all_come and (len(self._said) == len(self._ranks) or now > self._round_start + ROUND_SECONDS)

    def _answer(self) -> None:
        said, self._said, self._rounds = self._said, {}, self._rounds + 1
        busy = [rank for link, rank in self._ranks.items() if link not in said]
        answer = f"{self._topology.rank}/{self._rounds}", [(self._ranks[link], said[link]) for link in said], busy
        # This process hears it last, since it may then exit.
        for link in sorted(said, key=lambda link: self._ranks[link] == self._topology.rank):
            link.send(answer)
