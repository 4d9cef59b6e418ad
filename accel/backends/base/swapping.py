"""Moves parameters to a device whose tensors cannot become the `.data` of a CPU tensor, as XLA's cannot.

A plain move there makes new parameters, which would untie weights and orphan an earlier optimizer.
"""

import torch
from torch import Tensor, nn

from accel.errors import AccelError


def needs_swapping(device: torch.device) -> bool:
    """Whether the device is such a one. Those that other packages add are, unless the package has seen to it."""
    try:
        torch.empty(0, device="cpu").data = torch.empty(0, device=device)
    except RuntimeError:
        return True
    return False


def move_model(model: nn.Module, device: torch.device) -> None:
    """Moves a model, whose parameters stay the objects that they are."""
    before = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.to(device)
    except RuntimeError as error:
        if "swap" not in str(error):
            raise
        raise AccelError(
            f"set_up() cannot move the model to {device} while an earlier forward's output still refers to its "
            "weights. Delete that output, or run that forward under torch.no_grad()."
        ) from error
    finally:
        torch.__future__.set_swap_module_params_on_conversion(before)


def move_parameter(parameter: Tensor, device: torch.device) -> None:
    """Moves one parameter, in place."""
    if parameter.device != device:
        moved = parameter.detach().to(device).requires_grad_(parameter.requires_grad)
        is_parameter = isinstance(parameter, nn.Parameter)
        torch.utils.swap_tensors(parameter, nn.Parameter(moved, moved.requires_grad) if is_parameter else moved)
