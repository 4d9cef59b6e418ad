"""The models' saved buffers: keeps them alike between processes, and remembers what a window found in them."""

from accel.model.buffers.shared import Buffers
from accel.model.buffers.watched import Statistics

__all__ = ["Buffers", "Statistics"]
