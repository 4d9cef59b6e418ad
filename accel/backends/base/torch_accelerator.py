"""Any device that `torch.accelerator` reports. This has run on simulated devices, and on no real one."""

import functools
import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from accel import torch_private
from accel.backends.base import swapping
from accel.backends.base.device import Device
from accel.comm.topology import Topology
from accel.config import Config
from accel.errors import BackendUnavailableError
from accel.tensors import PendingRead

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_BATCH_NORM_KERNELS = (
    "batch_norm_stats",
    "batch_norm_gather_stats_with_counts",
    "batch_norm_elemt",
    "batch_norm_backward_reduce",
    "batch_norm_backward_elemt",
)


class AcceleratorDevice(Device):
    """A GPU or another chip, which must be the process's current device. It is asked what it can do.

    Whatever `torch.accelerator` offers comes from there, since the device's own module may refuse it, as TorchTPU's
    does.
    """

    def __init__(self, device: torch.device, dist_backend: str, config: Config, topology: Topology) -> None:
        self.torch_device, self.dist_backend = device, dist_backend
        self.replays_graphs = asks_for_graphs(config)
        self.has_foreach_kernels = torch_private.has_kernel("_foreach_mul_.Tensor", device.type)
        self._module = torch.get_device_module(device)
        self._world_size = topology.world_size
        self._pins_batches, self._swaps_parameters = _can_pin(device), swapping.needs_swapping(device)
        # The kernels read counts on the host, which breaks a compiled graph, and would count a batch on each peer.
        self._uses_batch_norm_kernels = not (config.compile or config.tensor_parallel > 1) and all(
            torch_private.has_kernel(name, device.type) for name in _BATCH_NORM_KERNELS
        )
        self._latest_fill: tuple[float, Tensor] | None = None
        generators = getattr(self._module, "default_generators", ())
        self._generator = generators[device.index] if device.index < len(generators) else _ModuleGenerator(device)

    @functools.cached_property
    def matmul_rounding(self) -> float:  # type: ignore[override]
        """Measured, since a TPU multiplies fp32 matrices in bf16, and a GPU may in TF32."""
        values = torch.full((64, 64), 1 + 2**-16)
        product = values.to(self.torch_device) @ torch.eye(64).to(self.torch_device)
        return 0.0 if torch.equal(product.cpu(), values) else 1e-2

    def peak_memory(self) -> int | None:
        try:
            peak: int | None = torch.accelerator.memory_stats(self.torch_device).get("allocated_bytes.all.peak")
        except RuntimeError:  # its allocator keeps no statistics
            return None
        return peak

    def resolve_precision(self, precision: str) -> str:
        if precision == "mixed":
            precision = "bf16" if self._has_bf16(including_emulation=False) and self._autocasts("bf16") else "fp16"
        if precision.startswith("bf16") and not self._has_bf16(including_emulation=True):
            raise BackendUnavailableError(f"{self.torch_device} has no {precision}. Use precision: fp16 or mixed.")
        if precision in _DTYPES and not self._autocasts(precision):
            others = [other for other in _DTYPES if self._autocasts(other)]
            raise BackendUnavailableError(
                f"{self.torch_device} has no autocast to {precision}. Use precision: {' or '.join([*others, 'fp32'])}."
            )
        return precision

    def place(self, model: nn.Module) -> None:
        if self._swaps_parameters:
            swapping.move_model(model, self.torch_device)
        else:
            super().place(model)

    def place_parameter(self, parameter: Tensor) -> None:
        if self._swaps_parameters:
            swapping.move_parameter(parameter, self.torch_device)
        else:
            super().place_parameter(parameter)

    def to_device(self, tensor: Tensor) -> Tensor:
        if not (self._pins_batches and tensor.is_cpu and tensor.layout == torch.strided):
            return tensor.to(self.torch_device)
        # Only a copy from pinned memory lets the host run ahead. An expanded tensor cannot be pinned as it is.
        pinned = (tensor.contiguous() if 0 in tensor.stride() else tensor).pin_memory()
        return pinned.to(self.torch_device, non_blocking=True)

    def full_like(self, loss: Tensor, value: float) -> Tensor | None:
        if loss.device != self.torch_device or loss.dtype != torch.float32 or type(loss) is not Tensor:
            return super().full_like(loss, value)
        latest = self._latest_fill
        if latest is None or latest[0] != value or torch_private.version(latest[1]):  # a hook may have edited it
            latest = self._latest_fill = value, torch.full_like(loss, value).data  # whose count of writes starts at 0
        return latest[1]

    def start_read(self, tensor: Tensor) -> PendingRead:
        if not self._pins_batches:
            return super().start_read(tensor)
        target = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        target.copy_(tensor, non_blocking=True)
        return PendingRead(target, torch.accelerator.current_stream().record_event())

    def synced_batch_norm(self, *arguments: Any) -> Tensor | None:
        if not self._uses_batch_norm_kernels:
            return None
        return torch_private.sync_batch_norm(*arguments, dist.group.WORLD, self._world_size)

    def seed(self, seed: int) -> None:
        self._generator.manual_seed(seed)

    def rng_state(self) -> Tensor:
        state: Tensor = self._generator.get_state()
        return state

    def set_rng_state(self, state: Any) -> None:
        self._generator.set_state(state)

    def _has_bf16(self, *, including_emulation: bool) -> bool:
        ask = getattr(self._module, "is_bf16_supported", None)
        if ask is None:
            return True
        try:
            return bool(ask(including_emulation=including_emulation))
        except TypeError:  # not every device tells the two apart
            return bool(ask())

    def _autocasts(self, precision: str) -> bool:
        """Whether autocast really turns on. For a dtype that the device lacks, torch only warns and stays in fp32."""
        device_type = self.torch_device.type
        try:
            with warnings.catch_warnings(action="ignore"), torch.autocast(device_type, _DTYPES[precision]):
                return torch.is_autocast_enabled(device_type)
        except (RuntimeError, AssertionError):
            return False


class _ModuleGenerator:
    """The generator of a device that has no `default_generators`, through the functions of its module."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, torch.get_device_module(device)
        missing = [
            name for name in ("manual_seed", "get_rng_state", "set_rng_state") if not hasattr(self._module, name)
        ]
        if missing:
            raise BackendUnavailableError(
                f"accel cannot seed and save the random generator of {device}, as torch.{device.type} has neither "
                f"default_generators nor {' and '.join(missing)}. Upgrade its package, or use device: cpu."
            )

    def manual_seed(self, seed: int) -> None:
        with torch.accelerator.device_index(self._device.index):  # the function seeds the current one
            self._module.manual_seed(seed)

    def get_state(self) -> Any:
        return self._module.get_rng_state(self._device)

    def set_state(self, state: Tensor) -> None:
        self._module.set_rng_state(state, self._device)


def asks_for_graphs(config: Config) -> bool:
    """Whether the `compile` key turns on CUDA graphs, or what another device has in their place."""
    options = config.compile if isinstance(config.compile, dict) else {}
    return bool(
        options.get("mode") in ("reduce-overhead", "max-autotune")
        or options.get("backend") == "cudagraphs"
        or (options.get("options") or {}).get("triton.cudagraphs")
    )


def _can_pin(device: torch.device) -> bool:
    if device.type == "mps":  # it shares the host's memory, and torch's DataLoader does not pin for it either
        return False
    try:
        return torch.empty(1, device="cpu").pin_memory().is_pinned()
    except RuntimeError:
        return False
