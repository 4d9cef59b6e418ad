"""Seeds that depend on where the run is, and never on how it is split."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy
import torch

from accel.comm.communicator import Communicator
from accel.devices.base import Device


def derive(*parts: object) -> int:
    """A seed that depends on `parts` alone, with room to add a batch number."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def seed_host(seed: int) -> None:
    """Seeds Python, NumPy and torch's CPU generator."""
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def host_state() -> tuple[Any, Any, torch.Tensor]:
    """The states of Python's, NumPy's and torch's CPU generators."""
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
    """The run's seed and generators. Those are equal on all processes until `set_up`, and then torch's differ."""

    def __init__(self, device: Device, comm: Communicator, seed: int | None, *, is_bitwise: bool) -> None:
        self._device, self._comm, self.is_bitwise = device, comm, is_bitwise
        self._seed = seed
        self._is_seeded_per_rank = False
        if seed is not None:
            seed_host(seed)
            torch.manual_seed(seed)
            device.seed(seed)
        elif comm.world_size > 1:
            set_host_state(comm.broadcast("get_accelerator()", host_state()))

    def agree_on_seed(self, call: str) -> int:
        """Returns the run's seed. If the config has none, the first call takes rank 0's `torch.initial_seed()`.

        That comes as late as it can, so that a script may call `torch.manual_seed` after `get_accelerator`.
        """
        if self._seed is None:
            self._seed = self._comm.all_gather_object(call, torch.initial_seed())[0]
        return self._seed

    def seed_per_rank(self) -> None:
        """Makes torch's generators differ between processes that see different batches. It does so only once."""
        seed = self.agree_on_seed("set_up()")
        if self._is_seeded_per_rank or self._comm.world_size == 1:
            return
        self._is_seeded_per_rank = True
        set_host_state(self._comm.broadcast("set_up()", host_state()))
        if self._comm.topology.tensor_size > 1:  # rank 0's peers must draw its masks
            self._device.set_rng_state(self._comm.broadcast("set_up()", self._device.rng_state()))
        if data_rank := self._comm.topology.data_rank:  # rank 0 goes on as a lone process would
            self.seed_torch(derive(seed, "rank", data_rank))

    def seed_batch(self, seed: int) -> None:
        """Seeds the draws of the loop's body. With `bitwise` also Python's and NumPy's, which else are alike on all."""
        if self.is_bitwise:
            seed_host(seed)
        self.seed_torch(seed)

    def seed_between_epochs(self, loader_seed: int, epoch: int) -> None:
        """Seeds the draws that follow an epoch."""
        if self.is_bitwise:
            seed_host(derive(loader_seed, epoch, "end"))
        self.seed_torch(derive(loader_seed, epoch, "end", self._comm.topology.data_rank))

    def seed_all(self, seed: int) -> None:
        """Seeds Python's and NumPy's generators, and torch's for the CPU and the device."""
        seed_host(seed)
        self._device.seed(seed)

    def seed_torch(self, seed: int) -> None:
        """Seeds torch's generators for the CPU and the device."""
        torch.default_generator.manual_seed(seed)  # torch.manual_seed is far slower, for visiting every device type
        self._device.seed(seed)

    def state_dict(self) -> dict[str, Any]:
        """This process's generators."""
        device = self._device
        return {"host": host_state(), "device_type": device.torch_device.type, "device": device.rng_state()}

    def rewind(self, state: dict[str, Any]) -> None:
        """Takes the generators back to an earlier `state_dict` of this process."""
        set_host_state(state["host"])
        self._device.set_rng_state(state["device"])

    def load_state_dict(self, state: dict[str, Any], seed: int, *, same_layout: bool) -> None:
        """Resumes from a checkpoint. On another layout `state` is rank 0's, and the others take new seeds from it."""
        self._seed, self._is_seeded_per_rank, data_rank = seed, True, self._comm.topology.data_rank
        set_host_state(state["host"])
        fresh = derive(state["host"][2].numpy().tobytes(), data_rank)
        if data_rank and not same_layout:
            self.seed_torch(fresh)
        elif state["device_type"] == self._device.torch_device.type:
            self._device.set_rng_state(state["device"])
        else:
            self._device.seed(fresh)
