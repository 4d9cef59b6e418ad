"""A run's hyperparameters as plain data, without their secrets."""

import dataclasses
import enum
import functools
import inspect
import json
import math
import operator
import os
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from types import SimpleNamespace
from typing import Any

import numpy
import pydantic
import torch

from accel.config.messages import HIDDEN, hidden, secrets_in, without
from accel.errors import AccelError
from accel.tracking.text import encodable

_MOST_LEVELS = 30
_MOST_NUMBERS = 1000  # of a tensor or an array
_SHORTEST_SECRET = 8  # that is also looked for in other values, since a short one may be any word


class Hyperparameters:
    """Marks a run's settings for `acc.log`, which stores them apart from the metrics, at no step.

    Values whose names end in a word such as `token`, `key` or `password` are hidden, and so are a URL's credentials.
    A later call adds its entries to the earlier ones, or replaces those of the same name.

    Args:
        values: A dict, a `Namespace`, a dataclass, an OmegaConf node, a pydantic model, or anything with `to_dict`.
            These may be nested. Any other object among them leaves only its class.

    Raises:
        AccelError: It is none of those, contains itself, or has two entries of one name.

    Example:
        >>> acc.log(accel.Hyperparameters(parser.parse_args()))
    """

    def __init__(self, values: object) -> None:
        if not isinstance(plain := _plain(values, 0), dict):
            raise AccelError(
                f"accel.Hyperparameters takes a dict, a Namespace, a dataclass or a config, not a "
                f"{type(values).__name__}. For an object's attributes, pass vars() of it."
            )
        secrets = [secret for secret in secrets_in(plain) if len(secret) >= _SHORTEST_SECRET]
        self._values: dict[str, Any] = _without_copies(secrets, hidden(plain))
        _unique([*_flat(self._values, "")])


def flat(values: Mapping[str, Any]) -> dict[str, bool | int | float | str]:
    """For a tracker that takes no nesting: with names such as `model.depth`, and JSON for a list."""
    return dict(_flat(values, ""))


def _flat(values: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict) and value:
            yield from _flat(value, f"{prefix}{name}.")
        else:
            text = json.dumps(value) if isinstance(value, list | dict) else str(value)
            yield prefix + name, value if isinstance(value, int | float) else text


def _unique(entries: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in entries:
        if name in found:
            raise AccelError(f"accel.Hyperparameters got two values for {name!r:.100}. Give one another name.")
        found[name] = value
    return found


def _plain(value: Any, level: int) -> Any:
    if level > _MOST_LEVELS:
        raise AccelError("accel.Hyperparameters got a value that contains itself. Leave that reference out.")
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, torch.Tensor | numpy.ndarray | numpy.generic):
        # A subclass of Tensor may be a shard, which one process cannot read alone.
        is_readable = type(value) in (torch.Tensor, numpy.ndarray) or isinstance(value, numpy.generic)
        is_small = is_readable and math.prod(value.shape) <= _MOST_NUMBERS
        return _plain(value.tolist(), level + 1) if is_small else f"<{type(value).__name__}>"
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)  # JSON has no NaN
    if isinstance(value, str | os.PathLike | torch.dtype | torch.device | range):
        return encodable(str(value))
    if inspect.isclass(value) or inspect.isroutine(value):
        return value.__name__
    if (entries := _entries_of(value)) is not None:
        return _unique([(encodable(str(name)), _plain(item, level + 1)) for name, item in entries.items()])
    if isinstance(value, Set):
        return sorted((_plain(item, level + 1) for item in value), key=repr)
    if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray):
        return [_plain(_read(functools.partial(operator.getitem, value, at)), level + 1) for at in range(len(value))]
    return f"<{type(value).__name__}>"


def _entries_of(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Namespace | SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value):
        fields = dataclasses.fields(value)
        return {field.name: getattr(value, field.name, None) if field.repr else HIDDEN for field in fields}
    if isinstance(value, pydantic.BaseModel):
        return value.model_dump()
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(getattr(value, "_fields"), value, strict=True))  # noqa: B009
    if hasattr(type(value), "keys") and hasattr(type(value), "__getitem__"):  # wandb.config is no Mapping
        return {key: _read(functools.partial(operator.getitem, value, key)) for key in value.keys()}  # noqa: SIM118
    return value.to_dict() if hasattr(type(value), "to_dict") else None


def _read(entry: Callable[[], object]) -> object:
    try:
        return entry()
    except Exception:  # OmegaConf resolves a value only now, and the script may never need this one
        return "???"


def _without_copies(secrets: Sequence[str], value: Any) -> Any:
    """A secret may also stand in another value, such as a command line or an interpolation."""
    if isinstance(value, dict):
        return {name: _without_copies(secrets, item) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_copies(secrets, item) for item in value]
    return without(secrets, value) if isinstance(value, str) else value
