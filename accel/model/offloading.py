"""Keeps what a forward saves for backward out of its device's memory: on the host, or for the CPU in a file."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO

import torch
from torch import Tensor, nn

from accel import torch_private

_SMALL_BYTES = 2**12
_ALIGNMENT = 512  # bytes. A kernel may choose its order of addition by the address


class Offloader:
    """Unlike torch's `save_on_cpu`, it gives each tensor its strides and alignment back, and so changes no bit.

    Attributes:
        size: The bytes that it has moved.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self.size = device, 0

    @contextmanager
    def offloading(self) -> Iterator[None]:
        """For a block with forward and backward passes."""
        self.size = 0
        with (
            tempfile.TemporaryFile() as file,
            torch.autograd.graph.saved_tensors_hooks(lambda tensor: self._pack(tensor, file), lambda fetch: fetch()),
        ):
            yield

    def _pack(self, tensor: Tensor, file: IO[bytes]) -> Callable[[], Tensor]:
        is_plain = (
            type(tensor) is Tensor and tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_conj())
        )
        is_weight = isinstance(torch_private.base_of(tensor), nn.Parameter)  # which stays where it is in any case
        if is_weight or not is_plain or tensor.device.type != self._device.type or tensor.nbytes < _SMALL_BYTES:
            return tensor.detach().detach  # with its graph, it would refer to itself
        shape, strides, dtype, device = tensor.shape, tensor.stride(), tensor.dtype, tensor.device
        lead = int(tensor.storage_offset()) % (_ALIGNMENT // tensor.itemsize)
        length = lead + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        span = tensor.detach().as_strided((length,), (1,), tensor.storage_offset() - lead).view(torch.uint8)
        self.size += span.nbytes
        fetch = _in_file(span, file) if tensor.is_cpu else span.cpu().detach
        return lambda: fetch().to(device).view(dtype).as_strided(shape, strides, lead)


def _in_file(span: Tensor, file: IO[bytes]) -> Callable[[], Tensor]:
    start, size = file.seek(0, 2), len(span)
    for piece in span.split(2**20):  # copies, since memory that NumPy has seen can never be resized
        file.write(piece.clone().numpy().data)

    def fetch() -> Tensor:
        loaded = torch.empty(size, dtype=torch.uint8, device="cpu")
        file.seek(start)
        file.readinto(loaded.numpy().data)  # type: ignore[attr-defined]
        return loaded

    return fetch
