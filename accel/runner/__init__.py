"""The thin runner and its hooks. They use only the Accelerator's public interface."""

from accel.runner.checkpointing import Checkpoint
from accel.runner.ema import EMA
from accel.runner.hook import Hook
from accel.runner.hooks import EarlyStopping, EmptyCache, Profiler
from accel.runner.loop import Runner
from accel.runner.metrics import Metrics
from accel.runner.progress import Progress

__all__ = ["EMA", "Checkpoint", "EarlyStopping", "EmptyCache", "Hook", "Metrics", "Profiler", "Progress", "Runner"]
