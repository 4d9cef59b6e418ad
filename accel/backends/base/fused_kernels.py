"""Which of torch's fused optimizer kernels a device has, and which of those can be trusted to scale the gradients."""

import functools

import torch
from torch.optim import SGD, Adagrad, AdamW
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from accel import torch_private


def has_fused_kernel(optimizer: type, device: torch.device) -> bool:
    """Whether the device has a fused step for exactly this class of optimizer that divides by its `grad_scale`."""
    if optimizer is Adagrad:
        return device.type == "cpu"
    if optimizer not in torch_private.FUSED_KERNELS:
        return False
    if device.type in ("cpu", "cuda"):
        return True
    # One that only falls back to the CPU would be right, but slow.
    has_kernel = torch_private.has_kernel(torch_private.FUSED_KERNELS[optimizer], device.type)
    try:
        return has_kernel and _applies_grad_scale(optimizer, device)
    except RuntimeError:
        return False


@functools.cache
def _applies_grad_scale(optimizer: type, device: torch.device) -> bool:
    """Tries one step, since a kernel may take `grad_scale` and ignore it, as Apple's did."""
    values = (0.0, 4.0, 0.0, 0.0)
    weight, gradient, mean, square = ([torch.full((4,), value, dtype=torch.float32, device=device)] for value in values)
    step, scale = (torch.full((), value, dtype=torch.float32, device=device) for value in (0.0, 4.0))
    shared = {"lr": 1.0, "weight_decay": 0.0, "maximize": False, "fused": True, "grad_scale": scale}
    if optimizer is SGD:
        sgd(weight, gradient, [None], momentum=0.0, dampening=0.0, nesterov=False, **shared)  # type: ignore[arg-type]
        expected = -1.0
    else:
        shared |= {"beta1": 0.5, "beta2": 0.5, "eps": 1.0, "decoupled_weight_decay": optimizer is AdamW}
        adam(weight, gradient, mean, square, [], [step], amsgrad=False, **shared)  # type: ignore[arg-type]
        expected = -0.5  # a first step is g / (|g| + eps)
    return bool((weight[0].cpu() - expected).abs().max() < 1e-3)
