"""`accel diff`: `runs` and `checkpoints` each come to a `Finding`, which `command` prints."""

from accel.tools.diff.command import diff

__all__ = ["diff"]
