"""Optimizers and schedules from a section of a config."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from accel.config.limits import LimitError, check_size
from accel.config.model import plain_key
from accel.config.sources import SettingsObject
from accel.config.values import as_number, suggest
from accel.config.whole import as_mapping
from accel.errors import ConfigError
from accel.optim.decay import decouple_weight_decay
from accel.optim.groups import freeze, param_groups
from accel.optim.schedules import warmup_schedule

T = TypeVar("T")

_OPTIMIZERS = {
    "AdamW": "torch.optim.AdamW",
    "SGD": "torch.optim.SGD",
    "LAMB": "accel.optim.LAMB",
    "FusedAdam": "apex.optimizers.FusedAdam",
    "FusedLAMB": "apex.optimizers.FusedLAMB",
    "FusedSGD": "apex.optimizers.FusedSGD",
}
_OWN_KEYS = ("name", "weight_decay", "exempt", "freeze", "decouple")


def build_optimizer(model: nn.Module, cfg: SettingsObject | str | None = None, **overrides: object) -> Optimizer:
    """Builds an optimizer from a config, with biases and normalisation layers exempt from weight decay.

    Args:
        model: The model whose parameters it trains.
        cfg: The `optimizer` section, a config that has one, or just a name. `name` is AdamW (the default), SGD, LAMB,
            one of Apex's fused optimizers, or an import path. `weight_decay` and `exempt` are as in `param_groups`,
            `freeze` as in `freeze`, and `decouple: true` applies `decouple_weight_decay`. Other keys go to the
            optimizer.
        **overrides: Keys that override those of `cfg`.

    Returns:
        A plain PyTorch optimizer.

    Raises:
        ConfigError: The name or a key is unknown, a value is invalid, or a pattern matches no parameter.

    Example:
        >>> optimizer = build_optimizer(model, {"name": "AdamW", "lr": 3e-4, "weight_decay": 0.1})
    """
    options, siblings = _read(cfg, overrides, "optimizer")
    optimizer_class = _find(str(options.get("name", "AdamW")))
    options = _checked(options, siblings, optimizer_class, _OWN_KEYS, "optimizer")
    own = {key: options.pop(key) for key in _OWN_KEYS if key in options}
    accepted = inspect.signature(optimizer_class).parameters
    if "weight_decay" not in accepted and own.get("weight_decay") and not own.get("decouple"):
        raise ConfigError(f"{optimizer_class.__name__} has no weight_decay of its own. Set decouple: true to add it.")
    default = getattr(accepted.get("weight_decay"), "default", 0.0)
    weight_decay = own.get("weight_decay", default if isinstance(default, int | float) else 0.0)
    if not isinstance(weight_decay, int | float) or not weight_decay >= 0:
        raise ConfigError(f"weight_decay: {weight_decay!r} is not valid: it must be a number, 0 or more.")
    by_decay = param_groups(model, weight_decay, own.get("exempt", ("bias", "norm")))
    optimizer = _construct(lambda: optimizer_class(by_decay, **options), "optimizer")
    freeze(model, own.get("freeze", ()))
    return decouple_weight_decay(optimizer) if own.get("decouple") else optimizer


def build_scheduler(optimizer: Optimizer, cfg: SettingsObject | str | None = None, **overrides: object) -> LambdaLR:
    """Builds a warm-up and decay schedule from a config.

    Args:
        optimizer: The optimizer whose rates it sets.
        cfg: The `scheduler` section, a config that has one, or just a name. The keys are `warmup_schedule`'s
            arguments, with `name` for its `decay`.
        **overrides: Keys that override those of `cfg`. `total_steps` must be in one of the two.

    Returns:
        A scheduler to step once per update.

    Raises:
        ConfigError: `total_steps` is missing, a name or key is unknown, or a value is invalid.

    Example:
        >>> scheduler = build_scheduler(optimizer, "cosine", warmup=0.05, total_steps=10 * loader.updates_per_epoch)
    """
    options = _checked(*_read(cfg, overrides, "scheduler"), warmup_schedule, ["name"], "scheduler")
    if "total_steps" not in options:
        raise ConfigError("The scheduler needs total_steps: pass total_steps=epochs * loader.updates_per_epoch.")
    options.setdefault("decay", str(options.pop("name", "cosine")).lower())
    return _construct(lambda: warmup_schedule(optimizer, **options), "scheduler")


def _read(cfg: object, overrides: dict[str, Any], section: str) -> tuple[dict[str, Any], Mapping[Any, Any]]:
    """Returns the options in `cfg`, which is the section, a config that has it, or just a name.

    Where the section is only a name, as among a script's arguments, the settings beside it are returned too.
    """
    mapping = as_mapping({"name": cfg} if cfg is None or isinstance(cfg, str) else cfg)
    if mapping is None:
        raise ConfigError(
            f"Cannot read the {section}'s settings from a {type(cfg).__name__}. Give a mapping or a name."
        )
    for key in mapping:
        if plain_key(key) == section:
            options, _ = _read(mapping[key], overrides, section)
            return options, mapping if isinstance(mapping[key], str) else {}
    given = {plain_key(key): value for key, value in [*mapping.items(), *overrides.items()] if value is not None}
    return given, {}


def _plain(value: Any) -> Any:
    """A value as torch wants it. YAML reads 1e-4 as text, and has lists in place of tuples."""
    if isinstance(value, str):
        with suppress(ValueError):
            return as_number(value)
        return {"true": True, "false": False}.get(value.strip().lower(), value.strip())
    return tuple(map(_plain, value)) if isinstance(value, Sequence) else value


def _find(name: str) -> type[Optimizer]:
    known = {each.lower(): path for each, path in _OPTIMIZERS.items()}
    path = name if "." in name else known.get(name.lower().replace("_", ""))
    if path is None:
        raise ConfigError(
            f"There is no optimizer '{name}'. {suggest(name, list(_OPTIMIZERS))} "
            "Any other is named by its import path, such as torch.optim.Adam."
        )
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"Cannot import the optimizer {path}: {error}. Install it, or use AdamW, SGD or LAMB."
        ) from None
    if not (isinstance(found, type) and issubclass(found, Optimizer)):
        raise ConfigError(f"{path} is not an optimizer: it must be a subclass of torch.optim.Optimizer.")
    return found


def _checked(
    options: dict[str, Any], siblings: Mapping[Any, Any], target: Callable[..., Any], own: Sequence[str], section: str
) -> dict[str, Any]:
    """`options`, with those of `siblings` that `target` knows. A `name` among them is the run's own."""
    _, *parameters = inspect.signature(target).parameters.values()
    known = [*own, *(parameter.name for parameter in parameters)]
    for key in options:
        if key not in known and all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters):
            raise ConfigError(f"Unknown key '{key}' in the {section}'s settings. {suggest(key, known)}")
    beside = {plain_key(key): siblings[key] for key in siblings if plain_key(key) in known and plain_key(key) != "name"}
    merged = {key: value for key, value in (beside | options).items() if value is not None}
    try:
        check_size(merged)
    except LimitError as error:
        raise ConfigError(f"The {section}'s settings cannot be read: {error}") from None
    return {key: value if key in ("exempt", "freeze") else _plain(value) for key, value in merged.items()}


def _construct(make: Callable[[], T], section: str) -> T:
    try:
        return make()
    except (TypeError, ValueError) as error:
        raise ConfigError(f"The {section}'s settings are not valid: {error}") from error
