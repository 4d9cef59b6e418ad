"""The backends by name: accel's own, those that a program registers, and those of installed packages."""

import importlib.metadata
import inspect
import re
from collections.abc import Iterator

from accel.accelerator import Accelerator
from accel.backends.apex.accelerator import ApexDDPAccelerator
from accel.backends.cpu import CPUAccelerator
from accel.backends.ddp.accelerator import NativeDDPAccelerator
from accel.backends.fsdp.accelerator import FSDPAccelerator
from accel.backends.xla.accelerator import XLAAccelerator
from accel.config.values import BACKEND_SPELLINGS
from accel.errors import AccelError, BackendUnavailableError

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
