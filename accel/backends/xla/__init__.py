"""The `xla` backend. It has run on torch_xla's CPU devices, and never on a TPU."""

import importlib.metadata
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn

from accel.accelerator import Accelerator
from accel.backends.base.runtime import DistributedRuntime
from accel.comm.topology import Topology
from accel.config import Config
from accel.errors import BackendUnavailableError

_GOOGLE = "0x1ae0"
_TPU_CHIPS = ("0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")


def tpu_chips(pci_devices: Path = Path("/sys/bus/pci/devices")) -> int:
    """Counts this host's TPU chips on the PCI bus. torch_xla's own discovery would ask a metadata server."""
    ids = [[(slot / name).read_text().strip() for name in ("vendor", "device")] for slot in pci_devices.glob("*")]
    return sum(vendor == _GOOGLE and device in _TPU_CHIPS for vendor, device in ids)


def is_tpu_host() -> bool:
    named = os.environ.get("PJRT_DEVICE")
    return named.upper().startswith("TPU") if named else tpu_chips() > 0


def torch_xla_version() -> str | None:
    """The installed version, found without importing it."""
    try:
        return importlib.metadata.version("torch_xla")
    except importlib.metadata.PackageNotFoundError:
        return None


class XLAAccelerator(Accelerator):
    """Trains on torch_xla: on one device, on a host's devices under SPMD, or with a process per chip."""

    backend = "xla"

    @classmethod
    def check_available(cls) -> None:
        series = ".".join(torch.__version__.split(".")[:2])
        installed = torch_xla_version()
        if installed is None or not installed.startswith(f"{series}."):
            cause = "is not installed" if installed is None else f"{installed} does not work with torch {series}"
            raise BackendUnavailableError(
                f"backend: xla needs torch_xla, which {cause}. The two must be of one release: "
                "pip install torch==2.9.0 'torch_xla[tpu]==2.9.0'. Or use backend: cpu, or ddp for TorchTPU."
            )
        if not os.environ.get("PJRT_DEVICE") and not tpu_chips():
            raise BackendUnavailableError(
                "backend: xla finds no TPU here. Set PJRT_DEVICE=CPU to run XLA on the CPU, or use backend: cpu."
            )

    @classmethod
    def device_count(cls, config: Config) -> int | None:
        return max(1, tpu_chips()) if is_tpu_host() else 1

    def open_runtime(self, config: Config, ranks: Topology) -> DistributedRuntime:
        with _importing_torch_xla():
            from accel.backends.xla.replicas import join
            from accel.backends.xla.runtime import XLARuntime
        return XLARuntime(config, join(ranks))


@contextmanager
def _importing_torch_xla() -> Iterator[None]:
    """Undoes what the import does to the whole process, and explains its failure."""
    own_gru, own_clip = nn.GRU, nn.utils.clip_grad_norm_  # torch_xla's GRU refuses packed sequences
    handlers = list(logging.root.handlers)  # it sets up logging, which would drop the start line
    try:
        yield
    except ImportError as error:
        raise BackendUnavailableError(
            f"torch_xla is installed but does not load: {error}. Reinstall it for this Python and torch."
        ) from error
    finally:
        vars(nn)["GRU"], nn.utils.clip_grad_norm_ = own_gru, own_clip
        logging.root.handlers[:] = handlers
