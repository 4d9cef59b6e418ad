"""The models' saved buffers: keeps them alike between processes, and remembers what a window found in them."""

from accel.buffers.shared import Buffers
from accel.buffers.watched import Statistics

__all__ = ["Buffers", "Statistics"]
