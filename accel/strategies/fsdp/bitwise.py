"""`bitwise` on shards: each number is summed, measured and stepped as it would be in the whole tensor."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from accel.comm import parts
from accel.errors import OPTIMIZER_STEP, AccelError, first_few
from accel.replicas import named_parameters
from accel.strategies.bitwise import BitwiseEngine
from accel.strategies.fsdp.engine import FSDPEngine
from accel.strategies.fsdp.shards import local, local_rows
from accel.strategies.optimizer_step import is_elementwise
from accel.strategies.partition import VECTOR
from accel.strategies.stand_ins import standing_in
from accel.tensors import Scalar
from accel.torch_private import foreach

_GATHERED_BYTES = 32 * 2**20  # of gradients at once, for their norm


def check_shardable(models: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> None:
    """Raises for whatever would round differently on shards."""
    for optimizer in optimizers:
        if not is_elementwise(optimizer):
            raise AccelError(
                "bitwise on fsdp needs an element-wise optimizer of torch's, such as AdamW or SGD, with no step hook: "
                f"{type(optimizer).__name__} may sum over a tensor's shards. Use backend: ddp with shard_optimizer."
            )
    if strided := [name for name, each in named_parameters(models).items() if not each.is_contiguous()]:
        raise AccelError(
            f"bitwise on fsdp needs contiguous parameters, and {first_few(strided)} would lose their layout, and so "
            "run other kernels. Remove memory_format=torch.channels_last, or use backend: ddp."
        )


class BitwiseFSDPEngine(BitwiseEngine, FSDPEngine):
    """The shards' terms are added as backward reduces them, and those of whole parameters as each turn ends."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._padded_gradients: list[Tensor] = []  # copies, which the step that is running reads

    def end_turn(self, call: str) -> None:
        super().end_turn(call)
        self._add_waiting_terms()

    def reduce(self, kinds_by_rank: Sequence[bytes], metadata: Sequence[Any]) -> float:
        self._add_waiting_terms()
        return super().reduce(kinds_by_rank, metadata)

    def step(self, factor: Scalar) -> None:
        check_shardable((), self.optimizers)  # a hook may have been added since
        try:
            super().step(factor)
        finally:
            self._padded_gradients = []

    def gradients(self) -> list[Tensor]:
        return [*super().gradients(), *self._padded_gradients]

    def _add_waiting_terms(self) -> None:
        """Every process has just sent a message, so none is in backward."""
        terms = self._collectives.ordered_terms
        assert terms is not None
        has_repeat = terms.has_repeat
        terms.end_turn()
        if has_repeat:
            raise AccelError(
                "With bitwise on fsdp, a parameter can get only one gradient from each batch. Add the batch's losses "
                "and call backward_step() once, and checkpoint with use_reentrant=False; or use backend: ddp."
            )

    def _whole(self, gradients: list[Tensor]) -> Iterator[list[Tensor]]:
        portion: list[Tensor] = []
        size = 0
        for gradient in gradients:
            portion.append(gradient)
            size += gradient.numel() * gradient.element_size()
            if size >= _GATHERED_BYTES or gradient is gradients[-1]:
                yield self._gather(portion)
                portion, size = [], 0

    def _gather(self, gradients: list[Tensor]) -> list[Tensor]:
        rank, count = self.comm.topology.shard_rank, self.comm.topology.shard_size
        whole: dict[Tensor, Tensor] = {
            each: local(each).new_empty(each.shape) for each in gradients if isinstance(each, DTensor)
        }
        if whole:
            rows = [[local_rows(each, other, count) for each in whole.values()] for other in range(count)]
            foreach.copy_(rows[rank], [*map(local, whole)])
            parts.all_gather(self.comm, OPTIMIZER_STEP, rows)
        return [whole.get(each, each) for each in gradients]

    @contextmanager
    def _on_local_parts(self, optimizer: Optimizer) -> Iterator[dict[Tensor, Tensor]]:
        """Pads a part that is cut inside a vector of the whole tensor, so that its numbers keep their places in one."""
        with super()._on_local_parts(optimizer) as own:
            margins = {part: self._margins(shard) for shard, part in own.items() if part.grad is not None}
            margins = {part: each for part, each in margins.items() if part.numel() and any(each)}
            with _padded(optimizer, margins) as gradients:
                self._padded_gradients += gradients
                yield own

    def _margins(self, shard: Tensor) -> tuple[int, int]:
        rows = math.ceil(shard.shape[0] / self.comm.topology.shard_size)
        start = self.comm.topology.shard_rank * rows * math.prod(shard.shape[1:])
        stop = start + local(shard).numel()
        return start % VECTOR, min(-stop % VECTOR, shard.numel() - stop)


@contextmanager
def _padded(optimizer: Optimizer, margins: dict[Tensor, tuple[int, int]]) -> Iterator[list[Any]]:
    """Gives the optimizer flat copies of these parts and their state, with zeros around. Yields their gradients."""

    def pad(part: Tensor, value: Any) -> Any:
        return F.pad(value.detach().flatten(), margins[part]) if isinstance(value, Tensor) and value.ndim else value

    def cut(part: Tensor, value: Any) -> Any:
        if not (isinstance(value, Tensor) and value.ndim):
            return value
        return value.detach()[margins[part][0] :][: part.numel()].view_as(part).clone()

    padded = {part: pad(part, part).requires_grad_(part.requires_grad) for part in margins}
    for part, copy in padded.items():
        copy.grad = pad(part, part.grad)
        optimizer.state[part] = {key: pad(part, value) for key, value in optimizer.state[part].items()}
    try:
        with standing_in(optimizer, padded):
            yield [copy.grad for copy in padded.values()]
    finally:
        with torch.no_grad():
            for part, copy in padded.items():
                part.copy_(cut(part, copy))
                optimizer.state[part] = {key: cut(part, value) for key, value in optimizer.state[part].items()}
