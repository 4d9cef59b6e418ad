"""The seam between the core and a backend: the device primitives that the core is written against."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.checkpoint import checkpoint

from accel.comm.topology import Topology
from accel.config import Config
from accel.tensors import Scalar, read_scalars

if TYPE_CHECKING:
    from accel.comm.communicator import Communicator
    from accel.strategies.engine import Engine


class Runtime(ABC):
    """One process's device and its links to the others. The defaults suit a device that runs ops as they come."""

    device: torch.device
    is_sharded = False  # whether each process holds only a part of the weights
    fused_updates = True  # whether torch's fused optimizers run here
    matmul_rounding = 0.0  # how far `accel check` lets fp32 matmuls stray, if they are not really fp32
    usual_half = "fp16"  # what an Apex opt_level comes nearest to
    prefetches = False  # whether each batch should leave for the device one step early
    replays_graphs = False  # whether a compiled backward writes its gradients to memory that the next forward reuses
    has_exact_batch_norm = True  # whether its own BatchNorm keeps the running statistics that the CPU's does

    def __init__(self, config: Config, ranks: Topology) -> None:
        self.config = config
        self.ranks = ranks

    @abstractmethod
    def close(self) -> None:
        """Ends whatever the constructor started."""

    def describe(self) -> list[str]:
        """What is really in use, for the start line."""
        return [f"device {self.device}"]

    @abstractmethod
    def peak_memory(self) -> int | None:
        """The most bytes that this process has had in use on its device, if the device says."""

    # Placing

    def resolve_precision(self, precision: str) -> str:
        """What `precision` means on this device: never `mixed`."""
        return "bf16" if precision == "mixed" else precision

    def place(self, model: nn.Module) -> None:
        """Moves the model to the device. Its parameters must stay the objects that they are."""
        model.to(self.device)

    def place_parameter(self, parameter: Tensor) -> None:
        """Likewise moves a parameter that may belong to no model."""
        if parameter.device != self.device:
            parameter.data = parameter.data.to(self.device)

    def to_device(self, tensor: Tensor) -> Tensor:
        """Moves one tensor of a batch."""
        return tensor.to(self.device)

    def compile(self, forward: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
        compiled: Callable[..., Any] = torch.compile(forward, **options)
        return compiled

    def recompute(self, forward: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """Runs `forward` now without keeping its activations, and again, with the same draws, during backward."""
        return checkpoint(forward, *args, use_reentrant=False)

    @abstractmethod
    def engine(self, comm: "Communicator", models: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> "Engine":
        """What runs backward, the reduction and the step for one group."""

    # Sharding

    def shard(self, comm: "Communicator", models: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> None:  # noqa: B027
        """Once the processes have the same weights: leaves each with its part, in the models and the optimizers."""

    def is_shard(self, value: object) -> bool:
        """Whether `value` is a tensor that has the whole's shape, and only this process's part of its numbers."""
        return False

    def full_tensor(self, call: str, tensor: Tensor) -> Tensor:
        """A shard's whole, for which every process must ask. Any other tensor is whole as it is."""
        return tensor

    def shard_tensor(self, whole: Tensor) -> Tensor:
        """This process's shard, in memory of its own."""
        return whole

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """Its `state_dict`, shards and all."""
        return optimizer.state_dict()

    # Scalars

    def scalar(self, value: Scalar) -> Scalar:
        """`value` in the form that is cheapest to compute with, without waiting for the device."""
        return value.item() if isinstance(value, Tensor) and value.is_cpu else value

    def read(self, values: Sequence[Scalar]) -> list[float]:
        """The values as numbers, waiting for the device at most once."""
        return read_scalars(values)

    def sync(self) -> None:  # noqa: B027
        """Called as each micro-batch ends. A device that records ops runs them now."""

    # Randomness

    def seed_device(self, seed: int) -> None:  # noqa: B027
        """Seeds the device's generator, if it has one apart from the CPU's."""

    def rng_state(self) -> Any:
        """That generator's state, as a tensor or a number."""
        return None

    def set_rng_state(self, state: Any) -> None:  # noqa: B027
        """Takes what `rng_state` gave on a device of this type."""

    # Collectives, called only with several processes. None may wait longer than its timeout.

    @abstractmethod
    def exchange(self, call: str, message: bytes, timeout: float) -> list[bytes]:
        """Every process's message, in rank order. `call` names the caller in errors."""

    @abstractmethod
    def all_sum(self, call: str, tensors: Sequence[Tensor]) -> None:
        """Sums dense tensors over the processes, in place."""

    @abstractmethod
    def broadcast(self, call: str, tensors: Sequence[Tensor], source: int) -> None:
        """Overwrites dense tensors with those of rank `source`."""

    def synced_batch_norm(self, *arguments: Any) -> Tensor | None:
        """The device's own kernel for `F.batch_norm` over all processes, if it has one."""
        return None
