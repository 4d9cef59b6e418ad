"""A shard is a DTensor that is split along its first axis, as `fully_shard` splits a parameter."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from accel import torch_private


def local(value: Any) -> Tensor:
    """The numbers of a shard that this process holds, not copied. Anything else is returned as it is."""
    return torch_private.local_part(value) if isinstance(value, DTensor) else value


@torch.no_grad()
def as_shard(part: Tensor, shape: torch.Size, mesh: DeviceMesh) -> Tensor:
    """Wraps this process's part of a tensor whose full shape is `shape`."""
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(part, mesh, [Shard(0)], shape=shape, stride=stride)


def local_rows(full_tensor: Tensor, shard_rank: int, shard_size: int) -> Tensor:
    """The rows of a full tensor that belong to one shard, not copied."""
    rows = len(full_tensor)
    return full_tensor[first_row(rows, shard_rank, shard_size) : first_row(rows, shard_rank + 1, shard_size)]


def first_row(rows: int, shard_rank: int, shard_size: int) -> int:
    """Where one shard begins in a tensor of so many rows."""
    return shard_rank * math.ceil(rows / shard_size)


def shard_tensor(full_tensor: Tensor, mesh: DeviceMesh, device: torch.device) -> Tensor:
    """This process's shard of a full tensor, in memory of its own on `device`."""
    rows = local_rows(full_tensor.detach(), mesh.get_local_rank(), mesh.size())
    return as_shard(rows.to(device, copy=True, memory_format=torch.contiguous_format), full_tensor.shape, mesh)


def shard_like(full_tensor: Tensor, shard: Any) -> Tensor:
    """This process's shard of a full tensor, on the mesh and the device of another `shard`."""
    return shard_tensor(full_tensor, shard.device_mesh, shard.device)
