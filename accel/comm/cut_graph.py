"""A collective's result has lost its gradient. That is harmless in a metric, and wrong in a loss."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from accel import torch_private
from accel.errors import AccelError
from accel.tensors import leaves

T = TypeVar("T")


def mark_if_cut(result: T, value: object) -> T:
    """Returns `result`, a collective's new tensors, marked if `value` went into it with a graph."""
    if torch.is_grad_enabled() and any(isinstance(leaf, Tensor) and leaf.grad_fn is not None for leaf in leaves(value)):
        _mark(result)
    return result


class CutFromGraph(Tensor):
    """A tensor that stems from such a result. A backward that it has joined raises, and `detach` makes it ordinary."""

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if torch.compiler.is_compiling():
            with torch_private.without_torch_function():
                return func(*args, **kwargs)
        if name in ("detach", "__reduce_ex__", "__deepcopy__", "__repr__", "__format__"):  # these go by its class
            args[0].__class__ = Tensor
            try:
                return func(*args, **kwargs)
            finally:
                if name != "detach":  # nn.Parameter wants a tensor and its detach() to have one class
                    args[0].__class__ = cls
        result = torch_private.NO_TORCH_FUNCTION(func, types, args, kwargs)
        if isinstance(result, Tensor | tuple | list):
            with torch_private.without_torch_function():
                if joined := [leaf for leaf in leaves(result) if isinstance(leaf, Tensor) and leaf.grad_fn is not None]:
                    for leaf in joined:
                        leaf.register_hook(_refuse)
                elif not any(result is each for each in args):  # in place, it is the script's own tensor
                    _mark(result)
        return result


def _refuse(_: Tensor) -> None:
    raise AccelError(
        "The result of acc.gather() or acc.reduce() carries no gradient, so this loss would not train what went into "
        "it. Use acc.gather(tensor, grad=True); if that is not meant, detach() it first."
    )


def _mark(value: object) -> None:
    for leaf in leaves(value):
        if type(leaf) is Tensor and leaf.is_floating_point():
            leaf.__class__ = CutFromGraph
