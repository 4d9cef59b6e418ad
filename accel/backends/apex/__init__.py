"""The `apex` backend. It has run against Apex's Python code on a CPU, and never on a GPU."""

import importlib.util
from pathlib import Path

from accel.backends.base.runtime import DistributedRuntime
from accel.backends.ddp import DDPRuntime
from accel.backends.gpu import GPUAccelerator, choose_device
from accel.comm.topology import Topology
from accel.config import Config
from accel.errors import BackendUnavailableError

_HOW_TO_GET_IT = (
    "Use backend: ddp, which needs only torch. Or build Apex from github.com/NVIDIA/apex "
    "(tag 25.04 has amp), or install conda-forge's nvidia-apex."
)


def installed_parts() -> set[str] | None:
    """The folders of the package named `apex`. Its version is always 0.1, and importing it is slow and noisy."""
    spec = importlib.util.find_spec("apex")
    if spec is None:
        return None
    roots = spec.submodule_search_locations or ()
    return {marker.parent.name for root in roots for marker in Path(root).glob("*/__init__.py")}


class _WithoutAmp(DDPRuntime):
    _accel_can_partition = False

    def describe(self) -> list[str]:
        return [*super().describe(), "torch's DDP and AMP (this Apex has only its fused optimizers)"]


class ApexDDPAccelerator(GPUAccelerator):
    """Trains with NVIDIA Apex's `amp` and DDP, or with torch's where the installed Apex has only its optimizers."""

    backend = "apex"

    @classmethod
    def check_available(cls) -> None:
        parts = installed_parts()
        if parts is None:
            raise BackendUnavailableError(f"backend: apex needs NVIDIA Apex, which is not installed. {_HOW_TO_GET_IT}")
        if "optimizers" not in parts:
            raise BackendUnavailableError(
                "backend: apex needs NVIDIA Apex, and the `apex` found here is something else (PyPI's is a web "
                f"toolkit): remove it. {_HOW_TO_GET_IT}"
            )

    def open_runtime(self, config: Config, ranks: Topology) -> DistributedRuntime:
        device = choose_device(config, ranks)
        if not {"amp", "parallel"} <= (installed_parts() or set()):
            return _WithoutAmp(config, ranks, device)
        if device.type not in ("cuda", "cpu"):
            raise BackendUnavailableError(f"Apex's amp and DDP need CUDA, not {device}. Use backend: ddp.")
        try:
            from accel.backends.apex.runtime import ApexRuntime
        except (ImportError, AttributeError, OSError) as error:
            raise BackendUnavailableError(f"Apex is installed but does not load: {error}. {_HOW_TO_GET_IT}") from error
        return ApexRuntime(config, ranks, device)
