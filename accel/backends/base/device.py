"""The primitives that accel needs of a device. As they stand here, they are the CPU's."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from accel.comm.process_group import ProcessGroupTransport
from accel.comm.topology import Topology
from accel.comm.transport import Transport
from accel.tensors import PendingRead, Scalar, read_scalars
from accel.torch_private import foreach


class Device:
    """Where one process's tensors live: the CPU, unless a subclass overrides what its device does differently."""

    torch_device = torch.device("cpu")
    dist_backend = "gloo"  # the torch.distributed backend that carries its tensors
    fused_updates = True  # whether torch's fused optimizers run on it
    has_foreach_kernels = False  # whether an op over a list of tensors takes one launch
    matmul_rounding = 0.0  # how far `accel check` lets fp32 matmuls stray, if they are not really fp32
    half_precision = "fp16"  # what an Apex opt_level comes nearest to
    prefetches = False  # whether each batch should leave for the device one step early
    compiles_every_step = False  # if so, torch.compile would add nothing
    replays_graphs = False  # whether a compiled backward writes its gradients to memory that the next forward reuses
    has_exact_batch_norm = True  # whether its own BatchNorm keeps the running statistics that the CPU's does

    def connect(self, topology: Topology, timeout: float) -> Transport:
        """Joins the other processes, on a transport that can carry this device's tensors."""
        return ProcessGroupTransport(topology, self.dist_backend, timeout)

    def describe(self) -> list[str]:
        """Phrases for the start line."""
        return [f"device {self.torch_device}"]

    def peak_memory(self) -> int | None:
        """The most bytes that this process has had in use on the device, or None if the device does not say."""
        if sys.platform == "win32" or self.torch_device.type != "cpu":
            return None
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def resolve_precision(self, precision: str) -> str:
        """What `precision` means on this device: never `mixed`."""
        return "bf16" if precision == "mixed" else precision

    # Placing tensors

    def place(self, model: nn.Module) -> None:
        """Moves a model to the device. Its parameters must stay the objects that they are."""
        model.to(self.torch_device)

    def place_parameter(self, parameter: Tensor) -> None:
        """Moves one parameter to the device, in place. It may belong to no model."""
        if parameter.device != self.torch_device:
            parameter.data = parameter.data.to(self.torch_device)

    def to_device(self, tensor: Tensor) -> Tensor:
        """Returns one tensor of a batch on the device."""
        return tensor.to(self.torch_device)

    # Computing

    def scalar(self, value: Scalar) -> Scalar:
        """`value` in the form that is cheapest to compute with, without waiting for the device."""
        return value.item() if isinstance(value, Tensor) and value.is_cpu else value

    def as_tensor(self, value: Scalar) -> Tensor:
        """`value` as a 0-d tensor on the device, without waiting for the device."""
        value = self.scalar(value)
        return value if isinstance(value, Tensor) else torch.scalar_tensor(value, device=self.torch_device)

    def full_like(self, loss: Tensor, value: float) -> Tensor | None:
        """The gradient for backward to start from, or None where autograd's own 1 serves and costs nothing."""
        return None if value == 1 else torch.full_like(loss, value)

    def read(self, values: Sequence[Scalar]) -> list[float]:
        """Returns the values as numbers, waiting for the device at most once."""
        return read_scalars(values)

    def start_read(self, tensor: Tensor) -> PendingRead:
        """Begins to copy a tensor to the host, with no wait if the device can do that."""
        return PendingRead(tensor.cpu())

    def norm(self, tensors: Sequence[Tensor]) -> Scalar:
        """The 2-norm over all of these real, dense tensors: a number on the CPU, else a tensor on the device."""
        return self.total_norm(self.partial_norms(tensors))

    def partial_norms(self, tensors: Sequence[Tensor]) -> Sequence[Scalar]:
        """What `total_norm` needs to know of each tensor. That does not depend on other tensors of the same dtype."""
        if all(tensor.is_cpu for tensor in tensors):
            return [*map(_sum_of_squares, tensors)]
        dtype = torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32
        norms: Sequence[Tensor] = foreach.norm(list(tensors), 2, dtype=dtype)
        return norms

    def total_norm(self, partial_norms: Sequence[Any]) -> Scalar:
        """The 2-norm over all the tensors that these have come from."""
        if not (partial_norms and isinstance(partial_norms[0], Tensor)):
            return math.sqrt(sum(partial_norms))
        norm: Tensor = torch.linalg.vector_norm(torch.stack(list(partial_norms)))
        return norm

    def sync(self) -> None:
        """Runs the ops that the device has only recorded so far. It is called as each micro-batch ends."""

    def checkpoint(self, forward: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """Runs `forward` now without keeping its activations, and again, with the same draws, during backward."""
        return checkpoint(forward, *args, use_reentrant=False)

    def synced_batch_norm(self, *arguments: Any) -> Tensor | None:
        """Runs the device's own kernel for `F.batch_norm` over all processes. Returns None if it has none."""
        return None

    # Its random generator, if it has one apart from the CPU's

    def seed(self, seed: int) -> None:
        """Seeds the device's generator."""

    def rng_state(self) -> Tensor | int | None:
        """The state of the device's generator."""
        return None

    def set_rng_state(self, state: Any) -> None:
        """Sets the device's generator to a state that `rng_state` gave on a device of this type."""


def _sum_of_squares(tensor: Tensor) -> float:
    flat = tensor.flatten()
    if flat.element_size() < 4:
        flat = flat.float()
    square = torch.dot(flat, flat).item()  # several times faster than the CPU's norm kernel
    # Squares overflow long before the numbers themselves do.
    return square if square != math.inf else torch.dot(flat.double(), flat.double()).item()
