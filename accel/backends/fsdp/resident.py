"""Parameters that are split among tensor-parallel peers and not sharded further, so that nothing is gathered."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from accel import torch_private
from accel.backends.base.gradients import STANDS_FOR
from accel.backends.fsdp.mesh import as_shard, from_part, local
from accel.backends.fsdp.plan import Place, replaced
from accel.backends.fsdp.unit import Forward, check_places


class ResidentUnit:
    """Takes a `Unit`'s place in a forward. The script sees guarded shards, and autograd their plain local parts."""

    number = -1

    def __init__(self, places: dict[Any, list[Place]]) -> None:
        self.shards, self.places = list(places), list(places.values())
        self.gathered_as = self.shards[0].dtype if places else None
        self.is_open = False
        self.inner_outputs: list[Tensor] = []
        self.parts = {shard: local(shard).detach().requires_grad_() for shard in self.shards}
        for shard, part in self.parts.items():
            vars(part)[STANDS_FOR] = shard

    def gathered(self) -> list[Tensor]:
        """The tensors that the modules hold during a forward."""
        return [getattr(*places[0]) for places in self.places]

    def run(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """Runs `forward` on DTensors whose gradients go to `parts`."""
        if self.is_open:
            return forward(*args, **kwargs)
        check_places(self.shards, self.places)
        weights: dict[Place, Tensor] = {}
        with torch_private.without_torch_function():
            for (shard, part), places in zip(self.parts.items(), self.places, strict=True):
                part.requires_grad_(shard.requires_grad)
                own = part if torch.is_grad_enabled() else part.detach()  # or the oldest torch fails in inference mode
                weights |= dict.fromkeys(places, from_part(own, shard.shape, shard.device_mesh, shard.placements))
        self.is_open = True
        try:
            with replaced(weights):
                return forward(*args, **kwargs)
        finally:
            self.is_open, self.inner_outputs = False, []

    def drop_gradients(self) -> None:
        for part in self.parts.values():
            part.grad = None


@contextmanager
def gradients_on_parts(
    units: Sequence[ResidentUnit], trained: Collection[Tensor], *, is_weightless: bool
) -> Iterator[list[Tensor]]:
    """Moves the `trained` shards' gradients to their parts, which it yields, and back."""
    parts = {shard: part for unit in units for shard, part in unit.parts.items() if shard in trained}
    with torch_private.without_torch_function():
        for shard, part in parts.items():
            part.grad = local(shard.grad)
    try:
        yield list(parts.values())
    finally:
        with torch_private.without_torch_function(), torch.no_grad():
            for shard, part in parts.items():
                if part.grad is not local(shard.grad) and not is_weightless:
                    shard.grad = None if part.grad is None else as_shard(part.grad, shard)
                part.grad = None
