"""Checkpoints: `checkpointer` saves and loads; docs/checkpoints.md gives the format."""

from accel.checkpoint.checkpointer import Checkpointer
from accel.checkpoint.local import LocalStorage
from accel.checkpoint.paths import local_path
from accel.checkpoint.state import RunState, Stateful
from accel.checkpoint.weights import LoadedKeys

__all__ = ["Checkpointer", "LoadedKeys", "LocalStorage", "RunState", "Stateful", "local_path"]
