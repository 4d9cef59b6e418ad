"""Hugging Face Accelerate's interface on accel's: `from accel.accelerate import Accelerator`.

Any other name is Accelerate's own, so the rest of that import line can stay.
"""

from typing import Any

try:
    import accelerate
except ModuleNotFoundError as error:
    error.add_note("accel.accelerate builds on Hugging Face Accelerate: pip install accelerate")
    raise

from accel.accelerate.accelerator import Accelerator
from accel.accelerate.loader import skip_first_batches
from accel.accelerate.trainer import use_in_trainer

__all__ = ["Accelerator", "skip_first_batches", "use_in_trainer"]


def __getattr__(name: str) -> Any:
    return getattr(accelerate, name)
