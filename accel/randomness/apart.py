"""Keeps the host's generators equal on all processes, but for those that the script has seeded apart."""

from typing import Any, ClassVar

from accel.comm.communicator import Communicator, digest_of
from accel.errors import differ
from accel.randomness.host import host_state, set_host_state, unseen_seed
from accel.randomness.twister import seed_of

PYTHON, NUMPY, TORCH = range(3)  # their places in a host state
_LARGEST_SEED = 2**40  # torch's own, from the system's entropy, have 53 or 64 bits


class HostGenerators:
    """Knows which of Python's, NumPy's and torch's generators are each process's own."""

    # How the last accelerator left each generator. It outlives that, as they do.
    _left_behind: ClassVar[dict[int, bytes]] = {}
    _left_apart: ClassVar[set[int]] = set()

    def __init__(self, comm: Communicator, *, has_seed: bool) -> None:
        """With the key `seed`, only a seeding since the last accelerator counts, so that the next repeats the run."""
        self._comm = comm
        self.apart: set[int] = set()
        self._at_set_up: tuple[Any, ...] | None = None
        if comm.world_size > 1:
            state = host_state()
            stale = {kind for kind, digest in self._left_behind.items() if digest == _digest(state, kind)}
            stale -= set() if has_seed else self._left_apart
            self._find_apart("get_accelerator()", {PYTHON, NUMPY, TORCH} - stale)

    def set_others(self, state: tuple[Any, Any, Any], own: tuple[Any, Any, Any]) -> None:
        """Sets the generators that are apart to `own`, and the others to `state`."""
        python, numpy, torch = (own[kind] if kind in self.apart else state[kind] for kind in (PYTHON, NUMPY, TORCH))
        set_host_state((python, numpy, torch))

    def equalise(self, call: str) -> None:
        """Gives every process rank 0's states, for the generators that are not apart."""
        own, topology = host_state(), self._comm.topology
        if self.apart and topology.tensor_size > 1:  # peers must draw alike
            offered = self._comm.all_gather_object(call, None if topology.tensor_rank else own)
            own = offered[topology.rank - topology.tensor_rank] or own
        self.set_others(self._comm.broadcast(call, host_state()), own)

    def equalise_at_set_up(self) -> None:
        """The same, after a new look at Python's and NumPy's. torch's is about to be seeded for each process."""
        self.apart.discard(TORCH)
        self._find_apart("set_up()", {PYTHON, NUMPY})
        self.equalise("set_up()")
        self._at_set_up = host_state()

    def take_from_rank_0(self, state: tuple[Any, Any, Any]) -> None:
        """Resumes on another layout. A generator that this process has a seed of its own for goes on from that."""
        own = host_state()
        for kind in (PYTHON, NUMPY) if self._at_set_up else ():
            if _digest(own, kind) != _digest(self._at_set_up, kind):
                shared = (None, _seed_in(self._at_set_up, kind), _seed_in(state, kind))
                self.apart |= set() if _seed_in(own, kind) in shared else {kind}
        self.set_others(state, own)

    def close(self) -> None:
        state = host_state()
        self._left_behind.update({kind: _digest(state, kind) for kind in (PYTHON, NUMPY, TORCH)})
        self._left_apart.clear()
        self._left_apart.update(self.apart if self._comm.world_size > 1 else self._left_behind)

    def _find_apart(self, call: str, kinds: set[int]) -> None:
        """States also differ where nothing was seeded, or where only some processes have drawn. Seeds do not."""
        state = host_state()
        digests = self._comm.all_gather_object(call, [_digest(state, kind) for kind in (PYTHON, NUMPY, TORCH)])
        unequal = [kind for kind, column in enumerate(zip(*digests, strict=True)) if differ(column)]
        if unequal:
            own = [_seed_in(state, kind) if kind in kinds else None for kind in unequal]
            seeds = self._comm.topology.per_data_rank(self._comm.all_gather_object(call, own))
            columns = zip(unequal, zip(*seeds, strict=True), strict=True)
            self.apart |= {kind for kind, column in columns if len(set(column) - {None}) > 1}


def _digest(state: Any, kind: int) -> bytes:
    if kind == PYTHON:
        return digest_of(state[kind])
    return digest_of(state[kind].tolist() if kind == TORCH else (state[kind][1].tolist(), state[kind][2:]))


def _seed_in(state: Any, kind: int) -> object:
    """What stands for the seed that the script gave a generator, or None."""
    if kind == TORCH:
        seed = unseen_seed()
        return seed if seed is not None and seed < _LARGEST_SEED else None
    return seed_of(state[kind][1][:624])
