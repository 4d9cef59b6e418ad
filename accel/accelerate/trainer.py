"""The hook for transformers' `Trainer`, which makes its accelerator itself."""

import functools
import importlib
from typing import Any

from accel.accelerate.accelerator import Accelerator


def use_in_trainer() -> None:
    """Has each transformers `Trainer` that is made from now on, and so TRL's trainers, run on accel."""
    module: Any = importlib.import_module("transformers.trainer")
    if module.Accelerator is Accelerator:
        return
    save_model = module.Trainer.save_model

    # The others must give the main process their shards, which they cannot from Trainer's own collectives.
    @functools.wraps(save_model)
    def save_and_wait(trainer: Any, *args: Any, **kwargs: Any) -> None:
        save_model(trainer, *args, **kwargs)
        if trainer.control.should_save:  # a script's own call may be on the main process alone
            trainer.accelerator.wait_for_everyone()

    class WaitForOptimizerState(module.TrainerCallback):  # type: ignore[misc]
        def on_save(self, *_: Any, optimizer: Any, **__: Any) -> None:
            optimizer.acc.barrier()

    module.Accelerator, module.Trainer.save_model = Accelerator, save_and_wait
    module.DEFAULT_CALLBACKS = [*module.DEFAULT_CALLBACKS, WaitForOptimizerState]
    # accel seeds each batch by its place, which the generators' saved states would undo for one update.
    module.Trainer._load_rng_state = lambda *_: None
