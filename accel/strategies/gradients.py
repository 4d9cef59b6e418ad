"""Tools that work on parameters' `.grad`: scaling it, and keeping a backward pass out of it."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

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
