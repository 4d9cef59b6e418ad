"""Activation checkpointing: a block keeps only its inputs, and runs its forward again during backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from accel.backends.base.device import Device
from accel.errors import warn
from accel.model.blocks import find_blocks
from accel.model.repeatable import Repeatable
from accel.patching import MethodPatch, patches

_SUPPORT_FLAGS = ("supports_activation_checkpointing", "supports_gradient_checkpointing")


def checkpoint_blocks(models: Sequence[nn.Module], device: Device, class_names: Sequence[str]) -> None:
    """Turns activation checkpointing on for the models' blocks: those of `class_names`, or else those that repeat."""
    # transformers' blocks write to a cache, which only the model's own switch turns off.
    modules: list[Any] = [module for model in models for module in model.modules()]
    switches = {module: _own_switch(module) for module in modules}
    owners = [module for module, switch in switches.items() if switch is not None]
    for owner in owners:
        switches[owner]({"use_reentrant": False})
    taken = {module for owner in owners for module in owner.modules()}
    found = (each for model in models for each in find_blocks(model, class_names))
    # A single layer keeps only its input as it is.
    blocks = [block for block in dict.fromkeys(found) if next(block.children(), None) is not None]
    for block in blocks:
        if taken.isdisjoint(block.modules()):
            patches.install(_CheckpointPatch(block, device))
    if models and not (blocks or owners):
        warn(
            f"activation_checkpointing finds no repeated blocks in {type(models[0]).__name__}, so it saves no memory "
            "there. Name their classes in fsdp_blocks."
        )


def _own_switch(module: nn.Module) -> Any:
    if not any(getattr(module, name, False) for name in _SUPPORT_FLAGS):
        return None
    return getattr(module, "activation_checkpointing_enable", None) or getattr(
        module, "gradient_checkpointing_enable", None
    )


class _CheckpointPatch(MethodPatch):
    method = "forward"

    def __init__(self, block: nn.Module, device: Device) -> None:
        super().__init__(block)
        self._device = device

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.original(*args, **kwargs)
        # A compiler takes writes to buffers out of what it recomputes.
        run = self.original if torch.compiler.is_compiling() else Repeatable(self.owner, self.original)
        # By position, since torch tells the device, and so which generator to wind back, from those alone.
        count, names = len(args), list(kwargs)

        def by_position(*values: Any) -> Any:
            return run(*values[:count], **dict(zip(names, values[count:], strict=True)))

        return self._device.checkpoint(by_position, (*args, *kwargs.values()))
