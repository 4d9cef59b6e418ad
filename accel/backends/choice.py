"""The backends by name, and the choice among them: accel's own, registered ones, and those of installed packages."""

import importlib.metadata
import inspect
import logging
import re
from collections.abc import Iterator

from accel.accelerator import Accelerator
from accel.backends.apex import ApexDDPAccelerator
from accel.backends.cpu import CPUAccelerator
from accel.backends.ddp import NativeDDPAccelerator
from accel.backends.fsdp import FSDPAccelerator
from accel.backends.gpu import available_type
from accel.backends.xla import XLAAccelerator, is_tpu_host, torch_xla_version
from accel.config import Config, ConfigSource, read_settings
from accel.config.values import BACKEND_SPELLINGS
from accel.errors import AccelError, BackendUnavailableError, warn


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
    settings = read_settings(cfg, strict=strict, overrides=overrides, backends=Names())
    cls = find(resolve(settings.config))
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


_CLASSES = (CPUAccelerator, NativeDDPAccelerator, ApexDDPAccelerator, XLAAccelerator, FSDPAccelerator)
_OWN: dict[str, type[Accelerator]] = {cls.backend: cls for cls in _CLASSES}
_TAKEN = {"auto", *_OWN, *BACKEND_SPELLINGS}
registered: dict[str, type[Accelerator]] = {}


def register_backend(name: str, cls: type[Accelerator]) -> None:
    """Makes `backend: name` mean `cls`, in this process and in those that `accel.launch` starts.

    A package offers a backend through an `accel.backends` entry point instead.

    Args:
        name: A plain word that is not one of accel's own backends. Its case does not matter.
        cls: A subclass of `Accelerator` that defines `open_runtime`, and whose `backend` is `name`.

    Raises:
        AccelError: The name is taken, or the class is no such subclass.

    Example:
        >>> accel.register_backend("chip", ChipAccelerator)
        >>> acc = accel.get_accelerator("chip")
    """
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w-]*", name) or name.lower() in _TAKEN:
        raise AccelError(f"register_backend() cannot use the name {name!r}. Choose a plain word that is not accel's.")
    _check(name.lower(), cls, AccelError)
    earlier = registered.get(name.lower(), cls)
    if repr(earlier) != repr(cls):  # by name, since a notebook cell may run again
        raise AccelError(f"The backend '{name}' is already registered, as {earlier.__qualname__}. Choose another name.")
    registered[name.lower()] = cls


class Names:
    """The names that `backend` may have. Installed packages are searched only for one that is not accel's."""

    def __contains__(self, name: object) -> bool:
        return name == "auto" or name in _OWN or name in registered or name in _installed()

    def __iter__(self) -> Iterator[str]:
        return iter(["auto", *backends()])

    def __len__(self) -> int:
        return 1 + len(backends())


def backends() -> list[str]:
    return list({**_OWN, **registered, **_installed()})


def find(name: str) -> type[Accelerator]:
    """The class of a backend. Its package is imported only now, so one that is broken harms no other backend."""
    if known := _OWN.get(name) or registered.get(name):
        return known
    offers = _installed()[name]
    packages = " and ".join(sorted(getattr(offer.dist, "name", offer.value) for offer in offers))
    if len({offer.value for offer in offers}) > 1:
        raise BackendUnavailableError(f"backend: {name} is offered by {packages}. Uninstall all but one.")
    try:
        cls: type[Accelerator] = offers[0].load()
    except Exception as error:
        raise BackendUnavailableError(
            f"backend: {name} does not load ({type(error).__name__}: {error}). Repair or reinstall {packages}."
        ) from error
    _check(name, cls, BackendUnavailableError)
    return cls


def _installed() -> dict[str, list[importlib.metadata.EntryPoint]]:
    offers: dict[str, list[importlib.metadata.EntryPoint]] = {}
    for entry in importlib.metadata.entry_points(group="accel.backends"):
        if entry.name.lower() not in _TAKEN:
            offers.setdefault(entry.name.lower(), []).append(entry)
    return offers


def _check(name: str, cls: object, error: type[AccelError]) -> None:
    if not (isinstance(cls, type) and issubclass(cls, Accelerator)) or inspect.isabstract(cls):
        raise error(f"The backend '{name}' is {cls!r}. It must be a subclass of accel.Accelerator with open_runtime.")
    if getattr(cls, "backend", "").lower() != name:
        raise error(f"{cls.__qualname__} is offered as the backend '{name}', so it must say backend = \"{name}\".")
