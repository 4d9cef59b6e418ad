"""Tells every process at once that another has died, whatever it is doing, and at no cost while none has.

The processes form a tree of idle sockets, on which a thread sleeps. One that closes with no goodbye is a death, and so
is a host that stops answering the system's keep-alive probes.
"""

import json
import os
import secrets
import selectors
import socket
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from accel.comm import interfaces, launcher_notes
from accel.comm.lines import Lines
from accel.comm.survivors import Survivors, meeting_ranks
from accel.comm.topology import Topology
from accel.errors import AccelError

LONGEST_SILENCE = 30  # seconds, of a host
_PROBES = 5
_SETTLING_SECONDS = 0.5  # for a collective that the dead process has done its part in


class Lifeline:
    """One process's links to its parent and children in the tree.

    Attributes:
        is_wanted: Whether the script would outlive a death. If not, one only sets `is_broken`.
        is_broken: Whether a process has died.
        survivors: Their meeting, from a death on that the script is to outlive.
        cuts: What ends the waits for the dead process. The thread calls them.
        is_cut: Whether it has begun to.
        verdict: Why a process has ended the job for all, if one has.
        note: What rank 0 has last sent with `pass_on`.
    """

    def __init__(self, session: dist.Store, topology: Topology, timeout: float) -> None:
        self.is_wanted: Callable[[], bool] = bool
        self.is_broken = self.is_cut = False
        self.survivors: Survivors | None = None
        self.cuts: list[Callable[[], None]] = []
        self.note: Any = None
        self.verdict: str | None = None
        self._topology, self._timeout = topology, timeout
        self._probe_seconds = max(1, int(min(LONGEST_SILENCE, timeout / 2) / (_PROBES + 1)))
        self._has_ended = threading.Event()
        self._links: list[Lines] = []
        self._children: list[Lines] = []
        self._listener: socket.socket | None = None
        try:
            self._connect(dist.PrefixStore("lifeline", session))
        except OSError as error:
            self._let_go()
            raise AccelError(
                f"get_accelerator() on rank {topology.rank} cannot connect to another process ({error}). See that "
                "one's output, and check that the hosts reach each other on all ports."
            ) from None
        _open.add(self)
        threading.Thread(target=self._watch, name="accel-lifeline", daemon=True).start()

    def confirms_loss(self, seconds: float) -> bool:
        """Whether a process has died, and the script is to outlive that. The news may take so many seconds."""
        if self.survivors is None and self.is_wanted():
            self._has_ended.wait(seconds)
        return self.survivors is not None

    def pass_on(self, note: Any) -> None:
        """Sends plain data from rank 0 to all, for whoever has to save in its place."""
        if note != self.note:
            self.note = note
            for link in self._children:
                link.send({"note": note})

    def end_job(self, verdict: str) -> None:
        """Fails every process's waits and later calls with this message."""
        for link in self._links:
            link.send({"was_silent": False, "verdict": verdict})
        self.verdict = verdict
        self._cut()

    def withdraw(self, *, is_death: bool) -> None:
        """Takes no part in any meeting. With `is_death`, the others go on as if this process had been killed."""
        self.is_wanted = bool
        if self.survivors is not None:
            self.survivors.leave()
        if is_death:
            self._hang_up()

    def close(self) -> None:
        for link in self._links:
            link.send({"goodbye": True})
        self._hang_up()
        self._has_ended.wait(self._timeout)
        self.withdraw(is_death=False)
        self._let_go()

    def _hang_up(self) -> None:
        _open.discard(self)
        for link in self._links:
            link.hang_up()

    def _connect(self, store: dist.Store) -> None:
        rank, count, host = self._topology.rank, self._topology.world_size, interfaces.own_address()
        self._listener = listener = socket.create_server((host, 0), family=interfaces.family_of(host), backlog=4096)
        store.set(f"address/{rank}", json.dumps([host, listener.getsockname()[1]]))
        if rank == 0:
            store.set("secret", secrets.token_hex(16))
        self._secret = store.get("secret").decode()
        self._meeting_places = [json.loads(store.get(f"address/{other}")) for other in meeting_ranks(count)]
        if rank:
            self._links.append(Lines.to(json.loads(store.get(f"address/{(rank - 1) // 2}")), self._timeout))
            self._links[0].send(self._secret)
        deadline = time.monotonic() + self._timeout
        while len(self._children) < len(range(count)[2 * rank + 1 : 2 * rank + 3]):
            listener.settimeout(min(max(deadline - time.monotonic(), 0.001), 2**20))
            if (child := Lines(listener.accept()[0])).has_sent(self._secret):
                self._children.append(child)
                self._links.append(child)
        for link in self._links:
            link.keep_alive(self._probe_seconds, _PROBES)
        if rank not in meeting_ranks(count):
            listener.close()

    def _watch(self) -> None:
        try:
            if (news := self._wait_for_news()) is not None:
                self._spread(news)
        finally:
            self._has_ended.set()
        if self.survivors is not None:
            cut_at = time.monotonic() + _SETTLING_SECONDS
            self.survivors.come()
            time.sleep(max(0, cut_at - time.monotonic()))
        if (self.survivors or self.verdict) and self in _open:
            self._cut()

    def _wait_for_news(self) -> dict[str, Any] | None:
        """Returns what to tell the others, or None once all links have closed in good order."""
        with selectors.DefaultSelector() as selector:
            for link in self._links:
                selector.register(link, selectors.EVENT_READ, link)
            while selector.get_map():
                for link in [key.data for key, _ in selector.select()]:
                    try:
                        messages = link.read()
                    except OSError as error:
                        return {"was_silent": not isinstance(error, ConnectionError)} if self in _open else None
                    for message in messages:
                        if "was_silent" in message:
                            return dict(message)
                        if "note" in message:
                            self.pass_on(message["note"])
                        else:
                            selector.unregister(link)
                            break
        return None

    def _spread(self, news: dict[str, Any]) -> None:
        self.is_broken, self.verdict = True, self.verdict or news.get("verdict")
        for link in self._links:
            link.send(news)
        if self.is_wanted() and not self.verdict:
            self._call_meeting(was_silent=news["was_silent"])
        elif self._listener is not None:
            self._listener.close()

    def _cut(self) -> None:
        self.is_cut = True
        for cut in self.cuts:
            cut()

    def _call_meeting(self, *, was_silent: bool) -> None:
        launcher_notes.ask_for_time(2 * self._timeout)
        # Each process may find a host silent at another probe.
        spread = 1 + was_silent * self._probe_seconds
        self.survivors = Survivors(self._topology, self._meeting_places, self._secret, self._listener, spread)

    def _let_go(self) -> None:
        for connection in filter(None, (*self._links, self._listener)):
            with suppress(OSError):
                connection.close()


_open: "weakref.WeakSet[Lifeline]" = weakref.WeakSet()


def _let_go_in_child() -> None:
    """A loader's forked worker would keep the sockets open after its parent's death."""
    for lifeline in _open:
        lifeline._let_go()
        lifeline._has_ended = threading.Event()
        lifeline._has_ended.set()
        lifeline._links, lifeline._children, lifeline.survivors = [], [], None
    _open.clear()


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_let_go_in_child)
