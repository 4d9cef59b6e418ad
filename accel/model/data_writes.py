"""Makes writes through `parameter.data` count, which torch's count of in-place writes leaves out."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class CountingDataWrites(TorchFunctionMode):
    """Has writes through `parameter.data` raise its version. Only for building a model, as graphs check versions."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) is Tensor.data and isinstance(parameter := args[0], nn.Parameter):
            if len(args) == 1:
                return parameter.detach()  # which shares the count
            if not _is_conversion(parameter, args[1]):
                torch.autograd.graph.increment_version(parameter)
            args = parameter, args[1].to("meta") if parameter.is_meta else args[1]
        return func(*args, **kwargs or {})


def _is_conversion(parameter: Tensor, data: Tensor) -> bool:
    """Whether `data` is what a module's `to` makes of an empty parameter."""
    return data is parameter or (data.is_meta and (data.dtype, data.stride()) != (parameter.dtype, parameter.stride()))
