"""Reads a YAML, TOML or JSON file as people save it. Nothing in a file is ever run."""

import codecs
import json
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import yaml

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
    """Safe YAML, in which a key may not have two values. Raises ValueError."""
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        place = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "\\t" in str(error.problem) else ""
        raise ValueError(f"{error.problem}{place}.{hint}") from None
    except yaml.YAMLError as error:
        raise ValueError(str(error).splitlines()[0]) from None


def _decode(data: bytes) -> str:
    try:
        # JSON's rule tells UTF-8, -16 and -32 apart, with or without a byte order mark.
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        text = data.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")
    # No-break spaces come with text that was pasted from a web page, and ^Z from old Windows tools.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ").rstrip("\x1a")


def _without_clashes(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    mapping: dict[Any, Any] = {}
    for key, value in pairs:
        if mapping.setdefault(key, value) is not value and mapping[key] != value:
            raise ValueError(f"'{key}' is given twice, as {mapping[key]!r} and {value!r}. Keep one.")
    return mapping


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _without_clashes(
            (key.value, self.construct_object(value, deep=True))
            for key, value in node.value
            if isinstance(key, yaml.ScalarNode) and key.value != "<<"
        )
        return super().construct_mapping(node, deep)

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        """YAML 1.1 would read `seed: 042` as octal, and so as 34."""
        return int(node.value) if node.value.isdecimal() else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_integer)

_PARSERS: dict[str, Callable[[str], Any]] = {
    ".yaml": parse_yaml,
    ".yml": parse_yaml,
    ".toml": tomllib.loads,
    ".json": lambda text: json.loads(text, object_pairs_hook=_without_clashes),
}
