"""Reads a config file, within limits on its size."""

import argparse
import dataclasses
import json
import operator
import os
import re
import tomllib
import types
from collections.abc import Callable, Iterable, Mapping, Sequence, Set, ValuesView
from pathlib import Path
from typing import Any

import yaml

from accel.config.messages import brief, first_line, is_secret, shorten
from accel.errors import ConfigError

# How large a config may be. Within these limits, a value is safe to compare, convert and print.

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


# A key that a file gives twice.


def without_clashes(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    mapping: dict[Any, Any] = {}
    for key, value in pairs:
        if mapping.setdefault(key, value) is not value and mapping[key] != value:
            both = "" if is_secret(key) else f", as {brief(mapping[key])} and {brief(value)}"
            raise ValueError(f"'{shorten(key)}' is given twice{both}. Keep one.")
    return mapping


# Holds YAML text to the limits before anything is built from it, since a few aliases can stand for gigabytes.


@dataclasses.dataclass
class _Collection:
    """A mapping or list whose end has not come yet."""

    anchor: str | None
    values_before: int
    is_mapping: bool
    children: int = 0
    height: int = 0  # the levels inside it
    key: str | None = None  # the latest one


def check_yaml_size(text: str) -> None:
    """Raises LimitError if the text is past a limit once its aliases and merge keys are expanded."""
    try:
        _measure(yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
    except (yaml.YAMLError, UnicodeError):  # libyaml is far quicker, but refuses some text that PyYAML goes on to read
        _measure(yaml.parse(text, yaml.SafeLoader))


def _measure(events: Iterable[yaml.Event]) -> None:
    values = 0
    inside: list[_Collection] = []
    anchors: dict[str | None, tuple[int, int]] = {}  # the values and the height that an alias stands for
    for event in events:
        height = 0
        if isinstance(event, yaml.CollectionEndEvent):
            ended = inside.pop()
            height = ended.height
            anchors[ended.anchor] = values - ended.values_before, height
        elif isinstance(event, yaml.AliasEvent):
            count, height = anchors.get(event.anchor, (1, 0))
            values += count
        elif isinstance(event, yaml.NodeEvent):
            values += 1
        else:
            continue
        if values > MAX_VALUES or len(inside) + height > MAX_DEPTH:
            raise LimitError(TOO_MANY if values > MAX_VALUES else TOO_DEEP, (level.key for level in inside))
        if isinstance(event, yaml.CollectionStartEvent):
            inside.append(_Collection(event.anchor, values - 1, isinstance(event, yaml.MappingStartEvent)))
            anchors[event.anchor] = 1, MAX_DEPTH + 1  # until its end, an alias of it nests for ever
        elif inside:
            parent = inside[-1]
            if parent.is_mapping and parent.children % 2 == 0:
                parent.key = getattr(event, "value", None)
            parent.children += 1
            parent.height = max(parent.height, height + 1)


# Safe YAML, in which a key may not have two values.


def parse(text: str) -> Any:
    """The value that YAML text holds. Raises ValueError if it is not valid."""
    try:
        check_yaml_size(text)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        place = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "\\t" in str(error.problem) else ""
        raise ValueError(f"{shorten(error.problem, 160)}{place}.{hint}") from None
    except yaml.YAMLError as error:
        raise ValueError(first_line(error)) from None


class _Loader(yaml.SafeLoader):
    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            if isinstance(error, ValueError) and not isinstance(node, yaml.ScalarNode):
                raise  # a key that is given twice
            # PyYAML lets these out for text that does not fit its type, such as 2024-13-45 or `!!bool maybe`.
            what = brief(node.value) if isinstance(node, yaml.ScalarNode) else "the value"
            problem = f"{what} cannot be read as {node.tag.rpartition(':')[2]}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        if not isinstance(node, yaml.MappingNode):
            return super().construct_mapping(node, deep)  # which says what is wrong
        without_clashes(
            (key.value, self.construct_object(value, deep=True))
            for key, value in node.value
            if isinstance(key, yaml.ScalarNode) and key.value != "<<"
        )
        return super().construct_mapping(node, deep)

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        """Reads digits as decimal. YAML 1.1 would read `seed: 042` as octal, and so as 34."""
        if node.value.count(":") > MAX_DIGITS:  # in base 60, which takes quadratic time
            raise OverflowError
        return int(node.value) if node.value.isdecimal() else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_integer)


# Reads a YAML, TOML or JSON file as people save it. Nothing in a file is ever run.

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
