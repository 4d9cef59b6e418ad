"""Settings that were plainly meant for the run and were not read, and how the user is told."""

from collections.abc import Iterable
from typing import NamedTuple

from accel.config.excerpts import brief
from accel.config.model import Config, meaning_of
from accel.errors import ConfigError, warn

# Setting one key of a set settles the others.
_ALTERNATIVES = ({"precision", "opt_level"}, {"accumulation_steps", "global_batch_size", "batches_per_update"})


class Unread(NamedTuple):
    """A setting by its name in its source, with the key and value that would say the same to accel."""

    name: str
    key: str | None  # None if accel cannot tell
    value: object


def warn_of_unread(settings: Iterable[Unread], config: Config, origin: str) -> None:
    """Warns of the settings that would have changed `config`, unless their keys were set in another way."""
    if fixes := fixes_for(settings, config):
        warn(
            f"accel did not read these settings in {origin}, and runs without them: {fixes}. "
            "Give accel's keys, as keywords or in an `accelerator` section. Where the script does that work itself, "
            "set the key to its default."
        )


def fixes_for(settings: Iterable[Unread], config: Config) -> str:
    """'bf16.enabled (set precision='bf16'), ...' for the settings that would change `config`, or else empty text."""
    fixes = ((setting.name, _fix(setting, config)) for setting in settings)
    return ", ".join(f"{name} ({fix})" for name, fix in fixes if fix)


def _fix(setting: Unread, config: Config) -> str | None:
    name, key, value = setting
    if key is None:
        return "copy its settings to accel's keys"
    if config.model_fields_set & next((keys for keys in _ALTERNATIVES if key in keys), {key}):
        return None
    if "loss_scale" in key and "precision" in config.model_fields_set and not config.precision.startswith("fp16"):
        return None
    try:
        meaning = meaning_of(key, value, name, "")
    except ConfigError:
        return f"accel has no such value: choose a {key}"
    return None if meaning == getattr(config, key) else f"set {key}={brief(meaning)}"
