"""The training step: windows, precision, clipping and the update."""

from accel.update.groups import UpdateGroups
from accel.update.window import Step

__all__ = ["Step", "UpdateGroups"]
