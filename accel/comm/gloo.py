"""The transport over gloo."""

import atexit
import itertools
import json
import operator
import re
import threading
import time
import traceback
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import AllToAllOptions

from accel.comm.open_files import make_room_for_connections
from accel.comm.topology import Topology
from accel.comm.transport import Exchange, Transport, in_chunks, shaped_like, share_of_chunk
from accel.errors import AccelError, differ, missed_call_advice
from accel.tensors import add_in_order, as_bytes
from accel.torch_private import foreach

# An all-gather of bytes over gloo, whose own is a ring of n - 1 hops that takes only parts of one size.

FEW = 16  # processes, among which each sends to every other at once
_MOST_AT_ONCE = 2**20  # bytes, since that takes a copy for each process
_SMALL_SUM = 2**17  # bytes, of all other processes' terms together
_FOR_EVER = 1e9  # seconds. gloo counts a deadline in nanoseconds, and one much later overflows into the past


def all_gather(process_group: Any, own: bytes, sizes: Sequence[int], tag: int, timeout: float) -> Tensor:
    """Returns all processes' bytes end to end, in rank order. Each must pass the same `sizes`, and its `own` of them.

    Among more than `FEW` processes, this is never taken for a call with another `tag`, or for one of gloo's.
    """
    count = len(sizes)
    if count > FEW or max(sizes) * count > _MOST_AT_ONCE:
        return _in_rounds(process_group, own, sizes, tag, time.monotonic() + timeout)
    gathered, options = _empty(sum(sizes)), AllToAllOptions()
    options.timeout = as_timedelta(timeout)
    copies = torch.frombuffer(bytearray(own * count), dtype=torch.uint8) if own else _empty(0)
    process_group.alltoall_base(gathered, copies, sizes, [len(own)] * count, options).wait()
    return gathered


def small_sum_bytes(count: int) -> int:
    """The largest term that each of `count` processes should send to all the others, and not round gloo's ring."""
    return _SMALL_SUM // (count - 1)


def as_timedelta(seconds: float) -> timedelta:
    """A timeout that gloo can count, however short or long."""
    return timedelta(seconds=min(max(seconds, 0.001), _FOR_EVER))


def _in_rounds(process_group: Any, own: bytes, sizes: Sequence[int], tag: int, deadline: float) -> Tensor:
    """Bruck's algorithm: in each of log2(n) rounds, a process passes on all that it has so far."""
    rank, count = process_group.rank(), len(sizes)
    starts = [0, *itertools.accumulate([*sizes[rank:], *sizes[:rank]])]  # its own part comes first, until the end
    held = _empty(starts[-1])
    held.numpy().data[: len(own)] = own
    for distance in (2**power for power in range((count - 1).bit_length())):
        parts = min(distance, count - distance)
        outgoing, incoming = held[: starts[parts]], held[starts[distance] : starts[distance + parts]]
        works = [process_group.recv([incoming], (rank + distance) % count, tag)] if len(incoming) else []
        works += [process_group.send([outgoing], (rank - distance) % count, tag)] if len(outgoing) else []
        for work in works:
            work.wait(as_timedelta(deadline - time.monotonic()))
    return held.roll(sum(sizes[:rank]))


def _empty(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")


# The transport between any hosts: messages and CPU tensors over gloo, and naming the ranks that failed to answer.

# Every all-gather starts with at least this many bytes from each process: gloo must never see a size it did not expect.
_SLOT_AMONG_FEW, _SLOT_AMONG_MANY = 4096, 512
_LENGTH = 8
_REMEMBERED_LENGTHS = 8
_SLACK = 64  # bytes, for the counts in a message that grow from one update to the next
_MESSAGES, _SUMS = range(2)  # tags
_ROLL_CALL_SECONDS = 1.0
_IF_SLOW = "Every process must make the same calls; if one is only slow, raise the config key timeout."
_IF_GONE = "The connection closed, so a process has died, raised or finished early: see its output."
_IF_UNKNOWN = f"{_IF_GONE} If it gave up waiting for this one, raise the config key timeout."


class _Wait(NamedTuple):
    """A rank's wait that failed."""

    call: str
    timed_out: bool


class GlooTransport(Transport):
    """Carries messages and CPU tensors over gloo process groups of its own."""

    def __init__(self, session: dist.Store, topology: Topology, timeout: float) -> None:
        self._session, self._topology, self._timeout = session, topology, timeout
        self._failure: str | None = None
        self._least_slot = _SLOT_AMONG_FEW if topology.world_size <= FEW else _SLOT_AMONG_MANY
        self._room_for_tensors = small_sum_bytes(topology.world_size) if topology.world_size <= FEW else 0
        # The slots that the latest messages would have fitted, or 0 for the least. All processes know those.
        self._slots_needed: deque[int] = deque(maxlen=_REMEMBERED_LENGTHS)
        # A message must never be taken for part of a tensor. Among many processes tags see to that, which saves each
        # a second socket to every other.
        self._messages: Any = self._new_process_group("messages")
        self._tensors: Any = self._new_process_group("tensors") if topology.world_size <= FEW else self._messages
        # This also keeps the process groups from becoming garbage: a forked loader worker that collects one hangs.
        atexit.register(self.close)

    def describe(self, device: torch.device) -> str:
        return "gloo"

    def attach(self, tensors: Sequence[Tensor]) -> object:
        if sum(tensor.nbytes for tensor in tensors) > self._room_for_tensors:
            return None
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
        return str(flat.dtype), as_bytes(flat).numpy().tobytes()

    def sum_attached(self, attached: Sequence[Any], tensors: Sequence[Tensor]) -> bool:
        if differ([(dtype, len(raw)) for dtype, raw in attached]) or not attached[0][1]:
            return False
        terms = [torch.frombuffer(bytearray(raw), dtype=tensors[0].dtype) for _, raw in attached]
        add_in_order(terms, out=terms[0])
        foreach.copy_(tensors, shaped_like(tensors, terms[0]))
        return True

    def close(self) -> None:
        atexit.unregister(self.close)
        self._messages = self._tensors = None

    def all_gather_bytes(self, call: str, message: bytes, timeout: float) -> list[bytes]:
        slot, largest = self._expected_slot(), self._least_slot + self._room_for_tensors
        room = slot - _LENGTH
        body = b"\1" + zlib.compress(message, 1) if largest - _LENGTH <= len(message) < 2**16 else b"\0" + message
        with self.watch(call, timeout):
            head = (len(body).to_bytes(_LENGTH) + body[:room]).ljust(slot, b"\0")
            heads = self._all_gather(head, [slot] * self._topology.world_size, timeout)
            lengths = [int.from_bytes(head[:_LENGTH]) for head in heads]
            bodies = [head[_LENGTH : _LENGTH + length] for head, length in zip(heads, lengths, strict=True)]
            self._slots_needed.append(needed if self._least_slot < (needed := _LENGTH + max(lengths)) <= largest else 0)
            if max(lengths) > room:
                tails = self._all_gather(body[room:], [max(0, length - room) for length in lengths], timeout)
                bodies = [start + tail for start, tail in zip(bodies, tails, strict=True)]
        return [zlib.decompress(body[1:]) if body[0] else body[1:] for body in bodies]

    def leave_last_message(self, message: bytes) -> None:
        if self._failure is not None:  # the store hangs if its host has vanished
            return
        with suppress(RuntimeError):  # the store has gone with rank 0
            self._session.set(key := f"last/{self._topology.rank}", message)  # type: ignore[arg-type]
            self._session.check([key])  # so that it has arrived before this process ends

    def collect_last_messages(self, timeout: float) -> list[bytes] | None:
        if self._failure is not None:
            return None
        keys, deadline = [f"last/{rank}" for rank in range(1, self._topology.world_size)], time.monotonic() + timeout
        with suppress(RuntimeError):
            while not (has_all := self._session.check(keys)) and time.monotonic() < deadline:
                time.sleep(0.005)
            return [self._session.get(key) for key in keys] if has_all else None
        return None

    def all_reduce(self, call: str, tensors: Sequence[Tensor]) -> None:
        with self.watch(call):
            in_chunks(tensors, self._sum_flat)

    def broadcast(self, call: str, tensors: Sequence[Tensor], source: int) -> None:
        with self.watch(call):
            in_chunks(tensors, lambda flat: self._tensors.broadcast(as_bytes(flat), source).wait())

    def all_to_all(self, call: str, exchange: Exchange) -> AbstractContextManager[Sequence[Tensor]]:
        with self.watch(call):
            return nullcontext(exchange.run(lambda *arguments: self._tensors.alltoall_base(*arguments).wait()))

    def bytes_per_pair(self, device: torch.device) -> int:
        return share_of_chunk(self._topology.world_size)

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
            # Ranks that wait for this one must fail too, to answer the roll call. The frames hold the connections.
            self._messages = self._tensors = None
            traceback.clear_frames(error.__traceback__)
            finding, advice = self._diagnose(own, self._roll_call(own))
            self._failure = f"{call} on rank {self._topology.rank} gave up after {waited:.1f} s: {finding}. {advice}"
            self._failure += missed_call_advice(call)
            raise AccelError(self._failure) from None

    def _expected_slot(self) -> int:
        """Long messages come at a steady pace, as one in each update does. A wrong guess costs a second round."""
        ages = [age for age, slot in enumerate(reversed(self._slots_needed), 1) if slot]
        is_due = bool(ages) and (len(ages) == 1 or ages[0] >= min(map(operator.sub, ages[1:], ages)))
        return max(self._slots_needed) + _SLACK if is_due else self._least_slot

    def _roll_call(self, own: _Wait) -> dict[int, _Wait] | None:
        """The ranks that were waiting, each of which writes to the store as its wait fails. None if that is gone."""
        waits: dict[int, _Wait] = {}
        answered = threading.Event()

        def ask() -> None:
            with suppress(RuntimeError):
                line = json.dumps([self._topology.rank, *own]) + "\n"
                # Under one key, since a key for each rank would take the store n * n requests.
                self._session.append("waiting", line)  # type: ignore[attr-defined]
                time.sleep(_ROLL_CALL_SECONDS)
                for rank, *wait in sorted(map(json.loads, self._session.get("waiting").splitlines())):
                    waits[rank] = _Wait(*wait)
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

    def _all_gather(self, own: bytes, sizes: list[int], timeout: float) -> list[bytes]:
        joined = all_gather(self._messages, own, sizes, _MESSAGES, timeout).numpy().tobytes()
        return [joined[end - size : end] for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)]

    def _sum_flat(self, flat: Tensor) -> None:
        """gloo's ring takes 2(n - 1) hops, so small terms go to every process instead, and each adds them up."""
        count = self._topology.world_size
        if flat.nbytes > small_sum_bytes(count):
            self._tensors.allreduce([flat]).wait()
            return
        terms = all_gather(self._tensors, as_bytes(flat).numpy().tobytes(), [flat.nbytes] * count, _SUMS, self._timeout)
        add_in_order(terms.view(flat.dtype).view(count, -1).unbind(), out=flat)

    def _new_process_group(self, name: str) -> dist.ProcessGroupGloo:
        store, topology = dist.PrefixStore(name, self._session), self._topology
        make_room_for_connections(topology.world_size)
        with self.watch("get_accelerator()"):
            return dist.ProcessGroupGloo(store, topology.rank, topology.world_size, as_timedelta(self._timeout))


def _listed(ranks: list[int]) -> str:
    return ", ".join(map(str, ranks[:32]))
