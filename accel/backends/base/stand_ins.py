"""Lets an optimizer step other tensors in place of its parameters: parts of them, or wider or padded copies."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor
from torch.optim import Optimizer


@contextmanager
def standing_in(optimizer: Optimizer, stand_ins: Mapping[Tensor, Tensor | None]) -> Iterator[None]:
    """Inside the block, the optimizer holds each stand-in, with its parameter's state. None leaves a parameter out."""
    param_groups, state = optimizer.param_groups, optimizer.state
    originals = [param_group["params"] for param_group in param_groups]
    moves = {parameter: other for parameter, other in stand_ins.items() if other is not None}
    state.update({other: state.pop(parameter) for parameter, other in moves.items() if parameter in state})
    try:
        for param_group, listed in zip(param_groups, originals, strict=True):
            held = (stand_ins.get(parameter, parameter) for parameter in listed)
            param_group["params"] = [each for each in held if each is not None]
        yield
    finally:
        for param_group, listed in zip(param_groups, originals, strict=True):
            param_group["params"] = listed
        state.update({parameter: state.pop(other) for parameter, other in moves.items() if other in state})
