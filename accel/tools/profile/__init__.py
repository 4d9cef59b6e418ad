"""`accel profile`: where a script's time and memory go, and what to try."""

from accel.tools.profile.report import profile

__all__ = ["profile"]
