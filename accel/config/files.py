"""Reads a YAML, TOML or JSON file as people save it. Nothing in a file is ever run."""

import codecs
import json
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from accel.config.clashes import without_clashes
from accel.errors import ConfigError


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
        hint = ". JSON allows no comments, single quotes or trailing commas." * isinstance(error, json.JSONDecodeError)
        raise ConfigError(f"Cannot parse {path}: {error}{hint}") from None
    if content is not None and not isinstance(content, dict):
        raise ConfigError(f"{path} must hold keys with values, as `accel config` prints, not {content!r:.60}.")
    return content or {}


def parse_yaml(text: str) -> Any:
    """Raises ValueError."""
    from accel.config.strict_yaml import parse  # PyYAML is slow to import, and most runs do not need it

    return parse(text)


def _decode(data: bytes) -> str:
    try:
        # JSON's rule tells UTF-8, -16 and -32 apart, with or without a byte order mark.
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        text = data.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")
    # No-break spaces come with text that was pasted from a web page, and ^Z from old Windows tools.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ").rstrip("\x1a")


_PARSERS: dict[str, Callable[[str], Any]] = {
    ".yaml": parse_yaml,
    ".yml": parse_yaml,
    ".toml": tomllib.loads,
    ".json": lambda text: json.loads(text, object_pairs_hook=without_clashes),
}
