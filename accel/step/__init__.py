"""The training step: windows, precision, clipping and the update."""

from accel.step.groups import UpdateGroups
from accel.step.window import Step

__all__ = ["Step", "UpdateGroups"]
