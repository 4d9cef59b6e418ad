"""The backends, and the choice among them. Importing this imports none of their libraries."""

import logging
from typing import Any

import torch

from accel.accelerator import Accelerator
from accel.backends import registry
from accel.backends.xla import is_tpu_host
from accel.config import Config, read_settings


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
    settings = read_settings(cfg, strict=strict, overrides=overrides, backends=registry.Names())
    cls = registry.find(resolve(settings.config))
    return cls(settings, logger, rank=rank, local_rank=local_rank, world_size=world_size)


def resolve(config: Config) -> str:
    """The backend's name: never `auto`."""
    if config.backend != "auto":
        return config.backend
    if config.device == "auto" and is_tpu_host():
        return "xla"
    # A device that was named goes to the backend that can use it, or say why not.
    wants_gpu = torch.cuda.is_available() if config.device == "auto" else config.device != "cpu"
    return "ddp" if wants_gpu else "cpu"
