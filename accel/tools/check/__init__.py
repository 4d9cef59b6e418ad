"""`accel check`: holds each backend that can run here to the contract."""

from accel.tools.check.command import check

__all__ = ["check"]
