"""Which batches the processes train on at once, and how many of those turns make an update."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from accel.config import Config
from accel.errors import ConfigError


class BatchSharding(NamedTuple):
    """Deals batches to `data_size` processes, `per_update` of them to a window, whose last turn may so be short."""

    data_size: int
    per_update: int

    @property
    def turns_per_update(self) -> int:
        return -(-self.per_update // self.data_size)

    @property
    def fillers_per_update(self) -> int:
        return -self.per_update % self.data_size

    def turns(self, first: int) -> Iterator[range]:
        """The numbers of each turn's batches, without end, from a window that opens with batch `first`."""
        for window in itertools.count(first, self.per_update):
            for start in range(window, window + self.per_update, self.data_size):
                yield range(start, min(start + self.data_size, window + self.per_update))

    def count_turns(self, batches: int) -> int:
        """The turns that it takes to deal so many batches."""
        windows, rest = divmod(batches, self.per_update)
        return windows * self.turns_per_update + math.ceil(rest / self.data_size)

    def count_batches(self, turns: int) -> int:
        """The batches that so many turns deal."""
        windows, rest = divmod(turns, self.turns_per_update)
        return windows * self.per_update + rest * self.data_size

    def describe(self) -> str:
        """What the fillers waste, for the log."""
        places = self.per_update + self.fillers_per_update
        return (
            f"{self.per_update} batch(es) per update on {self.data_size} processes: {self.fillers_per_update} of every "
            f"{places} are fillers, which waste {self.fillers_per_update / places:.0%} of the work"
        )


def update_size_key(config: Config) -> str:
    """The key that says how large an update is."""
    totals = (key for key in ("global_batch_size", "batches_per_update") if getattr(config, key) is not None)
    return next(totals, "accumulation_steps")


def sharding_for(config: Config, data_size: int, batch_size: int | None) -> BatchSharding:
    """The sharding that the config asks for, given the batch size of the loader that drives the updates."""
    key, per_update = update_size_key(config), config.batches_per_update
    # Not in Config, which `accel run` reads before the script has added its keys.
    if config.bitwise and per_update is None and config.global_batch_size is None:
        raise ConfigError(
            "bitwise needs global_batch_size or batches_per_update, or an update would grow with the process count."
        )
    if config.global_batch_size is not None:
        per_update = _count_batches(config.global_batch_size, batch_size)
        if config.batches_per_update not in (None, per_update):
            raise ConfigError(
                f"global_batch_size {config.global_batch_size} means batches_per_update {per_update} at batch size "
                f"{batch_size}, not {config.batches_per_update}. Keep one."
            )
    sharding = BatchSharding(data_size, per_update or config.accumulation_steps * data_size)
    if config.accumulation_steps != 1 and sharding.per_update != config.accumulation_steps * data_size:
        raise ConfigError(
            f"{key} {getattr(config, key)} means accumulation_steps {sharding.per_update / data_size:g} "
            f"({sharding.per_update} batches on {data_size} process(es)), not {config.accumulation_steps}. Keep one."
        )
    return sharding


def _count_batches(samples: int, batch_size: int | None) -> int:
    if batch_size is None:
        raise ConfigError(
            "global_batch_size is set, but the training loader has no batch_size. "
            "Give it one, or set batches_per_update instead."
        )
    if samples % batch_size:
        nearest = max(1, round(samples / batch_size)) * batch_size
        raise ConfigError(
            f"global_batch_size {samples} is not a multiple of the loader's batch size, {batch_size}. "
            f"Use {nearest}, or change the batch size. A loader for validation needs train=False."
        )
    return samples // batch_size
