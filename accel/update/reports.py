"""What the processes tell each other as a window closes, in one meeting."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel.comm.communicator import Communicator, by_rank, differ
from accel.data.loader import UNEQUAL_LOADERS
from accel.errors import AccelError, first_few
from accel.replicas import named_parameters
from accel.strategies.engine import CALL, UNUSED, Engine
from accel.tensors import Scalar


class Report(NamedTuple):
    weight: float | None  # None when it is on the device
    weighted_loss: float | None
    micro_batches: int
    usage: bytes
    metadata: Any
    learning_rates: tuple[float, ...]
    changed_buffers: list[str]
    orders: dict[object, object]
    wants_to_stop: bool


def on_host(value: Scalar) -> float | None:
    return None if isinstance(value, Tensor) else value


def check_alike(reports: Sequence[Report]) -> None:
    counts = [len(report.usage) for report in reports]
    if differ(counts):
        raise AccelError(
            f"The optimizers hold different numbers of parameters ({by_rank(counts)}). "
            "Add parameter groups on every process at the same step."
        )
    orders: dict[object, object] = {}
    for report in reports:
        if any(orders.setdefault(loader, order) != order for loader, order in report.orders.items()):
            raise AccelError(f"The processes' training loaders are not dealing the same batches. {UNEQUAL_LOADERS}")


def refuse_unused(reports: Sequence[Report], engine: Engine) -> None:
    for rank, report in enumerate(reports):
        if report.weight == 0 or UNUSED not in report.usage:
            continue
        kinds = dict(zip(engine.parameters, report.usage, strict=True))
        named = named_parameters(engine.models, engine.optimizers)
        if unused := [name for name, each in named.items() if each.requires_grad and kinds.get(each) == UNUSED]:
            raise AccelError(
                f"No gradient reached {first_few(unused)} on rank {rank}. "
                "Freeze what is not used, or set find_unused_parameters: true."
            )


def add_up(comm: Communicator, mine: Sequence[Scalar], reported: Sequence[Sequence[float | None]]) -> list[Scalar]:
    """Each of `mine`, summed over the processes: on the host if every process had it there, else on the device."""
    totals: list[Scalar] = []
    for value, column in zip(mine, zip(*reported, strict=True), strict=True):
        if None not in column:
            totals.append(sum(column))
        elif isinstance(value, Tensor):
            totals.append(value.float())
        else:
            totals.append(torch.full((), value, dtype=torch.float32, device=comm.runtime.device))
    pending = [total for total in totals if isinstance(total, Tensor)]
    if pending and comm.world_size > 1:
        comm.runtime.all_sum(CALL, pending)
    return totals
