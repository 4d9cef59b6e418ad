"""The policy of an update. `step.py` tells it from top to bottom."""

from accel.update.groups import UpdateGroups
from accel.update.window import Step

__all__ = ["Step", "UpdateGroups"]
