"""Finds accel's settings among others: a script's, Accelerate's or DeepSpeed's."""

import argparse
import dataclasses
import re
import types
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, get_args

from accel.config import values
from accel.config.files import LimitError, check_size, read_file
from accel.config.messages import brief, first_line, shorten
from accel.config.model import SIZE_KEYS, Config, Offload, key_of, meaning_of, plain_key, shown
from accel.config.values import word
from accel.errors import ConfigError

# Picks accel's settings out of a script's whole settings.

# Sections that are about the whole run. Another, such as `teacher` or `critic`, is about a part of it.
RUN_SECTIONS = ("trainer", "train", "training", "solver", "optim", "optimizer", "optimization")
# What such a section is read for. Its `seed`, `device` or `timeout` may well be another's.
SECTION_KEYS = ("precision", "opt_level", "clip_grad_norm", "clip_grad_value", "sync_batchnorm", *SIZE_KEYS)
_MAX_DEPTH = 3
_MOST_IN_A_SECTION = 1000  # a larger mapping is data, such as a vocabulary
PRECISION_SWITCHES = {"fp16": "fp16", "use_fp16": "fp16", "bf16": "bf16", "use_bf16": "bf16"}
# Names that say more of a setting beside them.
_COMPANIONS: Mapping[str | None, tuple[str, ...]] = {
    "precision": ("amp_dtype",),
    "clip_grad_norm": ("gradient_clip_algorithm", "clip_mode"),
}
# Where one key of a set is given to accel, the script's flags for the others are taken to be dealt with.
_ALTERNATIVES = ({*SIZE_KEYS}, {"precision", "opt_level"}, {"clip_grad_norm", "clip_grad_value"})
_WORTH_A_MENTION = re.compile("accum|precision|clip.*grad|grad.*clip")
_OWN_SETTING = "A keyword of get_accelerator takes the place of the script's setting."


class Setting(NamedTuple):
    """A setting by its name in its source, with the key and value that say the same to accel."""

    name: str
    key: str | None  # None if it only looks like one of accel's
    value: object

    @property
    def has_accels_name(self) -> bool:
        return plain_key(self.name) == self.key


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


def value_of(mapping: Mapping[Any, Any], name: object, origin: str) -> Any:
    try:
        return mapping[name]
    except Exception as error:  # OmegaConf resolves a value only now
        raise ConfigError(f"Cannot read '{shorten(name)}' in {origin}: {first_line(error)}") from None


def find_settings(
    mapping: Mapping[Any, Any], origin: str, settled: Collection[str], path: tuple[str, ...] = ()
) -> Iterator[Setting]:
    """The settings in `mapping` and its sections that accel has a key for, but for the keys that are `settled`."""
    names = {plain_key(name): name for name in mapping if isinstance(name, str)}
    for name in (name for name in mapping if isinstance(name, str)):
        plain, whole_name = plain_key(name), shorten(".".join((*path, name)))
        key = "precision" if plain in PRECISION_SWITCHES else key_of(plain)
        if key in settled:
            continue
        is_read = key is not None and _is_read(key, path)
        try:
            section = as_mapping(value := value_of(mapping, name, origin))
        except Exception:
            if is_read:
                raise
            continue  # what is not read may not fail a run
        if values.is_unset(value) or (is_read and section is not None and _is_disabled(section, origin)):
            continue
        if is_read and key == "offload" and word(value) not in get_args(Offload):
            continue  # scripts have a switch of this name, for their frozen parts
        if is_read and (plain == key or not _is_auto(value)):
            beside = {
                name: value_of(mapping, names[name], origin) for name in _COMPANIONS.get(key, ()) if name in names
            }
            yield _qualified(Setting(whole_name, key, value), plain, beside, origin)
        elif section is not None and len(path) < _MAX_DEPTH and len(section) <= _MOST_IN_A_SECTION:
            yield from find_settings(section, origin, settled, (*path, name))
        elif (key in SECTION_KEYS or _WORTH_A_MENTION.search(plain)) and not values.is_off(value):
            yield Setting(whole_name, None, value)


def _is_disabled(section: Mapping[Any, Any], origin: str) -> bool:
    return "enabled" in section and not values.is_on(value_of(section, "enabled", origin))


def _is_auto(value: object) -> bool:
    return isinstance(value, str) and values.word(value) == "auto"  # it leaves the choice to another library


def _is_read(key: str, path: tuple[str, ...]) -> bool:
    return not path or key == "accumulation_steps" or (key in SECTION_KEYS and plain_key(path[-1]) in RUN_SECTIONS)


def _qualified(setting: Setting, plain: str, beside: Mapping[str, object], origin: str) -> Setting:
    """The setting with what its own name, or one beside it, adds to its value."""
    name, key, value = setting
    if key == "precision" and values.is_on(value):
        dtype = PRECISION_SWITCHES.get(plain) or beside.get("amp_dtype")
        return setting if values.is_unset(dtype) else Setting(name, key, dtype)
    if key == "clip_grad_norm" and "norm" not in plain and not values.is_off(value):
        for companion in (companion for companion in beside if not values.is_unset(beside[companion])):
            if (mode := values.word(beside[companion])) not in ("norm", "value"):
                raise ConfigError(
                    f"{companion}: {brief(mode)} in {origin} is no clipping that accel has. Clip under "
                    "`if acc.finish_gradients():`, and pass clip_grad_norm=0 to get_accelerator."
                )
            return Setting(name, f"clip_grad_{mode}", value)
    return setting


def still_open(settings: Iterable[Setting], given: Collection[str]) -> list[Setting]:
    """The settings without those under other names that the keys `given` elsewhere have dealt with."""
    answered = {*given}.union(*(keys for keys in _ALTERNATIVES if not keys.isdisjoint(given)))
    return [setting for setting in settings if setting.has_accels_name or setting.key not in answered]


def choose(settings: Iterable[Setting], origin: str) -> list[Setting]:
    """One valid setting for each key. A script has many flags for one thing, and most are at their defaults."""
    by_key: dict[str, list[Setting]] = {}
    for setting in settings:
        if setting.key is not None and not _asks_for_nothing(setting.key, setting.value):
            by_key.setdefault(setting.key, []).append(setting)
    chosen = {key: _agreed(key, _most_specific(key, given), origin) for key, given in by_key.items()}
    if "precision" in chosen and values.is_off(chosen["precision"].value):
        chosen.pop("opt_level", None)  # the level that --fp16 would have had
    return list(chosen.values())


def without_own_accumulation(settings: Collection[Setting], origin: str) -> list[Setting]:
    """Raises for accumulation under another name than accel's, as the script may still do it, or divide its loss."""
    sizes = [setting for setting in settings if setting.key in SIZE_KEYS and not _is_one_batch(setting.value)]
    if sizes and not any(setting.has_accels_name for setting in sizes):
        name, key, value = sizes[0]
        raise ConfigError(
            f"{name} is {brief(value)} in {origin}, and accel cannot tell whether the script accumulates by itself. "
            f"To have accel do it, pass {key}={shorten(value)} to get_accelerator, call optimizer_step() "
            "after each batch, and do not divide the loss. If the script does it, pass accumulation_steps=1."
        )
    return still_open(settings, SIZE_KEYS)


def _is_one_batch(value: object) -> bool:
    with suppress(ValueError):
        return values.as_number(value) <= 1
    return values.is_off(value)


def _asks_for_nothing(key: str, value: object) -> bool:
    """Whether it is a flag that is off, as `threads=0`, for a key that has no such value."""
    if values.is_off(value):
        try:
            meaning_of(key, value, key, "")
        except ConfigError:
            return True
    return False


def _most_specific(key: str, given: list[Setting]) -> list[Setting]:
    """accel's own name comes first. `amp=True` gives way to a named precision, and `fp16=False` to either."""
    if key == "precision":
        given = [setting for setting in given if not values.is_off(setting.value)] or given
    named = [setting for setting in given if setting.value is not True and not _turns_off(key, setting.value)]
    own = [setting for setting in named if setting.has_accels_name]
    return own or [setting for setting in given if not named or setting.value is not True]


def _turns_off(key: str, value: object) -> bool:
    with suppress(ConfigError):
        return meaning_of(key, value, key, "") in (None, False, "fp32")
    return False


def _agreed(key: str, given: list[Setting], origin: str) -> Setting:
    try:
        meanings = [meaning_of(key, value, name, origin) for name, _, value in given]
    except ConfigError as error:
        raise ConfigError(f"{error} {_OWN_SETTING}") from None
    first = given[0]
    for other, meaning in zip(given[1:], meanings[1:], strict=True):
        if meaning != meanings[0]:
            raise ConfigError(
                f"{shown(key, first.name, first.value)} and {shown(key, other.name, other.value)} disagree in "
                f"{origin}. Keep one, or pass {key} to get_accelerator."
            )
    return first


# Recognises Accelerate's and DeepSpeed's own configs, and gives their settings accel's keys.

# `auto` leaves the choice to transformers' Trainer.
_OFF = ("none", "null", "", "auto", "false", "no", "off", "0", "0.0")
# All the names of any one row tell whose config it is.
_MARKS = [
    ("Accelerate", "compute_environment"),
    ("Accelerate", "distributed_type", "mixed_precision"),
    ("Accelerate", "distributed_type", "num_processes"),
    ("Accelerate", "deepspeed_config.zero_stage"),
    ("Accelerate", "deepspeed_config.gradient_accumulation_steps"),
    ("Accelerate", "deepspeed_config.deepspeed_config_file"),
    ("DeepSpeed", "zero_optimization.stage"),
    ("DeepSpeed", "bf16.enabled"),
    ("DeepSpeed", "bfloat16.enabled"),
    ("DeepSpeed", "fp16.enabled"),
    ("DeepSpeed", "train_micro_batch_size_per_gpu"),
]
# Scripts use these names too, so they tell DeepSpeed's config only where nothing else stands beside them.
_PLAIN_DEEPSPEED = {
    "train_batch_size",
    "gradient_accumulation_steps",
    "gradient_clipping",
    "optimizer",
    "scheduler",
    "steps_per_print",
    "wall_clock_breakdown",
}


def owner_of(mapping: Mapping[Any, Any]) -> str | None:
    """The library whose config `mapping` is, if any."""
    if {"train_batch_size"} < set(mapping) <= _PLAIN_DEEPSPEED:
        return "DeepSpeed"
    for owner, *names in _MARKS:
        with suppress(ConfigError):  # what is not read may not fail a run
            if all(_find(mapping, name) is not None for name in names):
                return owner
    return None


def foreign_settings(mapping: Mapping[Any, Any]) -> list[Setting]:
    """What another library's config turns on that accel has a key for. A script's own settings give nothing."""
    owner = owner_of(mapping)
    return [] if owner is None else list(_accelerate(mapping) if owner == "Accelerate" else _deepspeed(mapping))


def _accelerate(mapping: Mapping[Any, Any]) -> Iterator[Setting]:
    yield from _same(mapping, "mixed_precision", "precision")
    if _find(mapping, "distributed_type") == "FSDP":
        yield Setting("distributed_type", "backend", "fsdp")
        yield from _same(mapping, "fsdp_config.fsdp_transformer_layer_cls_to_wrap", "fsdp_blocks")
        yield from _same(mapping, "fsdp_config.fsdp_activation_checkpointing", "activation_checkpointing")
        yield from _implies(mapping, "fsdp_config.fsdp_offload_params", "offload", "all")
    yield from _implies(mapping, "dynamo_config.dynamo_backend", "compile", True)
    yield from _same(mapping, "gradient_accumulation_steps", "accumulation_steps")
    yield from _same(mapping, "megatron_lm_config.megatron_lm_gradient_clipping", "clip_grad_norm")
    yield from _same(mapping, "deepspeed_config.gradient_accumulation_steps", "accumulation_steps")
    yield from _same(mapping, "deepspeed_config.gradient_clipping", "clip_grad_norm")
    yield from _implies(mapping, "deepspeed_config.zero_stage", "backend", "fsdp")
    yield from _offload(mapping, "deepspeed_config.offload_param_device", "deepspeed_config.offload_optimizer_device")
    if _is_on(path := _find(mapping, "deepspeed_config.deepspeed_config_file")):
        linked = _deepspeed(read_file(Path(str(path))))
        yield from (setting._replace(name=f"deepspeed_config_file's {setting.name}") for setting in linked)


def _deepspeed(mapping: Mapping[Any, Any]) -> Iterator[Setting]:
    yield from _implies(mapping, "bf16.enabled", "precision", "bf16")
    yield from _implies(mapping, "bfloat16.enabled", "precision", "bf16")
    yield from _implies(mapping, "amp.enabled", "opt_level", _find(mapping, "amp.opt_level") or "O1")
    yield from _implies(mapping, "torch_autocast.enabled", "precision", _find(mapping, "torch_autocast.dtype") or True)
    if _is_on(_find(mapping, "fp16.enabled")):
        yield Setting("fp16.enabled", "precision", "fp16")
        yield from _same(mapping, "fp16.loss_scale", "loss_scale")
        yield from _same(mapping, "fp16.min_loss_scale", "min_loss_scale")
        yield from _same(mapping, "fp16.loss_scale_window", "loss_scale_growth_interval")
    if _is_on(_find(mapping, "gradient_accumulation_steps")):
        yield from _same(mapping, "gradient_accumulation_steps", "accumulation_steps")
    elif _find(mapping, "train_batch_size") != _find(mapping, "train_micro_batch_size_per_gpu"):
        yield from _same(mapping, "train_batch_size", "global_batch_size")  # DeepSpeed derives the steps from it
    yield from _same(mapping, "gradient_clipping", "clip_grad_norm")
    yield from _implies(mapping, "zero_optimization.stage", "backend", "fsdp")
    yield from _offload(mapping, "zero_optimization.offload_param.device", "zero_optimization.offload_optimizer.device")


def _offload(mapping: Mapping[Any, Any], of_weights: str, of_state: str) -> list[Setting]:
    return [*_implies(mapping, of_weights, "offload", "all"), *_implies(mapping, of_state, "offload", "optimizer")][:1]


def _same(mapping: Mapping[Any, Any], name: str, key: str) -> Iterator[Setting]:
    """The setting `name` if it is on, for a `key` that takes the same value."""
    return _implies(mapping, name, key, _find(mapping, name))


def _implies(mapping: Mapping[Any, Any], name: str, key: str, value: object) -> Iterator[Setting]:
    """The setting `name` if it is on, which stands for this `value` of `key`."""
    if _is_on(_find(mapping, name)):
        yield Setting(name, key, value)


def _is_on(value: object) -> bool:
    return word(value) not in _OFF


def _find(mapping: Mapping[Any, Any], name: str) -> str | None:
    """The text of the value at a dotted name, or None if there is none."""
    value: Any = mapping
    for part in name.split("."):
        if not isinstance(value, Mapping) or part not in value:
            return None
        value = value_of(value, part, "the config")
    try:
        check_size(value)
    except LimitError as error:
        raise ConfigError(f"{name} in the config is not valid: {error}") from None
    return None if value is None else str(value)
