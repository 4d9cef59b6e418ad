"""Puts precision and compilation behind the model's own `forward`."""

from typing import Any

import torch
from torch import nn

from accel import torch_private
from accel.config import Config
from accel.data import BatchState
from accel.devices.base import Runtime
from accel.model.blocks import has_forward
from accel.model.precision import Precision
from accel.patching.registry import MethodPatch


def patch_forward(model: nn.Module, runtime: Runtime, precision: Precision, batch_state: BatchState) -> None:
    if not has_forward(model):
        for child in model.children():
            patch_forward(child, runtime, precision, batch_state)
    else:
        model.forward = _Forward(model, runtime, precision, batch_state)


def options_to_compile(module: nn.Module, config: Config) -> dict[str, Any] | None:
    """None if the config does not ask for it, or the script has compiled the module itself."""
    if not config.compile or torch_private.is_compiled(module):
        return None
    return config.compile if isinstance(config.compile, dict) else {}


class _Forward(MethodPatch):
    def __init__(self, model: nn.Module, runtime: Runtime, precision: Precision, batch_state: BatchState) -> None:
        super().__init__(model.forward)
        self._model, self._precision, self._batch_state = model, precision, batch_state
        options = options_to_compile(model, runtime.config)
        self._run = self.original if options is None else runtime.compile(self.original, options)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._model.training and torch.is_grad_enabled():
            self._batch_state.forward_pending = True
        return self._precision.run(self._run, args, kwargs)
