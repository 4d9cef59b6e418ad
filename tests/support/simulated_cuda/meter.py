"""What the simulated devices have been asked to do."""

import collections
import contextlib
import dataclasses
import traceback
import warnings
from pathlib import Path

_HERE = str(Path(__file__).parent)


@dataclasses.dataclass
class Reading:
    launches: collections.Counter = dataclasses.field(default_factory=collections.Counter)  # by op
    waits: list = dataclasses.field(default_factory=list)  # of the host for the device, each with its cause and place
    collectives: list = dataclasses.field(default_factory=list)  # each one's name and size, and the launches before it


_readings = []
warns_of_waits = False  # as after torch.cuda.set_sync_debug_mode("warn")


@contextlib.contextmanager
def measure():
    """Yields the reading for the block."""
    _readings.append(reading := Reading())
    try:
        yield reading
    finally:
        _readings.pop()


def count_launches(op, count):
    for reading in _readings:
        reading.launches[op] += count


def count_wait(cause):
    for reading in _readings:
        callers = (frame for frame in reversed(traceback.extract_stack()) if not frame.filename.startswith(_HERE))
        places = (f"{Path(frame.filename).name}:{frame.lineno}" for frame in callers)
        reading.waits.append(f"{cause} at {next(places, 'a thread of autograd')}")
    if warns_of_waits:
        warnings.warn("called a synchronizing CUDA operation", stacklevel=2)


def count_collective(op, size):
    for reading in _readings:
        reading.collectives.append((op, size, reading.launches.copy()))
