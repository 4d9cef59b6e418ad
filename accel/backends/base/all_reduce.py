"""Gradients are summed once per update, after its last backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from accel.backends.base.engine import SPARSE, Engine
from accel.errors import differ
from accel.tensors import add_in_order, by_dtype
from accel.torch_private import foreach


class AllReduceEngine(Engine):
    """Sends a small model's gradients inside the update's message, where a second collective would take longer."""

    def finish_local(self) -> tuple[bytes, Tensor | None]:
        kinds, _ = super().finish_local()
        room = self.comm.transport.room_in_message()
        gradients = self.gradients() if room and SPARSE not in kinds else []
        fits = len(by_dtype(gradients)) == 1 and gradients[0].is_cpu and sum(each.nbytes for each in gradients) <= room
        return kinds, torch.cat([each.reshape(-1) for each in gradients]) if fits else None

    def reduce(self, kinds_by_rank: Sequence[bytes], metadata: Sequence[Any]) -> float:
        if differ(kinds_by_rank) or any(each is None for each in metadata):
            return super().reduce(kinds_by_rank, metadata)
        gradients, terms = self.gradients(), self.comm.topology.per_data_rank(metadata)
        add_in_order(terms, out=terms[0])
        totals = terms[0].split([each.numel() for each in gradients])
        foreach.copy_(gradients, [total.view_as(each) for total, each in zip(totals, gradients, strict=True)])
        return 1.0
