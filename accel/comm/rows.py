"""Joins tensors with a row per sample over the processes, on the device, and carries gradients back to the rows."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from accel.comm.communicator import Communicator
from accel.errors import AccelError, differ
from accel.tensors import leaves, map_tensors

T = TypeVar("T")
Place = tuple[int, ...]  # a batch's among those that are joined: they come in sorted order
GATHER = "gather(grad=True)"


class Outline(NamedTuple):
    """What the other processes must know of one batch's tensors."""

    lengths: list[int]
    forms: list[tuple[tuple[int, ...], torch.dtype]]  # each one's other axes, and its type
    have_graphs: list[bool]


def tensors_in(value: object, comm: Communicator, source: str) -> list[Tensor]:
    """The tensors in `value`, on the device. Raises unless each has rows. `source` begins the message."""
    found = [leaf for leaf in leaves(value) if leaf is not None]
    for leaf in found or [value]:
        if not isinstance(leaf, Tensor) or not leaf.ndim or leaf.layout != torch.strided or comm.is_shard(leaf):
            what = f"a tensor of shape {tuple(leaf.shape)}" if isinstance(leaf, Tensor) else f"a {type(leaf).__name__}"
            raise AccelError(
                f"{source} {what}, where it needs dense tensors with a row for each sample. "
                "Use anything else, such as a temperature, in the loss itself."
            )
    return [tensor.to(comm.device) for tensor in found]


def with_tensors(value: T, tensors: Iterable[Tensor]) -> T:
    """`value`'s containers, with these in the places of its tensors."""
    remaining = iter(tensors)
    rebuilt: T = map_tensors(lambda _: next(remaining), value)
    return rebuilt


def outline_of(tensors: Sequence[Tensor]) -> Outline:
    forms = [(tuple(tensor.shape[1:]), tensor.dtype) for tensor in tensors]
    return Outline([*map(len, tensors)], forms, [tensor.requires_grad for tensor in tensors])


class Layout:
    """Where each batch's rows lie in the joined tensors. Every process must make it from the same outlines."""

    def __init__(self, call: str, outlines: Mapping[Place, Outline]) -> None:
        self._call, listed = call, [outlines[place] for place in sorted(outlines)]
        if differ(forms := [outline.forms for outline in listed]):
            shown = dict.fromkeys(
                ", ".join(f"{('n', *axes)} {kind}" for axes, kind in rank_forms) for rank_forms in forms
            )
            raise AccelError(
                f"{call} cannot join the batches' tensors ({' and '.join([*shown][:2])}). "
                "Give all the same types and axes but for the first: pool over the sequence, or pad it to one length, "
                "such as acc.reduce(length, 'max')."
            )
        self._forms = forms[0]
        self.have_graphs = [*map(any, zip(*(outline.have_graphs for outline in listed), strict=True))]
        starts = [
            [0, *itertools.accumulate(lengths)]
            for lengths in zip(*(outline.lengths for outline in listed), strict=True)
        ]
        self._totals = [offsets[-1] for offsets in starts]
        self.rows = {
            place: [slice(*offsets[number : number + 2]) for offsets in starts]
            for number, place in enumerate(sorted(outlines))
        }

    @torch.no_grad()
    def join(self, comm: Communicator, own: Mapping[Place, Sequence[Tensor]]) -> list[Tensor]:
        """All batches' rows, given this process's. It is a sum, which any transport has, over -0.0, which is exact."""
        joined = [
            torch.full((total, *axes), -0.0, dtype=torch.int32 if kind == torch.bool else kind, device=comm.device)
            for total, (axes, kind) in zip(self._totals, self._forms, strict=True)
        ]
        for place, tensors in own.items():
            for whole, rows, tensor in zip(joined, self.rows[place], tensors, strict=True):
                whole[rows] = tensor
        comm.sum_over_data_ranks(self._call, [tensor for tensor in joined if tensor.numel()])
        return [tensor.to(kind) for tensor, (_, kind) in zip(joined, self._forms, strict=True)]


def gather(comm: Communicator, value: T, *, is_filler: bool) -> T:
    """`value` with the rows of all processes, in rank order and without fillers', in each of its tensors."""
    own = tensors_in(value, comm, f"{GATHER} got")
    own = [tensor[:0] for tensor in own] if is_filler else own
    outlines = comm.topology.per_data_rank(comm.all_gather_object(GATHER, outline_of(own)))
    if len(outlines) == 1:
        return with_tensors(value, own)
    layout = Layout(GATHER, {(rank,): rank_outline for rank, rank_outline in enumerate(outlines)})
    # Every process must take part in the backward, also one whose own rows have no graph.
    own = [
        tensor.detach().requires_grad_() if has_graph and not tensor.requires_grad else tensor
        for tensor, has_graph in zip(own, layout.have_graphs, strict=True)
    ]
    return with_tensors(value, _Gather.apply(comm, layout, *own))  # type: ignore[no-untyped-call]


class _Gather(torch.autograd.Function):
    """Each process's rows get the sum of their gradients from all processes' losses."""

    @staticmethod
    def forward(ctx: Any, comm: Communicator, layout: Layout, *own: Tensor) -> tuple[Tensor, ...]:
        place = (comm.topology.data_rank,)
        ctx.comm, ctx.rows, joined = comm, layout.rows[place], layout.join(comm, {place: own})
        ctx.mark_non_differentiable(*itertools.compress(joined, (not has_graph for has_graph in layout.have_graphs)))
        return tuple(joined)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        sums = {
            number: grad.to(torch.promote_types(grad.dtype, torch.float32), copy=True).contiguous()
            for number, grad in enumerate(gradients)
            if ctx.needs_input_grad[2 + number]
        }
        call = f"the backward of {GATHER}"
        ctx.comm.barrier(call)
        ctx.comm.sum_over_data_ranks(call, list(sums.values()))
        own = (sums[n][ctx.rows[n]].to(grad.dtype) if n in sums else None for n, grad in enumerate(gradients))
        return None, None, *own
