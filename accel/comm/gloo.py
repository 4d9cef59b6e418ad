"""The transport between any hosts: messages and CPU tensors over gloo, and naming the ranks that failed to answer."""

import atexit
import functools
import json
import operator
import pickle
import re
import threading
import time
import traceback
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from accel.comm import tree
from accel.comm.by_rank import NO_TERMS, ByRank, Terms, joined
from accel.comm.gloo_ops import DIRECT, LENGTH, MESSAGES, SLOT, SUMS, GlooPeers, all_gather, as_timedelta, cut
from accel.comm.heartbeat import Heartbeat
from accel.comm.open_files import make_room_for_connections
from accel.comm.topology import Topology
from accel.comm.transport import Exchange, Transport, in_chunks, shaped_like, share_of_chunk
from accel.errors import AccelError, ProcessLostError, differ, missed_call_advice
from accel.tensors import add_in_order, as_bytes, from_bytes
from accel.torch_private import foreach

FEW = 16  # processes, among which each sends to every other at once. More go by a tree
_SMALL_SUM = 2**17  # bytes, of the terms that one process gets at once
_REMEMBERED_LENGTHS = 8
_SLACK = 64  # bytes, for the counts in a message that grow from one update to the next
_ROLL_CALL_SECONDS = 1.0
_NEWS_SECONDS = 0.5  # from a connection's end to the lifeline's
_IF_SLOW = "Every process must make the same calls; if one is only slow, raise the config key timeout."
_IF_GONE = "The connection closed, so a process has died, raised or finished early: see its output."
_LOST = "a process has died"
_IF_UNKNOWN = f"{_IF_GONE} If it gave up waiting for this one, raise the config key timeout."


def small_sum_bytes(count: int) -> int:
    """The largest term that each of `count` processes should send whole, and not round gloo's ring."""
    return _SMALL_SUM // (count - 1) if count <= FEW else _SMALL_SUM


class _Wait(NamedTuple):
    """A rank's wait that failed."""

    call: str
    timed_out: bool


class GlooTransport(Transport):
    """Carries messages and CPU tensors over gloo process groups of its own."""

    def __init__(self, session: dist.Store, topology: Topology, timeout: float) -> None:
        self._session, self._topology, self._timeout = session, topology, timeout
        self._failure: str | None = None
        self._heartbeat: Heartbeat | None = None
        self._is_among_few = topology.world_size <= FEW
        self._room_for_tensors = small_sum_bytes(topology.world_size) if self._is_among_few else 0
        # The slots that the latest messages would have fitted, or 0 for the least. All processes know those.
        self._slots_needed: deque[int] = deque(maxlen=_REMEMBERED_LENGTHS)
        # A message must never be taken for part of a tensor. Among many processes tags see to that, which saves each
        # a second socket to every other.
        self._messages: Any = self._new_process_group("messages")
        self._tensors: Any = self._new_process_group("tensors") if self._is_among_few else self._messages
        # This also keeps the process groups from becoming garbage: a forked loader worker that collects one hangs.
        atexit.register(self.close)

    def describe(self, device: torch.device) -> str:
        return "gloo"

    def attach(self, tensors: Sequence[Tensor]) -> object:
        if sum(tensor.nbytes for tensor in tensors) > self._room_for_tensors:
            return None
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
        return str(flat.dtype), _raw(flat)

    def sum_attached(self, attached: Sequence[Any], tensors: Sequence[Tensor]) -> bool:
        if differ([(dtype, len(raw)) for dtype, raw in attached]) or not attached[0][1]:
            return False
        terms = [torch.frombuffer(bytearray(raw), dtype=tensors[0].dtype) for _, raw in attached]
        add_in_order(terms, out=terms[0])
        foreach.copy_(tensors, shaped_like(tensors, terms[0]))
        return True

    def close(self) -> None:
        atexit.unregister(self.close)
        self.stop_heartbeat()
        self._messages = self._tensors = None

    def cut(self) -> None:
        """Fails the waits that are under way, and all later ones. Any thread may call it."""
        for process_group in filter(None, (self._messages, self._tensors)):
            cut(process_group)

    def poll(
        self, call: str, message: bytes, timeout: float, terms: Terms = NO_TERMS, for_main: bytes | None = None
    ) -> ByRank[bytes]:
        while True:
            with self.watch(call, timeout):
                answers: ByRank[Any] = self._poll_once(message, timeout, terms, for_main)
            if None not in answers.values:  # which is a heartbeat
                return answers

    def start_heartbeat(self, call: str) -> None:
        def beat() -> None:
            with self.watch(call):
                self._poll_once(None, self._timeout, NO_TERMS, None)

        self.stop_heartbeat()
        self._heartbeat = Heartbeat(beat, self._timeout)

    def stop_heartbeat(self) -> None:
        if self._heartbeat is not None:
            self._heartbeat.stop()

    def scatter(self, call: str, parts: Sequence[bytes], source: int) -> bytes:
        with self.watch(call):
            return tree.scatter(GlooPeers(self._messages, DIRECT, self._timeout), parts, source)

    def send(self, call: str, flat: Tensor, rank: int) -> None:
        with self.watch(call):
            GlooPeers(self._messages, DIRECT, self._timeout).move(rank, flat, None)

    def receive(self, call: str, flat: Tensor, rank: int) -> None:
        with self.watch(call):
            GlooPeers(self._messages, DIRECT, self._timeout).move(rank, None, flat)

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
        self.stop_heartbeat()  # whose messages must not cross this call's
        if self._failure is _LOST or (self.lifeline is not None and self.lifeline.is_cut):
            raise self._lost(call)
        if self._failure is not None:
            raise AccelError(f"{call} cannot run, as the processes lost contact earlier: {self._failure}")
        started = time.monotonic()
        try:
            yield
        except RuntimeError as error:
            is_from_transport = isinstance(error, dist.DistError) or re.search("(?i)gloo|pair closure", str(error))
            if self._has_news(_NEWS_SECONDS if is_from_transport else 0):
                raise self._lost(call) from None
            if not is_from_transport:
                raise
            waited = time.monotonic() - started
            own = _Wait(call, waited >= 0.95 * (self._timeout if timeout is None else timeout))
            if not (
                own.timed_out or re.search("closed|closure|reset|broken pipe|remote process exited", str(error), re.I)
            ):
                self._failure = str(error)
                raise AccelError(f"{call} failed in the transport: {error}") from error
            # Ranks that wait for this one must fail too, to answer the roll call. The frames hold the connections.
            self._messages = self._tensors = None
            traceback.clear_frames(error.__traceback__)
            finding, advice = self._diagnose(own, self._roll_call(own))
            if self._has_news(0):
                raise self._lost(call) from None
            self._failure = f"{call} on rank {self._topology.rank} gave up after {waited:.1f} s: {finding}. {advice}"
            self._failure += missed_call_advice(call)
            raise AccelError(self._failure) from None

    def _has_news(self, seconds: float) -> bool:
        return self.lifeline is not None and (self.lifeline.confirms_loss(seconds) or bool(self.lifeline.verdict))

    def _lost(self, call: str) -> AccelError:
        if self.lifeline is not None and self.lifeline.verdict:
            return AccelError(f"{call} cannot run. {self.lifeline.verdict}")
        self._failure = _LOST
        return ProcessLostError(
            f"{call} cannot run, as another process has died. Call acc.save() as soon as acc.should_stop is true, and "
            "then end the script. The job goes on from its newest checkpoint."
        )

    def _poll_once(
        self, message: bytes | None, timeout: float, terms: Terms, for_main: bytes | None
    ) -> ByRank[bytes | None]:
        if not self._is_among_few:
            return poll_by_tree(GlooPeers(self._messages, MESSAGES, timeout), message, terms, for_main)
        sent = self._all_gather(pickle.dumps((message, tuple(terms), for_main)), timeout)
        messages, fields, to_main = zip(*map(pickle.loads, sent), strict=True)
        answers = ByRank.of_each(messages, [*map(Terms._make, fields)])
        if for_main is not None and not self._topology.rank:
            answers.for_main = [part for part in to_main if part is not None]
        return answers

    def _all_gather(self, message: bytes, timeout: float) -> list[bytes]:
        """Every process's message, among a few."""
        gather = functools.partial(all_gather, self._messages, tag=MESSAGES, timeout=timeout)
        slot, largest = self._expected_slot(), SLOT + self._room_for_tensors
        room = slot - LENGTH
        body = b"\1" + zlib.compress(message, 1) if largest - LENGTH <= len(message) < 2**16 else b"\0" + message
        head = (len(body).to_bytes(LENGTH) + body[:room]).ljust(slot, b"\0")
        heads = gather(head, [slot] * self._topology.world_size)
        lengths = [int.from_bytes(head[:LENGTH]) for head in heads]
        bodies = [head[LENGTH : LENGTH + length] for head, length in zip(heads, lengths, strict=True)]
        self._slots_needed.append(needed if SLOT < (needed := LENGTH + max(lengths)) <= largest else 0)
        if max(lengths) > room:
            tails = gather(body[room:], [max(0, length - room) for length in lengths])
            bodies = [start + tail for start, tail in zip(bodies, tails, strict=True)]
        return [zlib.decompress(body[1:]) if body[0] else body[1:] for body in bodies]

    def _expected_slot(self) -> int:
        """Long messages come at a steady pace, as one in each update does. A wrong guess costs a second round."""
        ages = [age for age, slot in enumerate(reversed(self._slots_needed), 1) if slot]
        is_due = bool(ages) and (len(ages) == 1 or ages[0] >= min(map(operator.sub, ages[1:], ages)))
        return max(self._slots_needed) + _SLACK if is_due else SLOT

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

    def _sum_flat(self, flat: Tensor) -> None:
        """gloo's ring takes 2(n - 1) hops, so small terms travel whole instead, and each process adds them up."""
        count = self._topology.world_size
        if flat.nbytes > small_sum_bytes(count):
            self._tensors.allreduce([flat]).wait()
        elif self._is_among_few:
            terms = all_gather(self._tensors, _raw(flat), [flat.nbytes] * count, SUMS, self._timeout)
            add_in_order([from_bytes(term, dtype=flat.dtype, shape=flat.shape) for term in terms], out=flat)
        else:
            sum_by_tree(GlooPeers(self._tensors, SUMS, self._timeout), flat)

    def _new_process_group(self, name: str) -> dist.ProcessGroupGloo:
        store, topology = dist.PrefixStore(name, self._session), self._topology
        make_room_for_connections(topology.world_size)
        with self.watch("get_accelerator()"):
            return dist.ProcessGroupGloo(store, topology.rank, topology.world_size, as_timedelta(self._timeout))


def poll_by_tree(
    peers: tree.Peers, message: bytes | None, terms: Terms, for_main: bytes | None
) -> ByRank[bytes | None]:
    """One round of a poll among many processes."""

    def answers_in(fields: Any) -> ByRank[bytes | None]:
        return ByRank(fields[0], fields[1], [*map(Terms._make, fields[2])])

    def fields_of(answers: ByRank[bytes | None]) -> object:  # which pickle faster than its classes
        return answers.values, answers.runs, [*map(tuple, answers.terms)]

    def merge(lower: object, upper: object) -> object:
        return fields_of(joined([answers_in(lower), answers_in(upper)]))

    fields, gathered = tree.all_reduce(peers, fields_of(ByRank.of_one(message, terms)), merge, for_main)
    answers = answers_in(fields)
    answers.for_main = gathered
    return answers


def sum_by_tree(peers: tree.Peers, flat: Tensor) -> None:
    """Sums a small tensor in place, among many processes."""
    as_term = functools.partial(from_bytes, dtype=flat.dtype, shape=flat.shape)
    flat.copy_(as_term(tree.all_reduce(peers, _raw(flat), lambda a, b: _raw(as_term(a) + as_term(b)))[0]))


def _raw(flat: Tensor) -> bytes:
    return as_bytes(flat).numpy().tobytes()


def _listed(ranks: list[int]) -> str:
    return ", ".join(map(str, ranks[:32]))
