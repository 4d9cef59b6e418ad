"""Recognises Accelerate's and DeepSpeed's own configs, and gives their settings accel's keys."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from accel.config.files import read_file
from accel.config.limits import LimitError, check_size
from accel.config.values import word
from accel.config.whole import Setting, value_of
from accel.errors import ConfigError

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
    yield from _implies(mapping, "dynamo_config.dynamo_backend", "compile", True)
    yield from _same(mapping, "gradient_accumulation_steps", "accumulation_steps")
    yield from _same(mapping, "megatron_lm_config.megatron_lm_gradient_clipping", "clip_grad_norm")
    yield from _same(mapping, "deepspeed_config.gradient_accumulation_steps", "accumulation_steps")
    yield from _same(mapping, "deepspeed_config.gradient_clipping", "clip_grad_norm")
    yield from _implies(mapping, "deepspeed_config.zero_stage", "backend", "fsdp")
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
