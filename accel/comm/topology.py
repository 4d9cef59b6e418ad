"""The job's processes, and this one's place among them."""

import multiprocessing
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch.distributed as dist

from accel.errors import AccelError

# Which processes share a batch, a shard and a replica.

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
        is_offloaded: Whether the weights wait in host memory, as shards, even if one process has them all.
        has_local_rank: False while `rank` only stands in for the local rank.
        early_session: Holds the processes' meeting, if that has had to come before they connect.
    """

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    source: str | None = None
    shard_size: int = 1
    tensor_size: int = 1
    is_offloaded: bool = False
    has_local_rank: bool = field(default=True, compare=False, repr=False)
    early_session: list[Any] = field(default_factory=list, compare=False, repr=False)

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
        """Whether a process's device holds only a part of the weights."""
        return self.shard_size > 1 or self.tensor_size > 1 or self.is_offloaded

    def per_data_rank(self, by_rank: Sequence[T]) -> Sequence[T]:
        """Of a value from every process, one for each different batch, so that a sample counts once."""
        return by_rank[:: self.tensor_size]


# Finds this process's place in the job, without touching the network.

# Each launcher's variables for the rank, the process count and the local rank. The innermost launcher comes first:
# torchrun and mpirun both run inside SLURM steps, whose variables then describe them and not us.
_LAUNCHERS = {
    "torchrun": ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    "OpenMPI": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    "PALS": ("PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID"),  # Cray's mpiexec and aprun
    "MPICH": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),  # and Intel MPI
    "SLURM": ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"),
}
_LOCAL_WORLD_SIZES = {
    "torchrun": "LOCAL_WORLD_SIZE",
    "OpenMPI": "OMPI_COMM_WORLD_LOCAL_SIZE",
    "PALS": "PALS_LOCAL_SIZE",
    "MPICH": "MPI_LOCALNRANKS",
    "SLURM": "SLURM_STEP_TASKS_PER_NODE",
}


def find_topology(rank: int | None = None, local_rank: int | None = None, world_size: int | None = None) -> Topology:
    """Ranks from the keywords, a running process group or the environment, in that order."""
    found = _launched(world_size)
    if dist.is_initialized():
        running = Topology(dist.get_rank(), dist.get_world_size(), source="the running process group")
        check_clash(running, rank=rank, world_size=world_size)
        agrees = found.source is not None and found.rank == running.rank
        found = Topology(running.rank, running.world_size, found.local_rank if agrees else -1, running.source)

    if rank is None and found.source is None and world_size not in (None, 1):
        rank = local_rank  # one host, as under mp.spawn
        if rank is None or rank < 0:
            raise AccelError(f"world_size={world_size} was given with no rank. Pass rank= too, or use `accel run`.")
    rank = found.rank if rank is None else int(rank)
    world_size = found.world_size if world_size is None else int(world_size)
    if not 0 <= rank < world_size:
        raise AccelError(f"Rank {rank} does not fit a world_size of {world_size}: ranks run from 0 to world_size - 1.")
    if local_rank is None or local_rank < 0:  # older scripts pass -1 for none
        local_rank = found.local_rank if found.source and found.rank == rank else -1
    source = found.source if (rank, world_size) == (found.rank, found.world_size) else "keywords"
    return Topology(
        rank, world_size, int(local_rank) if local_rank >= 0 else rank, source, has_local_rank=local_rank >= 0
    )


def find_local_world_size(topology: Topology) -> int | None:
    """How many of the job's processes are on this host, or None if its launcher does not say."""
    # The script may have made RANK and WORLD_SIZE from an outer launcher's, so any with this job's size will do.
    for launched in _launchers(topology.world_size):
        if launched.source is not None and launched.world_size == topology.world_size:
            text = os.environ.get(_LOCAL_WORLD_SIZES[launched.source], "")
            text = text or (os.environ.get("PMI_LOCAL_SIZE", "") if launched.source == "PALS" else "")
            runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)  # SLURM lists every host's: 4(x2),3 is 4, 4 and 3
            counts = [int(count) for count, hosts in runs for _ in range(int(hosts or 1))]
            host = int(os.environ.get("SLURM_NODEID", 0)) if launched.source == "SLURM" else 0
            if host < len(counts):
                return counts[host]
    return None


def check_clash(in_use: Topology, **given: int | None) -> None:
    """Raises if a rank or count that the script gives is not the one in use."""
    for name, value in given.items():
        if value is not None and value >= 0 and value != getattr(in_use, name):
            raise AccelError(
                f"{name}={value} clashes with {name} {getattr(in_use, name)}, which is already in use "
                f"(from {in_use.source or 'a start as one process'}). Leave it out, or pass it to get_accelerator."
            )


def _is_typed_into_srun() -> bool:
    """Whether the shell of an `srun --pty bash` has started this process, which its other tasks then have not."""
    try:
        # An interactive shell gives each command a group of processes of its own, and a script does not.
        return "SLURM_PTY_PORT" in os.environ and os.getpgid(int(os.environ["SLURM_TASK_PID"])) != os.getpgid(0)
    except (KeyError, ValueError, OSError):
        return False


def _launched(world_size: int | None) -> Topology:
    """This process's place according to the launcher that started it. `world_size` is the script's own word."""
    launchers = _launchers(world_size)
    found = next(launchers, Topology())
    if found.source is None and world_size is None and not dist.is_initialized():
        _check_is_alone_under_pals()
    is_by_hand = "TORCHELASTIC_RUN_ID" not in os.environ and multiprocessing.parent_process() is None
    if found.source == "torchrun" and found.world_size > 1 and is_by_hand:
        # RANK is then a copy of an outer launcher's, which also knows the local rank and where to meet.
        outer = next((outer for outer in launchers if outer.world_size == found.world_size), None)
        if outer is not None and found.rank == outer.rank:
            return outer if found.local_rank < 0 else replace(outer, local_rank=found.local_rank)
        if outer is not None and found.rank == 0:  # the batch script made the copy, once for all tasks
            return outer
    return found


def _check_is_alone_under_pals() -> None:
    """With PMIx, PALS does not say how many processes there are. Each would take itself for the whole job."""
    rank, here = os.environ.get("PALS_RANKID"), os.environ.get("PALS_LOCAL_SIZE") or "1"
    if rank and (rank, here) != ("0", "1") and not os.environ.get("SLURM_STEP_ID"):
        raise AccelError(
            "PALS has started several processes, but no variable says how many. Set WORLD_SIZE to mpiexec's -n. "
            "If each is a job of its own, set RANK=0 and WORLD_SIZE=1."
        )


def _launchers(given_size: int | None) -> Iterator[Topology]:
    """This process's place according to each launcher around it, the innermost first."""
    for source, names in _LAUNCHERS.items():
        rank, world_size, local_rank = (os.environ.get(name) for name in names)
        if source == "PALS":
            if os.environ.get("SLURM_STEP_ID") or "MPI_LOCALRANKID" in os.environ:
                continue  # srun sets these too on a Cray, and MPICH's own launcher may run inside
            world_size = world_size or os.environ.get("WORLD_SIZE") or str(given_size or "")
            local_rank = local_rank or os.environ.get("PMI_LOCAL_RANK")
        if source == "MPICH" and local_rank is None and os.environ.get("SLURM_STEP_ID"):
            continue  # srun sets the other two itself
        if source == "SLURM":
            # A batch script has these variables too, but only srun starts the other tasks.
            if not (os.environ.get("SLURM_STEP_ID") or os.environ.get("SLURM_STEP_NUM_TASKS")) or _is_typed_into_srun():
                continue
            world_size = os.environ.get("SLURM_STEP_NUM_TASKS", world_size)
        if rank and world_size:
            try:
                yield Topology(int(rank), int(world_size), int(local_rank or -1), source)
            except ValueError:
                raise AccelError(
                    f"The variables {', '.join(names)} must be whole numbers. Fix or unset them."
                ) from None
