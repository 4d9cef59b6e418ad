"""Deals a loader's batches out to the processes."""

from accel.data.batch_state import BatchState
from accel.data.loader import Loader

__all__ = ["BatchState", "Loader"]
