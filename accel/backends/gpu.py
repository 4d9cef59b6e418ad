"""What `ddp`, `fsdp` and `apex` share: the device that the `device` key names.

That is any which `torch.accelerator` reports, or the CPU. This has run on simulated devices, and on no real one.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from accel import torch_private
from accel.accelerator import Accelerator
from accel.backends.base.runtime import DistributedRuntime
from accel.backends.placement import own_index
from accel.comm.process_group import dist_backend_for
from accel.comm.topology import Topology
from accel.config import Config
from accel.errors import BackendUnavailableError, warn
from accel.tensors import PendingRead

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_BATCH_NORM_KERNELS = (
    "batch_norm_stats",
    "batch_norm_gather_stats_with_counts",
    "batch_norm_elemt",
    "batch_norm_backward_reduce",
    "batch_norm_backward_elemt",
)


class GPUAccelerator(Accelerator):
    """Runs a process on each of `torch.accelerator`'s devices by default, and on the CPU where there is none."""

    @classmethod
    def device_count(cls, config: Config) -> int | None:
        if config.device == "cpu" or (found := available_type()) is None or config.device not in ("auto", found):
            return None
        return torch.accelerator.device_count() if dist_backend_for(found) else 1


class GPURuntime(DistributedRuntime):
    """Runs on what `choose_device` has claimed: a GPU or another chip, which is asked what it can do, or the CPU.

    Whatever `torch.accelerator` offers comes from there, since the device's own module may refuse it, as TorchTPU's
    does.
    """

    _uses_batch_norm_kernels = False
    _generator: Any = None
    _latest_fill: tuple[float, Tensor] | None = None

    def __init__(self, config: Config, ranks: Topology, device: torch.device) -> None:
        self.device, self._is_cpu = device, device.type == "cpu"
        if not self._is_cpu:
            self._ask_device(config)
        super().__init__(config, ranks)

    def _ask_device(self, config: Config) -> None:
        device = self.device
        self.transport = dist_backend_for(device.type) or "gloo"
        self.accel_replays_graphs = asks_for_graphs(config)
        self.accel_has_foreach_kernels = torch_private.has_kernel("_foreach_mul_.Tensor", device.type)
        self.accel_pins_memory, self._accel_swaps_parameters = _can_pin(device), _needs_swapping(device)
        # The kernels read counts on the host, which breaks a compiled graph, and would count a batch on each peer.
        self._uses_batch_norm_kernels = not (config.compile or config.tensor_parallel > 1) and all(
            torch_private.has_kernel(name, device.type) for name in _BATCH_NORM_KERNELS
        )
        generators = getattr(torch.get_device_module(device), "default_generators", ())
        self._generator = generators[device.index] if device.index < len(generators) else _ModuleGenerator(device)

    @functools.cached_property
    def matmul_rounding(self) -> float:  # type: ignore[override]
        """Measured, since a TPU multiplies fp32 matrices in bf16, and a GPU may in TF32."""
        if self._is_cpu:
            return 0.0
        values = torch.full((64, 64), 1 + 2**-16)
        product = values.to(self.device) @ torch.eye(64).to(self.device)
        return 0.0 if torch.equal(product.cpu(), values) else 1e-2

    def peak_memory(self) -> int | None:
        if self._is_cpu:
            return super().peak_memory()
        try:
            peak: int | None = torch.accelerator.memory_stats(self.device).get("allocated_bytes.all.peak")
        except RuntimeError:  # its allocator keeps no statistics
            return None
        return peak

    def resolve_precision(self, precision: str) -> str:
        if self._is_cpu:
            return super().resolve_precision(precision)
        if precision == "mixed":
            precision = "bf16" if self._has_bf16(including_emulation=False) and self._autocasts("bf16") else "fp16"
        if precision.startswith("bf16") and not self._has_bf16(including_emulation=True):
            raise BackendUnavailableError(f"{self.device} has no {precision}. Use precision: fp16 or mixed.")
        if precision in _DTYPES and not self._autocasts(precision):
            others = [other for other in _DTYPES if self._autocasts(other)]
            raise BackendUnavailableError(
                f"{self.device} has no autocast to {precision}. Use precision: {' or '.join([*others, 'fp32'])}."
            )
        return precision

    def to_device(self, tensor: Tensor) -> Tensor:
        if not (self.accel_pins_memory and tensor.is_cpu and tensor.layout == torch.strided):
            return tensor.to(self.device)
        # Only a copy from pinned memory lets the host run ahead. It is new memory even for a tensor that is pinned,
        # which the script may overwrite while the copy is in flight, and it has no gaps, which a view's would.
        pinned = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        return pinned.to(self.device, non_blocking=True)

    def accel_to_device_from_worker(self, tensor: Tensor) -> Tensor:
        is_pinned = self.accel_pins_memory and tensor.is_cpu and tensor.layout == torch.strided and tensor.is_pinned()
        return tensor.to(self.device, non_blocking=True) if is_pinned else self.to_device(tensor)

    def seed_device(self, seed: int) -> None:
        if not self._is_cpu:
            self._generator.manual_seed(seed)

    def rng_state(self) -> Tensor | None:
        return None if self._is_cpu else self._generator.get_state()

    def set_rng_state(self, state: Any) -> None:
        if not self._is_cpu:
            self._generator.set_state(state)

    def accel_full_like(self, loss: Tensor, value: float) -> Tensor | None:
        if self._is_cpu or loss.device != self.device or loss.dtype != torch.float32 or type(loss) is not Tensor:
            return super().accel_full_like(loss, value)
        latest = self._latest_fill
        if latest is None or latest[0] != value or torch_private.version(latest[1]):  # a hook may have edited it
            latest = self._latest_fill = value, torch.full_like(loss, value).data  # whose count of writes starts at 0
        return latest[1]

    def accel_start_read(self, tensor: Tensor) -> PendingRead:
        if not self.accel_pins_memory:
            return super().accel_start_read(tensor)
        target = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        target.copy_(tensor, non_blocking=True)
        return PendingRead(target, torch.accelerator.current_stream().record_event())

    def accel_to_host(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if not (self.accel_pins_memory and all(type(own) is Tensor and not own.is_sparse for own in tensors)):
            return super().accel_to_host(tensors)
        copies = [torch.empty_like(tensor, device="cpu", pin_memory=True) for tensor in tensors]
        for target, tensor in zip(copies, tensors, strict=True):
            target.copy_(tensor, non_blocking=True)
        if tensors:
            torch.accelerator.current_stream().synchronize()
        return copies

    def accel_mark(self) -> PendingRead:
        event = torch.accelerator.current_stream().record_event() if self.accel_pins_memory else None
        return super().accel_mark()._replace(event=event)

    def accel_synced_batch_norm(self, input: Tensor, *arguments: Any) -> Tensor | None:
        if not self._uses_batch_norm_kernels:
            return None
        # With no rows, torch would send zeros of the input's dtype, where the others send statistics in fp32.
        values = input if input.numel() else input.to(torch.promote_types(input.dtype, torch.float32))
        return torch_private.sync_batch_norm(values, *arguments, dist.group.WORLD, self.ranks.world_size).to(
            input.dtype
        )

    def accel_checkpoint(self, forward: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        if self.device.type == "cuda" and not torch.compiler.is_compiling():
            # cuDNN's RNNs draw dropout from a state of their own, which restarts whenever the generator is set. The
            # second run begins by setting it, so the first must too, or the two would drop different units.
            self.set_rng_state(self.rng_state())
        return super().accel_checkpoint(forward, args)

    def _accel_carrier(self) -> str:
        return super()._accel_carrier() if self._accel_is_partitioned else self.transport

    def _has_bf16(self, *, including_emulation: bool) -> bool:
        ask = getattr(torch.get_device_module(self.device), "is_bf16_supported", None)
        if ask is None:
            return True
        try:
            return bool(ask(including_emulation=including_emulation))
        except TypeError:  # not every device tells the two apart
            return bool(ask())

    def _autocasts(self, precision: str) -> bool:
        """Whether autocast really turns on. For a dtype that the device lacks, torch only warns and stays in fp32."""
        device_type = self.device.type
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


def available_type() -> str | None:
    """The type of torch's accelerator, if this host has such a device."""
    device = torch.accelerator.current_accelerator()
    if device is None:
        return None
    # A package may have claimed a type without the module that answers for it.
    if hasattr(getattr(torch, device.type, None), "is_available") and torch.accelerator.is_available():
        return device.type
    if device.type != "cuda" and torch.backends.cuda.is_built() and torch.cuda.is_available():
        raise BackendUnavailableError(
            f"A package has made {device.type} torch's accelerator in place of this host's GPUs, and there is no such "
            "device here. Remove the package, keep it from loading with TORCH_DEVICE_BACKEND_AUTOLOAD=0, or use "
            "device: cpu."
        )
    return None


def choose_device(config: Config, topology: Topology) -> torch.device:
    """Claims the device that the `device` key names. `auto` is torch's accelerator, or with none the CPU."""
    name, _, index = config.device.partition(":")
    found = None if name == "cpu" else available_type()
    if name not in ("auto", "cpu", found):
        raise BackendUnavailableError(f"device: {config.device} cannot be used: {_why_missing(name, found)}")
    if found is None:
        return torch.device("cpu")
    if dist_backend_for(found) is None and topology.world_size > 1:
        cause = f"torch.distributed has no process group here that can carry {found} tensors"
        if name != "auto":
            raise BackendUnavailableError(
                f"device: {config.device} cannot be used by {topology.world_size} processes: {cause}. "
                "Start one process, or use device: cpu."
            )
        warn(f"These processes train on the CPU, since {cause}. Start one process to use it, or set device: cpu.")
        return torch.device("cpu")
    return _claim(found, int(index) if index else None, topology, config.timeout)


def _claim(device_type: str, named: int | None, topology: Topology, timeout: float) -> torch.device:
    """Makes the named device current, or else this process's own."""
    index = own_index(device_type, named, topology, timeout)
    try:
        torch.accelerator.set_device_index(index)
    except (RuntimeError, ValueError) as error:
        refusal = f"Rank {topology.rank} cannot use {device_type}:{index} ({error})."
        if named is not None or device_type == "cuda":
            raise BackendUnavailableError(f"{refusal} Choose another device, or use device: cpu.") from error
        # TorchTPU binds each process to a device by itself, and numbers those across all hosts.
        index = torch.accelerator.current_device_index()
        warn(
            f"{refusal} It takes {device_type}:{index}, which its runtime gave it. No other rank should have that one."
        )
    return torch.device(device_type, index)


def _why_missing(device_type: str, found: str | None) -> str:
    built_for = torch.accelerator.current_accelerator()
    if found is not None:
        cause = f"torch's accelerator here is {found}. Set device: {found} or auto"
    elif built_for is not None and built_for.type == device_type:
        cause = "torch sees no such device. Check its driver"
    else:
        cause = f"this torch has no {device_type} support. Install a build or a package that has"
    xla = " For torch_xla, set backend: xla." if device_type == "tpu" else ""
    return f"{cause}, or use device: cpu.{xla}"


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


def _needs_swapping(device: torch.device) -> bool:
    """The devices that other packages add do, unless the package has seen to it."""
    try:
        torch.empty(0, device="cpu").data = torch.empty(0, device=device)
    except RuntimeError:
        return True
    return False
