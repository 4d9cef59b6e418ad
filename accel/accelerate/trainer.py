"""The hook for transformers' `Trainer`, which makes its accelerator itself."""

import importlib

from accel.accelerate.accelerator import Accelerator


def use_in_trainer() -> None:
    """Has each transformers `Trainer` that is made from now on, and so TRL's trainers, run on accel."""
    module = importlib.import_module("transformers.trainer")
    vars(module)["Accelerator"] = Accelerator
    # accel seeds each batch by its place, which the generators' saved states would undo for one update.
    setattr(module.Trainer, "_load_rng_state", lambda *_: None)  # noqa: B010
