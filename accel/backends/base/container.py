"""What a library's DDP wraps in place of the user's model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor, nn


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
