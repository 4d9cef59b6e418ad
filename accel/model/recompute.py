"""Runs a forward again, for activation checkpointing and for `backward_joint`."""

import copy
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from accel import torch_private
from accel.backends.base.device import LocalRuntime
from accel.config import Config
from accel.errors import warn
from accel.model.blocks import find_blocks
from accel.patching import MethodPatch, patches
from accel.randomness import host_state, set_host_state

# Runs a forward a second time, for its graph, as if that were the first.

_Values = dict[tuple[nn.Module, str], Any]  # attributes and buffers
_is_recomputing = ContextVar("is_recomputing", default=False)


def is_recomputing() -> bool:
    """Whether the caller is part of a forward's second run, whose writes to buffers are thrown away."""
    return _is_recomputing.get()


class Repeatable:
    """A forward through `block` whose second run sees what the first saw, and leaves no trace.

    That covers the modules' buffers and plain attributes, and the host's generators. The caller winds back a device's.
    """

    def __init__(self, block: nn.Module, forward: Callable[..., Any]) -> None:
        self._block, self._forward = block, forward
        self._has_run = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        run = self._again if self._has_run else self._first
        self._has_run = True
        return run(args, kwargs)

    def _first(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        modules = list(self._block.modules())
        self._draws = host_state()
        given = [*enumerate(args), *kwargs.items()]
        self._containers = {key: copy.copy(value) for key, value in given if isinstance(value, list | dict)}
        self._attributes: _Values = {
            (module, name): value
            for module in modules
            for name, value in vars(module).items()
            if value is None or isinstance(value, int | float | str | Tensor)
        }
        self._trained = [parameter.requires_grad for parameter in self._block.parameters()]
        before = {
            (module, name): (buffer, torch_private.version(buffer), buffer.clone())
            for module in modules
            for name, buffer in module.named_buffers(recurse=False)
        }
        output = self._forward(*args, **kwargs)
        self._overwritten = {
            place: earlier
            for place, (buffer, version, earlier) in before.items()
            # BatchNorm's kernel writes without counting it.
            if isinstance(place[0], torch_private.RunningNorm)
            or getattr(*place) is not buffer
            or torch_private.version(buffer) != version
        }
        return output

    def _again(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        containers = {key: copy.copy(value) for key, value in self._containers.items()}
        changed = {place: value for place, value in self._attributes.items() if getattr(*place, None) is not value}
        earlier = changed | {place: value.clone() for place, value in self._overwritten.items()}
        own = {place: getattr(*place, None) for place in (*self._attributes, *earlier)}
        draws = host_state()
        # A GAN may have frozen or unfrozen them since.
        pairs = zip(self._block.parameters(), self._trained, strict=True)
        switched = [parameter for parameter, was_trained in pairs if parameter.requires_grad != was_trained]
        token = _is_recomputing.set(True)
        try:
            _toggle_requires_grad(switched)
            _set_attributes(earlier)
            set_host_state(self._draws)
            named = {name: containers.get(name, value) for name, value in kwargs.items()}
            return self._forward(*(containers.get(place, value) for place, value in enumerate(args)), **named)
        finally:
            _is_recomputing.reset(token)
            _toggle_requires_grad(switched)
            _set_attributes({place: value for place, value in own.items() if getattr(*place, None) is not value})
            set_host_state(draws)


def _toggle_requires_grad(parameters: Sequence[Tensor]) -> None:
    for parameter in parameters:
        parameter.requires_grad_(not parameter.requires_grad)


def _set_attributes(values: _Values) -> None:
    for place, value in values.items():
        setattr(*place, value)


# Activation checkpointing: a block keeps only its inputs, and runs its forward again during backward.

_SET_BY_SWITCH = re.compile(r"(gradient|activation)_checkpointing|_require_grads_hook")
_SUPPORT_FLAGS = ("supports_activation_checkpointing", "supports_gradient_checkpointing")


def checkpoint_blocks(models: Sequence[nn.Module], runtime: LocalRuntime, class_names: Sequence[str]) -> None:
    """Turns activation checkpointing on for the models' blocks: those of `class_names`, or else those that repeat."""
    owners, blocks = _find_places(models, class_names)
    for owner in owners:
        _own_switch(owner)({"use_reentrant": False})
    for block in blocks:
        patches.install(_CheckpointPatch(block, runtime))
    if models and not (blocks or owners):
        warn(
            f"activation_checkpointing finds no repeated blocks in {type(models[0]).__name__}, so it saves no memory "
            "there. Name their classes in fsdp_blocks."
        )


def can_checkpoint(models: Sequence[nn.Module], config: Config) -> bool:
    """Whether `checkpointing` would save memory, and change no bit, as a graph that is compiled anew might."""
    is_compiled = any(torch_private.is_compiled(module) for model in models for module in model.modules())
    is_ruled_out = config.activation_checkpointing or config.compile or is_compiled
    return not is_ruled_out and any(_find_places(models, config.fsdp_blocks))


@contextmanager
def checkpointing(models: Sequence[nn.Module], runtime: LocalRuntime, class_names: Sequence[str]) -> Iterator[None]:
    """Is `checkpoint_blocks` for the length of a block."""
    owners, blocks = _find_places(models, class_names)
    with ExitStack() as stack:
        for owner in owners:
            stack.enter_context(_attributes_restored(owner))
            _own_switch(owner)({"use_reentrant": False})
        for block in blocks:
            stack.callback(patches.undo, patches.install(_CheckpointPatch(block, runtime)))
        yield


@contextmanager
def _attributes_restored(model: nn.Module) -> Iterator[None]:
    """Undoes a model's own switch. Its opposite would leave a hook behind, or turn off what the script had on."""
    before = {module: dict(vars(module)) for module in model.modules()}
    hooks = {module: torch_private.forward_hooks(module).copy() for module in before}
    try:
        yield
    finally:
        for module, attributes in before.items():
            for name in [name for name in vars(module) if _SET_BY_SWITCH.search(name)]:
                del vars(module)[name]
            vars(module).update({name: value for name, value in attributes.items() if _SET_BY_SWITCH.search(name)})
            for key in torch_private.forward_hooks(module).keys() - hooks[module].keys():
                del torch_private.forward_hooks(module)[key]


def _find_places(models: Sequence[nn.Module], class_names: Sequence[str]) -> tuple[list[nn.Module], list[nn.Module]]:
    """The models that have a switch of their own, and the blocks outside those."""
    # transformers' blocks write to a cache, which only the model's own switch turns off.
    modules = dict.fromkeys(module for model in models for module in model.modules())
    owners = [module for module in modules if _own_switch(module) is not None]
    taken = {module for owner in owners for module in owner.modules()}
    found = dict.fromkeys(block for model in models for block in find_blocks(model, class_names))
    # A single layer keeps only its input as it is.
    blocks = [block for block in found if next(block.children(), None) is not None]
    return owners, [block for block in blocks if taken.isdisjoint(block.modules())]


def _own_switch(module: nn.Module) -> Any:
    if not any(getattr(module, name, False) for name in _SUPPORT_FLAGS):
        return None
    return getattr(module, "activation_checkpointing_enable", None) or getattr(
        module, "gradient_checkpointing_enable", None
    )


class _CheckpointPatch(MethodPatch):
    method = "forward"

    def __init__(self, block: nn.Module, runtime: LocalRuntime) -> None:
        super().__init__(block)
        self._runtime = runtime

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not (self.is_active and torch.is_grad_enabled()):
            return self.original(*args, **kwargs)
        # A compiler takes writes to buffers out of what it recomputes.
        run = self.original if torch.compiler.is_compiling() else Repeatable(self.owner, self.original)
        # By position, since torch tells the device, and so which generator to wind back, from those alone.
        count, names = len(args), list(kwargs)

        def by_position(*values: Any) -> Any:
            return run(*values[:count], **dict(zip(names, values[count:], strict=True)))

        return self._runtime.accel_checkpoint(by_position, (*args, *kwargs.values()))
