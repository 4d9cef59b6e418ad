"""Takes what has been written to a 16-bit copy of a weight back into the weight, whose other digits stay."""

from collections.abc import Sequence

import torch
from torch import Tensor

from accel.torch_private import foreach


@torch.no_grad()
def adopt_writes(exact: Sequence[Tensor], rounded: Sequence[Tensor]) -> None:
    """Sets each number of `exact` that does not round to its counterpart to that counterpart, in four launches.

    The tensors of each list have one dtype. Its temporaries are two and a half times the size of `exact`.
    """
    sizes = [each.numel() for each in exact]

    def flat_copy(tensors: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, list[Tensor]]:
        flat = tensors[0].new_empty(sum(sizes), dtype=dtype)
        foreach.copy_(parts := split(flat), list(tensors))
        return flat, parts

    def split(flat: Tensor) -> list[Tensor]:
        return [part.view(each.shape) for part, each in zip(flat.split(sizes), exact, strict=True)]

    (then, _), (now, new_values) = flat_copy(exact, rounded[0].dtype), flat_copy(rounded, exact[0].dtype)
    is_written = torch.ne(then, now, out=torch.empty_like(now))
    foreach.lerp_(list(exact), new_values, split(is_written))  # which is exact at 0 and at 1
