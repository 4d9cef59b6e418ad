"""The way to tensors of which a process holds only a part."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from accel.comm.communicator import Communicator
from accel.comm.stream import Destination


class Sharding:
    """How checkpoints and weight files read and write a job's tensors. As it stands here, all of them are whole."""

    types: tuple[type, ...] = ()  # the classes of the tensors of which a process holds only a part

    def full_tensor(self, call: str, tensor: Tensor) -> Tensor:
        """Gathers a shard, for which every process must ask. Any other tensor is returned as it is."""
        return tensor

    def empty_shard_like(self, parameter: Tensor, dtype: torch.dtype) -> Tensor | None:
        """A shard to load a tensor of the parameter's shape into, or None where this process would keep all of it."""
        return None

    def destination(self, tensor: Tensor) -> Destination:
        """The memory of a tensor or a shard, for writing to it with no collective."""
        return Destination(tensor.data)

    def is_first_copy(self, shard: Tensor) -> bool:
        """Whether this is the first of the processes that hold the same part of a shard, and so the one to save it."""
        return True

    def among(self, comm: Communicator) -> AbstractContextManager[None]:
        """Inside the block, the job is the one replica that `comm` now joins, and only rank 0 gets full tensors."""
        return nullcontext()

    def optimizer_state(self, call: str, optimizer: Optimizer) -> dict[str, Any]:
        """The optimizer's `state_dict`, in which tensors may be shards. If there are any `types`, all must ask."""
        return optimizer.state_dict()
