"""The choice that the `device` key makes."""

import torch

from accel.backends.base.cuda import CUDADevice
from accel.backends.base.device import Device
from accel.backends.base.torch_accelerator import AcceleratorDevice
from accel.comm.process_group import dist_backend_for
from accel.comm.topology import Topology
from accel.config import Config
from accel.errors import BackendUnavailableError, warn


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


def count_devices(config: Config) -> int | None:
    """The devices that `choose_device` would give a process each, or None if it would not choose by rank."""
    if config.device == "cpu" or (found := available_type()) is None or config.device not in ("auto", found):
        return None
    return torch.accelerator.device_count() if dist_backend_for(found) else 1


def choose_device(config: Config, topology: Topology) -> Device:
    """Claims the device that the `device` key names. `auto` is torch's accelerator, or with none the CPU."""
    name, _, index = config.device.partition(":")
    found = None if name == "cpu" else available_type()
    if name not in ("auto", "cpu", found):
        raise BackendUnavailableError(f"device: {config.device} cannot be used: {_why_missing(name, found)}")
    if found is None:
        return Device()
    dist_backend = dist_backend_for(found)
    if dist_backend is None and topology.world_size > 1:
        cause = f"torch.distributed has no process group here that can carry {found} tensors"
        if name != "auto":
            raise BackendUnavailableError(
                f"device: {config.device} cannot be used by {topology.world_size} processes: {cause}. "
                "Start one process, or use device: cpu."
            )
        warn(f"These processes train on the CPU, since {cause}. Start one process to use it, or set device: cpu.")
        return Device()
    device = _claim(found, int(index) if index else None, topology)
    return (CUDADevice if found == "cuda" else AcceleratorDevice)(device, dist_backend or "gloo", config, topology)


def _claim(device_type: str, named: int | None, topology: Topology) -> torch.device:
    """Makes the named device current, or else this process's own."""
    count = torch.accelerator.device_count()
    # SLURM's --gpus-per-task shows each task only its own GPU.
    index = named if named is not None else 0 if count == 1 and topology.source == "SLURM" else topology.local_rank
    if index >= count:
        fix = f"Start at most {count} process(es) on it" if named is None else f"Choose an index below {count}"
        raise BackendUnavailableError(
            f"Rank {topology.rank} needs {device_type}:{index}, but this host shows {count} such device(s). "
            f"{fix}, or use device: cpu."
        )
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
