"""Backward leaves each process with its shard of the summed gradients. Unsharded ones are all-reduced afterwards."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.optim import Optimizer

from accel import torch_private
from accel.backends.base.engine import BackwardPass, Engine, EngineContext, Rows, optimizer_parameters
from accel.backends.base.gradients import add_to, scale
from accel.backends.base.optimizer_step import StepCall, is_elementwise
from accel.backends.base.sharding import refuse_lost_writes
from accel.backends.base.stand_ins import standing_in
from accel.backends.fsdp import by_hand, loans, tensor_parallel, whole
from accel.backends.fsdp.collectives import BACKWARD, TrainingPass, in_lockstep
from accel.backends.fsdp.guarded import guard_dtensor
from accel.backends.fsdp.mesh import REPLICA, SHARD, TENSOR, as_shard, local, slices_of
from accel.backends.fsdp.owners import Owners
from accel.backends.fsdp.sharder import Sharder
from accel.backends.fsdp.unit import gradients_on_parts
from accel.comm.by_rank import ByRank
from accel.errors import OPTIMIZER_STEP, AccelError, differ
from accel.model.replicas import UPDATES_BETWEEN_CHECKS, named_parameters
from accel.tensors import Scalar


class FSDPEngine(Engine):
    def __init__(self, context: EngineContext, sharder: Sharder, owners: Mapping[Optimizer, Owners]) -> None:
        super().__init__(context)
        self._owners = {optimizer: owners[optimizer] for optimizer in self.optimizers if optimizer in owners}
        self._sharder, self._collectives, self._mesh = sharder, sharder.collectives, sharder.mesh
        self._kept_unsharded = ExitStack()
        self._number = sharder.calls  # of its call of set_up
        self._drops = 0  # in this window
        self._windows = 0  # that have been reduced
        self._latest_loss: Tensor | None = None  # of this window, for the check on the peers
        self._reopened: dict[Tensor, Tensor] = {}  # by shard, what an earlier reduction of this window gave it

    def refresh_parameters(self) -> None:
        for optimizer in self.optimizers:
            self._sharder.point_at_shards(optimizer)
        earlier = self.parameters
        super().refresh_parameters()
        loans.collect()
        if self.parameters is not earlier:
            for owners in self._owners.values():
                owners.deal()

    def begin_backward(self, loss: Tensor, backward_pass: BackwardPass, scope: ExitStack) -> Tensor:
        if isinstance(loss, DTensor):
            by_hand.refuse_direct_use()
        loss = super().begin_backward(loss, backward_pass, scope)
        has_weight = backward_pass.has_weight
        is_weightless = ~has_weight if isinstance(has_weight, Tensor) else not has_weight
        with torch_private.without_torch_function():  # autograd cannot know that a shard was frozen after the forward
            trained, is_last = {param for param in self.parameters if param.requires_grad}, backward_pass.is_last
        self._latest_loss = loss.detach().reshape(()) if TENSOR in self._mesh.groups else None
        other_groups = self._collectives.training  # which the same pass reaches
        if self._sharder.residents:
            if other_groups is None:
                for resident in self._sharder.residents:
                    scope.callback(resident.drop_gradients)
            parts = scope.enter_context(
                gradients_on_parts(self._sharder.residents, trained, is_weightless=backward_pass.is_weightless)
            )
            super()._isolate(parts, backward_pass, scope)
        if other_groups is not None:
            if other_groups.drops != self._drops:
                raise AccelError(
                    "backward() reached two update groups, of which only one has had its gradients dropped. "
                    "Call zero_grad() for both, or name the group with acc.backward_step(loss, optimizer)."
                )
            trained, is_last = {*trained, *other_groups.parameters}, other_groups.is_last
        self._collectives.training = TrainingPass(trained, is_weightless, self._drops, is_last)
        scope.callback(setattr, self._collectives, "training", None)
        scope.enter_context(in_lockstep(self.config, self.comm, self._collectives, BACKWARD, self._number))
        self._collectives.announce_to_peers(BACKWARD)
        if TENSOR in self._mesh.groups:
            scope.enter_context(self.comm.transport.watch(BACKWARD))
        scope.enter_context(self._kept_unsharded)
        for unit in self._collectives.units:
            if unit.is_in_a_backward_graph:
                self._kept_unsharded.enter_context(unit.kept_unsharded())
        return loss

    def end_backward(self, backward_pass: BackwardPass) -> None:
        # Even a weightless pass brings a shard the other processes' gradients.
        summed = self._collectives.pending_grads
        self._unused_before_pass = [
            param for param in self._unused_before_pass if self._drops not in summed.get(param, ())
        ]
        super().end_backward(backward_pass)
        self._kept_unsharded.close()
        for unit in self._collectives.units:
            unit.finish_backward()

    def abort_backward(self) -> None:
        self._collectives.has_failed_pass = TENSOR in self._mesh.groups
        self._kept_unsharded.close()
        for unit in (*self._sharder.roots, *self._collectives.units):
            unit.abort_backward()

    def drop(self) -> None:
        super().drop()
        for parameter in self.parameters:
            self._collectives.pending_grads.get(parameter, {}).pop(self._drops, None)
        self._drops, self._reopened = self._drops + 1, {}

    def finish_local(self) -> tuple[bytes, Any]:
        return super().finish_local()[0], self._drops

    def reduce(self, kinds: bytes, metadata: ByRank[Any]) -> float:
        merged, residents = self._with_kinds(kinds), self._resident_shards()
        for shard in (param for param in self.parameters if isinstance(param, DTensor) and param not in residents):
            by_drops = self._collectives.pending_grads.get(shard, {})
            if self._drops not in by_drops:  # no process has had a gradient for it
                shard.grad = None
            elif (pending := by_drops[self._drops]) is not None:
                part = pending[: local(shard).numel()].view_as(local(shard)).to(shard.device)
                shard.grad = as_shard(part if shard.grad is None else part + local(shard.grad), shard)
        # Where the processes have dropped differently, the update is left out, and they hold different gradients.
        if (len(self._mesh.groups) > 1 or residents) and not differ(metadata.values):
            self._reduce_on_mesh([param for param, kind in merged if kind and param in residents])
        self._all_reduce([(param, kind) for param, kind in merged if not isinstance(param, DTensor)])
        add_to(self._reopened)
        return 1.0

    def gradients(self) -> list[Tensor]:
        return [part for gradient in super().gradients() if (part := local(gradient)).numel()]

    def compute_norm(self) -> Scalar:
        with torch_private.without_torch_function():
            own = [local(grad) for grad in super().gradients() if self._mesh.is_first_copy(grad)]
        return self._norm_over_processes(own)

    def expose_gradients(self) -> None:
        with torch_private.without_torch_function():
            for parameter in self.parameters:
                guard_dtensor(parameter.grad)

    def step(self, factor: Scalar, call: StepCall) -> Any:
        loans.collect()
        refuse_lost_writes(call.optimizers)
        dealt = {optimizer: self._owners[optimizer] for optimizer in call.optimizers if optimizer in self._owners}
        if not dealt:
            return self._step_shards(factor, call)
        for owners in dealt.values():
            owners.check()
        self.scale(factor)
        with self._without_gradients([param for param in optimizer_parameters([*dealt]) if isinstance(param, DTensor)]):
            result = self._step_shards(1.0, call)
        for optimizer, owners in dealt.items():
            with self._without_gradients(optimizer_parameters([optimizer])) as gradients:
                for by_owner in owners.rounds([param for param in gradients if isinstance(param, DTensor)]):
                    with owners.whole(by_owner, gradients):
                        super().step(1.0, call._replace(optimizers=[optimizer]))
        return result

    @contextmanager
    def _without_gradients(self, parameters: Sequence[Tensor]) -> Iterator[dict[Tensor, Tensor]]:
        """Has an optimizer pass over these parameters, which keep their places. Yields their gradients."""
        taken = self._take(parameters)
        try:
            yield taken
        finally:
            for param, grad in taken.items():
                param.grad = grad

    def _step_shards(self, factor: Scalar, call: StepCall) -> Any:
        others = [own for own in self.optimizers if not (is_elementwise(own) or own in self._owners)]
        with ExitStack() as stack:
            stack.enter_context(self.comm.transport.watch(OPTIMIZER_STEP))  # an optimizer may sum over the shards
            stack.enter_context(implicit_replication())  # an optimizer's own small tensors are the same on all
            for optimizer in filter(is_elementwise, self.optimizers):
                stack.enter_context(self._on_local_parts(optimizer))
            try:
                return super().step(factor, call)
            except Exception as error:
                if not (others and (isinstance(error, whole.ShardError) or whole.is_dtensor_error(error))):
                    raise
                names = " or ".join(type(optimizer).__name__ for optimizer in others)
                raise AccelError(
                    f"{names} cannot step sharded parameters (DTensors). Use AdamW, SGD or LAMB, or backend: ddp."
                ) from error

    def end_reduction(self) -> None:
        # No later, when another process's next backward may have brought gradients that must stay.
        for parameter in self.parameters:
            self._collectives.pending_grads.pop(parameter, None)
        if unsummed := self._collectives.unsummed:
            trained = set(self.parameters)
            unsummed -= {key for key in unsummed if key[0] in trained}
        self._drops, self._latest_loss, self._reopened = 0, None, {}

    def _to_shares(self, undo: Scalar) -> None:
        """A shard's gradient waits aside, since a mesh would sum it over the replicas again."""
        self._reopened = self._take([param for param in self.parameters if isinstance(param, DTensor)])
        scale([*map(local, self._reopened.values())], undo)
        super()._to_shares(undo)

    def _resident_shards(self) -> set[Tensor]:
        return {shard for unit in self._sharder.residents for shard in unit.shards}

    def _reduce_on_mesh(self, used_residents: Sequence[Tensor]) -> None:
        """Makes the sums that `fully_shard`'s reductions have left: over the replicas, and of what it does not hold."""
        if TENSOR in self._mesh.groups:
            self._windows += 1
            if self._windows <= tensor_parallel.FIRST_UPDATES_CHECKED or self._windows % UPDATES_BETWEEN_CHECKS == 0:
                self._check_peers()
        for shard in (param for param in used_residents if param.grad is None):
            shard.grad = as_shard(torch.zeros_like(local(shard)), shard)
        unsummed = [param for param in self.parameters if (param, self._drops) in self._collectives.unsummed]
        with self.comm.transport.watch(OPTIMIZER_STEP), torch_private.without_torch_function():
            self._mesh.all_reduce(SHARD, [local(param.grad) for param in used_residents])
            self._mesh.all_reduce(REPLICA, [local(param.grad) for param in (*used_residents, *unsummed)])

    def _check_peers(self) -> None:
        trained, named = set(self.parameters), named_parameters(self.models, self.optimizers)
        unsplit = {name: p.grad for name, p in named.items() if p in trained and not self._mesh.splits(TENSOR, p)}
        tensor_parallel.check_peers(self.comm, self.runtime, self._mesh, self._latest_loss, unsplit)

    def _isolate(self, parameters: Sequence[Tensor], backward_pass: BackwardPass, scope: ExitStack) -> None:
        # The others are masked as they are reduced, a unit at a time.
        super()._isolate([param for param in parameters if not isinstance(param, DTensor)], backward_pass, scope)

    def _deal_rows(self, tensors: Mapping[Tensor, Tensor | None]) -> dict[Tensor, Rows]:
        rows = super()._deal_rows(
            {param: tensor for param, tensor in tensors.items() if not isinstance(param, DTensor)}
        )
        with torch_private.without_torch_function():
            for param, shard in tensors.items():
                if isinstance(shard, DTensor) and self._mesh.is_first_copy(shard):
                    own_rows, *others = slices_of(shard)
                    part = local(shard)
                    if others and part.shape[1] < shard.shape[1]:  # zeros stand in for its peers' columns
                        part = F.pad(part.detach(), (others[0].start, shard.shape[1] - others[0].stop))
                    rows[param] = Rows(part, own_rows.start)
        return rows

    @contextmanager
    def _on_local_parts(self, optimizer: Optimizer) -> Iterator[dict[Tensor, Tensor]]:
        """Gives an optimizer plain tensors inside the block, which it yields by shard. They skip DTensor's dispatch."""
        state = optimizer.state
        with torch_private.without_torch_function():  # a guarded shard is slow to ask
            shards: list[Any] = [param for param in optimizer_parameters([optimizer]) if isinstance(param, DTensor)]
            parts = {shard: local(shard).detach() for shard in shards}
            entries = {shard: state.pop(shard, {}) for shard in parts}
            for shard, part in parts.items():
                part.requires_grad_(shard.requires_grad).grad = local(shard.grad)
                state[shard] = {key: local(value) for key, value in entries[shard].items()}
        try:
            with standing_in(optimizer, parts):
                yield parts
        finally:
            # A write to a part does not count as one to its shard.
            torch.autograd.graph.increment_version([shard for shard, part in parts.items() if part.grad is not None])
            for shard, part in parts.items():
                for key, value in state.pop(shard).items():
                    if value is not local(entries[shard].get(key)):
                        is_part = isinstance(value, Tensor) and value.shape == part.shape
                        entries[shard][key] = as_shard(value, shard) if is_part else value
                        guard_dtensor(entries[shard][key])
                if entries[shard]:
                    state[shard] = entries[shard]


class OffloadedEngine(FSDPEngine):
    """For `offload: all`. The shards' gradients are on the host, and those of whole parameters on the device."""

    def compute_norm(self) -> Scalar:
        with torch_private.without_torch_function():
            grads = [grad for param in self.parameters if (grad := param.grad) is not None]
            own = [local(grad) for grad in grads if self._mesh.is_first_copy(grad)]
        return self._norm_over_processes([part.cpu() for part in own])

    def scale(self, factor: Scalar) -> None:
        for is_on_host in (True, False):
            scale([part for part in self.gradients() if part.is_cpu == is_on_host], float(factor))

    def _to_shares(self, undo: Scalar) -> None:
        super()._to_shares(float(undo))
