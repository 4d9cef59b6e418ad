"""Each process steps its own rows of the weights, and then all gather them."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from accel import torch_private
from accel.backends.base.device import Device
from accel.backends.base.engine import Engine, optimizer_parameters, with_wrapped
from accel.backends.base.optimizer_step import StepCall
from accel.backends.base.partition import Partition, all_rows, take_rows
from accel.backends.base.stand_ins import standing_in
from accel.backends.exact.engine import BitwiseEngine
from accel.backends.zero.state import ShardedState
from accel.comm import parts
from accel.comm.communicator import Communicator
from accel.config import Config
from accel.errors import OPTIMIZER_STEP, AccelError, differ, warn
from accel.tensors import Scalar


class ShardedStepEngine(Engine):
    """Deals the parameters out, and steps this process's part."""

    def __init__(
        self,
        config: Config,
        device: Device,
        comm: Communicator,
        models: Sequence[nn.Module],
        optimizers: Sequence[Optimizer],
    ) -> None:
        super().__init__(config, device, comm, models, optimizers)
        self.partition = Partition(comm.world_size)
        self.states = {optimizer: ShardedState(optimizer, self.partition, comm) for optimizer in optimizers}
        self._shapes: dict[Tensor, torch.Size] = {}  # of all that have been seen, dealt or not
        self._unsharded = [optimizer for optimizer in optimizers if not _may_shard(optimizer)]

    def refresh_parameters(self) -> None:
        """Deals each parameter group by itself, so that a resume, which has them all at once, deals them alike."""
        earlier = self.parameters
        super().refresh_parameters()
        if self.parameters is earlier:
            return
        layers = (layer for model in self.models for layer in model.modules() if getattr(layer, "sparse", False))
        undealt: set[Tensor] = {parameter for layer in layers for parameter in layer.parameters(recurse=False)}
        undealt.update(optimizer_parameters(self._unsharded))
        whole = set(optimizer_parameters([each for each, state in self.states.items() if not state.is_by_rows]))
        for param_group in (each for optimizer in self.optimizers for each in optimizer.param_groups):
            new = [each for each in param_group["params"] if each not in self._shapes]
            self._shapes |= {each: each.shape for each in new}
            for is_trained in (True, False):  # apart, as those that are frozen may never have a state
                own = [
                    each for each in new if each.requires_grad == is_trained and each not in undealt and _has_rows(each)
                ]
                self.partition.deal([each for each in own if each in whole], may_cut=False, pool=is_trained)
                self.partition.deal([each for each in own if each not in whole], may_cut=True, pool=is_trained)

    def finish_local(self) -> tuple[bytes, Any]:
        kinds, metadata = super().finish_local()
        return kinds, (self.partition.checksum, metadata)

    def reduce(self, kinds_by_rank: Sequence[bytes], metadata: Sequence[Any]) -> float:
        if differ([checksum for checksum, _ in metadata]):
            raise AccelError(
                "shard_optimizer needs the same parameter groups, and the same frozen parameters, on every process."
            )
        return super().reduce(kinds_by_rank, [inner for _, inner in metadata])

    def step(self, factor: Scalar, call: StepCall) -> Any:
        stepped = list(self._dealt_gradients())
        self._check(stepped)
        if call.leaves_gradients:  # a fused step would scale only this process's rows
            self.scale(factor)
            factor = 1.0
        with ExitStack() as stack:
            own = {each: self._own_part(each) for each in self.parameters if each in self.partition}
            cut = {parameter: part for parameter, part in own.items() if part is not parameter}
            for optimizer, state in self.states.items():
                held = (each for each in optimizer_parameters([optimizer]) if each in cut)
                stack.enter_context(standing_in(optimizer, {p: cut[p] if state.is_by_rows else None for p in held}))
            result = super().step(factor, call)
        parts.all_gather(self.comm, OPTIMIZER_STEP, self.partition.parts({each: each.data for each in stepped}))
        torch.autograd.graph.increment_version(stepped)
        return result

    def close(self) -> None:
        for state in self.states.values():
            state.close()

    def _dealt_gradients(self) -> dict[Tensor, Tensor]:
        return {each: each.grad for each in self.parameters if each.grad is not None and each in self.partition}

    def _own_part(self, parameter: Tensor) -> Tensor:
        """The parameter itself if this process has all its rows, and else a view of those that it has."""
        rows = self.partition.rows(parameter, self.comm.rank)
        if rows == all_rows(parameter):
            return parameter
        part = take_rows(parameter.data, rows).requires_grad_(parameter.requires_grad)
        part.grad = None if parameter.grad is None else take_rows(parameter.grad, rows)
        return part

    def _check(self, stepped: Sequence[Tensor]) -> None:
        if any(each.shape != self._shapes[each] for each in self.parameters):
            raise AccelError("A parameter was resized, which shard_optimizer cannot follow. Resize it before set_up().")
        if any(each.grad is not None and each.grad.is_sparse for each in stepped):
            raise AccelError(
                "shard_optimizer cannot split a sparse gradient that no layer has declared. "
                "Use nn.Embedding(sparse=True), whose state stays whole, or make the gradient dense."
            )
        sharded = (optimizer for optimizer in self.optimizers if optimizer not in self._unsharded)
        if any(map(torch_private.has_step_hooks, with_wrapped(sharded))):
            raise AccelError(
                "With shard_optimizer, a step hook would see only this process's part of the parameters. Add the hook "
                "before set_up(), which then leaves the state whole, or move its work to after optimizer_step()."
            )


class BitwiseShardedEngine(ShardedStepEngine, BitwiseEngine):
    """Steps a part, on gradients that were summed in the order of their batches."""


def _has_rows(parameter: Tensor) -> bool:
    """Whether any stretch of its rows is one stretch of memory, as the fused kernels need."""
    if type(parameter) not in (nn.Parameter, Tensor) or parameter.layout != torch.strided or parameter.is_complex():
        return False
    formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
    return bool(parameter.ndim and parameter.numel()) and any(parameter.is_contiguous(memory_format=f) for f in formats)


def _may_shard(optimizer: Optimizer) -> bool:
    """Whether the optimizer is known to step each tensor by itself, with no hook looking on. Warns if not."""
    for part in with_wrapped([optimizer]):
        if not type(part).__module__.startswith(("torch.optim", "accel.optim")) or torch_private.has_step_hooks(part):
            warn(
                f"shard_optimizer leaves the state of {type(optimizer).__name__} whole on every process, as it or its "
                "step hook may look at all parameters at once. To save that memory, use an optimizer of torch's."
            )
            return False
    return True
