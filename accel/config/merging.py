"""Merges the settings: defaults, then `cfg`, then keywords, then the environment."""

import argparse
import difflib
import os
import types
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

from accel.config import values, whole
from accel.config.files import name_of, read_file
from accel.config.messages import shorten
from accel.config.model import SIZE_KEYS, SPELLINGS, Config, canonical, key_of, plain_key
from accel.config.whole import Setting, as_mapping, foreign_settings, owner_of, value_of
from accel.errors import ConfigError, warn

ENV_PREFIX = "ACCEL_"
ENV_FILE = "ACCEL_CONFIG"
_NAMES = (*Config.model_fields, *SPELLINGS, *whole.PRECISION_SWITCHES)


class Settings(NamedTuple):
    """A config, and what the start line should say about where it came from."""

    config: Config
    picked: tuple[str, ...] | None  # the names that were read from a script's whole settings
    passed_over: tuple[str, ...] = ()  # those there that look like accel's, and were not read

    def describe(self) -> list[str]:
        """Clauses for the start line, which say what was and was not read from a script's whole settings."""
        listed = {
            "keys read from the script's settings": None if self.picked is None else self.picked or ["none"],
            "left to the script": self.passed_over,
        }
        return [f"{what}: {', '.join(names)}" for what, names in listed.items() if names]


class _Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


# An OmegaConf node is a Mapping.
SettingsObject = Mapping[Any, Any] | argparse.Namespace | types.SimpleNamespace | _Dataclass
ConfigSource = SettingsObject | Config | Settings | str | os.PathLike[str] | None


class _Layer(NamedTuple):
    origin: str
    values: dict[str, Any]
    picked: tuple[str, ...] | None = None
    passed_over: tuple[str, ...] = ()


def read_settings(
    cfg: object = None,
    *,
    strict: bool = True,
    overrides: Mapping[str, Any] | None = None,
    environ: Mapping[str, str] = os.environ,
    backends: Collection[str] | None = None,
) -> Settings:
    """Reads every source. `backends` holds the names that `backend` may have."""
    if isinstance(cfg, Settings):
        return cfg
    keywords, variables = (
        _Layer("the keywords", canonical((overrides or {}).items(), "the keywords")),
        _variables(environ),
    )
    path = Path(environ[ENV_FILE]) if environ.get(ENV_FILE) else None
    file = _read(path, strict, backends, later={*variables.values}, earlier={*keywords.values}) if path else None
    later = [keywords, *([file] if file else []), variables]
    layers = [_read(cfg, strict, backends, later={key for layer in later for key in layer.values}), *later]
    config = Config(**{key: value for layer in layers for key, value in layer.values.items()})
    if backends is not None and config.backend not in backends:
        origin = next(layer.origin for layer in reversed(layers) if "backend" in layer.values)
        advice = values.suggest_for_slip(config.backend, [*backends, *values.BACKEND_SPELLINGS], listed=backends)
        raise ConfigError(f"backend: '{shorten(config.backend)}' in {origin} is not a known backend. {advice}")
    picked = [layer.picked for layer in layers if layer.picked is not None]
    names = tuple(dict.fromkeys(name for names in picked for name in names)) if picked else None
    return Settings(config, names, tuple(name for layer in layers for name in layer.passed_over))


def _read(
    cfg: object, strict: bool, backends: Collection[str] | None, later: set[str], earlier: Collection[str] = ()
) -> _Layer:
    """One source. `later` has the keys that override it, and `earlier` those that it overrides."""
    origin, mapping = _open(cfg)
    is_namespace, section = isinstance(cfg, argparse.Namespace), _section(mapping, origin)
    if section is None and strict and not is_namespace:
        _refuse_foreign(mapping, origin)
        return _Layer(origin, canonical(((name, value_of(mapping, name, origin)) for name in mapping), origin))

    own = {} if section is None else _read_section(section, strict, origin)
    settled = later | own.keys()
    found = [] if is_namespace else foreign_settings(mapping)  # a Namespace is a script's own, whatever its names
    if section is None:
        translated = {setting.name.partition(".")[0] for setting in found if "." in setting.name}
        scripts = whole.find_settings(mapping, origin, settled)
        found += [_if_a_backend(setting, backends) for setting in scripts if setting.name not in translated]
    else:
        found += _beside_the_section(mapping, origin, settled)
    found = whole.still_open((setting for setting in found if setting.key not in settled), settled)
    if not set(SIZE_KEYS).isdisjoint(earlier):
        found = whole.still_open(found, SIZE_KEYS)
    chosen = whole.choose(whole.without_own_accumulation(found, origin), origin)
    picked = (*own, *(setting.name for setting in chosen))
    return _Layer(
        origin,
        own | {setting.key: setting.value for setting in chosen if setting.key},
        picked if section is None or not strict or chosen else None,
        tuple(setting.name for setting in found if setting.key is None and setting.name not in picked),
    )


def _open(cfg: object) -> tuple[str, Mapping[Any, Any]]:
    """A source's name, for messages, and its keys."""
    if isinstance(cfg, os.PathLike) or (isinstance(cfg, str) and (Path(cfg).suffix or os.sep in cfg)):
        return name_of(cfg), read_file(Path(cfg))
    mapping = as_mapping({"backend": cfg} if cfg is None or isinstance(cfg, str) else cfg)
    if mapping is None:
        raise ConfigError(
            f"Cannot read a config from a {type(cfg).__name__}. Give a mapping, a dataclass, a Namespace, "
            "an accel.Config, a YAML, TOML or JSON path, or a backend's name."
        )
    return "the config", mapping


def _section(mapping: Mapping[Any, Any], origin: str) -> Mapping[Any, Any] | None:
    """The `accelerator` section. As text, that key names the backend instead."""
    sections = [value_of(mapping, key, origin) for key in mapping if plain_key(key) == "accelerator"]
    found = [section for section in map(as_mapping, sections) if section is not None]
    if len(found) > 1:
        raise ConfigError(f"There are two `accelerator` sections in {origin}. Keep one.")
    return found[0] if found else None


def _read_section(section: Mapping[Any, Any], strict: bool, origin: str) -> dict[str, Any]:
    """With `strict` off it may hold the script's own keys too, but no slip of one of accel's."""
    names = [name for name in section if strict or key_of(name) or _is_near(plain_key(name), 0.9)]
    return canonical(((name, value_of(section, name, origin)) for name in names), origin)


def _beside_the_section(mapping: Mapping[Any, Any], origin: str, settled: set[str]) -> list[Setting]:
    """The settings that would have altered the run without the section, for the start line."""
    with suppress(ConfigError):  # what is not read may not fail a run
        found = whole.still_open(whole.find_settings(mapping, origin, settled | {"backend"}), settled)
        on = (setting for setting in found if not values.is_off(setting.value))
        return [setting._replace(key=None) for setting in on if setting.key in whole.SECTION_KEYS]
    return []


def _if_a_backend(setting: Setting, backends: Collection[str] | None) -> Setting:
    """A script's own `accelerator` may be Lightning's `gpu`, or a switch."""
    if setting.key != "backend" or setting.has_accels_name:
        return setting
    is_backend = isinstance(setting.value, str) and (backends is None or values.backend(setting.value) in backends)
    return setting if is_backend else setting._replace(key=None)


def _refuse_foreign(mapping: Mapping[Any, Any], origin: str) -> None:
    if owner := owner_of(mapping):
        unknown = next(key for key in mapping if not key_of(key) or isinstance(mapping[key], Mapping))
        raise ConfigError(
            f"Unknown key '{shorten(unknown)}' in {origin}, which looks like {owner}'s config. Pass strict=False to "
            "have its precision, clipping, sharding and compilation read, but not its optimizer or scheduler."
        )


def _variables(environ: Mapping[str, str]) -> _Layer:
    variables = []
    for name in sorted(environ):
        if not name.upper().startswith(ENV_PREFIX) or name == ENV_FILE:
            continue
        key = plain_key(name[len(ENV_PREFIX) :])
        if _is_near(key, 0.7) or key.startswith("config") or (len(key) > 2 and any(key in known for known in _NAMES)):
            variables.append((name[len(ENV_PREFIX) :], environ[name]))
        else:  # it may belong to another program
            warn(f"The variable {shorten(name)} is like no config key of accel's, so it is ignored.")
    origin = f"the {ENV_PREFIX}* environment variables"
    return _Layer(origin, canonical(variables, origin))


def _is_near(name: str, cutoff: float) -> bool:
    return bool(difflib.get_close_matches(name, _NAMES, cutoff=cutoff))
