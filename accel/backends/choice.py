"""The backends, and the choice among them. Importing this imports none of their libraries."""

import logging

from accel.accelerator import Accelerator
from accel.backends import registry
from accel.backends.base.device_choice import available_type
from accel.backends.xla.accelerator import is_tpu_host, torch_xla_version
from accel.config import Config, ConfigSource, read_settings
from accel.errors import warn


def get_accelerator(
    cfg: ConfigSource = None,
    logger: logging.Logger | None = None,
    *,
    strict: bool = True,
    rank: int | None = None,
    local_rank: int | None = None,
    world_size: int | None = None,
    **overrides: object,
) -> Accelerator:
    """Makes the accelerator that a config asks for. Every process calls it, and it waits for all of them.

    Later sources win: the defaults, `cfg`, the keywords, the file in `ACCEL_CONFIG`, then `ACCEL_<KEY>` variables.
    `accel config` prints every key.

    Args:
        cfg: A mapping, a dataclass, an OmegaConf node, a `Namespace`, a `Config`, the path of a YAML, TOML or JSON
            file, or a backend's name. Where it has an `accelerator` section, only that is read.
        logger: Gets the start line. By default it goes to the logger named `accel`, or with no logging, to stderr.
        strict: False says that `cfg` is a script's whole settings, as a `Namespace` does. accel's are read from it in
            any spelling, and the others are passed over.
        rank: This process's number in the job. By default it comes from the launcher, as do the next two.
        local_rank: This process's number on its host.
        world_size: The number of processes.
        **overrides: Config keys, which override those of `cfg`.

    Returns:
        The accelerator of the backend that the config names, connected to the other processes.

    Raises:
        ConfigError: A key is unknown, a value is invalid, or the processes' configs differ. Or a script's whole
            settings ask for accumulation, and no keyword says whether accel or the script does it.
        BackendUnavailableError: The backend or device that was named cannot run here.
        AccelError: Another process did not arrive within `timeout`.

    Example:
        >>> acc = accel.get_accelerator({"backend": "auto", "global_batch_size": 256}, clip_grad_norm=1.0)
    """
    settings = read_settings(cfg, strict=strict, overrides=overrides, backends=registry.Names())
    cls = registry.find(resolve(settings.config))
    return cls(settings, logger, rank=rank, local_rank=local_rank, world_size=world_size)


def resolve(config: Config) -> str:
    """The name of the backend that the config comes to on this host: never `auto`."""
    if config.backend != "auto":
        return config.backend
    if config.device != "auto":  # it goes to the backend that can use it, or say why not
        return "cpu" if config.device == "cpu" else "ddp"
    has_tpus = is_tpu_host()
    if has_tpus and torch_xla_version() is not None:
        return "xla"
    if available_type() is not None:
        return "ddp"
    if has_tpus:
        warn("This host has TPUs, but training runs on its CPU. Install TorchTPU or torch_xla, or set backend: cpu.")
    return "cpu"
