"""Lets a loader that is set up answer for the attributes of the one that it wraps."""

import functools
from typing import Any, NoReturn

from accel.data.source import Source
from accel.errors import AccelError


def read(source: Source, name: str) -> Any:
    """The wrapped loader's attribute. Its own state is not the run's place, as accel reads ahead of it, or a copy."""
    found = getattr(source.loader, name)
    if not (source.train and name in ("state_dict", "load_state_dict")):
        return found

    @functools.wraps(found)
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise AccelError(
            f"After set_up_loader(), {name}() does not keep this loader's place, so a resume would lose or repeat "
            "batches. Remove it, and any register() of the loader: acc.save() and acc.load() keep the place."
        )

    return refuse


def write(source: Source, name: str, value: object) -> bool:
    """Sets an attribute that the wrapped loader has. Returns whether it has."""
    if has_it := hasattr(source.loader, name):
        setattr(source.loader, name, value)
    return has_it
