"""Learning-rate schedules."""

import math
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from accel.config.values import suggest
from accel.errors import ConfigError

_DECAYS: dict[str, Callable[[float, float], float]] = {
    "cosine": lambda done, _: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done, _: 1 - done,
    "polynomial": lambda done, power: math.pow(1 - done, power),
}


def warmup_schedule(
    optimizer: Optimizer,
    total_steps: int,
    decay: str = "cosine",
    *,
    warmup: float = 0,
    floor: float = 0.0,
    power: float = 2.0,
) -> LambdaLR:
    """Makes a schedule of linear warm-up to each parameter group's own rate, and then decay.

    Args:
        optimizer: The optimizer whose rates it sets.
        total_steps: The updates of the whole run. After those the rate stays at the floor.
        decay: `cosine`, `linear` or `polynomial`.
        warmup: A number of updates, or if below 1 a share of `total_steps`.
        floor: The share of the peak rate at which the decay ends.
        power: The exponent of `polynomial`.

    Returns:
        A scheduler to step once per update.

    Raises:
        ConfigError: The decay is unknown, or a number is out of range.
    """
    if decay not in _DECAYS:
        raise ConfigError(f"There is no schedule '{decay}'. {suggest(decay, list(_DECAYS))}")
    warmup_steps = round(warmup * total_steps) if warmup < 1 else warmup
    if total_steps < 1 or warmup < 0 or warmup_steps > total_steps or warmup_steps % 1:
        raise ConfigError(
            f"warmup={warmup} does not fit {total_steps} updates. Give a whole number of them, or a share below 1."
        )
    if not 0 <= floor <= 1 or power <= 0:
        raise ConfigError(f"floor={floor} must be a share of the peak rate, from 0 to 1, and power={power} above 0.")
    options: dict[str, Any] = {"total_steps": total_steps, "warmup_steps": warmup_steps, "decay": decay}
    options |= {"floor": floor, "power": power}

    def factor(step: int) -> float:
        return _factor(step, **options)

    # As a partial function has them, for a resume and the check of its length. A real one would alter the saved state.
    vars(factor)["keywords"] = options
    return LambdaLR(optimizer, factor)


def _factor(step: int, *, total_steps: int, warmup_steps: float, decay: str, floor: float, power: float) -> float:
    if step < warmup_steps:
        return (step + 1) / warmup_steps  # so that the first update is not wasted on a rate of zero
    done = min(1.0, (step - warmup_steps) / max(1, total_steps - warmup_steps))
    return floor + (1 - floor) * _DECAYS[decay](done, power)
