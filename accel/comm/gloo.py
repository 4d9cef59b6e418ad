"""The transport between any hosts: messages and CPU tensors over gloo, and naming the ranks that failed to answer."""

import atexit
import json
import re
import threading
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import AllgatherOptions

from accel.comm.topology import Topology
from accel.comm.transport import Transport, in_chunks
from accel.errors import AccelError, skip_advice
from accel.tensors import as_bytes

_SLOT = 512  # every all-gather starts with this many bytes, so that gloo never sees sizes that differ
_LENGTH = 8
_ROLL_CALL_SECONDS = 1.0
_FOR_EVER = 1e9  # seconds. gloo counts a deadline in nanoseconds, and one much later overflows into the past
_IF_SLOW = "Every process must make the same calls; if one is only slow, raise the config key timeout."
_IF_GONE = "The connection closed, so a process has died, raised or finished early: see its output."
_IF_UNKNOWN = f"{_IF_GONE} If it gave up waiting for this one, raise the config key timeout."


class _Wait(NamedTuple):
    """A rank's wait that failed."""

    call: str
    timed_out: bool


class GlooTransport(Transport):
    """Carries messages and CPU tensors over two gloo process groups of its own."""

    def __init__(self, session: dist.Store, topology: Topology, timeout: float) -> None:
        self._session, self._topology, self._timeout = session, topology, timeout
        self._failure: str | None = None
        # Apart, so that a message can never be taken for part of a tensor.
        self._messages: Any = self._new_process_group("messages")
        self._tensors: Any = self._new_process_group("tensors")
        # This also keeps the process groups from becoming garbage: a forked loader worker that collects one hangs.
        atexit.register(self.close)

    def describe(self, device: torch.device) -> str:
        return "gloo"

    def close(self) -> None:
        atexit.unregister(self.close)
        self._messages = self._tensors = None

    def all_gather_bytes(self, call: str, message: bytes, timeout: float) -> list[bytes]:
        room = _SLOT - _LENGTH - 1
        packed = zlib.compress(message, 1) if room < len(message) < 2**16 else None
        body = b"\0" + message if packed is None else b"\1" + packed
        with self.watch(call, timeout):
            received = self._all_gather(len(body).to_bytes(_LENGTH) + body[: room + 1], _SLOT, timeout)
            lengths = [int.from_bytes(slot[:_LENGTH]) for slot in received]
            if max(lengths) > room + 1:
                bodies = self._all_gather(body, max(lengths), timeout)
            else:
                bodies = [slot[_LENGTH:] for slot in received]
        return [
            zlib.decompress(body[1:length]) if body[0] else body[1:length]
            for body, length in zip(bodies, lengths, strict=True)
        ]

    def all_reduce(self, call: str, tensors: Sequence[Tensor]) -> None:
        with self.watch(call):
            in_chunks(tensors, lambda flat: self._tensors.allreduce([flat]).wait())

    def broadcast(self, call: str, tensors: Sequence[Tensor], source: int) -> None:
        with self.watch(call):
            in_chunks(tensors, lambda flat: self._tensors.broadcast(as_bytes(flat), source).wait())

    @contextmanager
    def watch(self, call: str, timeout: float | None = None) -> Iterator[None]:
        """Turns a failed collective into an error that names the call, and the ranks that were not in it."""
        if self._failure is not None:
            raise AccelError(f"{call} cannot run, as the processes lost contact earlier: {self._failure}")
        started = time.monotonic()
        try:
            yield
        except RuntimeError as error:
            if not (isinstance(error, dist.DistError) or "gloo" in str(error).lower()):
                raise
            waited = time.monotonic() - started
            own = _Wait(call, waited >= 0.95 * (self._timeout if timeout is None else timeout))
            if not (own.timed_out or re.search("closed|reset|broken pipe|remote process exited", str(error), re.I)):
                self._failure = str(error)
                raise AccelError(f"{call} failed in the transport: {error}") from error
            finding, advice = self._diagnose(own, self._roll_call(own))
            self._failure = f"{call} on rank {self._topology.rank} gave up after {waited:.1f} s: {finding}. {advice}"
            self._failure += skip_advice(call)
            raise AccelError(self._failure) from None

    def _roll_call(self, own: _Wait) -> dict[int, _Wait] | None:
        """The ranks that were waiting, each of which writes to the store as its wait fails. None if that is gone."""
        waits: dict[int, _Wait] = {}
        answered = threading.Event()

        def ask() -> None:
            with suppress(RuntimeError):
                self._session.set(f"waiting/{self._topology.rank}", json.dumps(own))
                time.sleep(_ROLL_CALL_SECONDS)
                for rank in range(self._topology.world_size):
                    if self._session.check([f"waiting/{rank}"]):
                        waits[rank] = _Wait(*json.loads(self._session.get(f"waiting/{rank}")))
                answered.set()

        asker = threading.Thread(target=ask, daemon=True)  # the store hangs if its host has vanished
        asker.start()
        asker.join(5 * _ROLL_CALL_SECONDS)
        return waits if answered.is_set() else None

    def _diagnose(self, own: _Wait, waits: dict[int, _Wait] | None) -> tuple[str, str]:
        """What went wrong, and the advice. A rank that times out closes its connections, which is not a death."""
        if waits is None:
            finding = "the job's store, which rank 0 or its launcher serves, does not answer"
            return finding, _IF_SLOW if own.timed_out else _IF_UNKNOWN
        missing = [rank for rank in range(self._topology.world_size) if rank not in waits]
        timed_out = [rank for rank, wait in waits.items() if wait.timed_out]
        late = [rank for rank in waits if rank not in timed_out]
        findings = [f"rank {rank} was in {wait.call}" for rank, wait in waits.items() if wait.call != own.call][:8]
        if missing:
            findings.insert(0, f"rank {_listed(missing)} did not make this call")
        elif timed_out and late:
            findings.insert(0, f"rank {_listed(late)} came late, and rank {_listed(timed_out)} had timed out waiting")
        finding = "; ".join(findings) or "every rank made this call, but they could not reach each other"
        return finding, _IF_SLOW if timed_out else _IF_GONE

    def _all_gather(self, data: bytes, size: int, timeout: float) -> list[bytes]:
        mine = torch.frombuffer(bytearray(data.ljust(size, b"\0")), dtype=torch.uint8)
        rows = torch.empty(self._topology.world_size, size, dtype=torch.uint8, device="cpu")
        options = AllgatherOptions()
        options.timeout = _as_timedelta(timeout)
        self._messages.allgather([list(rows)], [mine], options).wait()
        return [row.tobytes() for row in rows.numpy()]

    def _new_process_group(self, name: str) -> dist.ProcessGroupGloo:
        store, topology = dist.PrefixStore(name, self._session), self._topology
        with self.watch("get_accelerator()"):
            return dist.ProcessGroupGloo(store, topology.rank, topology.world_size, _as_timedelta(self._timeout))


def _as_timedelta(seconds: float) -> timedelta:
    return timedelta(seconds=min(max(seconds, 0.001), _FOR_EVER))


def _listed(ranks: list[int]) -> str:
    return ", ".join(map(str, ranks[:32]))
