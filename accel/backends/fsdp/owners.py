"""For an optimizer whose kernels need whole, plain tensors, as those with block-wise quantised state do.

Each parameter has an owner in every replica, which keeps all its state. For the step, its weight and gradient go there,
and the weight comes back. So the numbers are those of one process, and each has 1/n of the state.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from accel.backends.base.partition import Partition
from accel.backends.base.stand_ins import standing_in
from accel.backends.fsdp.mesh import Mesh, local
from accel.backends.zero import ShardedState
from accel.comm import parts
from accel.comm.communicator import Communicator
from accel.errors import OPTIMIZER_STEP, NotOfferedError
from accel.tensors import in_batches, size_in_bytes
from accel.torch_private import has_own_step_hooks

# Each steps every tensor by itself, and counts by tensor. timm's Muon would take another formula for a DTensor.
_LIBRARIES = ("bitsandbytes.optim", "torchao.optim.adam", "timm.optim.muon")

Round = Sequence[Sequence[Any]]  # by position in a replica, the shards that its process steps


def needs_owners(optimizer: Optimizer) -> bool:
    return any(kind.__module__.startswith(_LIBRARIES) for kind in type(optimizer).__mro__)


class Owners:
    """Deals one optimizer's sharded parameters out."""

    def __init__(self, optimizer: Optimizer, comm: Communicator, mesh: Mesh) -> None:
        self._optimizer, self._comm, self._mesh = optimizer, comm, mesh
        self._count = comm.world_size // comm.topology.replica_count
        self._position, self._first = comm.rank % self._count, comm.rank - comm.rank % self._count
        self.partition = Partition(self._count)
        self.state = ShardedState(optimizer, self.partition, self._position, comm.device)

    def deal(self) -> None:
        """Each parameter group by itself, so that a resume, which has them all at once, deals them alike."""
        for param_group in self._optimizer.param_groups:
            shards = [param for param in param_group["params"] if isinstance(param, DTensor)]
            for is_trained in (True, False):
                own = (shard for shard in shards if shard.requires_grad == is_trained)
                self.partition.deal(own, may_cut=False, pool=is_trained)
            for shard in (shard for shard in shards if self._position not in self.partition.shares(shard)):
                self._optimizer.state.pop(shard, None)  # which a load has given to all, as its group was new

    def check(self) -> None:
        """Raises if code of the script's runs in the step, since that is called several times, on copies."""
        kind = type(self._optimizer)
        if has_own_step_hooks(self._optimizer) or not kind.step.__module__.startswith(_LIBRARIES):
            raise NotOfferedError(
                f"On fsdp, {kind.__name__} steps a few tensors at a time, so it cannot have a step hook, or a "
                "subclass's step. Put those lines around optimizer.step(), or use backend: ddp."
            )

    def rounds(self, shards: Sequence[Tensor]) -> Iterator[Round]:
        """No process gets more bytes in one than the largest tensor has."""
        by_owner: list[list[Tensor]] = [[] for _ in range(self._count)]
        for shard in sorted(shards, key=size_in_bytes, reverse=True):
            by_owner[min(self.partition.shares(shard))].append(shard)
        room = max(map(size_in_bytes, shards), default=0)
        return itertools.zip_longest(*(in_batches(own, room) for own in by_owner if shards), fillvalue=())

    @contextmanager
    def whole(self, by_owner: Round, gradients: Mapping[Tensor, Tensor]) -> Iterator[None]:
        """Inside the block, the optimizer holds whole copies of this process's shards of a round, with gradients."""
        own = by_owner[self._position]
        weights, grads = ([local(shard).new_empty(shard.shape) for shard in own] for _ in range(2))
        weight_parts = [[local(shard).detach() for shard in shards] for shards in by_owner]
        self._move(by_owner, weight_parts, weights, to_owners=True)
        self._move(by_owner, [[local(gradients[s]) for s in shards] for shards in by_owner], grads, to_owners=True)
        for weight, grad in zip(weights, grads, strict=True):
            weight.requires_grad_().grad = grad
        with standing_in(self._optimizer, dict(zip(own, weights, strict=True))):
            yield
        self._move(by_owner, weight_parts, [weight.detach() for weight in weights], to_owners=False)
        torch.autograd.graph.increment_version([*itertools.chain(*by_owner)])

    def _move(self, by_owner: Round, held: Round, wholes: Sequence[Tensor], *, to_owners: bool) -> None:
        """Copies between the parts that this process has `held` of each owner's tensors, and its own `wholes`."""
        pairs = [*zip(by_owner[self._position], wholes, strict=True)]
        views = [[whole[self._mesh.slices_at(shard, other)] for shard, whole in pairs] for other in range(self._count)]
        outgoing, incoming = (held, views) if to_owners else (views, held)
        sizes = [sum(map(Tensor.numel, shards)) for shards in by_owner]
        kinds = dict.fromkeys((shard.dtype, shard.device) for shards in by_owner for shard in shards)
        parts.all_to_all(
            self._comm,
            OPTIMIZER_STEP,
            dict(enumerate(outgoing, self._first)),
            dict(enumerate(incoming, self._first)),
            kinds=[*kinds],
            most=max(sizes),
        )
