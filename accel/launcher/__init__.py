"""Starts a job's processes, on torch's elastic launcher."""

from accel.launcher.function import launch

__all__ = ["launch"]
