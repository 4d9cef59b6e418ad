"""Where metrics go: files on this host, and the servers of experiment trackers."""

from accel.tracking.clock import Clock, step_of
from accel.tracking.hyperparameters import Hyperparameters
from accel.tracking.media import Histogram, Image
from accel.tracking.rows import Job
from accel.tracking.trackers import Trackers, check_installed

__all__ = ["Clock", "Histogram", "Hyperparameters", "Image", "Job", "Trackers", "check_installed", "step_of"]
