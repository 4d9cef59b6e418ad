"""Seeds that follow the script's own, depend on where the run is, and never on how it is split."""

import hashlib
import itertools
import random
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy
import torch
from torch import Tensor

from accel.backends.base.device import LocalRuntime
from accel.comm.by_rank import ByRank, Terms
from accel.comm.communicator import Communicator, digest_of
from accel.errors import differ

# Python's, NumPy's and torch's CPU generators, and how to tell the script's seeds from accel's.
# torch's draws depend on only the low 32 bits of a seed. So accel marks the top byte of the seeds that it sets or has
# seen, and one without that mark is the script's. The mark travels with any state that the script saves and puts back.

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


def mark_seed() -> None:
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


# Reads the seed out of a Mersenne Twister's state, since neither Python nor NumPy says whether it has been seeded.

_SIZE, _SHIFT = 624, 397
_STRIDE = 208  # words that can be undone at once: fewer than 624 - 397, and a third of a block
_BLOCKS = 500  # how far back it looks: some 300,000 words, which takes about 30 ms
_WORD = 2**32


def seed_of(words: Sequence[int]) -> tuple[int, ...] | None:
    """What stands for the number that seeded these 624 words, or None if they come from the system's entropy."""
    block = numpy.array(words, dtype=numpy.uint32)
    for _ in range(_BLOCKS):
        if found := _seed_in_twister(block[:9].tolist()):
            return found
        block = _block_before(block)
    return None


def _seed_in_twister(start: list[int]) -> tuple[int, ...] | None:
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


# Keeps the host's generators equal on all processes, but for those that the script has seeded apart.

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
        if self._at_set_up:
            for kind in (PYTHON, NUMPY):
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


# The run's seed, from which every shuffle, augmentation and dropout mask is derived.

T = TypeVar("T")

_NO_BATCH = -1
_NEW_PASS = "a new loop over the training loader"


class Seeding(NamedTuple):
    """A `torch.manual_seed` of the script's, on its way to the other processes."""

    batch: int  # the number of the training batch in whose body it came
    seed: int  # the run's seed that follows from it


# A seeding's batch, rank and seed. The least of all processes' is the one that a lone process would have.
Bid = tuple[int, int, int]


class Randomness:
    """The run's seed and generators. Those are equal on all processes until `set_up`, and then torch's differ.

    The seed follows the script's latest `torch.manual_seed`. Processes may be given different ones, so they agree on
    one wherever they meet: in `agree`, and in each update's report. That is rank 0's, or inside a loop the earliest
    batch's, as one process would have it.
    """

    def __init__(self, runtime: LocalRuntime, comm: Communicator, seed: int | None, *, is_bitwise: bool) -> None:
        self._runtime, self._comm, self.is_bitwise = runtime, comm, is_bitwise
        self._configured = seed
        self._first = self._latest = seed
        self._is_first_fixed = False  # a loader's position may depend on it
        self.has_training_loader = False
        self._is_seeded_per_rank = False
        self._has_updated = False  # since a pass last began
        self._batch = _NO_BATCH
        self._pending: Seeding | None = None
        self._is_pending_from_load = False  # so that setting a loader up after the load does not take it up
        self._evaluations: dict[str, int] = {}  # by dataset, the passes since the last update or seeding
        self._generators = HostGenerators(comm, has_seed=seed is not None)
        if seed is not None:
            own = host_state()
            seed_host(seed)
            if TORCH not in self._generators.apart:
                torch.manual_seed(seed)
                runtime.seed_device(seed)
            self._generators.set_others(host_state(), own)
            if TORCH in self._generators.apart:  # the key came later, so it is the run's seed, as on one process
                mark_seed()
        if comm.world_size > 1 and (seed is None or self._generators.apart):
            self._generators.equalise("get_accelerator()")

    def close(self) -> None:
        self._generators.close()

    # The seed

    @property
    def seed(self) -> int:
        """The run's seed now. It is known from the first `set_up` or `set_up_loader` on."""
        assert self._latest is not None
        return self._latest

    @property
    def first_seed(self) -> int:
        """The run's seed as its first training loader was set up."""
        assert self._first is not None
        return self._first

    def agree_on_seed(self, call: str) -> int:
        """Returns `first_seed`. It sends a message only if that is not known yet."""
        if self._first is None:
            self.agree(call, None)
        return self.first_seed

    def note_training_loader(self) -> None:
        self.has_training_loader = self._is_first_fixed = True

    def agree(self, call: str, value: T, *, repeats: Collection[int] | None = None) -> T:
        """Takes up any new seeding, and returns rank 0's `value`. Every process must call it.

        `repeats` is for a pass that a load has resumed: the seeds that the script only sets again on its way there.
        """
        self._batch = _NO_BATCH
        is_new = unseen_seed() is not None
        # A lone process keeps its torch.initial_seed() for now, as taking a seed up twice does no harm.
        earlier, own = self._pending, self._notice(marks=self._comm.world_size > 1)
        if self._first is None:
            own = Seeding(_NO_BATCH, own.seed if own else torch_seed())
        repeats = () if repeats is None and self._is_pending_from_load else repeats
        if repeats is not None and not (is_new and own and own.seed not in repeats):
            own = None
        values: ByRank[Any] = self._comm.poll(call, None if self._comm.rank else value, Terms(least=self._bid(own)))
        if not self._adopt(values.total.least) and repeats is not None:
            self._pending = earlier  # it waits for the next update, as in the run that was saved
        first: T = value if self._comm.is_cut_off() else values[0]
        return first

    def start_pass(self, value: T, *, has_changed: bool, repeats: Collection[int] | None, is_spent: bool) -> T:
        """`agree`, for a training pass. With no update since the last it needs a cause: one process may peek alone."""
        self._is_pending_from_load = False
        has_cause = has_changed or unseen_seed() is not None or (self._pending is not None and repeats is None)
        if self._has_updated or has_cause:
            call = _NEW_PASS if self._has_updated else f"torch.manual_seed() before {_NEW_PASS}"
            value = self.agree(call, value, repeats=repeats)
            mark_seed()
        # A pass that was resumed may have no batch left, and the updates before the save count for the next.
        self._has_updated = is_spent
        return value

    def offer(self) -> Bid | None:
        """For an update's report: the seeding that the other processes have yet to learn of."""
        return self._bid(self._notice())

    def note_update(self, least: Bid | None) -> None:
        """Takes the least of the processes' `offer`s."""
        self._adopt(least)
        self._has_updated, self._is_pending_from_load = True, False
        self._evaluations.clear()

    def share_seeding(self, call: str) -> None:
        """Lets every process know of a seeding that is not in force yet, so that a checkpoint has it for all."""
        self.agree_on_seed(call)
        own = self._bid(self._notice(marks=self._comm.world_size > 1))
        least = self._comm.poll(call, None, Terms(least=own)).total.least
        self._pending = least and Seeding(least[0], least[2])

    def count_evaluation(self, dataset: str) -> int:
        """Counts a pass that evaluates on a dataset. Returns how many there were since the last update or seeding."""
        mark_seed()
        self._evaluations[dataset] = self._evaluations.get(dataset, 0) + 1
        return self._evaluations[dataset] - 1

    def _notice(self, *, marks: bool = True) -> Seeding | None:
        """Keeps any new seeding, which accel's own is about to overwrite. Returns the one that is pending."""
        if unseen_seed() is not None:
            self._pending = self._pending_now()
            if marks:
                mark_seed()
        return self._pending

    def _pending_now(self) -> Seeding | None:
        given, pending = unseen_seed(), self._pending
        if given is None or (pending is not None and self._batch not in (_NO_BATCH, pending.batch)):
            return pending
        return Seeding(self._batch, given if self._configured in (None, given) else derive(self._configured, given))

    def _bid(self, seeding: Seeding | None) -> Bid | None:
        """Outside a loop only rank 0's seeding counts."""
        if seeding is None or (self._comm.rank and seeding.batch == _NO_BATCH):
            return None
        return seeding.batch, self._comm.rank, seeding.seed

    def _adopt(self, least: Bid | None) -> bool:
        self._pending = None
        if least is not None:
            self._latest = least[2]
            self._first = self._first if self._is_first_fixed else self._latest
            self._evaluations.clear()
        return least is not None

    # The generators

    def seed_per_rank(self) -> None:
        """Makes torch's generators differ between processes that see different batches. It does so only once."""
        self.agree("set_up()", None)
        if self._is_seeded_per_rank or self._comm.world_size == 1:
            return
        self._is_seeded_per_rank = True
        self._generators.equalise_at_set_up()
        if self._comm.topology.tensor_size > 1:  # rank 0's peers must draw its masks
            self._runtime.set_rng_state(self._comm.broadcast("set_up()", self._runtime.rng_state()))
        if data_rank := self._comm.topology.data_rank:  # rank 0 goes on as a lone process would
            self._seed_torch(derive(self.seed, "rank", data_rank))

    def seed_batch(self, seed: int, number: int) -> None:
        """Seeds the draws of the loop's body. With `bitwise` also Python's and NumPy's, which else are alike on all."""
        if self.is_bitwise:
            seed_python_and_numpy(seed + number)
        self._seed_torch(seed + number)
        self._batch = number

    def seed_between_epochs(self, role: object, epoch: int) -> None:
        """Seeds the draws that follow an epoch."""
        pending = self._notice()
        loader_seed = derive(self.seed if pending is None else pending.seed, role)
        if self.is_bitwise:
            seed_python_and_numpy(derive(loader_seed, epoch, "end"))
        self._seed_torch(derive(loader_seed, epoch, "end", self._comm.topology.data_rank))
        self._batch = _NO_BATCH

    def seed_all(self, seed: int) -> None:
        """Seeds Python's and NumPy's generators, and torch's for the CPU and the device."""
        seed_python_and_numpy(seed)
        self._seed_torch(seed)

    @contextmanager
    def evaluating(self, seed: int | None) -> Iterator[None]:
        """Runs the body of an evaluation loop for one batch. With a `seed`, its draws follow that, and leave no trace.

        A seeding in there is not the run's, as the processes have different numbers of batches.
        """
        if seed is None:
            try:
                yield
            finally:
                if unseen_seed() is not None:
                    mark_seed()
            return
        state = host_state() if self.is_bitwise else None
        on_host, on_device = torch.get_rng_state(), self._runtime.rng_state()
        (self.seed_all if self.is_bitwise else self._seed_torch)(seed)
        try:
            yield
        finally:
            if state is not None:
                set_host_state(state)
            torch.set_rng_state(on_host)
            self._runtime.set_rng_state(on_device)

    def _seed_torch(self, seed: int) -> None:
        self._notice(marks=False)
        self._runtime.seed_device(seed)  # first, as a backend whose generator is the CPU's would wipe the mark
        seed_and_mark(seed)

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        """This process's generators, and what has become of the first seed. It sends nothing, and changes nothing."""
        runtime, pending = self._runtime, self._pending_now()
        state: dict[str, Any] = {"host": host_state(), "device_type": runtime.device.type}
        state["device"] = runtime.rng_state()
        if self._latest != self._first:
            state["seed"] = self._latest
        if pending is not None:
            state["seeding"] = list(pending)
        if self._evaluations:
            state["evaluations"] = dict(self._evaluations)
        return state

    def rewind(self, state: dict[str, Any]) -> None:
        """Takes the generators back to an earlier `state_dict` of this process."""
        self._notice(marks=False)
        set_host_state(state["host"])
        self._runtime.set_rng_state(state["device"])

    def load_state_dict(self, state: dict[str, Any], seed: int, *, same_layout: bool) -> None:
        """Resumes from a checkpoint. On another layout `state` is rank 0's, and the others take new seeds from it."""
        self._first, self._latest, self._evaluations = seed, state.get("seed", seed), dict(state.get("evaluations", {}))
        self._pending = Seeding(*state["seeding"]) if "seeding" in state else None
        self._is_pending_from_load = self._pending is not None
        self._is_first_fixed = self._is_seeded_per_rank = True
        self._batch, data_rank = _NO_BATCH, self._comm.topology.data_rank
        is_new_process = data_rank and not same_layout
        if is_new_process:
            self._generators.take_from_rank_0(state["host"])
        else:
            set_host_state(state["host"])
        torch.set_rng_state(state["host"][TORCH])
        fresh = derive(unmarked_torch_state().numpy().tobytes(), data_rank)
        if is_new_process:
            mark_seed()
            self._seed_torch(fresh)
        elif state["device_type"] == self._runtime.device.type:
            self._runtime.set_rng_state(state["device"])
        else:
            self._runtime.seed_device(fresh)
        mark_seed()
