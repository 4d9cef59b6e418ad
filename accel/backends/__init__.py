"""The backends, and the choice among them. Importing this imports none of their libraries."""

import logging
from typing import Any

import torch

from accel.accelerator import Accelerator
from accel.backends.apex import ApexDDPAccelerator
from accel.backends.cpu import CPUAccelerator
from accel.backends.ddp import NativeDDPAccelerator
from accel.backends.gpu import gpus_for
from accel.backends.xla import XLAAccelerator, is_tpu_host
from accel.config import Config, read_settings

_CLASSES = (CPUAccelerator, NativeDDPAccelerator, ApexDDPAccelerator, XLAAccelerator)
BACKENDS: dict[str, type[Accelerator]] = {each.backend: each for each in _CLASSES}


def get_accelerator(
    cfg: object = None,
    logger: logging.Logger | None = None,
    *,
    strict: bool = True,
    rank: int | None = None,
    local_rank: int | None = None,
    world_size: int | None = None,
    **overrides: Any,
) -> Accelerator:
    """The accelerator that `cfg` asks for.

    `cfg` is a mapping, a dataclass, an OmegaConf node, a Namespace, a `Config`, a YAML, TOML or JSON path, or a
    backend's name. Keywords override it, and `ACCEL_<KEY>` variables override those. With `strict=False`, `cfg` is
    a script's whole settings, and keys that are not accel's are passed over.
    """
    settings = read_settings(cfg, strict=strict, overrides=overrides, backends=backend_names())
    return choose(settings.config)(settings, logger, rank=rank, local_rank=local_rank, world_size=world_size)


def backend_names() -> list[str]:
    return ["auto", *BACKENDS]


def processes_per_host(config: Config) -> int:
    return choose(config)._processes_per_host(config)


def processes_to_check(config: Config) -> int:
    """One per device; where processes can share the CPU, two, so that there is something to reduce."""
    shares_cpu = choose(config) is CPUAccelerator or not (choose(config) is XLAAccelerator or gpus_for(config))
    return 2 if shares_cpu else processes_per_host(config)


def check_available(name: str) -> None:
    BACKENDS[name]._check_available()


def choose(config: Config) -> type[Accelerator]:
    if config.backend != "auto":
        return BACKENDS[config.backend]
    if config.device == "auto" and is_tpu_host():
        return XLAAccelerator
    # A device that was named goes to the backend that can use it, or say why not.
    wants_gpu = torch.cuda.is_available() if config.device == "auto" else config.device != "cpu"
    return NativeDDPAccelerator if wants_gpu else CPUAccelerator
