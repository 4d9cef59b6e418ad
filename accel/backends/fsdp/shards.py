"""A shard is a DTensor: split among any tensor-parallel peers, and then by rows, as `fully_shard` splits it."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate

from accel import torch_private


def local(value: Any) -> Tensor:
    """The numbers of a shard that this process holds, not copied. Anything else is returned as it is."""
    return torch_private.local_part(value) if isinstance(value, DTensor) else value


def split_axis(placement: Placement) -> int | None:
    """The tensor's axis that a placement splits, if any. `is_shard()` misses `fully_shard`'s own on a mesh."""
    return getattr(placement, "dim", None)


def own_slices(shape: Sequence[int], mesh: DeviceMesh, placements: Sequence[Placement]) -> tuple[slice, ...]:
    """Where this process's part lies in a full tensor of this shape. The mesh's last axis splits first."""
    ranges = [range(size) for size in shape]
    for dim, placement in reversed([*enumerate(placements)]):
        if (axis := split_axis(placement)) is not None:
            width, place = math.ceil(len(ranges[axis]) / mesh.size(dim)), mesh.get_local_rank(dim)
            ranges[axis] = ranges[axis][place * width : (place + 1) * width]
    return tuple(slice(span.start, span.stop) for span in ranges)


def slices_of(shard: Any) -> tuple[slice, ...]:
    """Where the part that this process holds of a shard lies in the full tensor."""
    return own_slices(shard.shape, shard.device_mesh, shard.placements)


def gather_shard(shard: Any) -> Tensor:
    """Gathers a shard, one axis of its mesh at a time. So does torch, but it logs a warning on every process."""
    if shard.device_mesh.ndim > 1:
        shard = shard.redistribute(placements=[Replicate(), *shard.placements[1:]])
    full: Tensor = shard.full_tensor()
    return full


def local_rows(full_tensor: Tensor, shard_rank: int, shard_size: int) -> Tensor:
    """The rows of a gathered tensor that belong to one shard, not copied."""
    width = math.ceil(len(full_tensor) / shard_size)
    return full_tensor[shard_rank * width : (shard_rank + 1) * width]


def from_part(part: Tensor, shape: torch.Size, mesh: DeviceMesh, placements: Sequence[Placement]) -> Tensor:
    """Wraps this process's part of a tensor whose full shape is `shape`. Gradients flow back to it."""
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(part, mesh, placements, shape=shape, stride=stride)


@torch.no_grad()
def as_shard(part: Tensor, like: Any) -> Tensor:
    """Wraps this process's part of a tensor that has the shape and the layout of another shard."""
    return from_part(part, like.shape, like.device_mesh, like.placements)


@torch.no_grad()
def split(full_tensor: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], device: torch.device) -> Tensor:
    """This process's shard of a full tensor, in memory of its own on `device`."""
    part = full_tensor.detach()[own_slices(full_tensor.shape, mesh, placements)]
    part = part.to(device, copy=True, memory_format=torch.contiguous_format)
    return from_part(part, full_tensor.shape, mesh, placements)


def shard_like(full_tensor: Tensor, shard: Any) -> Tensor:
    """This process's shard of a full tensor, in the layout and on the device of another `shard`."""
    return split(full_tensor, shard.device_mesh, shard.placements, shard.device)
