"""Lets a loader that is set up answer for the attributes of the one that it wraps, and warns where that misleads."""

import functools
import inspect
from typing import Any

from torch.utils.data import DataLoader

from accel.data.source import Source
from accel.errors import warn

_OPTIONS = frozenset(inspect.signature(DataLoader).parameters)


def read(source: Source, name: str) -> Any:
    """The wrapped loader's attribute. Its own state is not the run's place, as accel reads ahead of it, or a copy."""
    found = getattr(source.loader, name)
    if not (source.train and name in ("state_dict", "load_state_dict")):
        return found

    @functools.wraps(found)
    def warn_and_call(*args: Any, **kwargs: Any) -> Any:
        warn(
            f"After set_up_loader(), {name}() does not keep this loader's place, so a resume would lose or repeat "
            "batches. Remove it, and any register() of the loader: acc.save() and acc.load() keep the place."
        )
        return found(*args, **kwargs)

    return warn_and_call


def write(source: Source, name: str, value: object) -> bool:
    """Sets an attribute that the wrapped loader has, if that takes effect. Returns whether it did."""
    if source.reads_a_copy and name in _OPTIONS:
        warn(f"Setting {name} on a loader that is set up does not change its batches. Set it before set_up_loader().")
        return False
    if has_it := hasattr(source.loader, name):
        setattr(source.loader, name, value)
    return has_it
