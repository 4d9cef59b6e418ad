"""Precision through `apex.amp`, and every private name of Apex's that accel uses.

amp casts, and keeps master weights. The loss scale stays with the core and amp's own is fixed at 1, since amp's
would update at every micro-batch, before the processes agree, and turns the step after an overflow into a no-op.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from apex import amp
from torch import Tensor, nn
from torch.optim import Optimizer

from accel.config import Config
from accel.errors import AccelError
from accel.model.precision import NEAREST_TO_OPT_LEVEL, Precision
from accel.strategies.container import force_requires_grad
from accel.update import optimizer_patches as intercept

_LEVEL_FOR_PRECISION = {"fp16": "O1", "fp16-true": "O3"}


def choose_level(config: Config, precision: str) -> str | None:
    """None where amp has nothing to do: in fp32, and in bf16, which it does not know."""
    level = config.opt_level
    if level and (NEAREST_TO_OPT_LEVEL[level] == precision or (config.precision == "mixed" and level != "O0")):
        return level
    return _LEVEL_FOR_PRECISION.get(precision)


class Amp(Precision):
    """`amp.initialize` may run only once, with all models and optimizers. So it waits for the first forward."""

    def __init__(self, level: str, device: torch.device) -> None:
        super().__init__(NEAREST_TO_OPT_LEVEL[level], device)
        self.level = level
        self.casts_weights = level in ("O2", "O3")
        self.has_started = False
        self._models: list[nn.Module] = []
        self._optimizers: list[Optimizer] = []
        self._listeners: list[Callable[[], None]] = []
        self._patches: Any = None

    def prepare(self, model: nn.Module) -> None:
        if self.has_started:
            super().prepare(model)  # a late model with no optimizer needs nothing more of amp
        self._models.append(model)

    def enlist(self, optimizers: list[Optimizer], on_start: Callable[[], None]) -> None:
        if self.has_started:
            raise AccelError(
                "Apex allows one amp.initialize, which ran at the first forward, and this optimizer came later. "
                "Make every set_up() call before the first forward, or use backend: ddp."
            )
        self._optimizers += optimizers
        self._listeners.append(on_start)

    def start(self) -> None:
        if self.has_started or not self._models:
            return
        self.has_started = True
        if (earlier := getattr(amp._amp_state, "handle", None)) is not None:
            earlier._deactivate()  # of an accelerator that was never closed, which now falls back on torch's autocast
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            for optimizer in self._optimizers:
                stack.enter_context(intercept.lifted(optimizer))
                # amp would give no master copy to a parameter that is only unfrozen later.
                stack.enter_context(
                    force_requires_grad([each for group in optimizer.param_groups for each in group["params"]])
                )
            # In a list of their own, the models are cast but keep their `forward`, which amp would make a closure.
            models = nn.ModuleList(self._models)
            amp.initialize(models, self._optimizers or None, opt_level=self.level, loss_scale=1.0, verbosity=0)
            if self.level == "O1":
                self._patches = amp._amp_state.handle
                self._patches._enable_caching = False  # its cache fails on a layer that is used twice
            for optimizer in self._optimizers:
                optimizer.zero_grad()  # makes amp create the master weights, which it does lazily
            for listener in self._listeners:
                listener()

    def stop(self) -> None:
        """O1 has patched torch's functions for the whole process."""
        if self._patches is not None:
            self._patches._deactivate()

    def autocast(self) -> AbstractContextManager[Any]:
        self.start()
        return nullcontext() if self._patches is not None and self._patches._all_wrappers else super().autocast()

    def run(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.start()
        return super().run(forward, args, kwargs)


def masters_of(optimizer: Any) -> dict[Tensor, Tensor]:
    """Under O2, the fp32 copy that the optimizer steps in place of each fp16 parameter."""
    stash = getattr(optimizer, "_amp_stash", None)
    if not hasattr(stash, "all_fp32_from_fp16_params"):
        return {}
    return dict(zip(optimizer._amp_stash.all_fp16_params, optimizer._amp_stash.all_fp32_from_fp16_params, strict=True))
