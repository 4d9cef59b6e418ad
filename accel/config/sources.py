"""Merges the settings: defaults, then `cfg`, then keywords, then the environment."""

import argparse
import dataclasses
import difflib
import os
import types
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

from accel.config.excerpts import first_line, shorten
from accel.config.files import name_of, read_file
from accel.config.foreign import foreign_settings, owner_of
from accel.config.model import STRICT_KEYS, STRICT_SPELLINGS, Config, canonical, key_of, plain_key
from accel.config.unread import Unread, fixes_for, warn_of_unread
from accel.config.values import BACKEND_SPELLINGS, is_unset, suggest_for_slip
from accel.errors import ConfigError, warn

ENV_PREFIX = "ACCEL_"
ENV_FILE = "ACCEL_CONFIG"
_STRICT_NAMES = STRICT_SPELLINGS | {key: key for key in STRICT_KEYS}


class Settings(NamedTuple):
    """A config, and what the start line should say about where it came from."""

    config: Config
    picked: tuple[str, ...] | None  # the keys taken from a script's whole settings, for the start line
    passed_over: tuple[str, ...] = ()  # other spellings of keys, and `STRICT_KEYS`, in those settings

    def describe(self) -> list[str]:
        """Clauses for the start line, which say what was and was not read from a script's whole settings."""
        strict = [name for name in self.passed_over if plain_key(name) in STRICT_KEYS]
        listed = {
            "keys read from the script's settings": None if self.picked is None else self.picked or ["none"],
            "not read, being other spellings": [name for name in self.passed_over if name not in strict],
            "passed over, unless given as keywords": strict,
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
    picked: bool = False
    passed_over: tuple[str, ...] = ()
    unread: tuple[Unread, ...] = ()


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
    keywords = _Layer("the keywords", canonical((overrides or {}).items(), "the keywords"))
    layers = [_read(cfg, strict), keywords, *_environment(environ, strict)]
    config = Config(**{key: value for layer in layers for key, value in layer.values.items()})
    if backends is not None and config.backend not in backends:
        origin = next(layer.origin for layer in reversed(layers) if "backend" in layer.values)
        advice = suggest_for_slip(config.backend, [*backends, *BACKEND_SPELLINGS], listed=backends)
        raise ConfigError(f"backend: '{shorten(config.backend)}' in {origin} is not a known backend. {advice}")
    for layer in layers:
        warn_of_unread(layer.unread, config, layer.origin)
    picked = [layer for layer in layers if layer.picked]
    keys = tuple({key: None for layer in picked for key in layer.values}) if picked else None
    return Settings(config, keys, tuple(key for layer in picked for key in layer.passed_over))


def _read(cfg: object, strict: bool) -> _Layer:
    origin = "the config"
    if isinstance(cfg, os.PathLike) or (isinstance(cfg, str) and (Path(cfg).suffix or os.sep in cfg)):
        origin, cfg = name_of(cfg), read_file(Path(cfg))
    elif isinstance(cfg, str):
        cfg = {"backend": cfg}
    mapping = as_mapping({} if cfg is None else cfg)
    if mapping is None:
        raise ConfigError(
            f"Cannot read a config from a {type(cfg).__name__}. Give a mapping, a dataclass, a Namespace, "
            "an accel.Config, a YAML, TOML or JSON path, or a backend's name."
        )

    # A Namespace is a script's own, whatever its options are called.
    unread = [] if isinstance(cfg, argparse.Namespace) else foreign_settings(mapping)
    section = _section(mapping, origin)
    if section is not None:
        mapping = section
        keys = [key for key in section if strict or (key_of(key) and plain_key(key) not in _STRICT_NAMES)]
        unread += [] if strict else _strict_spellings(section, origin)
    elif not strict or isinstance(cfg, argparse.Namespace):
        keys = [key for key in mapping if plain_key(key) in Config.model_fields.keys() - STRICT_KEYS]
    else:
        keys = list(mapping)
        _refuse_foreign(mapping, unread, origin)
    picked = not strict or (section is None and isinstance(cfg, argparse.Namespace))
    values = canonical(((key, _value(mapping, key, origin)) for key in keys), origin)
    passed_over = tuple(shorten(key) for key in mapping if key_of(key) and key not in keys)
    return _Layer(origin, values, picked, passed_over, tuple(unread))


def _strict_spellings(section: Mapping[Any, Any], origin: str) -> Iterator[Unread]:
    """The settings in an `accelerator` section that strict=False does not read."""
    for name in section:
        with suppress(ConfigError):  # what is not read may not fail a run
            if (key := _STRICT_NAMES.get(plain_key(name))) and not is_unset(value := _value(section, name, origin)):
                yield Unread(shorten(name), key, value)


def _refuse_foreign(mapping: Mapping[Any, Any], settings: list[Unread], origin: str) -> None:
    """Raises for another library's config, where the usual advice on an unknown key would lose its settings."""
    if owner := owner_of(mapping):
        unknown = next(key for key in mapping if not key_of(key))
        raise ConfigError(
            f"Unknown key '{shorten(unknown)}' in {origin}, which looks like {owner}'s config. accel does not read "
            f"those, even with strict=False. Give accel's own keys instead: "
            f"{fixes_for(settings, Config()) or '`accel config` lists them'}."
        )


def as_mapping(cfg: object) -> Mapping[Any, Any] | None:
    if isinstance(cfg, Config):
        return {key: getattr(cfg, key) for key in cfg.model_fields_set}
    if isinstance(cfg, Mapping):
        return cfg
    if isinstance(cfg, argparse.Namespace | types.SimpleNamespace):
        return vars(cfg)
    if dataclasses.is_dataclass(cfg) and not isinstance(cfg, type):
        return {field.name: getattr(cfg, field.name) for field in dataclasses.fields(cfg)}
    return None


def _section(mapping: Mapping[Any, Any], origin: str) -> Mapping[Any, Any] | None:
    """The `accelerator` section. As text, that key names the backend instead."""
    sections = [_value(mapping, key, origin) for key in mapping if plain_key(key) == "accelerator"]
    found = [section for section in map(as_mapping, sections) if section is not None]
    if len(found) > 1:
        raise ConfigError(f"There are two `accelerator` sections in {origin}. Keep one.")
    return found[0] if found else None


def _value(mapping: Mapping[Any, Any], key: object, origin: str) -> Any:
    try:
        return mapping[key]
    except Exception as error:  # OmegaConf resolves a value only now
        raise ConfigError(f"Cannot read '{shorten(key)}' in {origin}: {first_line(error)}") from None


def _environment(environ: Mapping[str, str], strict: bool) -> Iterator[_Layer]:
    if environ.get(ENV_FILE):
        yield _read(Path(environ[ENV_FILE]), strict)
    variables = []
    for name in sorted(environ):
        if not name.upper().startswith(ENV_PREFIX) or name == ENV_FILE:
            continue
        key = name[len(ENV_PREFIX) :]
        if key_of(key) or difflib.get_close_matches(key.lower(), Config.model_fields, cutoff=0.7):
            variables.append((key, environ[name]))
        else:  # not even a typo: it may belong to another program
            warn(f"The variable {shorten(name)} is no config key of accel's, so it is ignored.")
    origin = f"the {ENV_PREFIX}* environment variables"
    yield _Layer(origin, canonical(variables, origin))
