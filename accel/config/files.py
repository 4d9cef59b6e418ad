"""Reads a YAML, TOML or JSON file as people save it. Nothing in a file is ever run."""

import json
import os
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from accel.config.clashes import without_clashes
from accel.config.excerpts import brief, first_line, shorten
from accel.config.limits import MAX_BYTES, MAX_DEPTH, TOO_DEEP, LimitError, check_size
from accel.errors import ConfigError

_JSON_HINT = ". JSON allows no comments, single quotes or trailing commas."
_TOML_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_DEEP_TOML_KEY = rf"(?m)(?:^|[\[{{,])({_TOML_KEY_PART})(?:\.{_TOML_KEY_PART}){{{MAX_DEPTH}}}"


def read_file(path: Path) -> dict[Any, Any]:
    """The mapping in the file at `path`; an empty file gives an empty one."""
    parse, name = _PARSERS.get(path.suffix.lower()), name_of(path)
    if parse is None:
        raise ConfigError(f"Cannot tell the format of {name}. Give it one of the endings {', '.join(_PARSERS)}.")
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_BYTES + 1)  # a pipe or a device has no size to ask for
        if len(data) > MAX_BYTES:
            raise LimitError(f"is larger than {MAX_BYTES >> 20} MiB")
        text = _decode(data)
        content = parse(text) if text.strip() else None
        check_size(content)
    except OSError as error:
        raise ConfigError(f"Cannot read the config file {name}: {error.strerror}. Check the path.") from None
    except RecursionError:  # json and tomllib have no limit of their own
        raise ConfigError(f"Cannot parse {name}: {LimitError(TOO_DEEP)}") from None
    except ValueError as error:
        hint = _JSON_HINT if isinstance(error, json.JSONDecodeError) else ""
        raise ConfigError(f"Cannot parse {name}: {first_line(error)}{hint}") from None
    if content is not None and not isinstance(content, dict):
        raise ConfigError(f"{name} must hold keys with values, as `accel config` prints, not {brief(content)}.")
    return content or {}


def name_of(path: object) -> str:
    """A file's path, for a message."""
    return shorten(str(path), 200)


def parse_yaml(text: str) -> Any:
    """The value that YAML text holds. Raises ValueError if it is not valid."""
    from accel.config.strict_yaml import parse  # PyYAML is slow to import, and most runs do not need it

    return parse(text)


def _parse_toml(text: str) -> Any:
    if deep := re.search(_DEEP_TOML_KEY, text):  # tomllib takes quadratic time and memory over a.b.c...
        raise LimitError(TOO_DEEP, [deep[1].strip()])
    return tomllib.loads(text)


def _decode(data: bytes) -> str:
    # JSON's rule tells UTF-8, -16 and -32 apart. In Windows-1252, a byte that is not ASCII comes out as a surrogate.
    text = data.decode(json.detect_encoding(data), errors="surrogateescape")
    # No-break spaces come with text that was pasted from a web page, and ^Z from old Windows tools.
    text = re.sub("[\xa0\udca0]", " ", re.sub("\r\n?", "\n", text)).rstrip("\x1a")
    # The other bytes keep their place as U+FFFD, which is harmless in a comment and makes a value invalid.
    return re.sub("[\udc80-\udcff]", "\ufffd", text)


_PARSERS: dict[str, Callable[[str], Any]] = {
    ".yaml": parse_yaml,
    ".yml": parse_yaml,
    ".toml": _parse_toml,
    ".json": lambda text: json.loads(text, object_pairs_hook=without_clashes),
}
