"""A key that a file gives twice."""

from collections.abc import Iterable
from typing import Any

from accel.config.excerpts import brief, shorten
from accel.config.secrets import is_secret


def without_clashes(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    mapping: dict[Any, Any] = {}
    for key, value in pairs:
        if mapping.setdefault(key, value) is not value and mapping[key] != value:
            both = "" if is_secret(key) else f", as {brief(mapping[key])} and {brief(value)}"
            raise ValueError(f"'{shorten(key)}' is given twice{both}. Keep one.")
    return mapping
