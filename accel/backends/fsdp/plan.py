"""Which parameters are gathered together, and which stay unsharded on every process."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from accel import torch_private

Place = tuple[nn.Module, str]

_LARGE = 2**20
_AUTOCAST_LOWERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d)


class UnitKey(NamedTuple):
    """What the parameters of one unit have in common."""

    block: nn.Module | None  # None for the rest of the model
    dtype: torch.dtype
    gathered_as: torch.dtype


def places_of(models: Sequence[nn.Module]) -> dict[Tensor, list[Place]]:
    """By parameter, each module that holds it, with its name there."""
    places: dict[Tensor, list[Place]] = {}
    for module in dict.fromkeys(module for model in models for module in model.modules()):
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            places.setdefault(parameter, []).append((module, name))
    return places


@contextmanager
def replaced(weights: Mapping[Place, Tensor]) -> Iterator[None]:
    """Gives modules these tensors for parameters inside the block."""
    before = {place: getattr(*place) for place in weights}
    try:
        for place, weight in weights.items():
            torch_private.put_parameter(*place, weight)
        yield
    finally:
        for place, weight in before.items():
            torch_private.put_parameter(*place, weight)


def homes_of(places: dict[Tensor, list[Place]], blocks: Collection[nn.Module]) -> dict[Tensor, nn.Module | None]:
    """By parameter, its block. One that is outside them, or that they share, belongs to none."""
    block_of: dict[nn.Module, nn.Module | None] = {}
    for block in blocks:
        for module in block.modules():
            block_of[module] = None if module in block_of else block
    homes = {parameter: {block_of.get(module) for module, _ in owners} for parameter, owners in places.items()}
    return {parameter: found.pop() if len(found) == 1 else None for parameter, found in homes.items()}


def plan(
    places: dict[Tensor, list[Place]], blocks: Collection[nn.Module], autocast: torch.dtype | None
) -> dict[UnitKey, list[Tensor]]:
    """The parameters of each unit. Those that are in none stay unsharded."""
    in_blocks = {module for block in blocks for module in block.modules()}
    units: dict[UnitKey, list[Tensor]] = {}
    for parameter, home in homes_of(places, blocks).items():
        owners = places[parameter]
        if all(_can_shard(parameter, module, in_block=module in in_blocks) for module, _ in owners):
            # Gathered in fp32, autocast's own copy of each weight would be kept, whole, until backward.
            # A frozen one may be a moving average that the forward writes to, which 16 bits would stop.
            is_trained = parameter.dtype == torch.float32 and parameter.requires_grad
            is_lowered = is_trained and all(_is_lowered(*place) for place in owners)
            gathered_as = autocast if autocast is not None and is_lowered else parameter.dtype
            units.setdefault(UnitKey(home, parameter.dtype, gathered_as), []).append(parameter)
    return _without_side_units(units)


def _without_side_units(units: dict[UnitKey, list[Tensor]]) -> dict[UnitKey, list[Tensor]]:
    """Leaves whole the biases and norms that would be a second unit of their block, for being gathered in fp32.

    Each unit has its own collectives, and its reduction waits for the one before. So a block's largest unit is put
    first, where it is reduced last, and only a small one can hold its backward up.
    """
    lowered = {key.block for key in units if key.gathered_as != key.dtype}
    kept = {
        key: parameters
        for key, parameters in units.items()
        if key.block not in lowered or key.gathered_as != key.dtype or any(param.ndim > 1 for param in parameters)
    }
    return dict(sorted(kept.items(), key=lambda unit: -sum(param.numel() for param in unit[1] if param.requires_grad)))


def _can_shard(parameter: Tensor, owner: nn.Module, *, in_block: bool) -> bool:
    if type(parameter) is not nn.Parameter or not (parameter.is_floating_point() and parameter.ndim):
        return False
    if torch_private.has_gradient_hooks(parameter):
        return False
    # cuDNN moves an RNN's weights into a buffer of its own, and max_norm writes to the weight that it is given.
    if isinstance(owner, nn.RNNBase) or getattr(owner, "sparse", False) or getattr(owner, "max_norm", None):
        return False
    if isinstance(vars(owner).get("weight"), Tensor):  # computed by a hook before the forward: spectral_norm, pruning
        return False
    # What a model declares itself, such as a class token, its other methods and its script often use directly.
    is_layer = type(owner).__module__.startswith("torch.nn.") and not isinstance(
        owner, nn.ParameterList | nn.ParameterDict
    )
    return parameter.numel() > 0 and (in_block or is_layer or parameter.numel() >= _LARGE)


def _is_lowered(owner: nn.Module, name: str) -> bool:
    is_matmul = type(owner) in _AUTOCAST_LOWERS or type(owner).__name__ == "Conv1D"  # transformers' own Linear
    return (is_matmul and name == "weight") or (type(owner) is nn.MultiheadAttention and name == "in_proj_weight")
