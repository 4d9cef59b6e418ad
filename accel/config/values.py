"""Reads one value as people write it. Each reader raises a ValueError that says what the value must be."""

import difflib
import math
import numbers
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, get_args

import torch
from pydantic import BeforeValidator

from accel.config.files import MAX_DIGITS, check_size, parse_yaml
from accel.config.messages import Options, shorten

_LONGEST_NAME = 255  # of a file or a folder, on the usual file systems
BACKEND_SPELLINGS = {
    "nativeddp": "ddp",
    "torchampddp": "ddp",
    "nccl": "ddp",
    "gloo": "ddp",
    "apexddp": "apex",
    "xladdp": "xla",
    "tpu": "xla",
}
# These are valid on any host, so that one file serves all. So is whichever type torch.accelerator reports.
_DEVICE_TYPES = ("cuda", "xpu", "mps", "tpu", "npu", "hpu", "mtia")
_DTYPE_SPELLINGS = {"float16": "fp16", "torch.float16": "fp16", "bfloat16": "bf16", "torch.bfloat16": "bf16"}
_PRECISION_SPELLINGS = {
    **dict.fromkeys(["32", "32-true", "fp32-true", "float32", "torch.float32"], "fp32"),
    **dict.fromkeys(["16", "16-mixed", "fp16-mixed"], "fp16"),
    "bf16-mixed": "bf16",
    "16-true": "fp16-true",
    **_DTYPE_SPELLINGS,
}
_DOUBLE = ("64", "64-true", "fp64", "fp64-true", "float64", "torch.float64", "double")
# The clocks under gloo and Python's sockets count nanoseconds in 64 bits, and overflow at a few times this.
LONGEST_TIMEOUT = 1e9
# Factors and bounds reach torch's kernels as fp32.
FP32_TINY, FP32_MAX = 2.0**-126, (2 - 2**-23) * 2.0**127
_YES, _NO = ("true", "yes", "on"), ("false", "no", "off")
# The last three are transformers' own names.
TP_STYLES = ("colwise", "rowwise", "colwise_gather_output", "rowwise_split_input", "replicated_with_grad_allreduce")
FILE_TRACKERS, SERVICE_TRACKERS = ("tensorboard", "jsonl"), ("wandb", "mlflow")
_MLFLOW_OPTIONS = ("tracking_uri", "experiment_name", "run_name", "run_id", "tags")
_COMPILE_OPTIONS = ("backend", "disable", "dynamic", "fullgraph", "mode", "options")


def suggest(typed: str, choices: Sequence[str], listed: Iterable[str] | None = None) -> str:
    """A sentence naming the choice nearest to `typed`, or if none is near, all those `listed`."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(typed.lower(), by_lower_case, n=1, cutoff=0.5)
    return f"Did you mean '{by_lower_case[near[0]]}'?" if near else f"Choose from {', '.join(listed or choices)}."


def suggest_for_slip(typed: str, choices: Iterable[str], listed: Iterable[str]) -> str:
    """Like `suggest`, but only for swapped or doubled letters: `gpu` is as near to `cpu` as `fp8` is to `fp16`."""
    near = [choice for choice in choices if set(choice.lower()) == set(typed.lower())]
    return suggest(typed, near, listed)


def word(value: object) -> str:
    return str(value).strip().lower()


def is_unset(value: object) -> bool:
    return value is None or (isinstance(value, str) and word(value) in ("", "none", "null"))


def is_on(value: object) -> bool:
    return word(value) in (*_YES, "1") if isinstance(value, str) else isinstance(value, int) and value == 1


def is_off(value: object) -> bool:
    return word(value) in (*_NO, "0") if isinstance(value, str) else isinstance(value, int | float) and not value


def is_url(path: str) -> bool:
    """Also one that pathlib has left with a single slash."""
    return "://" in path or re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", path) is not None


def as_number(value: object) -> int | float:
    if isinstance(value, numbers.Real | str) and not isinstance(value, bool):
        for parse in (int, float):
            try:
                number = parse(str(value))
            except ValueError:
                continue
            if isinstance(number, int) and abs(number) >= 10**MAX_DIGITS:
                raise ValueError(f"it has more than {MAX_DIGITS} digits.")
            return number
    raise ValueError("it must be a number, such as 4, 0.5 or 1e-4.")


def switch(value: object) -> bool:
    if word(value) not in (*_YES, *_NO, "0", "1"):
        raise ValueError("it must be true or false.")
    return word(value) in (*_YES, "1")


def one_of(choices: Any) -> BeforeValidator:
    def choose(value: object) -> str:
        for choice in get_args(choices):
            if word(value) == choice.lower():
                return str(choice)
        advice = suggest_for_slip(word(value), get_args(choices), get_args(choices))
        raise ValueError(f"it is not a known choice. {advice}")

    return BeforeValidator(choose)


def backend(value: object) -> str:
    return BACKEND_SPELLINGS.get(word(value), word(value))


def device(value: object) -> str:
    kind, colon, index = word(value).partition(":")
    own = torch.accelerator.current_accelerator()
    types = [*dict.fromkeys([*_DEVICE_TYPES, *([own.type] if own else [])])]
    if word(value) in ("auto", "cpu") or (kind in types and (not colon or re.fullmatch(r"\d{1,9}", index))):
        return word(value)
    if kind in types:
        raise ValueError(f"its index must be a small number, as in {kind}:1.")
    raise ValueError(
        f"it must be auto, cpu, or one of {', '.join(types)}, with or without an index, as in cuda:1. "
        "For another type of device, import its package first. For torch_xla, set backend: xla."
    )


def precision(value: object) -> object:
    if word(value) in _DOUBLE:
        raise ValueError("accel has no 64-bit precision. Call model.double(), and use fp32, which casts nothing.")
    if word(value) in _PRECISION_SPELLINGS:
        return _PRECISION_SPELLINGS[word(value)]
    # AUTO_CAST is a switch, and YAML reads `mixed_precision: no` as one.
    return "mixed" if word(value) in (*_YES, "1") else "fp32" if word(value) in (*_NO, "0") else value


def loss_scale(value: object) -> object:
    if word(value) == "dynamic":
        return "dynamic"
    try:
        if 0 < as_number(value) < float("inf"):
            return as_number(value)
    except ValueError:
        pass
    raise ValueError("it must be 'dynamic' or a number above 0.")


def limit(value: object) -> object:
    if word(value) in _NO or (number := as_number(value)) <= 0:
        return None
    if number < FP32_TINY:
        raise ValueError("it rounds to zero in fp32, as every gradient would. Give a larger number, or 0 for off.")
    return math.inf if number > FP32_MAX else number


def timeout(value: object) -> object:
    return min(as_number(value), LONGEST_TIMEOUT)


def path(value: object) -> str | None:
    if is_off(value):
        return None
    if not isinstance(value, str | os.PathLike) or word(value) in _YES:
        raise ValueError("it must be the path of a file, such as runs/first.record.")
    if max(map(len, re.split(rb"[/\\]" if os.altsep else b"/", os.fsencode(value)))) > _LONGEST_NAME:
        raise ValueError(f"each name in a path may have at most {_LONGEST_NAME} bytes.")
    return os.fsdecode(value)


def class_names(value: object) -> tuple[str, ...]:
    listed = value if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]
    texts: list[Any] = [entry.__name__ if isinstance(entry, type) else entry for entry in listed]
    if all(isinstance(text, str) for text in texts):
        names = [name.rpartition(".")[2] for text in texts for name in re.findall(r"[^\s,\[\]'\"]+", text)]
        if all(name.isidentifier() for name in names):
            return tuple(sorted(set(names)))
    raise ValueError("it must be a list of class names, such as [EncoderLayer, DecoderLayer].")


def unless_off(value: object) -> object:
    return None if word(value) in _NO else value


def compression(value: object) -> object:
    return None if word(value) in _NO else _DTYPE_SPELLINGS.get(word(value), value)


def _read_mapping(value: object) -> object:
    """A mapping that was given as text, as in an environment variable. Anything else is returned as it is."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        check_size(value := parse_yaml(value))
    return value


def trackers(value: object) -> object:
    if is_off(value):
        return {}
    if not isinstance(value := _read_mapping(value), Mapping):
        raise ValueError("it must be a mapping, such as {tensorboard: runs/first, wandb: {project: mine}}.")
    found: dict[str, object] = {}
    for name, given in ((word(name), given) for name, given in value.items() if given is not False):
        if name in FILE_TRACKERS:
            if not isinstance(given, str | os.PathLike) or not (path := os.fspath(given)).strip() or is_url(path):
                raise ValueError(f"{name} needs a path on this host, such as runs/first.")
            found[name] = path
        elif name not in SERVICE_TRACKERS:
            raise ValueError(
                f"there is no tracker '{shorten(name)}'. {suggest(name, FILE_TRACKERS + SERVICE_TRACKERS)}"
            )
        elif given is None or given is True or isinstance(given, Mapping):
            found[name] = options = _as_options(given) if isinstance(given, Mapping) else Options()
            if name == "mlflow" and (unknown := options.keys() - set(_MLFLOW_OPTIONS)):
                key = unknown.pop()
                raise ValueError(f"mlflow has no option '{shorten(key)}'. {suggest(str(key), _MLFLOW_OPTIONS)}")
        else:
            raise ValueError(f"{name} needs a mapping of its options, or true.")
    return found


def _as_options(mapping: Mapping[Any, Any]) -> Options:
    return Options({key: _as_options(item) if isinstance(item, Mapping) else item for key, item in mapping.items()})


def tp_plan(value: object) -> object:
    value = _read_mapping(value)
    if not isinstance(value, Mapping) or not value:
        raise ValueError("it must map layers' names to styles, such as {mlp.up: colwise, mlp.down: rowwise}.")
    plan = {str(pattern).strip(): word(style) if isinstance(style, str) else "" for pattern, style in value.items()}
    for pattern, style in plan.items():
        if style not in TP_STYLES:
            raise ValueError(f"'{shorten(pattern)}' needs one of the styles {', '.join(TP_STYLES)}.")
    return plan


def compile_options(value: object) -> object:
    if not isinstance(value := _read_mapping(value), Mapping):
        try:
            return switch(value)
        except ValueError:
            raise ValueError("it must be true, false or a mapping such as {mode: max-autotune}.") from None
    options = {word(key): dict(item) if isinstance(item, Mapping) else item for key, item in value.items()}
    for key in options.keys() - set(_COMPILE_OPTIONS):
        raise ValueError(f"torch.compile has no option '{shorten(key)}'. {suggest(key, _COMPILE_OPTIONS)}")
    if not isinstance(options.get("options") or {}, dict):
        raise ValueError("its `options` must be a mapping, such as {triton.cudagraphs: true}.")
    return options or True
