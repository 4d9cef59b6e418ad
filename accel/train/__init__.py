"""The policy of an update. `update.py` tells it from top to bottom."""

from accel.train.setup import UpdateGroups
from accel.train.update import BackwardCall
from accel.train.window import Step, WindowState

__all__ = ["BackwardCall", "Step", "UpdateGroups", "WindowState"]
