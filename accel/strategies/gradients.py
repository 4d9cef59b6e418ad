"""Gradient norms and clipping."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from accel import torch_private
from accel.tensors import Scalar


def elements(gradient: Tensor) -> Tensor:
    """A real, dense view of a gradient's numbers. A sparse one must be coalesced."""
    dense = gradient.values() if gradient.is_sparse else gradient
    return torch.view_as_real(dense) if dense.is_complex() else dense


def total_norm(gradients: Sequence[Tensor]) -> Scalar:
    """The 2-norm over all of them: a number on the CPU, else a tensor on the device."""
    if all(gradient.is_cpu for gradient in gradients):
        return math.sqrt(sum(map(_sum_of_squares, gradients)))
    dtype = torch.float64 if any(gradient.dtype == torch.float64 for gradient in gradients) else torch.float32
    norm: Tensor = torch.linalg.vector_norm(torch.stack(list(torch_private.norms(list(gradients), dtype))))
    return norm


def clip_factor(norm: Scalar, max_norm: float) -> Scalar:
    """As in `torch.nn.utils.clip_grad_norm_`."""
    factor = max_norm / (norm + 1e-6)
    return factor.clamp(max=1.0) if isinstance(factor, Tensor) else min(factor, 1.0)


def _sum_of_squares(gradient: Tensor) -> float:
    flat = gradient.flatten()
    if flat.element_size() < 4:
        flat = flat.float()
    square = torch.dot(flat, flat).item()  # several times faster than the CPU's norm kernel
    # Squares overflow long before the gradients themselves do.
    return square if square != math.inf else torch.dot(flat.double(), flat.double()).item()
