"""The policy of an update. `step.py` tells it from top to bottom."""

from accel.train.groups import UpdateGroups
from accel.train.window import Step

__all__ = ["Step", "UpdateGroups"]
