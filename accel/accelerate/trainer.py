"""The hook for transformers' `Trainer`, which makes its accelerator itself."""

import importlib
from typing import Any

from accel.accelerate.accelerator import Accelerator


def use_in_trainer() -> None:
    """Has each transformers `Trainer` that is made from now on, and so TRL's trainers, run on accel."""
    module: Any = importlib.import_module("transformers.trainer")
    if module.Accelerator is Accelerator:
        return
    save = module.Trainer._save_checkpoint

    def save_and_wait(trainer: Any, *args: Any, **kwargs: Any) -> None:
        """The others must give the main process their shards, which they cannot from Trainer's own collectives."""
        save(trainer, *args, **kwargs)
        trainer.accelerator.wait_for_everyone()

    module.Accelerator, module.Trainer._save_checkpoint = Accelerator, save_and_wait
    # accel seeds each batch by its place, which the generators' saved states would undo for one update.
    module.Trainer._load_rng_state = lambda *_: None
