"""The device primitives for the backends that honour the `device` key. The CUDA lines have not run on a GPU."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from accel import torch_private
from accel.accelerator import Accelerator
from accel.backends.runtime import DistributedRuntime
from accel.comm.topology import Topology
from accel.config import Config
from accel.errors import BackendUnavailableError


def choose_device(name: str, ranks: Topology) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if name == "mps":
        if not torch.backends.mps.is_available() or ranks.world_size > 1:
            raise BackendUnavailableError("device: mps needs an Apple GPU, and one process. Use device: cpu.")
        return torch.device("mps", 0)
    if not torch.cuda.is_available():
        cause = "torch sees no GPU" if torch.version.cuda or torch.version.hip else "this torch was built without CUDA"
        raise BackendUnavailableError(
            f"device: {name} cannot be used: {cause}. Check the driver and torch's build, or use device: cpu."
        )
    count, (_, _, named) = torch.cuda.device_count(), name.partition(":")
    # SLURM's --gpus-per-task shows each task only its own GPU.
    index = int(named) if named else 0 if count == 1 and ranks.source == "SLURM" else ranks.local_rank
    if index >= count:
        raise BackendUnavailableError(
            f"Rank {ranks.rank} needs cuda:{index}, but this host shows {count} GPU(s). "
            f"Start at most {count} process(es) on it, or use device: cpu."
        )
    return torch.device("cuda", index)


def asks_for_cuda_graphs(config: Config) -> bool:
    options = config.compile if isinstance(config.compile, dict) else {}
    return bool(
        options.get("mode") in ("reduce-overhead", "max-autotune")
        or options.get("backend") == "cudagraphs"
        or (options.get("options") or {}).get("triton.cudagraphs")
    )


class GPURuntime(DistributedRuntime):
    """A GPU over NCCL if there is one, and else the CPU over gloo."""

    def __init__(self, config: Config, ranks: Topology) -> None:
        self.device = choose_device(config.device, ranks)
        self.is_cuda = self.device.type == "cuda"
        self.replays_graphs = self.is_cuda and asks_for_cuda_graphs(config)
        if self.is_cuda:
            torch.cuda.set_device(self.device)
            self.transport = "nccl" if dist.is_nccl_available() else "gloo"
        if dist.is_initialized() and self.is_cuda:
            self.transport = dist.get_backend()
        super().__init__(config, ranks)

    def gradient_transport(self) -> str:
        return self.transport

    def resolve_precision(self, precision: str) -> str:
        if self.is_cuda and precision == "mixed":
            return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
        if self.is_cuda and precision.startswith("bf16") and not torch.cuda.is_bf16_supported():
            raise BackendUnavailableError(f"This GPU has no {precision}. Use precision: fp16 or mixed.")
        return super().resolve_precision(precision)

    def peak_memory(self) -> int | None:
        return torch.cuda.max_memory_allocated(self.device) if self.is_cuda else super().peak_memory()

    def to_device(self, tensor: Tensor) -> Tensor:
        if not (self.is_cuda and tensor.is_cpu and tensor.layout == torch.strided):
            return tensor.to(self.device)
        # Only a copy from pinned memory lets the host run ahead. An expanded tensor cannot be pinned as it is.
        pinned = (tensor.contiguous() if 0 in tensor.stride() else tensor).pin_memory()
        return pinned.to(self.device, non_blocking=True)

    def seed_device(self, seed: int) -> None:
        if self.is_cuda:
            torch.cuda.default_generators[self.device.index].manual_seed(seed)
        elif self.device.type == "mps":
            torch.mps.manual_seed(seed)

    def rng_state(self) -> Any:
        return None if self.device.type == "cpu" else torch.get_device_module(self.device).get_rng_state(self.device)

    def set_rng_state(self, state: Any) -> None:
        if self.device.type != "cpu":
            torch.get_device_module(self.device).set_rng_state(state, self.device)

    def synced_batch_norm(self, *arguments: Any) -> Tensor | None:
        if not self.is_cuda or self.config.compile:  # the kernel reads counts on the host, which breaks a graph
            return None
        return torch_private.cuda_sync_batch_norm(*arguments, dist.group.WORLD, self.ranks.world_size)


class GPUAccelerator(Accelerator):
    @classmethod
    def device_count(cls, config: Config) -> int | None:
        return (torch.cuda.device_count() or None) if config.device in ("auto", "cuda") else None
