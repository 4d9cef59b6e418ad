"""An all-gather of bytes over gloo, whose own is a ring of n - 1 hops that takes only parts of one size."""

import itertools
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.distributed.distributed_c10d import AllToAllOptions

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
