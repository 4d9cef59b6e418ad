"""The check that tensor-parallel peers compute the same wherever a model is not split."""

import math
from collections.abc import Mapping

from torch import Tensor

from accel.backends.base.device import Device
from accel.backends.base.gradients import elements
from accel.backends.fsdp.tp_plan import SUMMED_GRADIENTS
from accel.comm.communicator import Communicator
from accel.errors import OPTIMIZER_STEP, AccelError, first_few

# LoRA's first factor has a gradient of 0 in the first update, and a warm-up may keep it so in the second.
FIRST_UPDATES_CHECKED = 3
_TOLERANCE, _NOISE = 1e-3, 1e-6


def check_peers(comm: Communicator, device: Device, loss: Tensor | None, gradients: Mapping[str, Tensor]) -> None:
    """Raises on all processes if any peers' losses differ, or the norms of these gradients. It waits for the device."""
    norms = [device.norm([elements(grad.coalesce() if grad.is_sparse else grad)]) for grad in gradients.values()]
    own_loss, *own_norms = device.read([math.nan if loss is None else loss, *norms])
    reports = comm.all_gather_object(OPTIMIZER_STEP, (own_loss, dict(zip(gradients, own_norms, strict=True))))
    peers = comm.topology.tensor_size
    for rank, (their_loss, their_norms) in enumerate(reports):
        first_loss, first_norms = reports[first := rank - rank % peers]
        who = f"Ranks {first} and {rank} split the same layers, but"
        if _differ(their_loss, first_loss, 0):
            raise AccelError(
                f"{who} have different losses. They must see the same batch and make the "
                "same draws: go by acc.data_rank and acc.data_size, not by the rank. And in tp_plan, a rowwise layer "
                "must follow each colwise one."
            )
        noise = _NOISE * math.hypot(*first_norms.values())
        if names := [name for name, norm in first_norms.items() if _differ(their_norms.get(name, 0), norm, noise)]:
            raise AccelError(
                f"{who} have different gradients for {first_few(names)}. A module between a colwise and a rowwise "
                f"layer gets only a part of its gradient: give it the style {SUMMED_GRADIENTS} in tp_plan."
            )


def _differ(first: float, second: float, noise: float) -> bool:
    return math.isfinite(first + second + noise) and not math.isclose(first, second, rel_tol=_TOLERANCE, abs_tol=noise)
