"""Where metrics go: files on this host, and the servers of experiment trackers."""

from accel.tracking.clock import Clock, step_of
from accel.tracking.trackers import Trackers

__all__ = ["Clock", "Trackers", "step_of"]
