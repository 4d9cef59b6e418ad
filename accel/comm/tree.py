"""Collectives in which a process meets about log2(n) others: an all-reduce by recursive doubling, and a scatter."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


class Peers(Protocol):
    """One process's links to the others."""

    rank: int
    count: int

    def swap(self, peer: int, outgoing: bytes | None, *, expects: bool) -> bytes:
        """Sends `outgoing`, if there is any, and returns the peer's message, if this process `expects` one.

        The peer must make the matching call: to answer what it gets, it needs two.
        """


def all_reduce(peers: Peers, value: T, merge: Callable[[T, T], T], for_main: Any = None) -> tuple[T, list[Any]]:
    """Returns the merge of all processes' values, and on rank 0 their `for_main`s, in rank order.

    `merge` always gets two neighbouring stretches of ranks, the lower first, so all processes get the same bits.
    """
    rank, width = peers.rank, 1 << peers.count.bit_length() - 1
    pairs = peers.count - width  # so many processes leave their value with a neighbour, and a power of two remains
    gathered = [] if for_main is None else [for_main]
    has_neighbour = rank < 2 * pairs
    if has_neighbour and rank % 2:
        peers.swap(rank - 1, pickle.dumps((value, gathered)), expects=False)
        result: T = pickle.loads(peers.swap(rank - 1, None, expects=True))
        return result, []
    if has_neighbour:
        theirs, more = pickle.loads(peers.swap(rank + 1, None, expects=True))
        value, gathered = merge(value, theirs), gathered + more
    place = rank // 2 if has_neighbour else rank - pairs
    for distance in (1 << power for power in range(width.bit_length() - 1)):
        other, is_upper = place ^ distance, place & distance
        outgoing = pickle.dumps((value, gathered if is_upper else []))
        theirs, more = pickle.loads(peers.swap(2 * other if other < pairs else other + pairs, outgoing, expects=True))
        value, gathered = (merge(theirs, value), []) if is_upper else (merge(value, theirs), gathered + more)
    if has_neighbour:
        peers.swap(rank + 1, pickle.dumps(value), expects=False)
    return value, gathered


def scatter(peers: Peers, parts: Sequence[bytes], source: int) -> bytes:
    """Returns this process's one of the `parts` that `source` has, by rank. Each passes on those of its subtree."""
    count, place = peers.count, (peers.rank - source) % peers.count
    held = [*parts[source:], *parts[:source]]
    if place:
        held = pickle.loads(peers.swap(((place & place - 1) + source) % count, None, expects=True))
    while len(held) > 1:
        half = 1 << (len(held) - 1).bit_length() - 1
        peers.swap((place + half + source) % count, pickle.dumps(held[half:]), expects=False)
        held = held[:half]
    return held[0]
