"""Deals a loader's batches out to the processes."""

from accel.data.feed import Feed
from accel.data.loader import Loader

__all__ = ["Feed", "Loader"]
