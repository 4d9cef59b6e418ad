"""How large a config may be. Within these limits, a value is safe to compare, convert and print."""

import argparse
import dataclasses
import operator
import types
from collections.abc import Iterable, Mapping, Sequence, Set, ValuesView

from accel.config.excerpts import shorten

MAX_BYTES = MAX_CHARACTERS = 4 * 2**20
MAX_VALUES = 250_000
MAX_DEPTH = 64
MAX_DIGITS = 300  # so that every integer fits a float

TOO_LONG = f"has more than {MAX_CHARACTERS:,} characters of text"
TOO_MANY = f"has more than {MAX_VALUES:,} values, counting a shared one each time that it is used"
TOO_DEEP = f"nests more than {MAX_DEPTH} levels deep, or contains itself"


class LimitError(ValueError):
    """A config is past a limit. `keys` lead from its top to the place, and are None for the items of a list."""

    def __init__(self, problem: str, keys: Iterable[object] = ()) -> None:
        place = ".".join([shorten(key, 30) for key in keys if key is not None][:3])
        under = f" (under '{place}')" if place else ""
        super().__init__(f"it {problem}{under}. Keep data of that size out of the config.")


def check_size(value: object) -> None:
    """Raises LimitError if `value` is past a limit, after at most MAX_VALUES steps."""
    values = characters = 0

    def visit(item: object, keys: tuple[object, ...]) -> None:
        nonlocal values, characters
        values += 1
        if isinstance(item, str | bytes | bytearray):
            characters += len(item)
        elif operator.length_hint(item) > MAX_VALUES:  # an array too, which is not looked into
            raise LimitError(TOO_MANY, keys)
        if values > MAX_VALUES or characters > MAX_CHARACTERS:
            raise LimitError(TOO_MANY if values > MAX_VALUES else TOO_LONG, keys)
        for key, child in _children(item):
            if len(keys) == MAX_DEPTH:
                raise LimitError(TOO_DEEP, keys)
            visit(child, (*keys, key))

    visit(value, ())


def _children(value: object) -> Iterable[tuple[object, object]]:
    """What a container holds, each with its key or None. A mapping's keys are among its children."""
    if isinstance(value, str | bytes | bytearray | int | float) or callable(value):  # a compile backend is no data
        return ()
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return vars(value).items()
    if dataclasses.is_dataclass(value):
        return ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    if isinstance(value, Mapping):
        return (pair for key, item in value.items() for pair in ((None, key), (key, item)))
    return ((None, item) for item in value) if isinstance(value, Sequence | Set | ValuesView) else ()
