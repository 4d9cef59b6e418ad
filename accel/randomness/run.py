"""The run's seed, from which every shuffle, augmentation and dropout mask is derived."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch

from accel.backends.base.device import Device
from accel.comm.communicator import Communicator
from accel.randomness import host
from accel.randomness.apart import TORCH, HostGenerators
from accel.randomness.host import derive

T = TypeVar("T")

_NO_BATCH = -1
_NEW_PASS = "a new loop over the training loader"


class Seeding(NamedTuple):
    """A `torch.manual_seed` of the script's, on its way to the other processes."""

    batch: int  # the number of the training batch in whose body it came
    seed: int  # the run's seed that follows from it


class Randomness:
    """The run's seed and generators. Those are equal on all processes until `set_up`, and then torch's differ.

    The seed follows the script's latest `torch.manual_seed`. Processes may be given different ones, so they agree on
    one wherever they meet: in `agree`, and in each update's report. That is rank 0's, or inside a loop the earliest
    batch's, as one process would have it.
    """

    def __init__(self, device: Device, comm: Communicator, seed: int | None, *, is_bitwise: bool) -> None:
        self._device, self._comm, self.is_bitwise = device, comm, is_bitwise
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
            own = host.host_state()
            host.seed_host(seed)
            if TORCH not in self._generators.apart:
                torch.manual_seed(seed)
                device.seed(seed)
            self._generators.set_others(host.host_state(), own)
            if TORCH in self._generators.apart:  # the key came later, so it is the run's seed, as on one process
                host.mark()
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
        is_new = host.unseen_seed() is not None
        # A lone process keeps its torch.initial_seed() for now, as taking a seed up twice does no harm.
        earlier, own = self._pending, self._notice(marks=self._comm.world_size > 1)
        if self._first is None:
            own = Seeding(_NO_BATCH, own.seed if own else host.torch_seed())
        repeats = () if repeats is None and self._is_pending_from_load else repeats
        if repeats is not None and not (is_new and own and own.seed not in repeats):
            own = None
        offers, values = zip(*self._comm.all_gather_object(call, (own, value)), strict=True)
        if not self._adopt(offers) and repeats is not None:
            self._pending = earlier  # it waits for the next update, as in the run that was saved
        first: T = values[0]
        return first

    def start_pass(self, value: T, *, has_changed: bool, repeats: Collection[int] | None, is_spent: bool) -> T:
        """`agree`, for a training pass. With no update since the last it needs a cause: one process may peek alone."""
        self._is_pending_from_load = False
        has_cause = has_changed or host.unseen_seed() is not None or (self._pending is not None and repeats is None)
        if self._has_updated or has_cause:
            call = _NEW_PASS if self._has_updated else f"torch.manual_seed() before {_NEW_PASS}"
            value = self.agree(call, value, repeats=repeats)
            host.mark()
        # A pass that was resumed may have no batch left, and the updates before the save count for the next.
        self._has_updated = is_spent
        return value

    def offer(self) -> Seeding | None:
        """For an update's report: the seeding that the other processes have yet to learn of."""
        return self._notice()

    def note_update(self, offers: Iterable[Seeding | None]) -> None:
        """Takes every process's `offer`, in rank order."""
        self._adopt(offers)
        self._has_updated, self._is_pending_from_load = True, False
        self._evaluations.clear()

    def share_seeding(self, call: str) -> None:
        """Lets every process know of a seeding that is not in force yet, so that a checkpoint has it for all."""
        self.agree_on_seed(call)
        self._pending = _choose(self._comm.all_gather_object(call, self._notice(marks=self._comm.world_size > 1)))

    def count_evaluation(self, dataset: str) -> int:
        """Counts a pass that evaluates on a dataset. Returns how many there were since the last update or seeding."""
        host.mark()
        self._evaluations[dataset] = self._evaluations.get(dataset, 0) + 1
        return self._evaluations[dataset] - 1

    def _notice(self, *, marks: bool = True) -> Seeding | None:
        """Keeps any new seeding, which accel's own is about to overwrite. Returns the one that is pending."""
        if host.unseen_seed() is not None:
            self._pending = self._pending_now()
            if marks:
                host.mark()
        return self._pending

    def _pending_now(self) -> Seeding | None:
        given, pending = host.unseen_seed(), self._pending
        if given is None or (pending is not None and self._batch not in (_NO_BATCH, pending.batch)):
            return pending
        return Seeding(self._batch, given if self._configured in (None, given) else derive(self._configured, given))

    def _adopt(self, offers: Iterable[Seeding | None]) -> bool:
        chosen, self._pending = _choose(offers), None
        if chosen is not None:
            self._latest = chosen.seed
            self._first = self._first if self._is_first_fixed else chosen.seed
            self._evaluations.clear()
        return chosen is not None

    # The generators

    def seed_per_rank(self) -> None:
        """Makes torch's generators differ between processes that see different batches. It does so only once."""
        self.agree("set_up()", None)
        if self._is_seeded_per_rank or self._comm.world_size == 1:
            return
        self._is_seeded_per_rank = True
        self._generators.equalise_at_set_up()
        if self._comm.topology.tensor_size > 1:  # rank 0's peers must draw its masks
            self._device.set_rng_state(self._comm.broadcast("set_up()", self._device.rng_state()))
        if data_rank := self._comm.topology.data_rank:  # rank 0 goes on as a lone process would
            self._seed_torch(derive(self.seed, "rank", data_rank))

    def seed_batch(self, seed: int, number: int) -> None:
        """Seeds the draws of the loop's body. With `bitwise` also Python's and NumPy's, which else are alike on all."""
        if self.is_bitwise:
            host.seed_python_and_numpy(seed + number)
        self._seed_torch(seed + number)
        self._batch = number

    def seed_between_epochs(self, role: object, epoch: int) -> None:
        """Seeds the draws that follow an epoch."""
        pending = self._notice()
        loader_seed = derive(self.seed if pending is None else pending.seed, role)
        if self.is_bitwise:
            host.seed_python_and_numpy(derive(loader_seed, epoch, "end"))
        self._seed_torch(derive(loader_seed, epoch, "end", self._comm.topology.data_rank))
        self._batch = _NO_BATCH

    def seed_all(self, seed: int) -> None:
        """Seeds Python's and NumPy's generators, and torch's for the CPU and the device."""
        host.seed_python_and_numpy(seed)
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
                if host.unseen_seed() is not None:
                    host.mark()
            return
        state = host.host_state() if self.is_bitwise else None
        on_host, on_device = torch.get_rng_state(), self._device.rng_state()
        (self.seed_all if self.is_bitwise else self._seed_torch)(seed)
        try:
            yield
        finally:
            if state is not None:
                host.set_host_state(state)
            torch.set_rng_state(on_host)
            self._device.set_rng_state(on_device)

    def _seed_torch(self, seed: int) -> None:
        self._notice(marks=False)
        self._device.seed(seed)  # first, as a backend whose generator is the CPU's would wipe the mark
        host.seed_and_mark(seed)

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        """This process's generators, and what has become of the first seed. It sends nothing, and changes nothing."""
        device, pending = self._device, self._pending_now()
        state: dict[str, Any] = {"host": host.host_state(), "device_type": device.torch_device.type}
        state["device"] = device.rng_state()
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
        host.set_host_state(state["host"])
        self._device.set_rng_state(state["device"])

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
            host.set_host_state(state["host"])
        torch.set_rng_state(state["host"][TORCH])
        fresh = derive(host.unmarked_torch_state().numpy().tobytes(), data_rank)
        if is_new_process:
            host.mark()
            self._seed_torch(fresh)
        elif state["device_type"] == self._device.torch_device.type:
            self._device.set_rng_state(state["device"])
        else:
            self._device.seed(fresh)
        host.mark()


def _choose(offers: Iterable[Seeding | None]) -> Seeding | None:
    """Of the processes' seedings, the one that a lone process would have. Outside a loop only rank 0's counts."""
    counted = (offer for rank, offer in enumerate(offers) if offer and (not rank or offer.batch != _NO_BATCH))
    return min(counted, key=lambda offer: offer.batch, default=None)
