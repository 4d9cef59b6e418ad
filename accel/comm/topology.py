"""Which processes share a batch, a shard and a replica."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Topology:
    """One process's place in its job.

    The processes form a mesh of three axes, from the outermost in: replicas, shards and tensor-parallel peers. So
    peers are neighbours, and the shards of one replica come next.

    Code that deals, weights or counts samples goes by `data_rank` and `data_size`, and code that splits weights by the
    mesh's axes. `rank` and `world_size` only address processes.

    Attributes:
        rank: This process's number in the job.
        world_size: The number of processes.
        local_rank: This process's number on its host.
        source: What the ranks were read from, or None for a lone process that nothing launched.
        shard_size: How many processes with different batches hold one replica of the weights between them.
        tensor_size: How many processes, the peers, split each layer and see the same batch.
    """

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    source: str | None = None
    shard_size: int = 1
    tensor_size: int = 1

    @property
    def data_rank(self) -> int:
        """Which batch of a turn this process gets."""
        return self.rank // self.tensor_size

    @property
    def data_size(self) -> int:
        """How many different batches the processes train on at once."""
        return self.world_size // self.tensor_size

    @property
    def tensor_rank(self) -> int:
        """Which part of each split layer this process runs."""
        return self.rank % self.tensor_size

    @property
    def shard_rank(self) -> int:
        """Which part of its replica's weights this process holds."""
        return self.data_rank % self.shard_size

    @property
    def replica_rank(self) -> int:
        """Which replica of the weights this process belongs to."""
        return self.data_rank // self.shard_size

    @property
    def replica_count(self) -> int:
        """How many replicas of the weights the job has."""
        return self.data_size // self.shard_size

    @property
    def is_sharded(self) -> bool:
        """Whether a process holds only a part of the weights."""
        return self.shard_size > 1 or self.tensor_size > 1

    def per_data_rank(self, by_rank: Sequence[T]) -> Sequence[T]:
        """Of a value from every process, one for each different batch, so that a sample counts once."""
        return by_rank[:: self.tensor_size]
