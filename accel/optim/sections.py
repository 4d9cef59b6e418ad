"""Finds an optimizer's or a scheduler's settings in a config, as other libraries spell them too."""

import inspect
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from accel.config.excerpts import brief
from accel.config.limits import LimitError, check_size
from accel.config.model import plain_key
from accel.config.values import as_number, suggest
from accel.config.whole import RUN_SECTIONS, as_mapping
from accel.errors import ConfigError


class Section(NamedTuple):
    """One kind of section.

    Attributes:
        titles: What a config calls it, with accel's name first. As text, each gives the `name`.
        own_keys: Those that do not go to the optimizer or schedule as they are.
        shared_keys: Those that count even where they stand beside a section that has keys of its own.
        spellings: By key, its other names.
    """

    titles: tuple[str, ...]
    own_keys: tuple[str, ...]
    shared_keys: tuple[str, ...]
    spellings: Mapping[str, tuple[str, ...]]


class Found(NamedTuple):
    """Settings by their plain names. Later ones win."""

    section: Section
    beside: Mapping[str, Any]  # the script's own, of which only those that are known count
    inside: Mapping[str, Any]
    overrides: Mapping[str, Any]

    @property
    def name(self) -> object:
        return (self._spelled(self.inside, ["name"]) | self._spelled(self.overrides, ["name"])).get("name")

    def options_for(self, target: Callable[..., Any]) -> dict[str, Any]:
        """The settings under the names of `target`'s parameters and the section's own keys. Raises for any other."""
        _, *parameters = inspect.signature(target).parameters.values()
        known = [*self.section.own_keys, *(parameter.name for parameter in parameters)]
        title, given = self.section.titles[0], self._spelled(self.inside, known) | self._spelled(self.overrides, known)
        given = {key: value for key, value in given.items() if key in known or self.overrides.get(key, 0) is not None}
        for key in given if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters) else ():
            if key not in known:
                raise ConfigError(
                    f"Unknown key '{key}' in the {title}'s settings. {suggest(key, known)} To leave it out, pass "
                    f"{key}=None."
                )
        beside = self._spelled(self.beside, known, only=[key for key in known if key not in (*given, "name")])
        try:
            check_size(merged := beside | given)
        except LimitError as error:
            raise ConfigError(f"The {title}'s settings cannot be read: {error}") from None
        return {key: value if key in ("exempt", "freeze") else plain(value) for key, value in merged.items()}

    def _spelled(self, given: Mapping[str, Any], known: Sequence[str], only: list[str] | None = None) -> dict[str, Any]:
        keys = {name: key for key, names in self.section.spellings.items() for name in names if name not in known}
        keys |= {title: "name" for title in self.section.titles if title not in known}
        spelled: dict[str, Any] = {}
        for name in given:
            key = keys.get(name, name)
            if (only is not None and key not in only) or (value := given[name]) is None:
                continue
            if only is not None and name != key and given.get(key):  # as a script works lr out from base_lr
                continue
            # A script has both warmup_steps and warmup_ratio, and one of them at 0.
            gives_way = key == "warmup" and not (value and spelled.get(key))
            if key in spelled and plain(value) != plain(spelled[key]) and not gives_way:
                raise ConfigError(
                    f"The {self.section.titles[0]}'s {key} is given twice, as {brief(spelled[key])} and, by {name}, as "
                    f"{brief(value)}. Keep one."
                )
            spelled[key] = spelled.get(key) or value
        return spelled


class _ByPlainName(Mapping[str, Any]):
    """Reads a value only when it is asked for, since OmegaConf may be unable to resolve the script's others."""

    def __init__(self, mapping: Mapping[Any, Any], only: Sequence[str] | None = None) -> None:
        self._mapping = mapping
        self._names = {plain_key(name): name for name in mapping if only is None or plain_key(name) in only}

    def __getitem__(self, name: str) -> Any:
        return self._mapping[self._names[name]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def find(section: Section, cfg: object, overrides: Mapping[str, Any]) -> Found:
    """`cfg` is the section, a config that has it, or just a name."""
    mapping = as_mapping({"name": cfg} if cfg is None or isinstance(cfg, str) else cfg)
    if mapping is None:
        raise ConfigError(
            f"Cannot read the {section.titles[0]}'s settings from a {type(cfg).__name__}. Give a mapping or a name."
        )
    given, keywords = _ByPlainName(mapping), _ByPlainName(overrides)
    titles = [title for title in section.titles if title in given]
    nested = next((title for title in titles if as_mapping(given[title]) is not None), None)
    named = next(({title: given[title]} for title in titles if title != nested and given[title] is not None), {})
    if nested is not None:
        shared = _ByPlainName(mapping, [name for key in section.shared_keys for name in (key, *section.spellings[key])])
        inner = find(section, given[nested], overrides)
        inside = inner.inside if inner.name else {**inner.inside, **named}
        return Found(section, ChainMap(inner.beside, shared), inside, keywords)  # type: ignore[arg-type]
    # A mapping with `opt: adamW` is a section, as in timm's style. A Namespace with it is a script's arguments.
    if titles and (titles[0] == section.titles[0] or not isinstance(cfg, Mapping)):
        return Found(section, given, named, keywords)
    for name in (name for name in RUN_SECTIONS if name in given and not titles):
        if (outer := as_mapping(given[name])) is not None and any(plain_key(key) in section.titles for key in outer):
            return find(section, outer, overrides)
    return Found(section, {}, given, keywords)


def plain(value: Any) -> Any:
    """A value as torch wants it. YAML reads 1e-4 as text, and has lists in place of tuples."""
    if isinstance(value, str):
        with suppress(ValueError):
            return as_number(value)
        return {"true": True, "false": False}.get(value.strip().lower(), value.strip())
    return tuple(map(plain, value)) if isinstance(value, Sequence) else value
