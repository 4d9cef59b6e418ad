"""Copies many small tensors, or takes their mean over the processes, with a few launches for all of them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from accel.comm.communicator import Communicator
from accel.tensors import by_dtype
from accel.torch_private import foreach


class Copy(NamedTuple):
    """A buffer's earlier values, inside a flat tensor that one launch has filled with many."""

    flat: Tensor
    start: int
    shape: torch.Size

    def view(self) -> Tensor:
        return self.flat[self.start : self.start + self.shape.numel()].view(self.shape)


@torch.no_grad()
def pack(tensors: Sequence[Tensor]) -> dict[Tensor, Copy]:
    copies = {}
    for alike in by_dtype(dict.fromkeys(tensors)):
        flat, start = torch.cat([tensor if tensor.ndim == 1 else tensor.reshape(-1) for tensor in alike]), 0
        for tensor in alike:
            copies[tensor], start = Copy(flat, start, tensor.shape), start + tensor.numel()
    return copies


@torch.no_grad()
def pool(comm: Communicator, call: str, shares: Mapping[Tensor, float], *, in_fp64: bool) -> dict[Tensor, Copy]:
    """Sets each 1-D tensor to the sum over the processes of its values times its share. Returns copies of the result.

    `in_fp64`, which goes through the host, leaves values that are the same on all as they are, to the last bit.
    """
    copies = pack(list(shares))
    for alike in by_dtype(shares):
        flat, sizes = copies[alike[0]].flat, [tensor.numel() for tensor in alike]
        terms = flat.cpu().double() if in_fp64 else flat.to(torch.promote_types(flat.dtype, torch.float32))
        is_even = len({shares[tensor] for tensor in alike}) == 1
        for part, tensor in zip([terms] if is_even else terms.split(sizes), alike, strict=False):
            if shares[tensor]:
                part.mul_(shares[tensor])
            else:  # a batch that is left out may have made them NaN
                part.zero_()
        comm.sum_over_data_ranks(call, [terms])
        if terms is not flat:
            flat.copy_(terms.to(flat.dtype))
        # Through .data, so that a graph which saved a buffer can still run backward.
        foreach.copy_([tensor.data for tensor in alike], flat.split(sizes))
    return copies
