"""The `record` key: `recorder` collects each update's fingerprint; docs/comparing-runs.md gives the format."""

from accel.tools.record.recorder import Recorder

__all__ = ["Recorder"]
