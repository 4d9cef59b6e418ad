"""The part of a strategy that serves a whole job: where the weights are, and how the processes talk."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from accel.backends.base.device import Device
from accel.backends.base.engine import Engine
from accel.comm.communicator import Communicator
from accel.comm.stream import Destination
from accel.comm.topology import Topology
from accel.comm.transport import Transport
from accel.config import Config
from accel.errors import NotOfferedError, warn
from accel.model.precision import Precision, choose_precision


class Strategy(ABC):
    """How gradients and weights travel. The defaults leave every process with a whole copy of the weights.

    An accelerator has one strategy, which makes an `Engine` for each update group. A subclass may replace `topology`
    to say how it shards, and wrap `transport` if it must take part in every collective.
    """

    shard_types: tuple[type, ...] = ()  # the classes of the tensors of which a process holds only a part
    compiles_blocks = False  # whether `distribute` sees to the `compile` key itself
    can_partition = False  # whether it sees to the keys `bitwise` and `shard_optimizer`

    def __init__(self, config: Config, topology: Topology, device: Device, transport: Transport) -> None:
        self.config, self.topology, self.device, self.transport = config, topology, device, transport
        if config.bitwise and not self.can_partition:
            raise NotOfferedError("This backend has no bitwise. Use backend: cpu, ddp or fsdp, or turn bitwise off.")
        if config.tensor_parallel != topology.tensor_size or (config.shard_size or 1) > topology.shard_size:
            warn("Only backend: fsdp has shard_size and tensor_parallel, so here each process holds the whole model.")
        if config.shard_optimizer and not self.can_partition:
            warn(
                "This backend has no shard_optimizer, so each process keeps the whole state. Use backend: ddp or fsdp."
            )

    @abstractmethod
    def create_engine(self, comm: Communicator, models: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> Engine:
        """Makes what takes one update group's gradients through each update."""

    def create_precision(self) -> Precision:
        """Makes what casts the models and runs their forwards."""
        return Precision(choose_precision(self.config, self.device), self.device.torch_device)

    def describe(self) -> list[str]:
        """Phrases for the start line."""
        return [f"over {self.device.dist_backend}"] if self.topology.world_size > 1 else []

    def place(self, model: nn.Module) -> None:
        """Moves as much of a model to the device as should be there before `distribute`."""
        self.device.place(model)

    @contextmanager
    def weights_of_rank_0(self, comm: Communicator, tensors: Mapping[str, Tensor]) -> Iterator[None]:
        """Gives every process rank 0's values for these tensors, by the end of a block that calls `distribute`."""
        comm.broadcast_tensors("set_up()", tensors)
        yield

    def distribute(  # noqa: B027
        self, comm: Communicator, precision: Precision, models: Sequence[nn.Module], optimizers: Sequence[Optimizer]
    ) -> None:
        """Leaves each process with its part of the weights, in the models and optimizers."""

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

    def optimizer_state(self, call: str, optimizer: Optimizer) -> dict[str, Any]:
        """The optimizer's `state_dict`, in which tensors may be shards. If there are `shard_types`, all must ask."""
        return optimizer.state_dict()

    def close(self) -> None:  # noqa: B027
        """Ends whatever the constructor started. The transport is still open."""
