"""Tools that work on parameters' `.grad`: scaling it, keeping a backward pass out of it, and noticing edits of it."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from accel import torch_private
from accel.tensors import Scalar


def elements(gradient: Tensor) -> Tensor:
    """A real, dense view of a gradient's numbers. A sparse gradient must be coalesced."""
    dense = gradient.values() if gradient.is_sparse else gradient
    return torch.view_as_real(dense) if dense.is_complex() else dense


def scale(gradients: list[Tensor], factor: Scalar) -> None:
    """Multiplies the gradients in place, in one pass over them, or in none if `factor` is the number 1."""
    if gradients and (isinstance(factor, Tensor) or factor != 1):
        torch_private.multiply_all([elements(gradient) for gradient in gradients], factor)


@contextmanager
def discarded(parameters: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Hides these parameters' gradients, and throws away any that they get inside the block.

    Afterwards, the list that it yields holds the parameters that got one. `backward(inputs=...)` would be cheaper, but
    reentrant checkpointing refuses it.
    """
    kept = [parameter.grad for parameter in parameters]
    reached: list[Tensor] = []
    for parameter, gradient in zip(parameters, kept, strict=True):
        if gradient is not None:
            parameter.grad = None
    try:
        yield reached
    finally:
        for parameter, gradient in zip(parameters, kept, strict=True):
            if parameter.grad is not None:
                reached.append(parameter)
            parameter.grad = gradient


@contextmanager
def zeroed_unless(has_weight: bool | Tensor, parameters: Sequence[Tensor]) -> Iterator[None]:
    """Turns the gradients that these parameters get inside the block into zeros, NaNs too, unless `has_weight`."""
    hook = functools.partial(_keep_if, has_weight)
    handles = [parameter.register_hook(hook) for parameter in parameters if parameter.requires_grad]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def _keep_if(has_weight: bool | Tensor, gradient: Tensor | None) -> Tensor | None:
    if gradient is None:
        return None
    if not isinstance(has_weight, Tensor):
        return gradient if has_weight else torch.zeros_like(gradient)
    if gradient.is_sparse:
        gradient = gradient.coalesce()
        gradient.values().masked_fill_(~has_weight, 0)
        return gradient
    return torch.where(has_weight, gradient, 0)


@contextmanager
def cloned_after(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Copies the first gradients made inside the block. Autograd does not, and a CUDA graph would overwrite them."""
    fresh = [parameter for parameter in parameters if parameter.grad is None]
    yield
    for parameter in fresh:
        if parameter.grad is not None:
            parameter.grad = parameter.grad.clone()


class UnfinishedGradient(Tensor):
    """A gradient's class while its window is open. It counts edits through `.data`, which leave no trace otherwise."""

    __torch_function__ = torch_private.NO_TORCH_FUNCTION  # type: ignore[assignment]

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        torch.autograd.graph.increment_version(self)


class GradientGuard:
    """Notices when something other than accel has made or changed a window's gradients."""

    def __init__(self, unfinished_types: Mapping[type, type]) -> None:
        self._unfinished = unfinished_types
        self._finished = {unfinished: own for own, unfinished in unfinished_types.items()}
        self._watched: Sequence[Tensor] = ()
        self._seen: dict[int, tuple[Tensor, int]] = {}  # by the parameter's id: its gradient, and that one's version

    def watch(self, parameters: Sequence[Tensor]) -> None:
        """Takes these parameters' gradients, as they are now, to be accel's own."""
        self._watched, self._seen = parameters, {}
        for parameter in parameters:
            gradient: Any = parameter.grad
            if gradient is not None:
                self._seen[id(parameter)] = (gradient, torch_private.version(gradient))
                if unfinished := self._unfinished.get(type(gradient)):
                    gradient.__class__ = unfinished

    def accept_changes(self) -> None:
        """Watches the same parameters anew, after accel itself has changed their gradients."""
        self.watch(self._watched)

    def release(self) -> None:
        """Stops watching, and makes the gradients ordinary tensors again."""
        for gradient, _ in self._seen.values():
            if finished := self._finished.get(type(gradient)):
                gradient.__class__ = finished
        self._seen = {}

    def first_change(self, parameters: Sequence[Tensor]) -> tuple[Tensor | None, Tensor | None] | None:
        """The first gradient that is not as accel left it, as (then, now), or None if all are."""
        for parameter in parameters:
            gradient = parameter.grad
            seen, version = self._seen.get(id(parameter), (None, 0))
            if gradient is not seen or (gradient is not None and torch_private.version(gradient) != version):
                return seen, gradient
        return None
