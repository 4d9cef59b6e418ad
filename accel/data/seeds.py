"""The seeds of one pass, which follow from the run's seed and from any `generator` that the script gave the loader."""

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from accel.data.position import Position
from accel.randomness import Randomness, derive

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
