"""Turns what a script logs into a row of numbers."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor

from accel.errors import AccelError
from accel.tensors import Scalar

Row = dict[str, float]  # with its "step"
_MOST_ITEMS = 1000  # of a list, each of which becomes a curve


def row_of(values: Mapping[str, object], step: int) -> dict[str, Scalar]:
    """A value named step that is not the row's own step gets the name logged_step."""
    row: dict[str, Scalar] = {"step": step}
    named = {name: value for name, value in values.items() if name != "step"}
    with suppress(TypeError):
        if (other := int(values.get("step"))) != step:  # type: ignore[call-overload]
            row["logged_step"] = other
    for name, value in _numbers_in(named, ""):
        if name in row:
            raise AccelError(f"log() got two values for '{name:.100}'. Give one another name.")
        row[name] = value
    return row


def _numbers_in(values: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Scalar]]:
    for name, value in ((f"{prefix}{name}", value) for name, value in values.items() if value is not None):
        axes = 1 if isinstance(value, list | tuple) else getattr(value, "ndim", 0)
        if isinstance(value, Mapping):
            yield from _numbers_in(value, f"{name}/")
        elif isinstance(value, Tensor) and value.numel() == 1:
            yield name, value.item() if value.is_cpu else value.detach().reshape(())
        elif axes == 1 and len(value) <= _MOST_ITEMS:
            yield from _numbers_in(dict(enumerate(value)), f"{name}/")
        elif not axes and hasattr(value, "__float__") and not isinstance(value, str):
            yield name, value if type(value) is int else float(value)
        else:
            raise AccelError(
                f"log() cannot write '{name:.100}', a {type(value).__name__}. It takes numbers, and dicts and lists of "
                f"up to {_MOST_ITEMS} of them. Give text, images and histograms to the tracker's own client."
            )
