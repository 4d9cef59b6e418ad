"""What a comparison comes to, and how large a gap rounding explains."""

from dataclasses import dataclass, field
from typing import Any, Literal

from accel.run_settings import Settings

Verdict = Literal["identical", "rounding", "drifted", "different"]

_TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 5e-2}
# Rounding that flips a ReLU, or the winner of a max, moves a gradient by one sample's share at once.
KINK = 3e-2


@dataclass
class Finding:
    """The result of `accel diff`. Its fields are the keys of `--json`."""

    kind: Literal["records", "checkpoints"]
    verdict: Verdict
    summary: str
    update: int | None = None  # at which the runs part
    group: int | None = None
    what: str | None = None
    parameter: str | None = None
    gap: float | None = None  # there, or else the largest
    tolerance: float | None = None
    updates_compared: int | None = None
    largest_weight_difference: float | None = None
    settings: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def tolerance(first: Settings, second: Settings) -> float:
    """The relative gap that counts as rounding. That of the finer run holds, so that a coarser precision shows."""
    both = first, second
    own = [
        max(_TOLERANCES.get(str(settings.get(key))[:4], 0) for key in ("precision", "gradient_compression"))
        for settings in both
    ]
    return max(min(own), _TOLERANCES["fp32"], *(float(settings.get("matmul_rounding", 0)) for settings in both))


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
