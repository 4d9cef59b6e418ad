"""What surrounds one backward pass: checking its arguments, and keeping its gradients from where they do not belong."""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from accel.errors import AccelError
from accel.tensors import Scalar


def checked_weight(weight: object) -> Scalar:
    """A number if that can be had without waiting for the device, else a 0-d tensor."""
    if isinstance(weight, Tensor) and weight.numel() == 1 and not weight.is_cpu:
        return weight.detach().reshape(()).float()
    try:
        number = float(weight.detach() if isinstance(weight, Tensor) else weight)  # type: ignore[arg-type]
    except (TypeError, ValueError, RuntimeError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise AccelError(
            f"backward_step() got weight={weight!r:.60}. It must be one number, 0 or more: "
            "what the loss is a mean over, such as mask.sum()."
        )
    return number


def checked_loss(loss: object, *, weightless: bool) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise AccelError(f"backward_step() needs the loss as a tensor of one number, not {got}. Pass its mean.")
    if not loss.requires_grad:
        if not weightless:
            raise AccelError(
                "backward_step() got a loss with no graph. Compute it outside torch.no_grad(), from parameters that "
                "require grad, and without .item() or .detach()."
            )
        loss = loss.float().detach().requires_grad_()
    if loss.element_size() < 4:  # it would overflow as it is scaled
        loss = loss.float()
    return loss.squeeze() if loss.ndim else loss


@contextmanager
def zeroed_unless(counts: bool | Tensor, parameters: Sequence[Tensor]) -> Iterator[None]:
    """Backward runs even at a weight of zero, since others may wait for its collectives. Its NaNs must not count."""
    hook = functools.partial(_keep_if, counts)
    handles = [parameter.register_hook(hook) for parameter in parameters if parameter.requires_grad]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def _keep_if(counts: bool | Tensor, gradient: Tensor | None) -> Tensor | None:
    if gradient is None:
        return None
    if not isinstance(counts, Tensor):
        return gradient if counts else torch.zeros_like(gradient)
    if gradient.is_sparse:
        gradient = gradient.coalesce()
        gradient.values().masked_fill_(~counts, 0)
        return gradient
    return torch.where(counts, gradient, 0)


@contextmanager
def copied_out(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Autograd makes a first gradient `.grad` without copying it, and a CUDA graph's next replay would overwrite it."""
    fresh = [parameter for parameter in parameters if parameter.grad is None]
    yield
    for parameter in fresh:
        if parameter.grad is not None:
            parameter.grad = parameter.grad.clone()


class Shield:
    """Hides the gradients of other groups' parameters, and throws away any that they get meanwhile.

    `backward(inputs=...)` would be cheaper, but reentrant checkpointing refuses it.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._kept = [(parameter, parameter.grad) for parameter in parameters]
        self.hit: list[Tensor] = []

    def __enter__(self) -> "Shield":
        for parameter, gradient in self._kept:
            if gradient is not None:
                parameter.grad = None
        return self

    def __exit__(self, *exception: object) -> None:
        for parameter, gradient in self._kept:
            if parameter.grad is not None:
                self.hit.append(parameter)
            parameter.grad = gradient
