"""An optimizer's saved state, in which parameters go by name, so that their order does not matter."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from accel.backends.base.subclasses import unflattened
from accel.introspection import has_two_passes
from accel.tensors import leaves

# These say how an optimizer runs on one device, so a checkpoint's must not replace the script's.
DEVICE_CHOICES = ("fused", "foreach", "capturable")


def names_by_param_group(optimizer: Optimizer, names: Mapping[Tensor, str]) -> list[list[str]]:
    return [[names[param] for param in param_group["params"]] for param_group in optimizer.param_groups]


def pin_overrides(optimizer: Any) -> None:
    """Has bitsandbytes note its settings for single parameters by their places, as it may get stand-ins to step."""
    if hasattr(optimizer, "check_overrides") and hasattr(optimizer, "mng"):
        optimizer.check_overrides()
        optimizer.mng.register_parameters(optimizer.param_groups)


def with_inner(optimizers: Sequence[Optimizer]) -> list[Optimizer]:
    """The optimizers, and those inside any with two passes, for which SAM's users build their schedulers."""
    held = (value for optimizer in optimizers if has_two_passes(optimizer) for value in vars(optimizer).values())
    return [*optimizers, *(value for value in held if isinstance(value, Optimizer))]


def stepped_by_two_passes(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizers inside one with two passes, whose own `state_dict` leaves out their momentum."""
    return [inner for inner in with_inner([optimizer]) if inner.state is not optimizer.state]


def load(optimizer: Optimizer, names: Mapping[Tensor, str], saved: dict[str, Any]) -> None:
    """Loads `saved["state"]`, whose parameters were those of `saved["names"]`."""
    for inner, entry in zip(stepped_by_two_passes(optimizer), saved.get("wrapped", ()), strict=False):
        load(inner, names, entry)  # first, since the outer one then shares its new parameter groups with it
    param_groups = zip(saved["state"]["param_groups"], optimizer.param_groups, saved["names"], strict=True)
    for theirs, ours, their_names in param_groups:
        theirs.update({key: ours[key] for key in (*DEVICE_CHOICES, "param_names") if key in ours})
        tensors = {key: own for key, own in ours.items() if isinstance(own, Tensor)}  # such as a rate on the device
        theirs.update(
            {key: theirs[key].to(own.device) for key, own in tensors.items() if torch.is_tensor(theirs.get(key))}
        )
        # torch pairs state with parameters by order, which a parameter group that was built from a set does not keep.
        by_name = dict(zip(their_names, theirs["params"], strict=True))
        theirs["params"] = [by_name[names[param]] for param in ours["params"]]
    optimizer.load_state_dict(unflattened(saved["state"]))
    for parameter, entry in optimizer.state.items():
        if isinstance(parameter, Tensor) and not parameter.is_contiguous():
            entry.update({key: _laid_out_like(parameter, value) for key, value in entry.items()})


def owners(saved: dict[str, Any], parameters: Mapping[str, Tensor]) -> dict[Tensor, Tensor]:
    """For each tensor of a saved optimizer's state, the one of `parameters` that it belongs to."""
    numbers = (number for param_group in saved["state"]["param_groups"] for number in param_group["params"])
    found = dict(pair for entry in saved.get("wrapped", ()) for pair in owners(entry, parameters).items())
    for number, name in zip(numbers, itertools.chain(*saved["names"]), strict=True):
        entries = leaves(saved["state"]["state"].get(number, {})) if name in parameters else ()
        found |= {value: parameters[name] for value in entries if isinstance(value, Tensor)}
    return found


def _laid_out_like(parameter: Tensor, value: Any) -> Any:
    """A file holds contiguous tensors, on which a channels_last parameter's step would round differently."""
    if not (isinstance(value, Tensor) and value.layout == torch.strided and value.ndim == parameter.ndim):
        return value
    rows = parameter.detach()[: len(value)]  # all of them, unless the state is sharded
    return (
        torch.empty_like(rows, dtype=value.dtype, device=value.device).copy_(value)
        if rows.shape == value.shape
        else value
    )
