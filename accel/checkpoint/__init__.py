"""Checkpoints: `checkpointer` saves and loads; docs/checkpoints.md gives the format."""

from accel.checkpoint.checkpointer import Checkpointer
from accel.checkpoint.paths import resolve
from accel.checkpoint.state import RunState, Stateful
from accel.checkpoint.url import Place
from accel.checkpoint.weights import LoadedKeys

__all__ = ["Checkpointer", "LoadedKeys", "Place", "RunState", "Stateful", "resolve"]
