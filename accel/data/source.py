"""A loader's source of batches: its checksums, its seeds, and the object that it wraps."""

import dataclasses
import functools
import itertools
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, NoReturn

import numpy
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from accel import signals
from accel.comm.communicator import Communicator
from accel.data.batch_state import Batch
from accel.data.position import Position, Proof, Shape
from accel.data.sharding import BatchSharding
from accel.errors import AccelError
from accel.patching import MethodPatch, patches
from accel.randomness import Randomness, derive, seeded
from accel.tensors import as_bytes, leaves

# A batch's checksum. Checkpoints and records hold these, so what it gives for a batch must never change.


def sampled_checksum(data: Any, limit: int = 256) -> int:
    """A checksum of about `limit` numbers from each of a batch's arrays on the host, or 0 if it has nothing there."""
    checksum = 0
    for leaf in itertools.islice(leaves(data), limit):
        if (
            isinstance(leaf, Tensor)
            and leaf.is_cpu
            and leaf.layout == torch.strided
            and not (leaf.is_nested or leaf.is_quantized)
        ):
            sample = _spread(leaf.detach().reshape(-1), limit).resolve_conj().resolve_neg()
            checksum = zlib.crc32(as_bytes(sample).numpy().data, checksum)
        elif isinstance(leaf, numpy.ndarray) and leaf.dtype != object:
            checksum = zlib.crc32(_spread(leaf.reshape(-1), limit).tobytes(), checksum)
        elif isinstance(leaf, str | bytes | int | float):
            text = ascii(_spread(leaf, limit) if isinstance(leaf, str | bytes) else leaf)
            checksum = zlib.crc32(text.encode(), checksum)
    return checksum


def whole_checksum(data: Any) -> int:
    """A checksum of all of a batch's arrays, numbers and text."""
    checksum = 0
    for leaf in leaves(data):
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided:
            leaf = as_bytes(leaf.detach().cpu()).numpy()
        if isinstance(leaf, numpy.ndarray | numpy.generic) and leaf.dtype != object:
            checksum = zlib.crc32(leaf.tobytes(), checksum)
        elif isinstance(leaf, str | bytes | int | float):
            checksum = zlib.crc32(ascii(leaf).encode(), checksum)
    return checksum


def _spread(flat: Any, limit: int) -> Any:
    return flat[:: len(flat) // limit | 1]  # an odd step, so that it does not keep to one column


# The seeds of one pass, which follow from the run's seed and from any `generator` that the script gave the loader.

_UNSEEDED = torch.Generator().initial_seed()


class Seeds(NamedTuple):
    run: int  # the run's seed as the pass began
    order: int  # for the sampler's draws
    load: int  # for the dataset's and collate_fn's


class GeneratorSeeds(NamedTuple):
    """What the script has seeded these two generators with, if it has."""

    of_sampler: int | None = None
    of_loader: int | None = None

    def with_run(self, run: int, role: object) -> Seeds:
        """A sampler's generator alone decides the shuffle, as in PyTorch. One with the run's seed changes nothing."""
        others = [seed for seed in self if seed not in (None, run)]
        return Seeds(run, derive(run if self.of_sampler is None else self.of_sampler, role), derive(run, *others, role))


class LoaderSeeds:
    """Gives each of a loader's passes its seeds. `role` tells it from the loaders that are read with it."""

    def __init__(self, randomness: Randomness, own: GeneratorSeeds, role: object) -> None:
        self._randomness, self.role = randomness, role
        self._seen = own  # this process's, as rank 0's were last agreed on
        self._generators = randomness.agree("set_up_loader()", own)

    def agree(self, own: GeneratorSeeds, resumed: Position | None, *, is_in_step: bool) -> None:
        """Takes up what the script has seeded since the last training pass. `resumed` is inside an epoch."""
        randomness, has_changed, self._seen = self._randomness, own != self._seen, own
        if has_changed:
            self._generators = own
        if is_in_step:  # processes may read a side loader at different paces
            repeats = None if resumed is None else (randomness.first_seed, self.of_training(resumed).run)
            self._generators = randomness.start_pass(
                self._generators, has_changed=has_changed, repeats=repeats, is_spent=bool(resumed and resumed.done)
            )

    def of_training(self, start: Position) -> Seeds:
        """A pass keeps its seeds to its end, also across a resume."""
        if not start.batches:
            return self._generators.with_run(self._randomness.seed, self.role)
        return self._usual() if start.seeds is None else Seeds(*start.seeds)

    def for_position(self, seeds: Seeds) -> list[int] | None:
        return None if seeds == self._usual() else list(seeds)

    def seed_body(self, epoch: int, number: int) -> None:
        self._randomness.seed_batch(_body_seed(self._randomness.seed, self.role, epoch), number)

    def of_evaluation(self, call: str, own: GeneratorSeeds, dataset: str) -> tuple[Seeds, int | None]:
        """Counts a pass. Returns its seeds, and one for the loop's body. Every process must call it.

        The first pass since an update or a seeding always loads the same, so that scores can be compared. In a run that
        trains, that one's body goes on with the process's own draws.
        """
        randomness = self._randomness
        self._generators = randomness.agree(call, own)
        count = randomness.count_evaluation(dataset)
        seeds = self._generators.with_run(randomness.seed, (self.role, count) if count else self.role)
        seeds_body = count or randomness.is_bitwise or not randomness.has_training_loader
        return seeds, derive(randomness.seed, self.role, count, "body") if seeds_body else None

    def of_inner_evaluation(self) -> tuple[Seeds, None]:
        """A loop inside another is not counted, as each process runs it a different number of times."""
        return self._generators.with_run(self._randomness.seed, self.role), None

    def _usual(self) -> Seeds:
        return GeneratorSeeds().with_run(self._randomness.first_seed, self.role)


@functools.lru_cache(maxsize=1)  # asked for each batch, since the script may seed inside the loop
def _body_seed(run_seed: int, role: object, epoch: int) -> int:
    return derive(derive(run_seed, role), epoch, "body")


def generators_of(owners: Iterable[Any]) -> list[torch.Generator]:
    """The `generator` of each sampler or loader that has one of its own."""
    found = (getattr(owner, "generator", None) for owner in owners)
    own = (one for one in found if isinstance(one, torch.Generator) and one is not torch.default_generator)
    return list(dict.fromkeys(own))


def seed_of(owners: Iterable[Any]) -> int | None:
    seeds = (generator.initial_seed() for generator in generators_of(owners))
    return next((seed for seed in seeds if seed != _UNSEEDED), None)


class Borrowed:
    """The script's generators, seeded for one pass. Between draws they are as the script left them."""

    def __init__(self, seeds: dict[torch.Generator, int]) -> None:
        self._states = {
            generator: torch.Generator(generator.device).manual_seed(seed).get_state()
            for generator, seed in seeds.items()
        }

    @contextmanager
    def drawing(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for generator, state in self._states.items():
            self._states[generator] = generator.get_state()
            generator.set_state(state)


# What map-style loaders and streams have in common.

ENDED = object()  # in place of a stream's state, once it has given its last item


class Item(NamedTuple):
    """A batch, or the keys for one, before it is dealt."""

    data: Any
    samples: int
    stream_state: Any = None
    mark: int | None = None  # a checksum, if it is a stream's first item of a turn


@dataclasses.dataclass
class Dealt(Batch):
    """A batch, with what every process knows of its turn."""

    real: int = 0  # how many processes have a batch that is no filler


class Source(ABC):
    """One process's share of a user's loader, still on the host."""

    def __init__(
        self,
        loader: Any,
        comm: Communicator,
        *,
        train: bool,
        sharded: bool | None,
        handles_signals: bool,
        is_bitwise: bool,
    ) -> None:
        self.loader = self._counted = loader
        self.comm, self.topology = comm, comm.topology
        self.train, self.is_bitwise = train, is_bitwise
        self.sharded = sharded
        self.fingerprint: int | None = None  # of the epoch's first batches, where all processes should see the same
        self.end_state: Any = None  # a stream's own state_dict, after its last item
        has_workers = isinstance(loader, DataLoader) and loader.num_workers > 0
        self._protects_workers = has_workers and handles_signals
        if self._protects_workers:
            loader.worker_init_fn = signals.SignalProofWorkerInit(loader.worker_init_fn)
        self._options = _options_of(loader)
        self.prepare()
        dataset = getattr(loader, "dataset", loader)
        parts = [*loader_samplers(loader), dataset] if train else loader_samplers(loader)
        self._epoch_patches = [_patch_set_epoch(part) for part in parts if _has_set_epoch(part)]

    @abstractmethod
    def prepare(self) -> None:
        """Builds what this kind of source reads from. The constructor calls it."""

    def refresh(self) -> None:
        """Takes up the options, such as `collate_fn`, that the script has set on its DataLoader since the last pass."""
        if self._options != _options_of(self.loader):
            if self._protects_workers:
                self.loader.worker_init_fn = signals.SignalProofWorkerInit(self.loader.worker_init_fn)
            self._options = _options_of(self.loader)
            self.prepare()

    def generator_seeds(self) -> GeneratorSeeds:
        return GeneratorSeeds(seed_of(loader_samplers(self.loader)), seed_of([self.loader]))

    def total(self) -> int | None:
        """The loader's batches in an epoch, if that is known."""
        return _length(self._counted)

    def shape(self) -> Shape:
        batching = getattr(self.loader, "batch_sampler", None)
        batch_size = getattr(self.loader, "batch_size", None) or getattr(batching, "batch_size", None)
        shards = self.topology.data_size if self.sharded else None
        return Shape(_length(getattr(self.loader, "dataset", self.loader)), batch_size, shards)

    def restore(self, position: Position) -> None:
        """Puts a stream that has a state of its own at `position`, before the first pass after a load."""
        return

    def proof_after(self, batch: Batch) -> Proof | None:
        """What a resume after this batch can check its place by, where it needs to."""
        return None

    def open(self, loader: Any, seed: int, inside: AbstractContextManager[None] | None = None) -> Iterator[Any]:
        """Starts a pass over `loader`, and so its workers."""
        with seeded(seed), inside or nullcontext(), signals.blocked(self._protects_workers):
            batches: Iterator[Any] = iter(loader)
        return batches

    @abstractmethod
    def batches(self, seeds: Seeds, start: Position, sharding: BatchSharding) -> Iterator[Dealt]:
        """This process's batches of one epoch, from `start` on."""

    def start_epoch(self, epoch: int) -> int:
        """Tells samplers and the dataset the epoch, unless the script has just told them one: that is then returned."""
        chosen = [patch.chosen_epoch for patch in self._epoch_patches]
        epoch = next((number for number in chosen if number is not None), epoch)
        for patch, number in zip(self._epoch_patches, chosen, strict=True):
            if number is None:
                patch.original(epoch)
        for patch in self._epoch_patches:
            patch.chosen_epoch = None
        return epoch

    @staticmethod
    def count_samples(data: Any) -> int:
        """The size of a batch that no sampler counted: the length of its first array."""
        arrays = (leaf for leaf in leaves(data) if isinstance(leaf, Tensor | numpy.ndarray) and leaf.ndim)
        return next(map(len, arrays), 1)

    def digest(self, data: Any) -> int | None:
        """A checksum of `data`, to compare with the other processes'. None if there are none."""
        return None if self.comm.world_size == 1 else whole_checksum(data)


class _SetEpochPatch(MethodPatch):
    """Notes the epoch that the script gives a sampler or a dataset itself."""

    method = "set_epoch"
    bypasses_setattr = True
    chosen_epoch: int | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self.chosen_epoch = int(next(iter([*args, *kwargs.values()])))
        return self.original(*args, **kwargs)


def _has_set_epoch(part: object) -> bool:
    return hasattr(part, "set_epoch") and hasattr(part, "__dict__")


def _patch_set_epoch(part: Any) -> _SetEpochPatch:
    """Loaders that share a sampler or a dataset share its patch."""
    return part.set_epoch if isinstance(part.set_epoch, _SetEpochPatch) else patches.install(_SetEpochPatch(part))


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def samplers_of(sampler: Any) -> list[Any]:
    """A sampler and those that it wraps, outermost first."""
    return [] if sampler is None else [sampler, *samplers_of(getattr(sampler, "sampler", None))]


def loader_samplers(loader: Any) -> list[Any]:
    batch_sampler = getattr(loader, "batch_sampler", None)
    return samplers_of(getattr(loader, "sampler", None) if batch_sampler is None else batch_sampler)


def rebuild(loader: DataLoader[Any], **changes: Any) -> DataLoader[Any]:
    """A DataLoader with the user's dataset, collate_fn and workers. It gives its batches in order."""
    options = _options_of(loader)
    if not loader.num_workers:  # the script may have set that to 0 since
        options |= {"prefetch_factor": None, "persistent_workers": False, "multiprocessing_context": None}
        options["pin_memory"] = False  # accel's own copy pins, on this same thread
    return DataLoader(loader.dataset, **(options | changes))


def _options_of(loader: Any) -> dict[str, Any]:
    kept = ("num_workers", "collate_fn", "timeout", "worker_init_fn", "multiprocessing_context", "prefetch_factor")
    names = (*kept, "persistent_workers", "pin_memory") if isinstance(loader, DataLoader) else ()
    return {name: getattr(loader, name) for name in names}


def dealt(item: Item, number: int, turn: range, ahead: Item | None, *, is_last: bool, real: int) -> Dealt:
    """The batch that an item becomes. `ahead` is the first item of the next turn."""
    next_mark = ahead.mark if ahead else None
    return Dealt(
        item.data,
        item.samples,
        item.stream_state,
        number=number,
        turn=turn,
        is_last=is_last,
        next_mark=next_mark,
        real=real,
    )


def as_filler(batch: Dealt) -> Dealt:
    """The same batch, as one that counts for nothing."""
    return dataclasses.replace(batch, samples=0, is_filler=True)


def deal(items: Iterator[Item], turns: Iterator[range], data_rank: int, *, fill: bool) -> Iterator[Dealt]:
    """Deals the items in these turns, looking one ahead to know the last. Yields this process's."""
    ahead = next(items, None)
    while ahead is not None:
        turn, first, mine = next(turns), ahead, None
        for place, item in enumerate(itertools.chain([ahead], itertools.islice(items, len(turn) - 1))):
            mine = item if place == data_rank else mine
        ahead = next(items, None)
        if mine is not None or fill:
            own = (mine or first)._replace(stream_state=item.stream_state)
            batch = dealt(own, turn.start + data_rank, turn, ahead, is_last=ahead is None, real=place + 1)
            yield batch if mine is not None else as_filler(batch)


# Lets a loader that is set up answer for the attributes of the one that it wraps.


def read_attribute(source: Source, name: str) -> Any:
    """The wrapped loader's attribute. Its own state is not the run's place, as accel reads ahead of it, or a copy."""
    found = getattr(source.loader, name)
    if not (source.train and name in ("state_dict", "load_state_dict")):
        return found

    @functools.wraps(found)
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise AccelError(
            f"After set_up_loader(), {name}() does not keep this loader's place, so a resume would lose or repeat "
            "batches. Remove it, and any register() of the loader: acc.save() and acc.load() keep the place."
        )

    return refuse


def write_attribute(source: Source, name: str, value: object) -> bool:
    """Sets an attribute that the wrapped loader has. Returns whether it has."""
    if has_it := hasattr(source.loader, name):
        setattr(source.loader, name, value)
    return has_it
