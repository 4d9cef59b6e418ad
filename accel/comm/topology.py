"""Which processes share a batch, a shard and a replica."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Topology:
    """One process's place in its job.

    Code that deals, weights or counts samples goes by `data_rank` and `data_size`, and code that splits weights by
    `shard_rank` and `shard_size`. `rank` and `world_size` only address processes.

    Attributes:
        rank: This process's number in the job.
        world_size: The number of processes.
        local_rank: This process's number on its host.
        source: What the ranks were read from, or None for a lone process that nothing launched.
        shard_size: How many processes hold one replica of the weights between them. At 1, each holds a whole one.
    """

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    source: str | None = None
    shard_size: int = 1

    @property
    def data_rank(self) -> int:
        """Which batch of a turn this process gets. No two processes share a batch, so it is the rank."""
        return self.rank

    @property
    def data_size(self) -> int:
        """How many different batches the processes train on at once."""
        return self.world_size

    @property
    def shard_rank(self) -> int:
        """Which part of its replica's weights this process holds."""
        return self.rank % self.shard_size

    def per_data_rank(self, by_rank: Sequence[T]) -> Sequence[T]:
        """Of a value from every process, one for each different batch, so that a sample counts once."""
        return by_rank
