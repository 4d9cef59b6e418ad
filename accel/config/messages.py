"""Makes what a config holds fit to print: short, and without secrets."""

import itertools
import os
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

# Keeps passwords and tokens out of what accel prints.

HIDDEN = "***"
# What follows a URL's `://`. A password may hold a slash, as AWS's keys do. A number between a colon and a slash is a
# port.
AFTER_SCHEME = r"(?:(?P<user>[^/?]*|[^/?:@]*:(?!\d+/)[^@]*)@)?(?P<host>[^/?]*)(?P<path>[^?]*)(?:\?(?P<query>.*))?"
# pathlib leaves one slash of the two. Only a URL that is the whole text may hold a space.
_URL = re.compile(r"(\A[a-z][a-z0-9+.-]{1,40}://)(.*)|((?<=[a-z0-9]{2})://?)(\S*)", re.IGNORECASE | re.DOTALL)
_SECRET_NAME = re.compile(
    r"(pass(word|wd|phrase)?|pwd|token|secret|key|credentials?|auth(orization)?|cookies?|headers)\Z", re.IGNORECASE
)


class Options(dict[Any, Any]):
    """A tracker's options, which print without their secrets."""

    def __repr__(self) -> str:
        return repr(hidden(self))


def hidden(value: object, name: object = "") -> Any:
    """A setting's value as plain data that may be shown. Any other object leaves only its class."""
    if value is None or isinstance(value, bool):
        return value
    if is_secret(name):
        return HIDDEN
    if isinstance(value, str | os.PathLike):
        return hide_in_urls(str(value))
    if isinstance(value, Mapping):
        return {key: hidden(item, key) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [hidden(item) for item in value]
    return value if isinstance(value, int | float) else f"<{type(value).__name__}>"


def is_secret(name: object) -> bool:
    return isinstance(name, str) and _SECRET_NAME.search(name[-20:]) is not None


def hide_in_urls(text: str) -> str:
    """The text without the user, password and query of any URL in it."""

    def hide(url: re.Match[str]) -> str:
        parts = _parts_of(url)
        user, query = (f"{HIDDEN}@" if parts["user"] else ""), (f"?{HIDDEN}" if parts["query"] else "")
        return f"{url[1] or url[3]}{user}{parts['host']}{parts['path']}{query}"

    return _URL.sub(hide, text)


def secrets_in(value: object, name: object = "") -> Iterator[str]:
    """The passwords and tokens in a setting, in the forms that another library's message may give them."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from secrets_in(item, name if is_secret(name) else key)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from secrets_in(item, name)
    elif is_secret(name) and value is not None and not isinstance(value, bool):
        yield from (str(value), *_long(str(value).split()))
    elif isinstance(value, str):
        for parts in map(_parts_of, _URL.finditer(value)):
            yield from secrets_of_url(parts["user"] or "", parts["query"] or "")
    elif hasattr(value, "__dict__"):  # such as wandb.Settings
        yield from secrets_in({key: item for key, item in vars(value).items() if isinstance(item, str)})


def secrets_of_url(user: str, query: str) -> set[str]:
    """A URL's credentials, whole and in pieces."""
    pieces = _long([*re.split("[:/]", user), *(pair.partition("=")[2] for pair in query.split("&"))])
    return {form for secret in (user, user.partition(":")[2], query, *pieces) for form in (secret, unquote(secret))}


def without(secrets: Iterable[str], text: str) -> str:
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return text


def _long(pieces: Iterable[str]) -> list[str]:
    return [piece for piece in pieces if len(piece) > 5]  # a short one may be any word


def _parts_of(url: re.Match[str]) -> re.Match[str]:
    parts = re.fullmatch(AFTER_SCHEME, url[2] or url[4] or "", re.DOTALL)
    assert parts is not None  # every part may be empty
    return parts


# Keys, values and other libraries' errors, cut to a length that suits a message, and without their secrets.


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
