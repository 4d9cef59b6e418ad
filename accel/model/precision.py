"""What each precision means, and fp16's loss scale."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from accel.config import Config
from accel.devices.base import Runtime
from accel.tensors import leaves, map_tensors

NEAREST_TO_OPT_LEVEL = {"O0": "fp32", "O1": "fp16", "O2": "fp16", "O3": "fp16-true"}


def choose_precision(runtime: Runtime) -> str:
    config = runtime.config
    if config.opt_level and "precision" not in config.model_fields_set:
        return runtime.resolve_precision(NEAREST_TO_OPT_LEVEL[config.opt_level].replace("fp16", runtime.usual_half))
    return runtime.resolve_precision(config.precision)


class Precision:
    def __init__(self, name: str, device: torch.device) -> None:
        self.name = name
        self.dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(name[:4])  # fp32 leaves types alone
        self.casts_weights = name.endswith("-true")
        self._device_type = device.type

    def prepare(self, model: nn.Module) -> None:
        if self.casts_weights:  # model.to(dtype) would make complex buffers real
            model.half() if self.dtype == torch.float16 else model.bfloat16()

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.dtype is None else torch.autocast(self._device_type, self.dtype)

    def run(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.dtype is None:
            return forward(*args, **kwargs)
        if self.casts_weights:
            lowered = {name: self._lower(value) for name, value in kwargs.items()}
            return map_tensors(_to_fp32, forward(*map(self._lower, args), **lowered))
        misses_autocast = self._device_type != "cuda" and not (torch.is_grad_enabled() or torch.compiler.is_compiling())
        with self.autocast(), _without_attention_fast_path() if misses_autocast else nullcontext():
            output = forward(*args, **kwargs)
        return map_tensors(_to_fp32, output)

    def _lower(self, argument: Any) -> Any:
        """A container with nothing to cast is not copied, as the forward may fill it: a cache, say."""
        if not any(isinstance(leaf, Tensor) and self._is_wide(leaf) for leaf in leaves(argument)):
            return argument
        return map_tensors(lambda tensor: tensor.to(self.dtype) if self._is_wide(tensor) else tensor, argument)

    def _is_wide(self, tensor: Tensor) -> bool:
        return tensor.is_floating_point() and tensor.dtype != self.dtype


@contextmanager
def _without_attention_fast_path() -> Iterator[None]:
    """That of nn.TransformerEncoder steps aside only for CUDA's autocast, and fails under any other."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def _to_fp32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


class LossScale:
    """Keeps fp16 gradients in range: halves on an overflow, and doubles after a run of updates without one."""

    def __init__(self, config: Config, precision: Precision) -> None:
        self._config = config
        needed = precision.dtype == torch.float16
        self.is_dynamic = needed and config.loss_scale == "dynamic"
        self.value = 1.0
        self.good_updates = 0
        if needed:
            self.value = self._bounded(2.0**16) if config.loss_scale == "dynamic" else config.loss_scale

    @property
    def can_shrink(self) -> bool:
        return self.is_dynamic and self.value > self._config.min_loss_scale

    def update(self, finite: bool) -> None:
        if not self.is_dynamic:
            return
        self.good_updates = self.good_updates + 1 if finite else 0
        if not finite:
            self.value = self._bounded(self.value / 2)
        elif self.good_updates >= self._config.loss_scale_growth_interval:
            self.value, self.good_updates = self._bounded(self.value * 2), 0

    def state(self) -> dict[str, Any]:
        return {"value": self.value if self.is_dynamic else None, "good_updates": self.good_updates}

    def restore(self, value: float | None, good_updates: int) -> None:
        if self.is_dynamic and value is not None:
            self.value, self.good_updates = self._bounded(value), good_updates

    def _bounded(self, value: float) -> float:
        return min(max(value, self._config.min_loss_scale), self._config.max_loss_scale)
