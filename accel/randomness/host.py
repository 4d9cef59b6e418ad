"""Python's, NumPy's and torch's CPU generators, and how to tell the script's seeds from accel's.

torch's draws depend on only the low 32 bits of a seed. So accel marks the top byte of the seeds that it sets or has
seen, and one without that mark is the script's. The mark travels with any state that the script saves and puts back.
"""

import hashlib
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy
import torch
from torch import Tensor

_MARK = 0xAC
_MARK_SHIFT = 56
_MARKED_BYTE = 7 if sys.byteorder == "little" else 0  # torch's state begins with the seed


def derive(*parts: object) -> int:
    """A seed that depends on `parts` alone, with room to add a batch number."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def seed_python_and_numpy(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed % 2**32)


def seed_host(seed: int) -> None:
    """Seeds Python, NumPy and torch's CPU generator, as a script would."""
    seed_python_and_numpy(seed)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed is far slower, for visiting every device type


def host_state() -> tuple[Any, Any, Tensor]:
    """The states of Python's, NumPy's and torch's CPU generators."""
    return random.getstate(), numpy.random.get_state(), torch.get_rng_state()


def set_host_state(state: tuple[Any, Any, Tensor]) -> None:
    random.setstate(state[0])
    numpy.random.set_state(state[1])
    torch.set_rng_state(state[2])


@contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Draws made inside depend on `seed` alone, and leave the generators as they were. With None, seed them inside."""
    state = host_state()
    if seed is not None:
        seed_host(seed)
    try:
        yield
    finally:
        set_host_state(state)


def seed_and_mark(seed: int) -> None:
    """Seeds torch's CPU generator with a seed from `derive`."""
    torch.default_generator.manual_seed(seed % 2**_MARK_SHIFT | _MARK << _MARK_SHIFT)


def mark() -> None:
    """Marks the seed that torch has as seen. Its draws go on as they would have."""
    state = torch.get_rng_state()
    state[_MARKED_BYTE] = _MARK
    torch.set_rng_state(state)


def unseen_seed() -> int | None:
    """The seed that the script has given torch, if it has done so since the last mark."""
    seed = torch.default_generator.initial_seed()
    return None if seed >> _MARK_SHIFT == _MARK else seed


def torch_seed() -> int:
    """`torch.initial_seed()`, without the mark."""
    return torch.initial_seed() % 2**_MARK_SHIFT if unseen_seed() is None else torch.initial_seed()


def unmarked_torch_state() -> Tensor:
    """The state of torch's CPU generator, without the mark."""
    state = torch.get_rng_state()
    if unseen_seed() is None:
        state[_MARKED_BYTE] = 0
    return state
