"""Which process answers for which rows of each parameter."""

import math
import zlib
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

# The CPU's kernels round the few numbers after a tensor's last full vector differently. No vector is longer than this.
VECTOR = 64


class Partition:
    """Deals parameters out to `count` processes, in equal shares as far as it can. What is dealt stays where it is.

    It sends nothing, so all processes must deal the same parameters in the same order.
    """

    def __init__(self, count: int) -> None:
        self.checksum = 0  # of all that has been dealt
        self._count = count
        self._dealt: dict[Tensor, tuple[torch.Size, dict[int, range]]] = {}
        self._loads: dict[object, list[int]] = {}

    def __contains__(self, parameter: Tensor) -> bool:
        return parameter in self._dealt and self._dealt[parameter][0] == parameter.shape

    def deal(self, parameters: Iterable[Tensor], *, may_cut: bool, pool: object = None) -> None:
        """Deals those that are new, or resized. The shares are evened out among the calls with the same `pool`."""
        new = [param for param in parameters if param not in self]
        loads = self._loads.setdefault(pool, [0] * self._count)
        for parameter, shares in self._cut(new, loads) if may_cut else self._keep_whole(new, loads):
            self._dealt[parameter] = parameter.shape, shares
            self.checksum = zlib.crc32(repr(self._dealt[parameter]).encode(), self.checksum)

    def shares(self, parameter: Tensor) -> dict[int, range]:
        """By rank, the rows of each process that has any."""
        return self._dealt[parameter][1]

    def rows(self, parameter: Tensor, rank: int) -> range:
        """One process's rows, which may be none."""
        return self.shares(parameter).get(rank, range(0))

    def parts(self, tensors: Mapping[Tensor, Tensor]) -> list[list[Tensor]]:
        """By rank, views of its rows of these tensors, which are given by the parameter whose shape they have."""
        parts: list[list[Tensor]] = [[] for _ in range(self._count)]
        for parameter, tensor in tensors.items():
            for rank, rows in self.shares(parameter).items():
                parts[rank].append(take_rows(tensor, rows))
        return parts

    def _cut(self, parameters: list[Tensor], loads: list[int]) -> Iterable[tuple[Tensor, dict[int, range]]]:
        """Fills one process after the other, so that few parameters are cut, and only where a vector ends."""
        rank, fair_load = 0, (sum(loads) + sum(map(Tensor.numel, parameters))) / self._count
        for parameter in parameters:
            left, shares = all_rows(parameter), {}
            width = parameter.numel() // (len(left) or 1)
            step = VECTOR // math.gcd(width, VECTOR)
            while left and width:
                while loads[rank] >= fair_load and rank < self._count - 1:
                    rank += 1
                wanted = max(1, math.ceil((fair_load - loads[rank]) / width / step)) * step
                shares[rank] = left if rank == self._count - 1 else left[:wanted]
                loads[rank] += len(shares[rank]) * width
                left = left[len(shares[rank]) :]
            yield parameter, shares

    def _keep_whole(self, parameters: list[Tensor], loads: list[int]) -> Iterable[tuple[Tensor, dict[int, range]]]:
        for parameter in sorted(parameters, key=Tensor.numel, reverse=True):
            rank = loads.index(min(loads))
            loads[rank] += parameter.numel()
            yield parameter, {rank: all_rows(parameter)}


def all_rows(tensor: Tensor) -> range:
    """A tensor with no axis counts as one row."""
    return range(tensor.shape[0] if tensor.ndim else 1)


def take_rows(tensor: Tensor, rows: range) -> Tensor:
    """A view of these rows, or if they are all, the tensor itself."""
    return tensor if rows == all_rows(tensor) else torch.atleast_1d(tensor)[rows.start : rows.stop]
