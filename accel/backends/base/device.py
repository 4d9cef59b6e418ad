"""The half of a runtime that needs no other process: what one device does."""

import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from accel import torch_private
from accel.errors import AccelError
from accel.tensors import PendingRead, Scalar, read_scalars
from accel.torch_private import foreach

_SMALL = 4096  # numbers
_NOTHING = torch.empty(0, device="cpu")
_IS_ON_CPU = operator.attrgetter("is_cpu")


class LocalRuntime:
    """One process's device, as the base of `DistributedRuntime`. By itself it is the CPU.

    Every member that is not documented starts with `accel_` or `_accel_`, so that a subclass in another package is
    free to use any other name.
    """

    device = torch.device("cpu")
    fused_updates = True
    matmul_rounding = 0.0

    def resolve_precision(self, precision: str) -> str:
        """Says what a value of the `precision` key means on this device.

        Args:
            precision: The key's value, which may be `mixed`.

        Returns:
            The precision to use, which is never `mixed`. By default that means `bf16`.

        Raises:
            ConfigError: An override may raise it to refuse a precision.
        """
        return "bf16" if precision == "mixed" else precision

    def place(self, model: nn.Module) -> None:
        """Moves a model to the device.

        Args:
            model: Its parameters must stay the objects that they are, since an optimizer may already hold them.
        """
        self.accel_place_whole(model)

    def to_device(self, tensor: Tensor) -> Tensor:
        """Moves one tensor of a batch.

        Args:
            tensor: On any device.

        Returns:
            The tensor on this runtime's device.
        """
        return tensor.to(self.device)

    def sync(self) -> None:
        """Runs the ops that the device has only recorded so far. It is called as each micro-batch ends."""

    def seed_device(self, seed: int) -> None:
        """Seeds the device's random generator, if it has one apart from the CPU's.

        Args:
            seed: From 0 to 2**64 - 1. A new one comes with each batch.
        """

    def rng_state(self) -> Tensor | int | None:
        """Returns the state of the device's random generator for a checkpoint, or None if it has no generator."""
        return None

    def set_rng_state(self, state: Any) -> None:
        """Restores the device's random generator.

        Args:
            state: What `rng_state` returned, on a device of this type.
        """

    def peak_memory(self) -> int | None:
        """Returns the most bytes that this process has had in use on the device, or None if that is not known."""
        if sys.platform == "win32" or self.device.type != "cpu":
            return None
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    # accel's own

    accel_has_foreach_kernels = False  # whether an op over a list of tensors takes one launch
    accel_has_exact_batch_norm = True  # whether its own BatchNorm keeps the running statistics that the CPU's does
    accel_half_precision = "fp16"  # what an Apex opt_level comes nearest to
    accel_pins_memory = False  # whether it has host memory that the device can copy from by itself
    accel_offloads = False  # whether optimizers step on the host, beside a device
    accel_prefetches = False  # whether each batch should leave for the device one step early
    accel_compiles_every_step = False  # if so, torch.compile would add nothing
    accel_overlaps_reduction = False  # whether gradients are summed while backward is still running
    accel_replays_graphs = False  # whether a compiled backward writes gradients to memory that the next forward reuses
    # Whether its tensors cannot become the `.data` of a CPU tensor. A plain move would then make new parameters,
    # which unties weights and orphans an earlier optimizer.
    _accel_swaps_parameters = False

    def accel_place_whole(self, model: nn.Module) -> None:
        """Moves all of a module to the device, also on a backend whose `place` leaves the weights for later."""
        if self._accel_swaps_parameters:
            _move_by_swapping(model, self.device)
        else:
            model.to(self.device)

    def accel_place_parameter(self, parameter: Tensor) -> None:
        """Moves one parameter to the device, in place. It may belong to no model."""
        if type(parameter) not in (nn.Parameter, Tensor):  # bitsandbytes' kinds quantise, and move their scales
            parameter.data = parameter.to(self.device).data
        if parameter.device == self.device:
            return
        if self._accel_swaps_parameters:
            moved = parameter.detach().to(self.device).requires_grad_(parameter.requires_grad)
            is_parameter = isinstance(parameter, nn.Parameter)
            torch.utils.swap_tensors(parameter, nn.Parameter(moved, moved.requires_grad) if is_parameter else moved)
        else:
            parameter.data = parameter.data.to(self.device)

    def accel_to_device_from_worker(self, tensor: Tensor) -> Tensor:
        """`to_device` for a tensor from a loader's worker, whose memory nothing else is going to write."""
        return self.to_device(tensor)

    def accel_scalar(self, value: Scalar) -> Scalar:
        """`value` in the form that is cheapest to compute with, without waiting for the device."""
        return value.item() if isinstance(value, Tensor) and value.is_cpu else value

    def accel_as_tensor(self, value: Scalar) -> Tensor:
        """`value` as a 0-d tensor on the device, without waiting for the device."""
        value = self.accel_scalar(value)
        return value if isinstance(value, Tensor) else torch.scalar_tensor(value, device=self.device)

    def accel_full_like(self, loss: Tensor, value: float) -> Tensor | None:
        """The gradient for backward to start from, or None where autograd's own 1 serves and costs nothing."""
        return None if value == 1 else torch.full_like(loss, value)

    def accel_read(self, values: Sequence[Scalar]) -> list[float]:
        """Returns the values as numbers, waiting for the device at most once."""
        return read_scalars(values)

    def accel_start_read(self, tensor: Tensor) -> PendingRead:
        """Begins to copy a tensor to the host, with no wait if the device can do that."""
        return PendingRead(tensor.cpu())

    def accel_to_host(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Copies tensors of any kind to the host, waiting for the device as seldom as it can."""
        return [tensor.cpu() for tensor in tensors]

    def accel_mark(self) -> PendingRead:
        """What is ready once the device has done all that it has been given. It adds no launch and no wait."""
        return PendingRead(_NOTHING)

    def accel_norm(self, tensors: Sequence[Tensor]) -> Scalar:
        """The 2-norm over all of these real, dense tensors: a number on the CPU, else a tensor on the device."""
        if all(map(_IS_ON_CPU, tensors)):
            tensors = _small_ones_joined(tensors)
        return self.accel_total_norm(self.accel_partial_norms(tensors))

    def accel_partial_norms(self, tensors: Sequence[Tensor]) -> Sequence[Scalar]:
        """What the total norm needs to know of each tensor. That does not depend on other tensors of the same dtype."""
        if all(map(_IS_ON_CPU, tensors)):
            return [*map(_sum_of_squares, tensors)]
        dtype = torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32
        norms: Sequence[Tensor] = foreach.norm(list(tensors), 2, dtype=dtype)
        return norms

    def accel_total_norm(self, partial_norms: Sequence[Any]) -> Scalar:
        """The 2-norm over all the tensors that these have come from."""
        if not (partial_norms and isinstance(partial_norms[0], Tensor)):
            return math.sqrt(sum(partial_norms))
        norm: Tensor = torch.linalg.vector_norm(torch.stack(list(partial_norms)))
        return norm

    def accel_checkpoint(self, forward: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """Runs `forward` now without keeping its activations, and again, with the same draws, during backward."""
        return checkpoint(forward, *args, use_reentrant=False)

    def accel_synced_batch_norm(self, input: Tensor, *arguments: Any) -> Tensor | None:
        """Runs the device's own kernel for `F.batch_norm` over all processes. Returns None if it has none."""
        return None


def _small_ones_joined(tensors: Sequence[Tensor]) -> list[Tensor]:
    """On the CPU, copying a small tensor takes less time than a call for it alone."""
    small: list[Tensor] = []
    others: list[Tensor] = []
    for tensor in tensors:
        (small if tensor.dtype is torch.float32 and tensor.numel() <= _SMALL else others).append(tensor)
    return [torch_private.flatten_together(small), *others] if small else others


def _sum_of_squares(tensor: Tensor) -> float:
    flat = tensor.flatten()
    if flat.element_size() < 4:
        flat = flat.float()
    square = torch.dot(flat, flat).item()  # several times faster than the CPU's norm kernel
    # Squares overflow long before the numbers themselves do.
    return square if square != math.inf else torch.dot(flat.double(), flat.double()).item()


def _move_by_swapping(model: nn.Module, device: torch.device) -> None:
    before = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.to(device)
    except RuntimeError as error:
        if "swap" not in str(error):
            raise
        raise AccelError(
            f"set_up() cannot move the model to {device} while an earlier forward's output still refers to its "
            "weights. Delete that output, or run that forward under torch.no_grad()."
        ) from error
    finally:
        torch.__future__.set_swap_module_params_on_conversion(before)
