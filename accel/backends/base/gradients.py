"""Tools for parameters' `.grad`: scaling it, keeping a backward pass out of it, and handing it to a library."""

import functools
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from accel import torch_private
from accel.tensors import Scalar, by_dtype
from accel.torch_private import foreach, local_part

# The attribute by which a tensor in autograd's graph names the parameter that gets its gradient, if that is another.
STANDS_FOR = "_accel_stands_for"
_thread = threading.local()


class OwnHook(functools.partial[Tensor]):
    """A backend's hook on a parameter. It runs in each pass, where the script's waits for the final gradient."""


def plain_backward(*args: Any, **kwargs: Any) -> None:
    """`torch.autograd.backward` for accel's own passes, which must not be taken for the script's."""
    was_own, _thread.is_in_own_pass = getattr(_thread, "is_in_own_pass", False), True
    try:
        torch.autograd.backward(*args, **kwargs)
    finally:
        _thread.is_in_own_pass = was_own


def is_inner_backward() -> bool:
    """Whether a backward that begins now is accel's own, or a reentrant checkpoint's."""
    return getattr(_thread, "is_in_own_pass", False) or torch_private.is_in_backward()


def nodes_behind(roots: Sequence[Tensor]) -> list[Any]:
    """The nodes of autograd's graph that a backward from these tensors comes to."""
    nodes: list[Any] = [root.grad_fn for root in roots if root.grad_fn is not None]
    seen = {None, *nodes}
    for node in nodes:  # which grows meanwhile
        for parent, _ in node.next_functions:
            if parent not in seen:
                seen.add(parent)
                nodes.append(parent)
    return nodes


def elements(gradient: Tensor) -> Tensor:
    """A real, dense view of a gradient's numbers. A sparse gradient must be coalesced."""
    dense = gradient.values() if gradient.is_sparse else gradient
    return torch.view_as_real(dense) if dense.is_complex() else dense


@torch.no_grad()
def _multiply(gradients: list[Tensor], factor: Scalar) -> None:
    for alike in by_dtype(map(elements, gradients)):
        dtype = alike[0].dtype
        if not isinstance(factor, Tensor):
            foreach.mul_(alike, factor)
        elif dtype != torch.float16:  # a factor of another dtype takes a launch for each gradient
            foreach.mul_(alike, factor.to(dtype))
        else:  # which has too little range to hold it in one number
            root = factor.sqrt().clamp(min=torch.finfo(dtype).tiny).to(dtype)
            foreach.mul_(alike, root)
            foreach.mul_(alike, (factor / root).to(dtype))


def scale(gradients: list[Tensor], factor: Scalar) -> None:
    """Multiplies the gradients in place, in one pass over them, or in none if `factor` is the number 1."""
    if isinstance(factor, Tensor) or factor != 1:
        _multiply(gradients, factor)


@torch.no_grad()
def add_to(terms: Mapping[Tensor, Tensor]) -> None:
    """Adds each term to its parameter's gradient, which may be None."""
    targets, added = [], []
    for param, term in terms.items():
        if param.grad is None:
            param.grad = term
        elif param.grad.is_sparse or term.is_sparse:
            total = term + param.grad if param.grad.is_sparse else param.grad + term
            param.grad = total.coalesce() if total.is_sparse else total
        else:
            targets.append(local_part(param.grad))
            added.append(local_part(term))
    if targets:
        foreach.add_(targets, added)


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
def cloned_after(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Copies the first gradients made inside the block. Autograd does not, and a CUDA graph would overwrite them."""
    fresh = [parameter for parameter in parameters if parameter.grad is None]
    yield
    new = {param: param.grad for param in fresh if param.grad is not None}
    for parameter, copy in zip(new, copies(list(new.values())), strict=True):
        parameter.grad = copy


def copies(tensors: Sequence[Tensor], dtype: torch.dtype | None = None) -> list[Tensor]:
    """Copies the tensors, as `dtype` or else their own, with a launch for each dtype that they have."""
    made = {
        tensor: tensor.to(dtype, copy=True) if tensor.is_sparse else torch.empty_like(tensor, dtype=dtype)
        for tensor in tensors
    }
    dense = [tensor for tensor in tensors if not tensor.is_sparse]
    copy_all([made[tensor] for tensor in dense], dense)
    return [made[tensor] for tensor in tensors]


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copies dense tensors, or shards, with a launch for each dtype that the sources have."""
    for dtype in dict.fromkeys(tensor.dtype for tensor in sources):
        pairs = (
            (local_part(to), local_part(source))
            for to, source in zip(targets, sources, strict=True)
            if source.dtype == dtype
        )
        foreach.copy_(*map(list, zip(*pairs, strict=True)))


class ParameterContainer(nn.Module):
    """A module that holds parameters, and computes nothing."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        super().__init__()
        self.held = nn.ParameterList(parameters)

    def forward(self) -> None:
        return None


@contextmanager
def force_requires_grad(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Unfreezes the parameters inside the block, so that a library does not pass over them."""
    frozen = [parameter for parameter in parameters if not parameter.requires_grad and parameter.is_floating_point()]
    for parameter in frozen:
        parameter.requires_grad_(True)
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)
