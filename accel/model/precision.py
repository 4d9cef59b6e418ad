"""What each precision does to a model's weights and forward."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from accel.backends.base.device import Device
from accel.config import Config
from accel.model.fp32_tensors import keeping_fp32
from accel.tensors import leaves, map_tensors

NEAREST_TO_OPT_LEVEL = {"O0": "fp32", "O1": "fp16", "O2": "fp16", "O3": "fp16-true"}


def choose_precision(config: Config, device: Device) -> str:
    """The precision that `precision` and `opt_level` come to on this device."""
    if config.opt_level and "precision" not in config.model_fields_set:
        return device.resolve_precision(NEAREST_TO_OPT_LEVEL[config.opt_level].replace("fp16", device.half_precision))
    return device.resolve_precision(config.precision)


class Precision:
    """One precision, by torch's autocast or by casting the weights. `dtype` is None in fp32."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.name = name
        self.dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(name[:4])
        self.casts_weights = name.endswith("-true")
        self.device, self._device_type = device, device.type

    def prepare(self, model: nn.Module) -> None:
        """Casts a model's weights, if this precision does."""
        if self.casts_weights and self.dtype is not None:
            with keeping_fp32(model, self.dtype):  # model.to(dtype) would make complex buffers real
                model.half() if self.dtype == torch.float16 else model.bfloat16()

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.dtype is None else torch.autocast(self._device_type, self.dtype)

    def run(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs a forward in this 16-bit precision, and returns its output in fp32."""
        if self.casts_weights:
            lowered = {name: self._lower(value) for name, value in kwargs.items()}
            return map_tensors(_to_fp32, forward(*map(self._lower, args), **lowered))
        misses_autocast = self._device_type != "cuda" and not (torch.is_grad_enabled() or torch.compiler.is_compiling())
        with self.autocast(), _without_attention_fast_path() if misses_autocast else nullcontext():
            output = forward(*args, **kwargs)
        return map_tensors(_to_fp32, output)

    def _lower(self, argument: Any) -> Any:
        """Casts one argument. A container with nothing to cast is not copied, as the forward may fill it."""
        if not any(isinstance(leaf, Tensor) and self._is_wide(leaf) for leaf in leaves(argument)):
            return argument
        return map_tensors(lambda tensor: tensor.to(self.dtype) if self._is_wide(tensor) else tensor, argument)

    def _is_wide(self, tensor: Tensor) -> bool:
        return tensor.is_floating_point() and tensor.dtype != self.dtype


@contextmanager
def _without_attention_fast_path() -> Iterator[None]:
    """Turns off nn.TransformerEncoder's fast path, which fails under any autocast but CUDA's."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def _to_fp32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
