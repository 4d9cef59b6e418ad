"""Seeds that depend on where the run is, and never on how it is split."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy
import torch

from accel.comm.communicator import Communicator


def derive(*parts: object) -> int:
    """A seed that depends on `parts` alone, with room to add a batch number."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def seed_host(seed: int) -> None:
    """Seeds Python, NumPy and torch's CPU generator."""
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def host_state() -> tuple[Any, Any, torch.Tensor]:
    return random.getstate(), numpy.random.get_state(), torch.get_rng_state()


def set_host_state(state: tuple[Any, Any, torch.Tensor]) -> None:
    random.setstate(state[0])
    numpy.random.set_state(state[1])
    torch.set_rng_state(state[2])


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Draws made inside depend on `seed` alone, and leave the generators as they were."""
    state = host_state()
    seed_host(seed)
    try:
        yield
    finally:
        set_host_state(state)


class Randomness:
    """The run's seed. Generators are equal on all processes until `set_up`, and then torch's part ways."""

    def __init__(self, comm: Communicator, seed: int | None) -> None:
        self._comm = comm
        self._seed = seed
        self._is_seeded_per_rank = False
        if seed is not None:
            seed_host(seed)
            torch.manual_seed(seed)
            comm.runtime.seed_device(seed)
        elif comm.world_size > 1:
            set_host_state(comm.broadcast(host_state(), 0, "get_accelerator()"))

    def seed(self, call: str) -> int:
        """Settled as late as can be, so that a script may call `torch.manual_seed` after `get_accelerator`."""
        if self._seed is None:
            self._seed = self._comm.all_gather_object(call, torch.initial_seed())[0]
        return self._seed

    def seed_per_rank(self) -> None:
        seed = self.seed("set_up()")
        if self._is_seeded_per_rank or self._comm.world_size == 1:
            return
        self._is_seeded_per_rank = True
        set_host_state(self._comm.broadcast(host_state(), 0, "set_up()"))
        if self._comm.rank:  # rank 0 goes on as a lone process would
            self.seed_torch(derive(seed, "rank", self._comm.rank))

    def state(self) -> dict[str, Any]:
        runtime = self._comm.runtime
        return {"host": host_state(), "device_type": runtime.device.type, "device": runtime.rng_state()}

    def set_state(self, state: dict[str, Any]) -> None:
        set_host_state(state["host"])
        self._comm.runtime.set_rng_state(state["device"])

    def restore(self, seed: int, state: dict[str, Any], same_layout: bool) -> None:
        """On another layout, `state` is rank 0's, and the other processes take new seeds from it."""
        self._seed, self._is_seeded_per_rank, runtime = seed, True, self._comm.runtime
        set_host_state(state["host"])
        fresh = derive(state["host"][2].numpy().tobytes(), self._comm.rank)
        if self._comm.rank and not same_layout:
            self.seed_torch(fresh)
        elif state["device_type"] == runtime.device.type:
            runtime.set_rng_state(state["device"])
        else:
            runtime.seed_device(fresh)

    def seed_torch(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)  # torch.manual_seed is far slower, for visiting every device type
        self._comm.runtime.seed_device(seed)
