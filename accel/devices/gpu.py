"""GPUs, and the choice that the `device` key makes. None of the GPU lines has run on a GPU."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from accel import torch_private
from accel.comm.topology import Topology
from accel.config import Config
from accel.devices.base import Device
from accel.errors import BackendUnavailableError


def choose_device(config: Config, topology: Topology) -> Device:
    """Claims the device that the `device` key names. `auto` is this process's GPU, or with none the CPU."""
    name = config.device
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return Device()
    if name == "mps":
        if not torch.backends.mps.is_available() or topology.world_size > 1:
            raise BackendUnavailableError("device: mps needs an Apple GPU, and one process. Use device: cpu.")
        return MPSDevice()
    if not torch.cuda.is_available():
        cause = "torch sees no GPU" if torch.version.cuda or torch.version.hip else "this torch was built without CUDA"
        raise BackendUnavailableError(
            f"device: {name} cannot be used: {cause}. Check the driver and torch's build, or use device: cpu."
        )
    count, (_, _, named) = torch.cuda.device_count(), name.partition(":")
    # SLURM's --gpus-per-task shows each task only its own GPU.
    index = int(named) if named else 0 if count == 1 and topology.source == "SLURM" else topology.local_rank
    if index >= count:
        raise BackendUnavailableError(
            f"Rank {topology.rank} needs cuda:{index}, but this host shows {count} GPU(s). "
            f"Start at most {count} process(es) on it, or use device: cpu."
        )
    return CUDADevice(index, config, topology)


def count_gpus(config: Config) -> int | None:
    """The GPUs that `choose_device` would give a process each, or None if it would not choose by rank."""
    return (torch.cuda.device_count() or None) if config.device in ("auto", "cuda") else None


def asks_for_cuda_graphs(config: Config) -> bool:
    options = config.compile if isinstance(config.compile, dict) else {}
    return bool(
        options.get("mode") in ("reduce-overhead", "max-autotune")
        or options.get("backend") == "cudagraphs"
        or (options.get("options") or {}).get("triton.cudagraphs")
    )


class _GPUDevice(Device):
    def rng_state(self) -> Tensor:
        state: Tensor = torch.get_device_module(self.torch_device).get_rng_state(self.torch_device)
        return state

    def set_rng_state(self, state: Any) -> None:
        torch.get_device_module(self.torch_device).set_rng_state(state, self.torch_device)


class MPSDevice(_GPUDevice):
    """An Apple GPU."""

    torch_device = torch.device("mps", 0)

    def seed(self, seed: int) -> None:
        torch.mps.manual_seed(seed)


class CUDADevice(_GPUDevice):
    """An NVIDIA or AMD GPU, whose tensors go over NCCL."""

    has_foreach_kernels = True

    def __init__(self, index: int, config: Config, topology: Topology) -> None:
        self.torch_device = torch.device("cuda", index)
        self.replays_graphs = asks_for_cuda_graphs(config)
        self._is_compiled, self._data_size = bool(config.compile), topology.data_size
        torch.cuda.set_device(self.torch_device)
        if dist.is_initialized():
            self.dist_backend = dist.get_backend()
        elif dist.is_nccl_available():
            self.dist_backend = "nccl"

    def peak_memory(self) -> int | None:
        return torch.cuda.max_memory_allocated(self.torch_device)

    def resolve_precision(self, precision: str) -> str:
        if precision == "mixed":
            return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
        if precision.startswith("bf16") and not torch.cuda.is_bf16_supported():
            raise BackendUnavailableError(f"This GPU has no {precision}. Use precision: fp16 or mixed.")
        return precision

    def to_device(self, tensor: Tensor) -> Tensor:
        if not (tensor.is_cpu and tensor.layout == torch.strided):
            return tensor.to(self.torch_device)
        # Only a copy from pinned memory lets the host run ahead. An expanded tensor cannot be pinned as it is.
        pinned = (tensor.contiguous() if 0 in tensor.stride() else tensor).pin_memory()
        return pinned.to(self.torch_device, non_blocking=True)

    def synced_batch_norm(self, *arguments: Any) -> Tensor | None:
        if self._is_compiled:  # the kernel reads counts on the host, which breaks a graph
            return None
        return torch_private.cuda_sync_batch_norm(*arguments, dist.group.WORLD, self._data_size)

    def seed(self, seed: int) -> None:
        torch.cuda.default_generators[self.torch_device.index].manual_seed(seed)
