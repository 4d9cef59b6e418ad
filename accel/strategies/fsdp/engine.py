"""Backward leaves each process with its shard of the summed gradients. Whole parameters are summed as on `ddp`."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.optim import Optimizer

from accel.errors import AccelError
from accel.strategies import gradients as clipping
from accel.strategies.engine import CALL, BackwardPass, Engine
from accel.strategies.fsdp import state_hooks as by_hand
from accel.strategies.fsdp.collectives import BACKWARD, Training
from accel.strategies.fsdp.guarded import GuardedDTensor, guard_dtensor
from accel.strategies.fsdp.sharder import Sharder
from accel.strategies.fsdp.shards import as_shard, local
from accel.strategies.optimizer_step import is_elementwise
from accel.tensors import Scalar


class ShardedEngine(Engine):
    unfinished_types: Mapping[type, type] = {**Engine.unfinished_types, DTensor: GuardedDTensor}

    def __init__(self, sharder: Sharder, models: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> None:
        super().__init__(sharder.comm, models, optimizers)
        self._sharder, self._collectives = sharder, sharder.collectives
        self._is_closing = False

    def listed_parameters(self) -> list[Tensor]:
        for optimizer in self.optimizers:
            self._sharder.adopt(optimizer)
        return super().listed_parameters()

    def backward(self, loss: Tensor, how: BackwardPass) -> None:
        if isinstance(loss, DTensor):
            by_hand.refuse_direct_use()
        self._collectives.training = Training(set(self.parameters), how.counts)
        try:
            with self._collectives.in_lockstep(self.comm, BACKWARD):
                with ExitStack() as stack:
                    for unit in self._collectives.units:
                        if unit.is_in_a_backward_graph:
                            stack.enter_context(unit.kept_unsharded())
                    super().backward(loss, how)
                for unit in self._collectives.units:
                    unit.settle()
        finally:
            self._collectives.training = None

    def usage(self) -> bytes:
        self._is_closing = True
        return super().usage()

    def reduce(self, usages: Sequence[bytes], metadata: Sequence[Any]) -> float:
        for shard in (each for each in self.parameters if isinstance(each, DTensor)):
            if shard not in self._collectives.used:
                shard.grad = None
            elif (pending_grads := self._collectives.pending_grads.get(shard)) is not None:
                part = pending_grads[: local(shard).numel()].view_as(local(shard))
                part = part if shard.grad is None else part + local(shard.grad)
                shard.grad = as_shard(part, shard.shape, shard.device_mesh)
        self.sum([(parameter, kind) for parameter, kind in self.merge(usages) if not isinstance(parameter, DTensor)])
        return 1.0

    def gradients(self) -> list[Tensor]:
        return [part for gradient in super().gradients() if (part := local(gradient)).numel()]

    def norm(self) -> Scalar:
        # Each process adds its shards, and rank 0 what all have.
        mine = [each for each in super().gradients() if isinstance(each, DTensor) or self.comm.rank == 0]
        norm = clipping.total_norm([clipping.elements(part) for each in mine if (part := local(each)).numel()])
        if self.runtime.device.type == "cpu":
            return math.hypot(*self.comm.all_gather_object(CALL, float(norm)))
        square = (norm if isinstance(norm, Tensor) else torch.zeros((), device=self.runtime.device)).double().square()
        self.runtime.all_sum(CALL, [square])
        return square.sqrt().float()

    def show_gradients(self) -> None:
        for parameter in self.parameters:
            guard_dtensor(parameter.grad)

    def step(self, factor: Scalar) -> None:
        if not all(map(is_elementwise, self.optimizers)):  # its code may be the script's own
            self.show_gradients()
        with ExitStack() as stack:
            stack.enter_context(implicit_replication())  # an optimizer's own small tensors are the same on all
            for optimizer in filter(is_elementwise, self.optimizers):
                stack.enter_context(_on_local_parts(optimizer))
            try:
                super().step(factor)
            except RuntimeError as error:
                if not re.search("sharding|DTensor", str(error), re.IGNORECASE):
                    raise
                names = " or ".join(type(each).__name__ for each in self.optimizers if not is_elementwise(each))
                raise AccelError(
                    f"{names} cannot step sharded parameters (DTensors). Use AdamW, SGD or LAMB, or backend: ddp."
                ) from error

    def before_loading(self) -> None:
        self._is_closing = True
        self.clear()

    def clear(self) -> None:
        """A `zero_grad` here may come after another process's backward, whose gradients must stay."""
        super().clear()
        for parameter in self.parameters if self._is_closing else ():
            self._collectives.used.discard(parameter)
            self._collectives.pending_grads.pop(parameter, None)
        self._is_closing = False


@contextmanager
def _on_local_parts(optimizer: Optimizer) -> Iterator[None]:
    """For this step it holds plain tensors, which the fused kernels take, and which skip DTensor's dispatch."""
    groups, state = optimizer.param_groups, optimizer.state
    originals = [group["params"] for group in groups]
    parts = {each: local(each).detach() for listed in originals for each in listed if isinstance(each, DTensor)}
    entries = {shard: state.pop(shard, {}) for shard in parts}
    for shard, part in parts.items():
        part.grad = None if shard.grad is None else local(shard.grad)
        state[part] = {key: local(value) for key, value in entries[shard].items()}
    try:
        for group, listed in zip(groups, originals, strict=True):
            group["params"] = [parts.get(parameter, parameter) for parameter in listed]
        yield
    finally:
        for group, listed in zip(groups, originals, strict=True):
            group["params"] = listed
        for shard, part in parts.items():
            for key, value in state.pop(part).items():
                if value is not local(entries[shard].get(key)):
                    is_part = isinstance(value, Tensor) and value.shape == part.shape
                    entries[shard][key] = as_shard(value, shard.shape, shard.device_mesh) if is_part else value
            if entries[shard]:
                state[shard] = entries[shard]
