"""Turns what a script logs into a row of plain data."""

import functools
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor

from accel.config.messages import first_line, is_secret
from accel.errors import AccelError, warn
from accel.tracking import wandb_objects
from accel.tracking.hyperparameters import Hyperparameters
from accel.tracking.media import Gather, Histogram, Image, Stored, is_image
from accel.tracking.text import encodable, printable

Row = dict[str, Any]  # its "step", and by name a number, a text, or what is `Stored` of anything else
_MOST_ITEMS = 1000  # of a list, each of which becomes a curve


class Job(NamedTuple):
    """What all processes know alike, so that they refuse the same values."""

    gather: Gather = Tensor.detach
    takes_wandb_objects: bool = False


def row_of(values: Mapping[str, object], step: int, job: Job, *, encodes: bool) -> Row:
    """A value named step that is not the row's own step gets the name logged_step.

    Numbers may still be tensors on the device. Without `encodes`, media are only checked.
    """
    row: Row = {"step": step}
    named = {name: value for name, value in values.items() if name != "step"}
    with suppress(TypeError):
        if (other := int(values.get("step"))) != step:  # type: ignore[call-overload]
            row["logged_step"] = other
    for name, value in _values_in(named, "", job):
        if name in row:
            raise AccelError(f"log() got two values for {name!r:.100}. Give one another name.")
        row[name] = (_encoded(name, value) if encodes else None) if callable(value) else value
    return {name: value for name, value in row.items() if value is not None}


def _values_in(values: Mapping[Any, Any], prefix: str, job: Job) -> Iterator[tuple[str, Any]]:
    """Media come as functions that encode them."""
    for name, value in ((encodable(f"{prefix}{name}"), value) for name, value in values.items() if value is not None):
        axes = 1 if isinstance(value, list | tuple) else getattr(value, "ndim", 0)
        if type(value) in (int, float):
            yield name, value
        elif isinstance(value, Tensor) and value.numel() == 1:
            yield name, value.item() if value.is_cpu else value.detach().reshape(())
        elif isinstance(value, Mapping):
            yield from _values_in(value, f"{name}/", job)
        elif isinstance(value, str):
            yield name, _text(name, value)
        elif wandb_objects.is_wandb_object(value):
            if not (job.takes_wandb_objects or wandb_objects.has_plain_form(value)):
                raise AccelError(f"Only W&B can store {name!r:.100}. Add wandb to the config's trackers.")
            yield name, functools.partial(wandb_objects.stored, name, value)
        elif axes == 1 and len(value) <= _MOST_ITEMS:
            yield from _values_in(dict(enumerate(value)), f"{name}/", job)
        elif not axes and hasattr(value, "__float__"):
            yield name, float(value)
        elif isinstance(value, Image | Histogram):
            yield name, value._encoder(name, job.gather)
        elif is_image(value):
            yield name, Image(value)._encoder(name, job.gather)
        else:
            raise AccelError(f"log() cannot write {name!r:.100}, a {type(value).__name__}. {_advice(value, axes)}")


def _text(name: str, text: str) -> str:
    if any(map(is_secret, name.split("/"))):
        raise AccelError(
            f"log() would publish {name!r:.100}, which is named like a secret. Give settings as "
            "acc.log(accel.Hyperparameters(config)), which hides those, or give this text another name."
        )
    return encodable(str.__str__(text))


def _advice(value: object, axes: int) -> str:
    if axes:
        return (
            "Say what it is, with accel.Histogram(values) or accel.Image(data). Only a list or a vector of up to "
            f"{_MOST_ITEMS} numbers becomes curves."
        )
    alone = "Give settings in a call of their own: acc.log(accel.Hyperparameters(config))."
    if isinstance(value, Hyperparameters):
        return alone
    return f"It takes numbers, text, images, accel.Histogram, and dicts and lists of those. {alone}"


def _encoded(name: str, encode: Callable[[], Stored | None]) -> Stored | None:
    try:
        return encode()
    except Exception as error:  # as from a figure's labels. Only the main process gets here, and must not stop alone
        warn(f"log() leaves out {name!r:.100}, which cannot be read or drawn: {printable(first_line(error))}")
        return None


# What trackers and checkpoints make of a row.


def hyperparameters_row(values: Mapping[str, Any]) -> Row:
    """It travels like any other, but belongs to no step, and so stays out of checkpoints and restarts."""
    return {"step": 0, "hyperparameters": {"type": "hyperparameters", "values": values}}


def hyperparameters_in(row: Row) -> dict[str, Any] | None:
    value = row.get("hyperparameters")
    return value["values"] if isinstance(value, dict) and value["type"] == "hyperparameters" else None


def is_number(value: object) -> bool:
    return not isinstance(value, str | dict)


def has_wandb_object(row: Row) -> bool:
    return any(isinstance(value, dict) and "wandb" in value for value in row.values())


def storable(row: Row) -> Row:
    return {name: _without_object(value) for name, value in row.items()}


def plain(row: Row) -> Row:
    """For any tracker but W&B: a gallery's items have a name each, and what has no plain form is left out."""
    found: Row = {}
    for name, value in row.items():
        if not isinstance(value, dict):
            found[name] = value
        elif value["type"] == "list":
            found |= plain({f"{name}/{number}": item for number, item in enumerate(value["items"])})
        elif value["type"] != "wandb":
            found[name] = _without_object(value)
    return found


def digest(value: object) -> str:
    """Tells one text or stored value from another, also across a resume."""
    text = json.dumps(_without_object(value), sort_keys=True, default=lambda png: hashlib.sha256(png).hexdigest())
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def bytes_in(value: object) -> int:
    """About what rows, or any part of one, take up in memory."""
    if isinstance(value, dict | list):
        return sum(map(bytes_in, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str | bytes) else 32


def _without_object(value: Any) -> Any:
    return {key: item for key, item in value.items() if key != "wandb"} if isinstance(value, dict) else value
