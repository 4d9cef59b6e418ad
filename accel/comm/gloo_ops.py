"""Bytes of any length over a gloo process group, whose own collectives take only sizes that all know."""

import itertools
import operator
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.distributed.distributed_c10d import AllToAllOptions

from accel.comm import tree

LENGTH = 8  # bytes, in front of a message
SLOT = 4096  # every message starts with at least so many bytes: gloo must never see a size that it did not expect
# Tags, so that none is taken for another, or for a part of one of gloo's own.
MESSAGES, SUMS, DIRECT, _NEVER_SENT = range(4)
_MOST_AT_ONCE = 2**20  # bytes, since that takes a copy for each process
_FOR_EVER = 1e9  # seconds. gloo counts a deadline in nanoseconds, and one much later overflows into the past


class GlooPeers:
    """Point-to-point messages under one tag, all within `timeout` from now."""

    def __init__(self, process_group: Any, tag: int, timeout: float) -> None:
        self.rank, self.count = process_group.rank(), process_group.size()
        self._process_group, self._tag, self._deadline = process_group, tag, time.monotonic() + timeout
        # Each round of a tree uses these again, since making tensors costs as much as sending them.
        self._sent, self._received = bytearray(SLOT), bytearray(SLOT)
        self._slots = [torch.frombuffer(slot, dtype=torch.uint8) for slot in (self._sent, self._received)]

    def swap(self, peer: int, outgoing: bytes | None, *, expects: bool) -> bytes:
        """A slot goes each way, and then whatever did not fit."""
        room = SLOT - LENGTH
        if outgoing is not None:
            head = len(outgoing).to_bytes(LENGTH) + outgoing[:room]
            self._sent[: len(head)] = head
        self.move(peer, None if outgoing is None else self._slots[0], self._slots[1] if expects else None)
        length = int.from_bytes(self._received[:LENGTH]) if expects else 0
        start, rest = bytes(self._received[LENGTH : LENGTH + length]), outgoing and outgoing[room:]
        if not rest and length <= room:
            return start
        tail = _empty(length - room) if length > room else None
        self.move(peer, _tensor_of(rest) if rest else None, tail)
        return start if tail is None else start + tail.numpy().tobytes()

    def move(self, peer: int, outgoing: Tensor | None, incoming: Tensor | None) -> None:
        """Sends one tensor and fills another, at once."""
        works = [] if incoming is None else [self._process_group.recv([incoming], peer, self._tag)]
        works += [] if outgoing is None else [self._process_group.send([outgoing], peer, self._tag)]
        for work in works:
            work.wait(as_timedelta(self._deadline - time.monotonic()))


def all_gather(process_group: Any, own: bytes, sizes: Sequence[int], tag: int, timeout: float) -> list[bytes]:
    """Returns the bytes of a few processes, in rank order. Each must pass the same `sizes`, and its `own` of them."""
    count = len(sizes)
    if max(sizes) * count > _MOST_AT_ONCE:
        return tree.all_reduce(GlooPeers(process_group, tag, timeout), [own], operator.add)[0]
    gathered, options = _empty(sum(sizes)), AllToAllOptions()  # gloo's own all-gather is a ring of n - 1 hops
    options.timeout = as_timedelta(timeout)
    process_group.alltoall_base(gathered, _tensor_of(own * count), sizes, [len(own)] * count, options).wait()
    joined = gathered.numpy().tobytes()
    return [joined[end - size : end] for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)]


def cut(process_group: Any) -> None:
    """Fails a gloo process group's waits, from any thread. Its `abort` does nothing, but a timeout does just that."""
    for peer in (peer for peer in range(process_group.size()) if peer != process_group.rank()):
        with suppress(RuntimeError):
            process_group.recv([_empty(1)], peer, _NEVER_SENT).wait(as_timedelta(0))


def as_timedelta(seconds: float) -> timedelta:
    """A timeout that gloo can count, however short or long."""
    return timedelta(seconds=min(max(seconds, 0.001), _FOR_EVER))


def _tensor_of(raw: bytes) -> Tensor:
    return torch.frombuffer(bytearray(raw), dtype=torch.uint8) if raw else _empty(0)


def _empty(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")
