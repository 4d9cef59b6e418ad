"""Checkpoints: `checkpointer` saves and loads; docs/checkpoints.md gives the format."""

from accel.checkpoint.checkpointer import Checkpointer

__all__ = ["Checkpointer"]
