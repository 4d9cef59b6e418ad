"""A reduce-scatter whose order of addition is fixed, and its all-gather. Both are made of all-to-alls.

A ring adds in another order for each stretch of a tensor and each process count, and so rounds differently.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from accel.comm.communicator import Communicator
from accel.comm.transport import Exchange, add_around, in_runs, split_like
from accel.torch_private import foreach

Parts = Sequence[Sequence[Tensor]]  # by rank, the tensors that it answers for; their shapes are alike on all processes


@torch.no_grad()
def reduce_scatter(comm: Communicator, call: str, parts: Parts, earlier: Sequence[Tensor] = ()) -> None:
    """Turns this process's own parts into their sums over the processes, added from rank 0 on.

    `earlier`, if given, has a term for each of those parts, which comes before all the others.
    """
    rank, dense = comm.rank, _contiguous(parts)
    for dtype, device in _kinds(dense):
        room = comm.transport.bytes_per_pair(device) // dtype.itemsize
        earlier_runs = _runs([part.contiguous() for part in earlier], dtype, room)
        for runs in itertools.zip_longest(*(_runs(parts, dtype, room) for parts in dense), fillvalue=()):
            own, size = runs[rank], _size(runs[rank])
            outgoing = [() if other == rank else run for other, run in enumerate(runs)]
            sizes = [0 if other == rank else size for other in range(len(runs))]
            with comm.transport.all_to_all(call, Exchange(outgoing, sizes, dtype, device)) as terms:
                if own:
                    add_around(own, next(earlier_runs, ()), terms[:rank], terms[rank + 1 :])
    _copy_back(parts[rank], dense[rank])


@torch.no_grad()
def all_gather(comm: Communicator, call: str, parts: Parts) -> None:
    """Overwrites each other process's parts with the values that it has for them."""
    if comm.world_size == 1:
        return
    rank, dense = comm.rank, _contiguous(parts)
    for dtype, device in _kinds(dense):
        room = comm.transport.bytes_per_pair(device) // dtype.itemsize
        for runs in itertools.zip_longest(*(_runs(parts, dtype, room) for parts in dense), fillvalue=()):
            outgoing = [() if other == rank else runs[rank] for other in range(len(runs))]
            wanted = [() if other == rank else run for other, run in enumerate(runs)]
            with comm.transport.all_to_all(call, Exchange(outgoing, [*map(_size, wanted)], dtype, device)) as flats:
                if targets := [piece for run in wanted for piece in run]:
                    foreach.copy_(targets, [*itertools.chain(*map(split_like, flats, wanted))])
    for own, copies in zip(parts, dense, strict=True):
        _copy_back(own, copies)


@torch.no_grad()
def all_to_all(
    comm: Communicator,
    call: str,
    outgoing: Mapping[int, Sequence[Tensor]],
    incoming: Mapping[int, Sequence[Tensor]],
    *,
    kinds: Sequence[tuple[torch.dtype, torch.device]],
    most: int,
) -> None:
    """Copies each tensor of `outgoing` to its counterpart in the `incoming` of that rank. Both are by rank.

    All processes must give the same `kinds` of tensors, and the same bound on the numbers between any two.
    """
    ranks = range(comm.world_size)
    for target, source in zip(incoming[comm.rank], outgoing[comm.rank], strict=True):
        target.copy_(source)
    sources, targets = (
        [() if rank == comm.rank else by_rank.get(rank, ()) for rank in ranks] for by_rank in (outgoing, incoming)
    )
    sent, dense = _contiguous(sources), _contiguous(targets)
    for dtype, device in kinds if comm.world_size > 1 else ():
        room = comm.transport.bytes_per_pair(device) // dtype.itemsize
        runs = [
            [_runs([part for part in own if part.device == device], dtype, room) for own in side]
            for side in (sent, dense)
        ]
        for _ in range(-(-most // room)):
            going, wanted = ([next(own, ()) for own in side] for side in runs)
            with comm.transport.all_to_all(call, Exchange(going, [*map(_size, wanted)], dtype, device)) as flats:
                if pieces := [piece for run in wanted for piece in run]:
                    foreach.copy_(pieces, [*itertools.chain(*map(split_like, flats, wanted))])
    for own, copies in zip(targets, dense, strict=True):
        _copy_back(own, copies)


def _kinds(parts: Parts) -> list[tuple[torch.dtype, torch.device]]:
    return [*dict.fromkeys((part.dtype, part.device) for own in parts for part in own)]


def _runs(tensors: Sequence[Tensor], dtype: torch.dtype, room: int) -> Iterator[Sequence[Tensor]]:
    return in_runs([tensor.view(-1) for tensor in tensors if tensor.dtype == dtype], room)


def _size(run: Sequence[Tensor]) -> int:
    return sum(map(Tensor.numel, run))


def _contiguous(parts: Parts) -> Parts:
    return [[part.contiguous() for part in own] for own in parts]


def _copy_back(tensors: Sequence[Tensor], copies: Sequence[Tensor]) -> None:
    for tensor, copy in zip(tensors, copies, strict=True):
        if copy is not tensor:
            tensor.copy_(copy)
