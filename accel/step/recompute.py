"""Activation checkpointing: a block keeps only its inputs, and runs its forward again during backward."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from accel import torch_private
from accel.blocks import find_blocks
from accel.runtime import Runtime
from accel.stand_in import StandIn

_Buffers = dict[tuple[nn.Module, str], Tensor]


def recompute_blocks(models: Sequence[nn.Module], runtime: Runtime) -> None:
    # transformers' blocks write to a cache, which only the model's own switch turns off.
    modules: list[Any] = [module for model in models for module in model.modules()]
    owners = [module for module in modules if getattr(module, "supports_gradient_checkpointing", False)]
    owners = [owner for owner in owners if hasattr(owner, "gradient_checkpointing_enable")]
    for owner in owners:
        owner.gradient_checkpointing_enable({"use_reentrant": False})
    taken = {module for owner in owners for module in owner.modules()}
    found = (each for model in models for each in find_blocks(model, runtime.config.fsdp_blocks))
    # A single layer keeps only its input as it is.
    blocks = [block for block in dict.fromkeys(found) if next(block.children(), None) is not None]
    for block in blocks:
        if taken.isdisjoint(block.modules()):
            block.forward = _Recomputed(block, runtime)
    if models and not (blocks or owners):
        warnings.warn(
            f"activation_checkpointing finds no repeated blocks in {type(models[0]).__name__}, so it saves no memory "
            "there. Name their classes in fsdp_blocks.",
            stacklevel=4,
        )


class _Recomputed(StandIn):
    def __init__(self, block: nn.Module, runtime: Runtime) -> None:
        super().__init__(block.forward)
        self._block, self._runtime = block, runtime

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.original(*args, **kwargs)
        # A compiler takes writes to buffers out of what it recomputes.
        run = self.original if torch.compiler.is_compiling() else _Repeatable(self._block, self.original)
        # By position, since torch tells the device, and so which generator to wind back, from those alone.
        count, names = len(args), list(kwargs)

        def by_position(*values: Any) -> Any:
            return run(*values[:count], **dict(zip(names, values[count:], strict=True)))

        return self._runtime.recompute(by_position, (*args, *kwargs.values()))


class _Repeatable:
    """A forward whose second run sees the buffers that the first saw, and leaves no trace in them."""

    def __init__(self, block: nn.Module, forward: Callable[..., Any]) -> None:
        self._block, self._forward = block, forward
        self._overwritten: _Buffers | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._overwritten is not None:
            with _standing_in({place: value.clone() for place, value in self._overwritten.items()}):
                return self._forward(*args, **kwargs)
        before = {
            (module, name): (buffer, torch_private.version(buffer), buffer.clone())
            for module in self._block.modules()
            for name, buffer in module.named_buffers(recurse=False)
        }
        output = self._forward(*args, **kwargs)
        self._overwritten = {
            place: copy
            for place, (buffer, version, copy) in before.items()
            # BatchNorm's kernel writes without counting it.
            if isinstance(place[0], torch_private.RunningNorm)
            or getattr(*place) is not buffer
            or torch_private.version(buffer) != version
        }
        return output


@contextmanager
def _standing_in(buffers: _Buffers) -> Iterator[None]:
    own = {place: getattr(*place) for place in buffers}
    try:
        for place, buffer in buffers.items():
            setattr(*place, buffer)
        yield
    finally:
        for place, buffer in own.items():
            setattr(*place, buffer)
