"""Where metrics go: files on this host, and the servers of experiment trackers."""

from accel.tracking.trackers import Clock, Trackers, step_of

__all__ = ["Clock", "Trackers", "step_of"]
