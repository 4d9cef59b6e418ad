"""Checkpoints: `checkpointer` saves and loads; docs/checkpoints.md gives the format."""

from accel.checkpoint.checkpointer import Checkpointer
from accel.checkpoint.paths import resolve
from accel.checkpoint.registered import NameTakenError, Registry, Stateful
from accel.checkpoint.state import RunState
from accel.checkpoint.url import Place
from accel.checkpoint.weights import LoadedKeys

__all__ = ["Checkpointer", "LoadedKeys", "NameTakenError", "Place", "Registry", "RunState", "Stateful", "resolve"]
