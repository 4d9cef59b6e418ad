"""Every config key, with its default, its meaning and its other spellings."""

import difflib
import functools
import json
import numbers
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, Self, get_args, get_type_hints

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from accel.config.files import parse_yaml
from accel.errors import ConfigError

Precision = Literal["fp32", "bf16", "fp16", "mixed", "bf16-true", "fp16-true"]
OptLevel = Literal["O0", "O1", "O2", "O3"]
OnNonfinite = Literal["skip", "raise", "ignore"]
Compression = Literal["bf16", "fp16"]

SPELLINGS = {
    "accelerator": "backend",
    "mixed_precision": "precision",
    "auto_cast": "precision",
    "fp16_opt_level": "opt_level",
    "fp16_loss_scale": "loss_scale",
    "fp16_min_loss_scale": "min_loss_scale",
    "fp16_max_loss_scale": "max_loss_scale",
    "grad_accumulate_steps": "accumulation_steps",
    "accumulate_step": "accumulation_steps",
    "gradient_accumulation_steps": "accumulation_steps",
    "gradient_clip": "clip_grad_norm",
    "grad_clip": "clip_grad_norm",
    "max_grad_norm": "clip_grad_norm",
    "rng_seed": "seed",
    "syncbn": "sync_batchnorm",
}
BACKEND_SPELLINGS = {
    "nativeddp": "ddp",
    "torchampddp": "ddp",
    "nccl": "ddp",
    "gloo": "ddp",
    "apexddp": "apex",
    "xladdp": "xla",
    "tpu": "xla",
}
_YES, _NO = ("true", "yes", "on"), ("false", "no", "off")
_COMPILE_OPTIONS = ("backend", "disable", "dynamic", "fullgraph", "mode", "options")


def suggest(word: str, choices: Sequence[str], listed: Iterable[str] | None = None) -> str:
    """A sentence naming the choice nearest to `word`, or if none is near, all those `listed`."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=0.5)
    return f"Did you mean '{by_lower_case[near[0]]}'?" if near else f"Choose from {', '.join(listed or choices)}."


def _word(value: object) -> str:
    return str(value).strip().lower()


def as_number(value: object) -> int | float:
    if isinstance(value, numbers.Real | str) and not isinstance(value, bool):
        for parse in (int, float):
            try:
                return parse(str(value))
            except ValueError:
                continue
    raise ValueError("it must be a number, such as 4, 0.5 or 1e-4.")


def _switch(value: object) -> bool:
    if _word(value) not in (*_YES, *_NO, "0", "1"):
        raise ValueError("it must be true or false.")
    return _word(value) in (*_YES, "1")


def _one_of(choices: Any) -> BeforeValidator:
    def choose(value: object) -> str:
        for choice in get_args(choices):
            if _word(value) == choice.lower():
                return str(choice)
        raise ValueError(f"it is not a known choice. {suggest(_word(value), get_args(choices))}")

    return BeforeValidator(choose)


def _backend(value: object) -> str:
    return BACKEND_SPELLINGS.get(_word(value), _word(value))


def _device(value: object) -> str:
    kind, colon, index = _word(value).partition(":")
    if kind in ("auto", "cpu", "cuda", "mps") and (not colon or (kind == "cuda" and index.isdecimal())):
        return _word(value)
    raise ValueError("it must be auto, cpu, cuda, cuda:N or mps.")


def _precision(value: object) -> object:
    # AUTO_CAST is a switch, and YAML reads `mixed_precision: no` as one.
    return "mixed" if _word(value) in (*_YES, "1") else "fp32" if _word(value) in (*_NO, "0") else value


def _loss_scale(value: object) -> object:
    if _word(value) == "dynamic":
        return "dynamic"
    try:
        if 0 < as_number(value) < float("inf"):
            return as_number(value)
    except ValueError:
        pass
    raise ValueError("it must be 'dynamic' or a number above 0.")


def _limit(value: object) -> object:
    return None if _word(value) in _NO or as_number(value) <= 0 else as_number(value)


def _class_names(value: object) -> tuple[str, ...]:
    listed = value if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]
    texts: list[Any] = [each.__name__ if isinstance(each, type) else each for each in listed]
    if all(isinstance(text, str) for text in texts):
        names = [name.rpartition(".")[2] for text in texts for name in re.findall(r"[^\s,\[\]'\"]+", text)]
        if all(name.isidentifier() for name in names):
            return tuple(sorted(set(names)))
    raise ValueError("it must be a list of class names, such as [EncoderLayer, DecoderLayer].")


def _none_if_off(value: object) -> object:
    return None if _word(value) in _NO else value


def _compile(value: object) -> object:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = parse_yaml(value)
    if not isinstance(value, Mapping):
        try:
            return _switch(value)
        except ValueError:
            raise ValueError("it must be true, false or a mapping such as {mode: max-autotune}.") from None
    options = {_word(key): dict(item) if isinstance(item, Mapping) else item for key, item in value.items()}
    for key in options.keys() - set(_COMPILE_OPTIONS):
        raise ValueError(f"torch.compile has no option '{key}'. {suggest(key, _COMPILE_OPTIONS)}")
    return options or True


_Count = Annotated[int, BeforeValidator(as_number), Field(ge=1)]
_Positive = Annotated[float, BeforeValidator(as_number), Field(gt=0, allow_inf_nan=False)]
_Switch = Annotated[bool, BeforeValidator(_switch)]
_Limit = Annotated[Annotated[float, Field(gt=0)] | None, BeforeValidator(_limit)]


class Config(BaseModel):
    """Validated, frozen settings. Keys may be given in any case and in any of their spellings."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    backend: Annotated[str, BeforeValidator(_backend)] = Field(
        "auto", description="cpu, ddp, apex, xla, fsdp, or auto: xla on a TPU host, ddp with a GPU, else cpu."
    )
    device: Annotated[str, BeforeValidator(_device)] = Field(
        "auto",
        description="cpu, cuda, cuda:N or mps. auto takes this process's GPU if there is one. For ddp, apex and fsdp.",
    )
    precision: Annotated[Precision, _one_of(Precision), BeforeValidator(_precision)] = Field(
        "fp32",
        description="fp32; bf16 or fp16 (autocast over fp32 weights); mixed (the better of those two on the device); "
        "bf16-true or fp16-true (the weights are cast too).",
    )
    opt_level: Annotated[OptLevel, _one_of(OptLevel)] | None = Field(
        None, description="Apex's O0 to O3. Without Apex, the nearest precision is taken unless precision is set."
    )
    loss_scale: Annotated[Literal["dynamic"] | float, BeforeValidator(_loss_scale)] = Field(
        "dynamic", description="For fp16: dynamic, or a fixed number."
    )
    min_loss_scale: _Positive = Field(1.0, description="A dynamic loss scale never falls below this.")
    max_loss_scale: _Positive = Field(2.0**24, description="A dynamic loss scale never rises above this.")
    loss_scale_growth_interval: _Count = Field(
        2000, description="A dynamic loss scale doubles after this many updates with no overflow."
    )
    accumulation_steps: _Count = Field(1, description="Micro-batches per process per update.")
    global_batch_size: _Count | None = Field(
        None,
        description="Samples per update over all processes. Derives accumulation_steps from the training loader's "
        "batch size and the process count.",
    )
    clip_grad_norm: _Limit = Field(
        None, description="The largest gradient norm, taken over all parameter groups. Zero or less is off."
    )
    clip_grad_value: _Limit = Field(None, description="The largest size of any gradient element. Zero or less is off.")
    on_nonfinite: Annotated[OnNonfinite, _one_of(OnNonfinite)] = Field(
        "skip", description="What an update with an inf or NaN gradient does: skip, raise, or ignore (apply it)."
    )
    max_skipped_steps: _Count = Field(100, description="This many skipped updates in a row raise an error.")
    seed: Annotated[int, BeforeValidator(as_number), Field(ge=0, lt=2**64)] | None = Field(
        None, description="Seeds Python, NumPy and torch, and the shuffle. Unset, it is rank 0's torch.initial_seed()."
    )
    sync_batchnorm: _Switch = Field(False, description="BatchNorm takes its statistics over all processes.")
    fused: _Switch = Field(
        True, description="Use torch's fused update where the optimizer has one and its owner chose nothing else."
    )
    compile: Annotated[bool | dict[str, Any], BeforeValidator(_compile)] = Field(
        False, description="Run the model through torch.compile: true, or a mapping of its options."
    )
    activation_checkpointing: _Switch = Field(
        False, description="The model's repeated blocks keep only their inputs, and run again during backward."
    )
    fsdp_blocks: Annotated[tuple[str, ...], BeforeValidator(_class_names)] = Field(
        (),
        description="The class names of the blocks that fsdp shards, and activation_checkpointing recomputes, one at "
        "a time. Unset, they are the modules that repeat in a Sequential or ModuleList.",
    )
    find_unused_parameters: _Switch = Field(
        True, description="false makes it an error for a trainable parameter to get no gradient."
    )
    gradient_compression: Annotated[
        Annotated[Compression, _one_of(Compression)] | None, BeforeValidator(_none_if_off)
    ] = Field(None, description="For ddp: gradients cross the network as bf16 or fp16, which rounds them.")
    xla_barrier: _Switch = Field(
        True, description="For xla: sync after each micro-batch. false lets the script place its own syncs."
    )
    handle_signals: _Switch = Field(
        False, description="SIGTERM, SIGINT or SIGUSR1 to any process sets should_stop on all, at the same update."
    )
    timeout: _Positive = Field(600.0, description="Seconds that a process waits for the others.")

    def __init__(self, **settings: Any) -> None:
        try:
            super().__init__(**canonical(settings.items(), "the config"))
        except ValidationError as error:
            raise ConfigError(_reason(error)) from None

    @model_validator(mode="after")
    def _bounds_are_in_order(self) -> Self:
        if self.min_loss_scale > self.max_loss_scale:
            raise ValueError(
                f"min_loss_scale ({self.min_loss_scale:g}) is above max_loss_scale ({self.max_loss_scale:g}). "
                "Lower the first or raise the second."
            )
        return self


def plain_key(spelling: object) -> str:
    """A key as typed, without differences of case, spacing and hyphens."""
    return _word(spelling).replace("-", "_")


def key_of(spelling: object) -> str | None:
    """The key that `spelling` names, if any."""
    key = SPELLINGS.get(plain_key(spelling), plain_key(spelling))
    return key if key in Config.model_fields else None


def canonical(items: Iterable[tuple[Any, Any]], origin: str) -> dict[str, Any]:
    """Checks one source's settings and returns those that are set, by their first spelling.

    The values stay as given: one that turns a key off must still override an earlier source.
    """
    given: dict[str, Any] = {}
    seen: dict[str, tuple[Any, Any]] = {}
    for spelling, value in items:
        key = key_of(spelling)
        if key is None:
            raise ConfigError(f"Unknown key '{spelling}' in {origin}. {_advice_on_unknown(plain_key(spelling))}")
        if value is None or (isinstance(value, str) and _word(value) in ("", "none", "null")):
            continue
        meaning = _validated(key, value, f"{spelling}: {value!r} in {origin}")
        earlier, earlier_meaning = seen.setdefault(key, (spelling, meaning))
        if meaning != earlier_meaning:
            raise ConfigError(f"{earlier}: {given[key]!r} and {spelling}: {value!r} disagree in {origin}. Keep one.")
        given[key] = value
    return given


def _validated(key: str, value: object, where: str) -> Any:
    try:
        return _validator(key).validate_python(value)
    except ValidationError as error:
        raise ConfigError(f"{where} is not valid: {_reason(error)}") from None


@functools.cache
def _validator(key: str) -> TypeAdapter[Any]:
    return TypeAdapter(get_type_hints(Config, include_extras=True)[key])


def _reason(error: ValidationError) -> str:
    reason = error.errors()[0]["msg"].removeprefix("Value error, ").replace("Input should", "it must")
    return reason if reason.endswith((".", "?")) else f"{reason}."


def _advice_on_unknown(key: str) -> str:
    if key in ("rank", "local_rank", "world_size"):
        return "Ranks come from the launcher, or from get_accelerator's keywords: remove it."
    near = difflib.get_close_matches(key, [*Config.model_fields, *SPELLINGS], n=1, cutoff=0.7)
    if near:
        return f"Did you mean '{near[0]}'?"
    return (
        "`accel config` lists the keys. If these are the script's whole settings, "
        "put accel's under an `accelerator` section or pass strict=False."
    )


def template() -> str:
    """A YAML config that describes every key, with its default commented out."""
    lines = ["accelerator:"]
    for key, field in Config.model_fields.items():
        lines += textwrap.wrap(field.description or "", 100, initial_indent="  ## ", subsequent_indent="  ## ")
        value = field.default if isinstance(field.default, str) else json.dumps(field.default).removesuffix(".0")
        lines += [f"  {'' if key == 'backend' else '# '}{key}: {value}", ""]
    return "\n".join(lines)
