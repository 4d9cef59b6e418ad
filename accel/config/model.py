"""Every config key, with its default, its meaning and its other spellings."""

import difflib
import functools
import itertools
import json
import textwrap
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, Self, get_type_hints

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    field_serializer,
    model_validator,
)

from accel import other_names
from accel.config import values
from accel.config.files import MAX_VALUES, LimitError, check_size
from accel.config.messages import brief, first_line, hidden, shorten
from accel.errors import ConfigError

Precision = Literal["fp32", "bf16", "fp16", "mixed", "bf16-true", "fp16-true"]
OptLevel = Literal["O0", "O1", "O2", "O3"]
OnNonfinite = Literal["skip", "raise", "ignore"]
Offload = Literal["optimizer", "all"]
Compression = Literal["bf16", "fp16"]

MESH_KEYS = ("shard_size", "tensor_parallel", "tp_plan")
SIZE_KEYS = ("accumulation_steps", "global_batch_size", "batches_per_update")
SPELLINGS = {
    "accelerator": "backend",
    "mixed_precision": "precision",
    "auto_cast": "precision",
    "use_amp": "precision",
    "amp": "precision",
    "fp16_opt_level": "opt_level",
    "fp16_loss_scale": "loss_scale",
    "fp16_min_loss_scale": "min_loss_scale",
    "fp16_max_loss_scale": "max_loss_scale",
    "grad_accumulate_steps": "accumulation_steps",
    "accumulate_step": "accumulation_steps",
    "gradient_accumulation_steps": "accumulation_steps",
    "accumulate_grad_batches": "accumulation_steps",
    "grad_accumulation_steps": "accumulation_steps",
    "gradient_accumulation": "accumulation_steps",
    "gradient_accumulate_every": "accumulation_steps",
    "grad_accum_steps": "accumulation_steps",
    "grad_accum": "accumulation_steps",
    "accumulate_steps": "accumulation_steps",
    "accum_steps": "accumulation_steps",
    "accum_iter": "accumulation_steps",
    "accum_freq": "accumulation_steps",
    "accu_step": "accumulation_steps",
    "gradient_clip": "clip_grad_norm",
    "grad_clip": "clip_grad_norm",
    "max_grad_norm": "clip_grad_norm",
    "gradient_clip_val": "clip_grad_norm",
    "gradient_clipping": "clip_grad_norm",
    "grad_clip_norm": "clip_grad_norm",
    "clip_grad": "clip_grad_norm",
    "clip_max_norm": "clip_grad_norm",
    "rng_seed": "seed",
    "syncbn": "sync_batchnorm",
    "sync_bn": "sync_batchnorm",
}

MAX_THREADS = 4096
_MAY_HOLD_SECRETS = ("record", "trackers")
_AGAINST_BITWISE = {
    "sync_batchnorm": "whose statistics depend on the process count",
    "compile": "which picks kernels by timing, and fuses other ops on fsdp",
    "gradient_compression": "whose rounding depends on the process count",
}

_WAY_OUT = "If these are the script's whole settings, put accel's under an `accelerator` section or pass strict=False."

_Count = Annotated[int, BeforeValidator(values.as_number), Field(ge=1)]
_Positive = Annotated[float, BeforeValidator(values.as_number), Field(gt=0, allow_inf_nan=False)]
_Switch = Annotated[bool, BeforeValidator(values.switch)]
_Limit = Annotated[Annotated[float, Field(gt=0)] | None, BeforeValidator(values.limit)]


class Config(BaseModel):
    """Validated, frozen settings, with an attribute for each key. `accel config` describes them all.

    Args:
        **settings: Keys, in any case and in any of their spellings. None and empty text mean unset.

    Raises:
        ConfigError: A key is unknown, a value is invalid, or two spellings of a key disagree.

    Example:
        >>> accel.Config(precision="bf16", grad_clip=1).clip_grad_norm
        1.0
    """

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, hide_input_in_errors=True)

    backend: Annotated[str, BeforeValidator(values.backend)] = Field(
        "auto",
        description="cpu, ddp, apex, xla, fsdp, or auto: xla on a TPU host with torch_xla, ddp with a GPU or another "
        "accelerator, else cpu.",
    )
    device: Annotated[str, BeforeValidator(values.device)] = Field(
        "auto",
        description="cpu, or the type that torch.accelerator reports (cuda, xpu, mps, tpu, npu, ...), with or without "
        "an index. auto takes that device if there is one. For ddp, apex and fsdp.",
    )
    precision: Annotated[Precision, values.one_of(Precision), BeforeValidator(values.precision)] = Field(
        "fp32",
        description="fp32; bf16 or fp16 (autocast over fp32 weights); mixed (the better of those two on the device); "
        "bf16-true or fp16-true (the weights are cast too).",
    )
    opt_level: Annotated[OptLevel, values.one_of(OptLevel)] | None = Field(
        None, description="Apex's O0 to O3. Without Apex, the nearest precision is taken unless precision is set."
    )
    loss_scale: Annotated[Literal["dynamic"] | float, BeforeValidator(values.loss_scale)] = Field(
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
        description="Samples per update over all processes: a multiple of the training loader's batch size. It takes "
        "the place of accumulation_steps.",
    )
    batches_per_update: _Count | None = Field(
        None, description="Loader batches per update over all processes. It takes the place of accumulation_steps."
    )
    bitwise: _Switch = Field(
        False, description="The same weights to the last bit on cpu, ddp and fsdp, on any number of processes."
    )
    threads: Annotated[_Count, Field(le=MAX_THREADS)] | None = Field(
        None, description="torch's CPU threads in each process. Unset, they are left as they are, or 1 with bitwise."
    )
    shard_optimizer: _Switch = Field(
        False, description="For cpu and ddp: each process keeps and steps only its part of the optimizer's state."
    )
    offload: Annotated[Annotated[Offload, values.one_of(Offload)] | None, BeforeValidator(values.unless_off)] = Field(
        None,
        description="optimizer keeps its state, and its step, in host memory. For fsdp, all keeps the shards of the "
        "weights and gradients there too.",
    )
    record: Annotated[str | None, BeforeValidator(values.path)] = Field(
        None, description="A file to which each update appends a fingerprint of the run, for `accel diff`."
    )
    clip_grad_norm: _Limit = Field(
        None, description="The largest gradient norm, taken over all parameter groups. Zero or less is off."
    )
    clip_grad_value: _Limit = Field(None, description="The largest size of any gradient element. Zero or less is off.")
    on_nonfinite: Annotated[OnNonfinite, values.one_of(OnNonfinite)] = Field(
        "skip", description="What an update with an inf or NaN gradient does: skip, raise, or ignore (apply it)."
    )
    max_skipped_steps: _Count = Field(100, description="This many skipped updates in a row raise an error.")
    seed: Annotated[int, BeforeValidator(values.as_number), Field(ge=0, lt=2**64)] | None = Field(
        None, description="Seeds Python, NumPy and torch, and the shuffle. Unset, it is rank 0's torch.initial_seed()."
    )
    sync_batchnorm: _Switch = Field(False, description="BatchNorm takes its statistics over all processes.")
    fused: _Switch = Field(
        True, description="Use torch's fused update where the optimizer has one and its owner chose nothing else."
    )
    compile: Annotated[bool | dict[str, Any], BeforeValidator(values.compile_options)] = Field(
        False, description="Run the model through torch.compile: true, or a mapping of its options."
    )
    activation_checkpointing: _Switch = Field(
        False, description="The model's repeated blocks keep only their inputs, and run again during backward."
    )
    fsdp_blocks: Annotated[tuple[str, ...], BeforeValidator(values.class_names)] = Field(
        (),
        description="The class names of the blocks that fsdp shards, and activation_checkpointing recomputes, one at "
        "a time. Unset, they are the modules that repeat in a Sequential or ModuleList.",
    )
    shard_size: _Count | None = Field(
        None,
        description="For fsdp: shard within this many processes, and replicate across such sets (hybrid sharding). "
        "Unset, it is all that see different batches.",
    )
    tensor_parallel: _Count = Field(1, description="For fsdp: this many processes split each layer, on the same batch.")
    tp_plan: Annotated[dict[str, str], BeforeValidator(values.tp_plan)] | None = Field(
        None,
        description="For tensor_parallel: maps patterns of layers' names to colwise or rowwise. Unset, a transformers "
        "model brings its own.",
    )
    find_unused_parameters: _Switch = Field(
        True, description="false makes it an error for a trainable parameter to get no gradient."
    )
    gradient_compression: Annotated[
        Annotated[Compression, values.one_of(Compression)] | None, BeforeValidator(values.compression)
    ] = Field(None, description="For ddp: gradients cross the network as bf16 or fp16, which rounds them.")
    xla_barrier: _Switch = Field(
        True, description="For xla: sync after each micro-batch. false lets the script place its own syncs."
    )
    trackers: Annotated[dict[str, Any], BeforeValidator(values.trackers)] | None = Field(
        None,
        description="Where acc.log and the Metrics hook write. It maps tensorboard and jsonl to a path, and wandb and "
        "mlflow to their options. false is nowhere.",
    )
    handle_signals: _Switch | None = Field(
        None,
        description="SIGTERM, SIGINT or SIGUSR1 to any process sets should_stop on all, at the same update. Unset, "
        "that is so once the script reads should_stop.",
    )
    timeout: Annotated[float, Field(gt=0), BeforeValidator(values.timeout)] = Field(
        600.0, description="Seconds to wait for a process that is silent. More than 1e9, or 31 years, counts as that."
    )

    def __init__(self, /, **settings: object) -> None:
        try:
            super().__init__(**canonical(settings.items(), "the config"))
        except ValidationError as error:
            raise ConfigError(_reason(error)) from None

    def __repr_args__(self) -> Iterator[tuple[str, Any]]:
        return ((key, hidden(value) if key in _MAY_HOLD_SECRETS else value) for key, value in self)

    @field_serializer(*_MAY_HOLD_SECRETS)
    def _without_secrets(self, value: object) -> Any:
        return hidden(value)

    @model_validator(mode="after")
    def _bounds_are_in_order(self) -> Self:
        if self.min_loss_scale > self.max_loss_scale:
            raise ValueError(
                f"min_loss_scale ({self.min_loss_scale:g}) is above max_loss_scale ({self.max_loss_scale:g}). "
                "Lower the first or raise the second."
            )
        return self

    @model_validator(mode="after")
    def _bitwise_can_hold(self) -> Self:
        if self.bitwise:
            for key, reason in _AGAINST_BITWISE.items():
                if getattr(self, key):
                    raise ValueError(f"bitwise cannot work with {key}, {reason}. Turn one of them off.")
        return self

    @model_validator(mode="after")
    def _loss_scale_fits_fp32(self) -> Self:
        by_opt_level = self.opt_level not in (None, "O0") and "precision" not in self.model_fields_set
        if not (self.precision.startswith("fp16") or by_opt_level):
            return self
        # A dynamic scale is free to stay far from a wide bound.
        lowest, highest = ("min_loss_scale", "max_loss_scale") if self.loss_scale == "dynamic" else ("loss_scale",) * 2
        if getattr(self, lowest) > values.FP32_MAX or getattr(self, highest) < values.FP32_TINY:
            key = lowest if getattr(self, lowest) > 1 else highest
            raise ValueError(f"{key} ({getattr(self, key):g}) is outside fp32's range. Give a scale such as 1024.")
        return self


def plain_key(spelling: object) -> str:
    """A key as typed, without differences of case, spacing and hyphens."""
    return values.word(spelling if isinstance(spelling, str) else brief(spelling)).replace("-", "_")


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
        key, name = key_of(spelling), shorten(spelling)
        if key is None:
            raise ConfigError(f"Unknown key '{name}' in {origin}. {_advice_on_unknown(plain_key(spelling))}")
        if values.is_unset(value):
            continue
        if isinstance(value, Iterator):  # it may be endless, and is read again when the sources are merged
            value = list(itertools.islice(value, MAX_VALUES))
        meaning = meaning_of(key, value, name, origin)
        earlier, earlier_meaning = seen.setdefault(key, (name, meaning))
        if meaning is not earlier_meaning and meaning != earlier_meaning:
            raise ConfigError(
                f"{shown(key, earlier, given[key])} and {shown(key, name, value)} disagree in {origin}. Keep one."
            )
        given[key] = value
    return given


def meaning_of(key: str, value: object, name: str, origin: str) -> Any:
    """What `value` comes to as a value of `key`. Raises a ConfigError that calls the key `name` if it is not valid."""
    try:
        check_size(value)
        return _validator(key).validate_python(value)
    except ValidationError as error:
        raise ConfigError(f"{shown(key, name, value)} in {origin} is not valid: {_reason(error)}") from None
    except LimitError as error:  # such a value is not safe to show
        raise ConfigError(f"{name} in {origin} is not valid: {error}") from None
    except Exception as error:  # from the value's own code, as when OmegaConf resolves a part of it
        raise ConfigError(f"Cannot read '{name}' in {origin}: {first_line(error)}") from None


def shown(key: str, name: str, value: object) -> str:
    """'name: value', for a message. In trackers that are not valid, a token may stand anywhere."""
    return name if key == "trackers" else f"{name}: {brief(value)}"


@functools.cache
def _validator(key: str) -> TypeAdapter[Any]:
    return TypeAdapter(get_type_hints(Config, include_extras=True)[key], config=ConfigDict(hide_input_in_errors=True))


def _reason(error: ValidationError) -> str:
    reason = shorten(error.errors()[0]["msg"].removeprefix("Value error, ").replace("Input should", "it must"), 300)
    return reason if reason.endswith((".", "?")) else f"{reason}."


def _advice_on_unknown(key: str) -> str:
    if key in ("rank", "local_rank", "world_size"):
        return "Ranks come from the launcher, or from get_accelerator's keywords: remove it."
    if advice := other_names.for_keyword(key):
        return advice
    if key.removeprefix("use_") in ("fp16", "bf16"):
        return f"Give it as the value of precision: {key.removeprefix('use_')}."
    if "clip" in key and ("value" in key or "algorithm" in key):  # the nearest spellings all mean the norm
        return "Give the limit as clip_grad_value to clip each element, or as clip_grad_norm to clip the norm."
    if "batch_size" in key and not key.startswith("g"):  # but for a slip in "global"
        return f"A loader has its own batch size, and global_batch_size is that of a whole update. {_WAY_OUT}"
    # use_amp is as near to use_ema and use_cpu as to any slip of its own.
    choices = [choice for choice in (*Config.model_fields, *SPELLINGS) if choice not in ("use_amp", "amp")]
    if near := difflib.get_close_matches(key, choices, n=1, cutoff=0.7):
        return f"Did you mean '{near[0]}'?"
    return f"`accel config` lists the keys. {_WAY_OUT}"


def template() -> str:
    """A YAML config that describes every key, with its default commented out."""
    lines = ["accelerator:"]
    for key, field in Config.model_fields.items():
        lines += textwrap.wrap(field.description or "", 100, initial_indent="  ## ", subsequent_indent="  ## ")
        value = field.default if isinstance(field.default, str) else json.dumps(field.default).removesuffix(".0")
        lines += [f"  {'' if key == 'backend' else '# '}{key}: {value}", ""]
    return "\n".join(lines)
