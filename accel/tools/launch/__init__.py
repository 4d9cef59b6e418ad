"""Starts a job's processes, on torch's elastic launcher."""

from accel.tools.launch.function import launch

__all__ = ["launch"]
