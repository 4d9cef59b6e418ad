"""Precision through `apex.amp`, and every private name of Apex's that accel uses.

amp casts, and keeps master weights. The loss scale stays with the core and amp's own is fixed at 1, since amp's
would update at every micro-batch, before the processes agree, and turns the step after an overflow into a no-op.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from apex import amp
from torch import Tensor, nn
from torch.optim import Optimizer

from accel.backends.base.device import LocalRuntime
from accel.backends.base.engine import create_optimizer_step, optimizer_parameters
from accel.backends.base.gradients import force_requires_grad
from accel.backends.base.optimizer_step import OptimizerStep
from accel.config import Config
from accel.errors import AccelError
from accel.model.precision import NEAREST_TO_OPT_LEVEL, Precision, keeping_fp32
from accel.patching import patches

_LEVEL_FOR_PRECISION = {"fp16": "O1", "fp16-true": "O3"}


def choose_level(config: Config, precision: str) -> str | None:
    """amp's level for this precision, or None where it has nothing to do: in fp32, and in bf16, which it lacks."""
    level = config.opt_level
    if level and (NEAREST_TO_OPT_LEVEL[level] == precision or (config.precision == "mixed" and level != "O0")):
        return level
    return _LEVEL_FOR_PRECISION.get(precision)


class Amp(Precision):
    """Precision by amp. `amp.initialize` takes all models and optimizers at once, so it waits for the first forward."""

    def __init__(self, level: str, config: Config, runtime: LocalRuntime) -> None:
        super().__init__(NEAREST_TO_OPT_LEVEL[level], runtime.device)
        self.level = level
        self.casts_weights = level in ("O2", "O3")
        self.has_started = False
        self.optimizer_steps: dict[Optimizer, OptimizerStep] = {}  # from the start on, through amp's own wrappers
        self._config, self._runtime = config, runtime
        self._models: list[nn.Module] = []
        self._optimizers: list[Optimizer] = []
        self._o1_handle: Any = None

    def prepare(self, model: nn.Module) -> None:
        if self.has_started:
            super().prepare(model)  # a late model with no optimizer needs nothing more of amp
        self._models.append(model)

    def add_optimizers(self, optimizers: Sequence[Optimizer]) -> None:
        if self.has_started:
            raise AccelError(
                "Apex allows one amp.initialize, which ran at the first forward, and this optimizer came later. "
                "Make every set_up() call before the first forward, or use backend: ddp."
            )
        self._optimizers += optimizers

    def start(self) -> None:
        """Runs `amp.initialize`, unless it has run or no model is set up."""
        if self.has_started or not self._models:
            return
        self.has_started = True
        if (earlier := getattr(amp._amp_state, "handle", None)) is not None:
            earlier._deactivate()  # of an accelerator that was never closed, which now falls back on torch's autocast
        with (
            torch.inference_mode(False),
            patches.uninstalled(self._optimizers, "step", "zero_grad", "add_param_group"),
            # amp would give no master weight to a parameter that is only unfrozen later.
            force_requires_grad(optimizer_parameters(self._optimizers)),
        ):
            # In a list of their own, the models are cast but keep their `forward`, which amp would make a closure.
            models = nn.ModuleList(self._models)
            with keeping_fp32(models, torch.float16) if self.casts_weights else nullcontext():
                amp.initialize(models, self._optimizers or None, opt_level=self.level, loss_scale=1.0, verbosity=0)
            if self.level == "O1":
                self._o1_handle = amp._amp_state.handle
                self._o1_handle._enable_caching = False  # its cache fails on a layer that is used twice
            for optimizer in self._optimizers:
                optimizer.zero_grad()  # makes amp create the master weights, which it does lazily
                self.optimizer_steps[optimizer] = create_optimizer_step(optimizer, self._config, self._runtime)

    def stop(self) -> None:
        """Undoes what O1 has done to torch's functions, for the whole process, and lets go of the models."""
        if self._o1_handle is not None:
            self._o1_handle._deactivate()
        self._models, self._optimizers, self.optimizer_steps = [], [], {}

    def autocast(self) -> AbstractContextManager[Any]:
        self.start()
        return nullcontext() if self._o1_handle is not None and self._o1_handle._all_wrappers else super().autocast()

    def run(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.start()
        return super().run(forward, args, kwargs)


def master_weights_of(optimizers: Sequence[Optimizer]) -> dict[Tensor, Tensor]:
    """By fp16 parameter, the fp32 copy that an optimizer steps in its place under O2."""
    masters: dict[Tensor, Tensor] = {}
    for optimizer in optimizers:
        stash: Any = getattr(optimizer, "_amp_stash", None)
        if hasattr(stash, "all_fp32_from_fp16_params"):
            masters.update(zip(stash.all_fp16_params, stash.all_fp32_from_fp16_params, strict=True))
    return masters
