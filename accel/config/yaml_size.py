"""Holds YAML text to the limits before anything is built from it, since a few aliases can stand for gigabytes."""

import dataclasses
from collections.abc import Iterable

import yaml

from accel.config.limits import MAX_DEPTH, MAX_VALUES, TOO_DEEP, TOO_MANY, LimitError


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
            raise LimitError(TOO_MANY if values > MAX_VALUES else TOO_DEEP, (each.key for each in inside))
        if isinstance(event, yaml.CollectionStartEvent):
            inside.append(_Collection(event.anchor, values - 1, isinstance(event, yaml.MappingStartEvent)))
            anchors[event.anchor] = 1, MAX_DEPTH + 1  # until its end, an alias of it nests for ever
        elif inside:
            parent = inside[-1]
            if parent.is_mapping and parent.children % 2 == 0:
                parent.key = getattr(event, "value", None)
            parent.children += 1
            parent.height = max(parent.height, height + 1)
