"""Notices writes to a buffer: by its version, and for those through `.data`, which leave that alone, by its numbers."""

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from accel import torch_private
from accel.backends.base.device import Device
from accel.model.replicas import named_buffers
from accel.tensors import as_bytes, size_in_bytes

STATISTICS, COUNTER = ("running_mean", "running_var"), "num_batches_tracked"
_SMALL = 2**20  # bytes. Most larger buffers are constants, such as an attention mask


class Watched:
    """One buffer, whose writes are noticed."""

    def __init__(self, path: str, module: nn.Module, names: Sequence[str]) -> None:
        self.path, self.module, self.names = path, module, names
        self.hides_writes = False  # it has been seen to change with no new version, and so may at any time
        self.digest: object = None  # of its numbers, if that was taken since its version last changed
        self.settle()

    def tensors(self) -> list[Tensor]:
        return [tensor for name in self.names if (tensor := torch_private.get_buffer(self.module, name)) is not None]

    def is_small(self) -> bool:
        return sum(map(size_in_bytes, self.tensors())) <= _SMALL

    def is_cheap_to_read(self) -> bool:
        return all(tensor.is_cpu for tensor in self.tensors()) and self.is_small()

    def has_new_version(self) -> bool:
        """Whether it has been replaced, or written in the usual way, since `settle`."""
        return self._stamp != self.read_stamp()

    def settle(self) -> None:
        self._stamp, self.digest = self.read_stamp(), None

    def read_stamp(self) -> object:
        return [(id(tensor), torch_private.version(tensor)) for tensor in self.tensors()]


class Statistics(Watched):
    """A norm's running mean and variance. BatchNorm's kernel leaves no trace in them, but its counter does."""

    def versions(self) -> tuple[int, int]:
        """Counts the writes to the mean other than that kernel's, and the forwards."""
        mean, counter = (torch_private.get_buffer(self.module, name) for name in (STATISTICS[0], COUNTER))
        return 0 if mean is None else torch_private.version(mean), 0 if counter is None else torch_private.version(
            counter
        )

    def read_stamp(self) -> object:
        return id(torch_private.get_buffer(self.module, STATISTICS[0])), self.versions()


def find_watched(models: Sequence[nn.Module]) -> list[Watched]:
    """The buffers that the models' `state_dict` has, in the same order on every process. That leaves out caches."""
    saved = {id(buffer) for buffer in named_buffers(models, saved_only=True).values()}
    found: list[Watched] = []
    for path, module in (item for model in models for item in model.named_modules()):
        is_norm = isinstance(module, torch_private.RunningNorm)
        for name, buffer in module.named_buffers(recurse=False):
            if is_norm and name == STATISTICS[0]:
                found.append(Statistics(path, module, STATISTICS))
            elif id(buffer) in saved and not (is_norm and name in (*STATISTICS, COUNTER)):
                found.append(Watched(f"{path}.{name}".lstrip("."), module, [name]))
    return found


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_quantized


@torch.no_grad()
def read_digests(buffers: Sequence[Watched], device: Device) -> list[object]:
    """What stands for each buffer's numbers. For any on a device, that takes one wait in all."""
    tensors = [[tensor for tensor in watched.tensors() if is_plain(tensor)] for watched in buffers]
    on_device = [
        tensor.abs() if tensor.is_complex() else tensor for own in tensors for tensor in own if not tensor.is_cpu
    ]
    halves = [part.sum(dtype=torch.float32) for tensor in on_device for part in (tensor, tensor.reshape(-1)[::2])]
    sums = map(repr, device.read(halves))  # as text, since NaN is not equal to itself
    return [[_checksum(tensor) if tensor.is_cpu else (next(sums), next(sums)) for tensor in own] for own in tensors]


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(as_bytes(tensor.clone()).numpy().data)  # a tensor that NumPy has seen can never be resized
