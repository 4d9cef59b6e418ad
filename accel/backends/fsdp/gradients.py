"""The classes of the sharded gradients that a script should not read, and is warned of."""

from collections.abc import Callable
from typing import Any

from accel import torch_private
from accel.backends.base.guard import METADATA, PARTIAL, warn_if_read
from accel.backends.fsdp.guarded import GuardedDTensor
from accel.tensors import leaves


class PartialDTensor(GuardedDTensor):
    """A shard's gradient while its window is open."""

    __slots__ = ()
    message = PARTIAL

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_metadata = getattr(func, "__name__", "") in METADATA
        gradients: list[Any] = [] if is_metadata else [each for each in leaves((args, kwargs)) if type(each) is cls]
        if not gradients:
            return torch_private.NO_TORCH_FUNCTION(func, types, args, kwargs)
        warn_if_read(func, cls.message)
        for gradient in gradients:
            gradient.__class__ = GuardedDTensor
        return func(*args, **kwargs)


class StrayDTensor(PartialDTensor):
    """What a shard has for a gradient after the script's own `backward()`: NaN."""

    __slots__ = ()
    message = (
        "This line reads a gradient from the script's own backward(), which on fsdp is NaN. "
        "To train, call set_up(model, optimizer) and acc.backward_step(loss); make a hand-written update an Optimizer."
    )
