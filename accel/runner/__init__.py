"""The thin runner and its hooks. They use only the Accelerator's public interface."""

from accel.runner.checkpointing import Checkpoint
from accel.runner.ema import EMA
from accel.runner.hooks import EarlyStopping, EmptyCache, Hook, Profiler
from accel.runner.loop import Runner
from accel.runner.reporting import Metrics, Progress

__all__ = ["EMA", "Checkpoint", "EarlyStopping", "EmptyCache", "Hook", "Metrics", "Profiler", "Progress", "Runner"]
