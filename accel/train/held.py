"""A micro-batch of `backward_joint`, from its first forward to its second."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from accel import torch_private
from accel.comm import rows
from accel.comm.communicator import Communicator
from accel.data.batch_state import BatchState, JointPart
from accel.errors import AccelError
from accel.model.recompute import Repeatable
from accel.randomness import Randomness
from accel.tensors import leaves

CALL = "backward_joint()"


class HeldBatch:
    """Runs `forward(data)`, and keeps its rows, but not its graph, with all that it takes to run it again.

    The first run has gradients on too, so that it takes the same kernels and collectives as the second.
    """

    def __init__(
        self,
        forward: Callable[[Any], object],
        data: object,
        loss_fn: Callable[..., Tensor],
        models: Sequence[nn.Module],
        comm: Communicator,
        batch_state: BatchState,
        randomness: Randomness,
    ) -> None:
        self.loss_fn, self.randomness, self.batch = loss_fn, randomness, batch_state.batch
        self.is_filler = self.batch is not None and self.batch.is_filler
        self._comm, self._batch_state, self._data = comm, batch_state, data
        self._forward = Repeatable(nn.ModuleList(models), forward)
        self._draws, self._autocast_dtype = randomness.state_dict(), _autocast_dtype(comm.device)
        self._writes = [(leaf, torch_private.version(leaf)) for leaf in leaves(data) if _counts_writes(leaf)]
        with batch_state.running(JointPart.FORWARD):
            output = self._forward(data)
        tensors = rows.tensors_in(output, comm, f"{CALL}'s forward returned")
        self.outline = rows.outline_of(tensors)
        # Copies, since a view would keep the whole activation, and a CUDA graph would overwrite it.
        self.rows = [tensor.detach().clone() for tensor in tensors]
        self.output = rows.with_tensors(output, self.rows)

    def autocast(self) -> AbstractContextManager[object]:
        """The autocast that the script had around the call."""
        return autocast_to(self._comm.device, self._autocast_dtype)

    def run_again(self) -> list[Tensor]:
        """The same rows with their graph. It leaves the generators as the first run did."""
        if any(torch_private.version(tensor) != version for tensor, version in self._writes):
            raise AccelError(
                f"{CALL} runs each forward twice, and a tensor of the batch was changed in place since the first run "
                "began. Change a copy, and give each batch tensors of its own."
            )
        self.randomness.rewind(self._draws)
        with self._batch_state.revisiting(self.batch), self.autocast():
            return rows.tensors_in(self._forward(self._data), self._comm, f"{CALL}'s forward returned")


def autocast_to(device: torch.device, dtype: torch.dtype | None) -> AbstractContextManager[object]:
    """Autocasts to `dtype`, or for None turns autocast off."""
    if dtype == _autocast_dtype(device):
        return nullcontext()
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)


def _autocast_dtype(device: torch.device) -> torch.dtype | None:
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def _counts_writes(value: object) -> bool:
    return isinstance(value, Tensor) and not value.is_inference()
