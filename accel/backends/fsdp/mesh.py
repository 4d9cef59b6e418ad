"""A job's `DeviceMesh`, and the shards that lie on it.

A shard is a DTensor: split among any tensor-parallel peers, and then by rows, as `fully_shard` splits it.
"""

import functools
import itertools
import math
import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate

from accel import torch_private
from accel.comm.open_files import make_room_for_connections
from accel.comm.process_group import GradientProcessGroup
from accel.comm.topology import Topology
from accel.comm.transport import in_chunks
from accel.errors import NotOfferedError

REPLICA, SHARD, TENSOR = "replica", "shard", "tensor"
OLD_TORCH = (
    "tensor_parallel together with sharding needs torch 2.13 or later: older DTensors may put a tensor's parts in the "
    "wrong order. Upgrade torch, or set shard_size: 1."
)

# A sharded model keeps its process groups after those have ended. As garbage, they would hang a forked worker.
_kept_process_groups: list[Any] = []
_mesh_numbers = itertools.count()


class Mesh:
    """The axes of a topology that have several processes, each with this process's group along it.

    Shards lie on the `SHARD` and `TENSOR` axes only, so to DTensor each replica is a job of its own.
    """

    def __init__(self, topology: Topology, device: torch.device, timeout: float) -> None:
        self.topology = topology
        sizes = {REPLICA: topology.replica_count, SHARD: topology.shard_size, TENSOR: topology.tensor_size}
        sizes = {axis: size for axis, size in sizes.items() if size > 1 or (axis == SHARD and topology.is_offloaded)}
        if SHARD in sizes and TENSOR in sizes and torch.__version__ < "2.13":
            raise NotOfferedError(OLD_TORCH)
        ranks = torch.arange(topology.world_size, device="cpu").view(*sizes.values())
        # torch takes meshes of one name for the same, and would go on using an ended process group.
        number = next(_mesh_numbers)
        self._names = {axis: f"accel{number}_{axis}" for axis in sizes}
        self.names = tuple(self._names.values())
        self._parent: object = dist.group.WORLD
        self._all_processes: GradientProcessGroup | None = None
        if len(sizes) == 1:
            self._all_processes = GradientProcessGroup(topology, device, timeout)
            groups: list[Any] = [self._all_processes.handle or dist.group.WORLD]
            self._root = DeviceMesh.from_group(groups[0], device.type, mesh_dim_names=self.names)
        else:
            make_room_for_connections(topology.world_size)
            groups = [_own_group(ranks.movedim(dim, -1).flatten(0, -2), device, timeout) for dim in range(ranks.ndim)]
            self._root = DeviceMesh.from_group(groups, device.type, ranks, mesh_dim_names=self.names)
        self.groups: dict[str, Any] = dict(zip(sizes, groups, strict=True))
        _keep_alive(groups)

    def along(self, axis: str) -> DeviceMesh:
        """The one-dimensional mesh of this process along an axis that is in `groups`."""
        return self._root if len(self.names) == 1 else self._root[self._names[axis]]

    def all_reduce(self, axis: str, tensors: Sequence[Tensor]) -> None:
        """Sums tensors in place along an axis, if the mesh has it."""
        if axis in self.groups:
            in_chunks(tensors, functools.partial(sum_over, self._root.device_type, self.groups[axis]))

    def slices_at(self, shard: Any, position: int) -> tuple[slice, ...]:
        """Where the part of a shard lies that the process at this position in a replica holds."""
        places = dict(zip((SHARD, TENSOR), divmod(position, self.topology.tensor_size), strict=True))
        by_name = {self._names.get(axis): place for axis, place in places.items()}
        coordinate = [by_name[name] for name in shard.device_mesh.mesh_dim_names]
        return own_slices(shard.shape, shard.device_mesh, shard.placements, coordinate)

    def splits(self, axis: str, shard: Any) -> bool:
        """Whether the processes along this axis hold different parts of a tensor."""
        names = shard.device_mesh.mesh_dim_names if hasattr(shard, "device_mesh") else ()
        name = self._names.get(axis)
        return name in names and split_axis(shard.placements[names.index(name)]) is not None

    def is_first_copy(self, tensor: Tensor) -> bool:
        """Whether this is the first of the processes that hold the same numbers of a tensor, sharded or not."""
        topology = self.topology
        places = {REPLICA: topology.replica_rank, SHARD: topology.shard_rank, TENSOR: topology.tensor_rank}
        return all(not place or self.splits(axis, tensor) for axis, place in places.items())

    def close(self) -> None:
        torch_private.forget_process_groups(self._root)
        groups, self.groups = self.groups, {}
        if self._all_processes is not None:
            self._all_processes.close()
        # They may have ended with their parent. A device's are left to, as their orderly end waits for the others.
        elif self._parent is dist.group.WORLD and self._root.device_type == "cpu":
            for group in groups.values():
                dist.destroy_process_group(group)
        self._parent = None


def sum_over(device_type: str, group: Any, flat: Tensor) -> None:
    """An all-reduce on a group that carries only this type of device's tensors. Offloaded ones pass through it."""
    dist.all_reduce(carried := flat.to(device_type), group=group)
    if carried is not flat:
        flat.copy_(carried)


def _own_group(ranks_by_group: Tensor, device: torch.device, timeout: float) -> Any:
    backend = "gloo" if device.type == "cpu" else None
    return dist.new_subgroups_by_enumeration(ranks_by_group.tolist(), timedelta(seconds=timeout), backend)[0]


def _keep_alive(process_groups: Sequence[Any]) -> None:
    """Keeps these process groups, and lets go, here and now, of each earlier one that nothing else refers to."""
    earlier = [weakref.ref(group) for group in _kept_process_groups]
    _kept_process_groups.clear()
    _kept_process_groups.extend([*process_groups, *filter(None, (reference() for reference in earlier))])


def local(value: Any) -> Tensor:
    """The numbers of a shard that this process holds, not copied. Anything else is returned as it is."""
    return torch_private.local_part(value) if isinstance(value, DTensor) else value


def split_axis(placement: Placement) -> int | None:
    """The tensor's axis that a placement splits, if any. `is_shard()` misses `fully_shard`'s own on a mesh."""
    return getattr(placement, "dim", None)


def own_slices(
    shape: Sequence[int], mesh: DeviceMesh, placements: Sequence[Placement], coordinate: Sequence[int] = ()
) -> tuple[slice, ...]:
    """Where this process's part lies in a full tensor, or that at `coordinate`. The mesh's last axis splits first."""
    ranges = [range(size) for size in shape]
    for dim, placement in reversed([*enumerate(placements)]):
        if (axis := split_axis(placement)) is not None:
            width = math.ceil(len(ranges[axis]) / mesh.size(dim))
            place = coordinate[dim] if coordinate else mesh.get_local_rank(dim)
            ranges[axis] = ranges[axis][place * width : (place + 1) * width]
    return tuple(slice(span.start, span.stop) for span in ranges)


def slices_of(shard: Any) -> tuple[slice, ...]:
    """Where the part that this process holds of a shard lies in the full tensor."""
    return own_slices(shard.shape, shard.device_mesh, shard.placements)


def gather_shard(shard: Any) -> Tensor:
    """Gathers a shard, one axis of its mesh at a time. So does torch, but it logs a warning on every process."""
    if shard.device.type != shard.device_mesh.device_type:
        shard = shard.to(shard.device_mesh.device_type)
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
    if part.is_cpu and mesh.device_type != "cpu":
        return torch_private.as_dtensor(part, shape, stride, mesh, placements)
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


def shard_like(full_tensor: Tensor, shard: Any, device: torch.device | None = None) -> Tensor:
    """This process's shard of a full tensor, in the layout of another `shard`, and by default on its device."""
    return split(full_tensor, shard.device_mesh, shard.placements, device or shard.device)
