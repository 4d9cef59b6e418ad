"""`bitwise` on shards: each number is summed, measured and stepped as it would be in the whole tensor."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from accel.backends.base.engine import EngineContext
from accel.backends.base.gradients import copies, copy_all
from accel.backends.base.optimizer_step import StepCall, is_elementwise
from accel.backends.base.partition import VECTOR
from accel.backends.base.stand_ins import standing_in
from accel.backends.exact.engine import BitwiseEngine
from accel.backends.fsdp.engine import FSDPEngine
from accel.backends.fsdp.mesh import local, local_rows
from accel.comm import parts
from accel.comm.by_rank import ByRank
from accel.errors import OPTIMIZER_STEP, AccelError, first_few
from accel.model.replicas import named_parameters
from accel.tensors import Scalar, by_dtype, in_batches, size_in_bytes
from accel.torch_private import foreach

# For their norm, the gradients are gathered a few at a time: no more bytes than this, nor this share of them all.
_GATHERED_BYTES, _GATHERED_SHARE = 32 * 2**20, 1 / 8
_ONE_GRADIENT = (
    "With bitwise on fsdp, a parameter can get only one gradient from each batch. Add the batch's losses "
    "and call backward() once, and checkpoint with use_reentrant=False; or use backend: ddp."
)


def check_shardable(models: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> None:
    """Raises for whatever would round differently on shards."""
    for optimizer in optimizers:
        if not is_elementwise(optimizer):
            raise AccelError(
                "bitwise on fsdp needs an element-wise optimizer of torch's, such as AdamW or SGD, with no step hook: "
                f"{type(optimizer).__name__} may sum over a tensor's shards. Use backend: ddp with shard_optimizer."
            )
    laid_out = {
        name: param for name, param in named_parameters(models).items() if any(param.stride())
    }  # not empty ones
    if strided := [name for name, param in laid_out.items() if not param.is_contiguous()]:
        raise AccelError(
            f"bitwise on fsdp needs contiguous parameters, and {first_few(strided)} would lose their layout, and so "
            "run other kernels. Remove memory_format=torch.channels_last, or use backend: ddp."
        )


class BitwiseFSDPEngine(BitwiseEngine, FSDPEngine):
    """The shards' terms are added as backward reduces them, and those of whole parameters as each turn ends."""

    def __init__(self, context: EngineContext, *rest: Any) -> None:
        super().__init__(context, *rest)
        self._padded_gradients: list[Tensor] = []  # copies, which the step that is running reads

    def end_turn(self, call: str) -> None:
        super().end_turn(call)
        self._add_waiting_terms()

    def reduce(self, kinds: bytes, metadata: ByRank[Any]) -> float:
        self._add_waiting_terms()
        return super().reduce(kinds, metadata)

    def end_reduction(self) -> None:
        assert self._collectives.ordered_terms is not None
        self._collectives.ordered_terms.forget(set(self.parameters))  # those of a window that is given up half-way
        super().end_reduction()

    def reopen(self, undo: Scalar, apart: Sequence[Tensor]) -> None:
        raise AccelError(_ONE_GRADIENT)

    def step(self, factor: Scalar, call: StepCall) -> Any:
        check_shardable((), self.optimizers)  # a hook may have been added since
        try:
            return super().step(factor, call)
        finally:
            self._padded_gradients = []

    def gradients(self) -> list[Tensor]:
        return [*super().gradients(), *self._padded_gradients]

    def _add_waiting_terms(self) -> None:
        """Every process has just sent a message, so none is in backward."""
        terms = self._collectives.ordered_terms
        assert terms is not None
        for shard in filter(self.comm.is_shard, self.parameters):
            shard.grad = None  # `fully_shard` has been given only zeros for it
        has_repeat = terms.has_repeat
        terms.end_turn()
        if has_repeat:
            raise AccelError(_ONE_GRADIENT)

    def _keep_terms(self) -> None:
        """It cannot `reopen`."""

    def _whole(self, gradients: list[Tensor]) -> Iterator[list[Tensor]]:
        room = min(_GATHERED_BYTES, sum(map(size_in_bytes, gradients)) * _GATHERED_SHARE)
        return map(self._gather, in_batches(gradients, room))

    def _gather(self, gradients: list[Tensor]) -> list[Tensor]:
        rank, count = self.comm.topology.shard_rank, self.comm.topology.shard_size
        whole: dict[Tensor, Tensor] = {
            grad: local(grad).new_empty(grad.shape) for grad in gradients if isinstance(grad, DTensor)
        }
        if whole:
            rows = [[local_rows(tensor, other, count) for tensor in whole.values()] for other in range(count)]
            foreach.copy_(rows[rank], [*map(local, whole)])
            parts.all_gather(self.comm, OPTIMIZER_STEP, rows)
        return [whole.get(grad, grad) for grad in gradients]

    @contextmanager
    def _on_local_parts(self, optimizer: Optimizer) -> Iterator[dict[Tensor, Tensor]]:
        """Pads a part that is cut inside a vector of the whole tensor, so that its numbers keep their places in one."""
        with super()._on_local_parts(optimizer) as own:
            margins = {part: self._margins(shard) for shard, part in own.items() if part.grad is not None}
            margins = {part: margin for part, margin in margins.items() if part.numel() and any(margin)}
            with _padded(optimizer, margins) as gradients:
                self._padded_gradients += gradients
                yield own

    def _margins(self, shard: Tensor) -> tuple[int, int]:
        rows = math.ceil(shard.shape[0] / self.comm.topology.shard_size)
        start = self.comm.topology.shard_rank * rows * math.prod(shard.shape[1:])
        stop = start + local(shard).numel()
        return start % VECTOR, min(-stop % VECTOR, shard.numel() - stop)


@contextmanager
def _padded(optimizer: Optimizer, margins: dict[Tensor, tuple[int, int]]) -> Iterator[list[Tensor]]:
    """Gives the optimizer flat copies of these parts and their state, with zeros around. Yields their gradients."""

    def inside(part: Tensor, flat: Tensor) -> Tensor:
        return flat.detach()[margins[part][0] :][: part.numel()].view_as(part)

    def state_by_number() -> dict[tuple[Tensor, str], Tensor]:
        entries = ((part, key, value) for part in margins for key, value in optimizer.state[part].items())
        return {(part, key): value for part, key, value in entries if isinstance(value, Tensor) and value.ndim}

    def pad(tensors: list[tuple[Tensor, Any]]) -> list[Tensor]:
        flats = [value.new_empty(part.numel() + sum(margins[part])) for part, value in tensors]
        for alike in by_dtype(flats):
            foreach.zero_(alike)
        copy_all([*map(inside, (part for part, _ in tensors), flats)], [value.detach() for _, value in tensors])
        return flats

    weights, gradients = pad([(part, part) for part in margins]), pad([(part, part.grad) for part in margins])
    for part, weight, gradient in zip(margins, weights, gradients, strict=True):
        weight.requires_grad_(part.requires_grad).grad = gradient
    state = state_by_number()
    for (part, key), flat in zip(state, pad([(part, value) for (part, _), value in state.items()]), strict=True):
        optimizer.state[part][key] = flat
    try:
        with standing_in(optimizer, dict(zip(margins, weights, strict=True))):
            yield gradients
    finally:
        copy_all([part.detach() for part in margins], [*map(inside, margins, weights)])
        state = state_by_number()
        for (part, key), rows in zip(
            state, copies([inside(part, flat) for (part, _), flat in state.items()]), strict=True
        ):
            optimizer.state[part][key] = rows
