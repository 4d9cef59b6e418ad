"""Notices writes to a buffer, with no look at its numbers."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from accel import torch_private
from accel.replicas import named_buffers

STATISTICS, COUNTER = ("running_mean", "running_var"), "num_batches_tracked"


class Watched:
    """One buffer, whose writes are noticed."""

    def __init__(self, path: str, module: nn.Module, names: Sequence[str]) -> None:
        self.path, self.module, self.names = path, module, names
        self.can_hide_writes = False  # through `.data`, on memory that cannot be watched
        self._stamp: object = None
        self._memory: Tensor | None = None
        self.settle()

    def tensors(self) -> list[Tensor]:
        return [tensor for name in self.names if (tensor := torch_private.get_buffer(self.module, name)) is not None]

    def is_written(self) -> bool:
        """Whether it has been written to or replaced since `settle`."""
        is_touched = self._memory is not None and not torch_private.is_memory_untouched(self._memory)
        return is_touched or self.has_new_version()

    def has_new_version(self) -> bool:
        return self._stamp != self._read_stamp()

    def settle(self) -> None:
        self._stamp, self._memory = self._read_stamp(), None
        for tensor in self.tensors():
            if type(tensor) is Tensor and tensor.layout == torch.strided and tensor.numel():
                self.can_hide_writes = not torch_private.watch_memory(tensor)
                self._memory = None if self.can_hide_writes else tensor

    def _read_stamp(self) -> object:
        return [(id(tensor), torch_private.version(tensor)) for tensor in self.tensors()]


class Statistics(Watched):
    """A norm's running mean and variance. BatchNorm's kernel leaves no trace in them, but its counter does."""

    def settle(self) -> None:
        self._stamp = self._read_stamp()

    def versions(self) -> tuple[int, int]:
        """Counts the writes to the mean other than that kernel's, and the forwards."""
        mean, counter = (torch_private.get_buffer(self.module, name) for name in (STATISTICS[0], COUNTER))
        return 0 if mean is None else torch_private.version(mean), 0 if counter is None else torch_private.version(
            counter
        )

    def _read_stamp(self) -> object:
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
