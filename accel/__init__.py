"""One PyTorch training script for every backend: change one key, get the same run."""

from accel import optim, runner
from accel.accelerator import Accelerator
from accel.backends.apex import ApexDDPAccelerator
from accel.backends.base.runtime import DistributedRuntime
from accel.backends.choice import get_accelerator, register_backend
from accel.backends.cpu import CPUAccelerator
from accel.backends.ddp import NativeDDPAccelerator
from accel.backends.fsdp import FSDPAccelerator
from accel.backends.xla import XLAAccelerator
from accel.config import Config
from accel.errors import AccelError, BackendUnavailableError, ConfigError
from accel.runner import Runner
from accel.tools.launch import launch
from accel.tracking import Histogram, Hyperparameters, Image
from accel.train import Step, WindowState

__all__ = [
    "AccelError",
    "Accelerator",
    "ApexDDPAccelerator",
    "BackendUnavailableError",
    "CPUAccelerator",
    "Config",
    "ConfigError",
    "DistributedRuntime",
    "FSDPAccelerator",
    "Histogram",
    "Hyperparameters",
    "Image",
    "NativeDDPAccelerator",
    "Runner",
    "Step",
    "WindowState",
    "XLAAccelerator",
    "get_accelerator",
    "launch",
    "optim",
    "register_backend",
    "runner",
]
