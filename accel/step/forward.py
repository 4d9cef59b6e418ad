"""Puts precision and compilation behind the model's own `forward`."""

from typing import Any

import torch
from torch import Tensor, nn

from accel import torch_private
from accel.data import Feed
from accel.step.precision import Precision
from accel.step.stand_in import StandIn
from accel.tensors import map_tensors


def take_over_forward(model: nn.Module, precision: Precision, feed: Feed, compile: bool | dict[str, Any]) -> None:
    if getattr(model.forward, "__func__", None) is nn.Module.forward:  # a ModuleDict, say: its children are called
        for child in model.children():
            take_over_forward(child, precision, feed, compile)
    else:
        model.forward = _Forward(model, precision, feed, compile)


class _Forward(StandIn):
    def __init__(self, model: nn.Module, precision: Precision, feed: Feed, compile: bool | dict[str, Any]) -> None:
        super().__init__(model.forward)
        self._model, self._precision, self._feed = model, precision, feed
        self._run = self.original
        if compile and not torch_private.is_compiled(model):
            self._run = torch.compile(self.original, **({} if compile is True else compile))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._model.training and torch.is_grad_enabled():
            self._feed.forward_pending = True
        precision = self._precision
        if precision.dtype is None:
            return self._run(*args, **kwargs)
        if precision.casts_weights:
            args, kwargs = map_tensors(self._lower, (args, kwargs))
            return map_tensors(_to_fp32, self._run(*args, **kwargs))
        with torch.autocast(precision.device_type, precision.dtype):
            output = self._run(*args, **kwargs)
        return map_tensors(_to_fp32, output)

    def _lower(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._precision.dtype) if tensor.is_floating_point() else tensor


def _to_fp32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
