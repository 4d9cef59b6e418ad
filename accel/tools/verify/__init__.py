"""`accel verify`: whether a script is the same run on one process, on several, and after a resume."""

from accel.tools.verify.report import verify

__all__ = ["verify"]
