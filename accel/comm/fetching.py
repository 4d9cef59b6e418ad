"""Lets any process ask for state that all hold parts of. The others give theirs from inside whatever they wait in."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from accel.comm.by_rank import NO_TERMS, ByRank, Terms
from accel.comm.transport import Transport, TransportWrapper
from accel.errors import AccelError

_FETCH = b"\0fetch"
NO_HELP = (
    "A process cannot help from inside a torch.distributed call, such as torchmetrics' compute() makes: "
    "call acc.barrier() on every process before that."
)

# Runs on all processes at once. It gets the script's call, the asker's argument, and whether this process has asked.
Source = Callable[[str, Any, bool], Any]


class Fetching(TransportWrapper):
    """A process that waits goes no further while another fetches, so nothing changes under that one's hands."""

    def __init__(self, inner: Transport, timeout: float) -> None:
        super().__init__(inner)
        self.timeout = timeout
        self._sources: list[Source] | None = []  # None once it is closed

    def add(self, source: Source) -> int:
        """Returns its number, for `fetch`. All processes must add theirs in the same order."""
        assert self._sources is not None
        self._sources.append(source)
        return len(self._sources) - 1

    def fetch(self, call: str, source: int, argument: object = None) -> Any:
        if self._sources is None:
            raise AccelError(f"{call} needs the other processes' shards, and so cannot work after close().")
        request = _FETCH + pickle.dumps((call, source, argument))
        try:
            messages = self.inner.poll(call, request, self.timeout)
        except AccelError as error:
            error.args = (f"{error} {NO_HELP}",)
            raise
        return self._run(messages, request)

    def poll(
        self, call: str, message: bytes, timeout: float, terms: Terms = NO_TERMS, for_main: bytes | None = None
    ) -> ByRank[bytes]:
        while True:
            messages = self.inner.poll(call, message, timeout, terms, for_main)
            if len(messages.values) == 1 or not any(sent.startswith(_FETCH) for sent in messages.values):
                return messages
            self._run(messages, None)

    def serve_until_all_close(self) -> None:
        """Rank 0 may still want to save the state."""
        if self._sources:
            with suppress(AccelError):
                self.poll("close()", pickle.dumps(("close()", None, None)), self.timeout)

    def forget_sources(self) -> None:
        self._sources = None

    def _run(self, messages: ByRank[bytes], own: bytes | None) -> Any:
        results = {}
        for request in sorted({sent for sent in messages.values if sent.startswith(_FETCH)}):
            call, source, argument = pickle.loads(request.removeprefix(_FETCH))
            assert self._sources is not None
            results[request] = self._sources[source](call, argument, request == own)
        return results.get(own or b"")
