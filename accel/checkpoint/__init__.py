"""Checkpoints: `checkpointer` saves and loads, and `format` and `sharded` say what the files hold."""

from accel.checkpoint.checkpointer import Checkpointer, SaveCall
from accel.checkpoint.registered import Registry, Stateful
from accel.checkpoint.rescue import Rescue
from accel.checkpoint.state import RunState
from accel.checkpoint.storage import Place
from accel.checkpoint.weights import LoadedKeys

__all__ = ["Checkpointer", "LoadedKeys", "Place", "Registry", "Rescue", "RunState", "SaveCall", "Stateful"]
