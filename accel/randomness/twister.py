"""Reads the seed out of a Mersenne Twister's state, since neither Python nor NumPy says whether it has been seeded."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy

_SIZE, _SHIFT = 624, 397
_STRIDE = 208  # words that can be undone at once: fewer than 624 - 397, and a third of a block
_BLOCKS = 500  # how far back it looks: some 300,000 words, which takes about 30 ms
_WORD = 2**32


def seed_of(words: Sequence[int]) -> tuple[int, ...] | None:
    """What stands for the number that seeded these 624 words, or None if they come from the system's entropy."""
    block = numpy.array(words, dtype=numpy.uint32)
    for _ in range(_BLOCKS):
        if found := _seed_in(block[:9].tolist()):
            return found
        block = _block_before(block)
    return None


def _seed_in(start: list[int]) -> tuple[int, ...] | None:
    """The same, for the first words of a block that may come straight from seeding. Word 0 says nothing."""
    if all(start[place] == _next_word(start[place - 1], place) for place in (2, 3)):  # NumPy's init_genrand
        return (start[1],)
    # Python's init_by_array adds the seed's words in turn to a fixed block, and then stirs that.
    mixed = {place: (start[place] + place ^ _fold(start[place - 1]) * 1566083941) % _WORD for place in range(3, 9)}
    added = [(mixed[place] - (_FIXED[place] ^ _fold(mixed[place - 1]) * 1664525)) % _WORD for place in range(4, 9)]
    return tuple(added[:2]) if added[:3] == added[2:] else None


def _block_before(block: Any) -> Any:
    """Undoes x[k + 624] = x[k + 397] ^ twist(the top bit of x[k], the other bits of x[k + 1])."""
    words = numpy.concatenate([numpy.zeros_like(block), block])
    for stop in range(_SIZE, 0, -_STRIDE):
        first = stop - _STRIDE
        twisted = words[first - 1 + _SIZE : stop + _SIZE] ^ words[first - 1 + _SHIFT : stop + _SHIFT]
        odd = twisted >> 31
        joined = (twisted ^ odd * numpy.uint32(0x9908B0DF)) << 1 | odd
        words[first:stop] = joined[1:] & numpy.uint32(0x80000000) | joined[:-1] & numpy.uint32(0x7FFFFFFF)
    return words[:_SIZE]


def _fold(word: int) -> int:
    return word ^ word >> 30


def _next_word(word: int, place: int) -> int:
    return (1812433253 * _fold(word) + place) % _WORD


_FIXED = list(itertools.accumulate(range(1, 9), _next_word, initial=19650218))
