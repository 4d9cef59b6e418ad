"""Reads a YAML, TOML or JSON file as people save it. Nothing in a file is ever run."""

import json
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from accel.config.clashes import without_clashes
from accel.errors import ConfigError

_JSON_HINT = ". JSON allows no comments, single quotes or trailing commas."


def read_file(path: Path) -> dict[Any, Any]:
    """The mapping in the file at `path`; an empty file gives an empty one."""
    parse = _PARSERS.get(path.suffix.lower())
    if parse is None:
        raise ConfigError(f"Cannot tell the format of {path}. Give it one of the endings {', '.join(_PARSERS)}.")
    try:
        text = _decode(path.expanduser().read_bytes())
        content = parse(text) if text.strip() else None
    except OSError as error:
        raise ConfigError(f"Cannot read the config file {path}: {error.strerror}. Check the path.") from None
    except ValueError as error:
        hint = _JSON_HINT if isinstance(error, json.JSONDecodeError) else ""
        raise ConfigError(f"Cannot parse {path}: {error}{hint}") from None
    if content is not None and not isinstance(content, dict):
        raise ConfigError(f"{path} must hold keys with values, as `accel config` prints, not {content!r:.60}.")
    return content or {}


def parse_yaml(text: str) -> Any:
    """The value that YAML text holds. Raises ValueError if it is not valid."""
    from accel.config.strict_yaml import parse  # PyYAML is slow to import, and most runs do not need it

    return parse(text)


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
    ".toml": tomllib.loads,
    ".json": lambda text: json.loads(text, object_pairs_hook=without_clashes),
}
