"""A key that a file gives twice."""

from collections.abc import Iterable
from typing import Any


def without_clashes(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    mapping: dict[Any, Any] = {}
    for key, value in pairs:
        if mapping.setdefault(key, value) is not value and mapping[key] != value:
            raise ValueError(f"'{key}' is given twice, as {mapping[key]!r} and {value!r}. Keep one.")
    return mapping
