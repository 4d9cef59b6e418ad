"""The part of a checkpoint that differs between processes. The one that reads it gives each only its own."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from accel.checkpoint import codec
from accel.checkpoint.format import STATE_TENSORS, Content
from accel.checkpoint.registered import SMALL_BYTES, OwnState, of_rank
from accel.checkpoint.transfer import Receiver
from accel.comm.communicator import Communicator


class PerProcess(NamedTuple):
    """What `take_out` has taken from an outline."""

    processes: list[Any]
    registered: list[Any]
    tensors: dict[str, Tensor]


class Own(NamedTuple):
    """One process's part. Its states are still encoded."""

    process: Any  # the generators and the loaders' positions: rank 0's, if the layout was another
    has_same_layout: bool
    registered: list[OwnState]
    tensors: dict[str, Tensor]


def take_out(outline: Content) -> PerProcess:
    """Leaves in an outline only what all processes need, so that its size does not depend on their count."""
    state, tensors = outline.state, outline.tensors[STATE_TENSORS]
    processes, registered = state.pop("processes"), state.pop("registered_by_rank", [])
    names = [*codec.tensor_names(processes), *(name for name in tensors if name.startswith("rank-"))]
    by_owner = [(name, owners, dict(trees)) for name, owners, trees in registered]
    return PerProcess(processes, by_owner, {name: tensors.pop(name) for name in names})


def deal(comm: Communicator, call: str, saved: PerProcess | None, receiver: Receiver) -> Own:
    """Returns this process's part, with its numbers. All must call it, and the receiver's source has `saved`."""

    def with_numbers(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return dict(zip(tensors, receiver.read_here([*tensors.values()]), strict=True))

    def split() -> tuple[Sequence[Own], dict[int, dict[str, Tensor]]]:
        if saved is None:
            return [], {}
        parts = [_part_of(saved, rank, comm) for rank in range(comm.world_size)]
        large = {rank: part.tensors for rank, part in enumerate(parts) if _size(part) > SMALL_BYTES}
        small = [part._replace(tensors={}) if rank in large else part for rank, part in enumerate(parts)]
        numbers = with_numbers({name: tensor for part in small for name, tensor in part.tensors.items()})
        return [part._replace(tensors={name: numbers[name] for name in part.tensors}) for part in small], large

    parts, large = comm.run_or_raise_on_all(call, split)
    own = comm.scatter(call, parts, receiver.source)
    for rank in comm.broadcast_object(call, [*large], receiver.source):  # one at a time, which bounds the memory
        read = functools.partial(with_numbers, large.get(rank, {}))
        own.tensors.update(comm.hand_over(call, read, receiver.source, rank))
    return own


def _part_of(saved: PerProcess, rank: int, comm: Communicator) -> Own:
    topology = comm.topology
    has_same_layout = len(saved.processes) == topology.data_size
    process = saved.processes[rank // topology.tensor_size if has_same_layout else 0]
    names, registered = [*codec.tensor_names(process)], []
    for name, owners, trees in saved.registered:
        owner = owners[rank] if len(owners) == comm.world_size else 0
        registered.append(OwnState(name, len(owners), owner, trees.get(owner)))
        names += [of_rank(owner, key) for key in codec.tensor_names(trees.get(owner))]
    tensors = {name: saved.tensors[name] for name in names if name in saved.tensors}  # a shard is stored once, in full
    return Own(process, has_same_layout, registered, tensors)


def _size(part: Own) -> int:
    return sum(tensor.nbytes for tensor in part.tensors.values())
