"""What a library's DDP wraps in place of the user's model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor, nn


class ParameterContainer(nn.Module):
    def __init__(self, parameters: Sequence[Tensor]) -> None:
        super().__init__()
        self.held = nn.ParameterList(parameters)

    def forward(self) -> None:
        return None


@contextmanager
def force_requires_grad(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Keeps a library from passing over the parameters that are frozen just now."""
    frozen = [parameter for parameter in parameters if not parameter.requires_grad and parameter.is_floating_point()]
    for parameter in frozen:
        parameter.requires_grad_(True)
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)
