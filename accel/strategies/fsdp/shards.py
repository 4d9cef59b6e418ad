"""A shard is a DTensor that is split along its first axis, as `fully_shard` splits a parameter."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from accel import torch_private


def local(value: Any) -> Tensor:
    """The numbers of a shard that this process holds, not copied. Anything else is returned as it is."""
    return torch_private.local_part(value) if isinstance(value, DTensor) else value


@torch.no_grad()
def as_shard(part: Tensor, shape: torch.Size, mesh: DeviceMesh) -> Tensor:
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(part, mesh, [Shard(0)], shape=shape, stride=stride)


def local_rows(whole: Tensor) -> Tensor:
    rows, rank = math.ceil(len(whole) / dist.get_world_size()), dist.get_rank()
    return whole[rank * rows : (rank + 1) * rows]


def shard_tensor(whole: Tensor, mesh: DeviceMesh, device: torch.device) -> Tensor:
    part = local_rows(whole.detach()).to(device, copy=True, memory_format=torch.contiguous_format)
    return as_shard(part, whole.shape, mesh)
