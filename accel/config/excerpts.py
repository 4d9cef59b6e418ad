"""Keys, values and other libraries' errors, cut to a length that suits a message, and without their secrets."""

import itertools
import reprlib
from collections.abc import Mapping
from typing import Any

from accel.config.secrets import HIDDEN, hide_in_urls, is_secret


class _Repr(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxstring, self.maxother = 3, 60, 60

    def repr_int(self, x: int, level: int) -> str:
        # Python refuses to print more than 4300 digits.
        return super().repr_int(x, level) if x.bit_length() < 2000 else "<a huge number>"

    def repr_str(self, x: str, level: int) -> str:
        return super().repr_str(hide_in_urls(x), level)

    def repr_dict(self, x: Mapping[Any, Any], level: int) -> str:
        first = itertools.islice(x, self.maxdict + 1)
        return super().repr_dict({key: HIDDEN if is_secret(key) else x[key] for key in first}, level)

    def repr_instance(self, x: Any, level: int) -> str:
        try:
            return self.repr_dict(x, level) if isinstance(x, Mapping) else shorten(repr(x), self.maxother)
        except Exception:  # from the value's own code
            return f"<{type(x).__name__}>"


def brief(value: object) -> str:
    """A value's repr, on one short line."""
    return shorten(_Repr().repr(value), 80)


def shorten(text: object, width: int = 60) -> str:
    """Text on one line, without its middle if it is longer than `width`. Anything else is shown by its repr."""
    if not isinstance(text, str):
        return brief(text)
    if len(text := hide_in_urls(text)) > width:
        text = f"{text[: width // 2]}...{text[-width // 2 :]}"
    return " ".join(text.splitlines())


def first_line(error: BaseException) -> str:
    """What an error says first, or else its class."""
    return shorten(str(error).partition("\n")[0], 240) or type(error).__name__
