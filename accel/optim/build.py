"""Builds optimizers and schedules from a config."""

import inspect
import pkgutil
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from accel.config.files import LimitError, check_size
from accel.config.merging import SettingsObject
from accel.config.messages import brief
from accel.config.model import plain_key
from accel.config.values import as_number, suggest
from accel.config.whole import RUN_SECTIONS, as_mapping
from accel.errors import ConfigError
from accel.optim.decay import decouple_weight_decay
from accel.optim.parameters import freeze, param_groups, with_rates
from accel.optim.schedules import warmup_schedule

# Finds an optimizer's or a scheduler's settings in a config, as other libraries spell them too.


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
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters):
            for key in given:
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


# Optimizers and schedules from a section of a config.

T = TypeVar("T")

_OPTIMIZERS = {
    "AdamW": "torch.optim.AdamW",
    "SGD": "torch.optim.SGD",
    "LAMB": "accel.optim.LAMB",
    "FusedAdam": "apex.optimizers.FusedAdam",
    "FusedLAMB": "apex.optimizers.FusedLAMB",
    "FusedSGD": "apex.optimizers.FusedSGD",
}
_OPTIMIZER = Section(
    titles=("optimizer", "opt", "optim"),
    own_keys=("name", "weight_decay", "exempt", "freeze", "decouple", "lr_mult", "adam_beta1", "adam_beta2"),
    shared_keys=("lr", "weight_decay"),
    spellings={
        "name": ("type", "optimizer_type", "optimizer_name"),
        "lr": ("learning_rate", "base_lr"),
        "weight_decay": ("wd", "adam_weight_decay"),
        "eps": ("epsilon", "adam_epsilon", "adam_eps", "opt_eps"),
        "betas": ("adam_betas", "opt_betas"),
        "adam_beta1": ("beta1",),
        "adam_beta2": ("beta2",),
    },
)
_SCHEDULER = Section(
    titles=("scheduler", "lr_scheduler", "schedular", "sched", "lr_schedule", "lr_scheduler_type"),
    own_keys=("name", "epochs", "warmup_epochs", "t_max", "min_lr", "lr"),
    shared_keys=("warmup",),
    spellings={
        "name": ("type", "scheduler_type"),
        "total_steps": ("num_training_steps", "max_steps", "max_train_steps", "max_iters"),
        "warmup": ("num_warmup_steps", "warmup_steps", "lr_warmup_steps", "warmup_iters", "warmup_ratio"),
        "min_lr": ("eta_min",),
        "epochs": ("num_epochs", "num_train_epochs", "max_epochs"),
    },
)
_DECAYS = {"cosineannealinglr": "cosine", "poly": "polynomial", "constant_with_warmup": "constant"}


def build_optimizer(model: nn.Module, cfg: SettingsObject | str | None = None, **overrides: object) -> Optimizer:
    """Builds an optimizer from a config, with biases and normalisation layers exempt from weight decay.

    Args:
        model: The model whose parameters it trains.
        cfg: The `optimizer` section, a config that has one, or just a name. `name` is AdamW (the default), another of
            torch's, LAMB, one of Apex's fused optimizers, or an import path. `weight_decay` and `exempt` are as in
            `param_groups`, `freeze` as in `freeze`, `lr_mult` maps name patterns to factors of the rate, and
            `decouple: true` applies `decouple_weight_decay`. Other keys go to the optimizer. Spellings such as `opt`
            and `learning_rate` are read too.
        **overrides: Keys that override those of `cfg`.

    Returns:
        A plain PyTorch optimizer.

    Raises:
        ConfigError: The name or a key is unknown, a value is invalid, or a pattern matches no parameter.

    Example:
        >>> optimizer = build_optimizer(model, {"name": "AdamW", "lr": 3e-4, "weight_decay": 0.1})
    """
    found = find(_OPTIMIZER, cfg, overrides)
    optimizer_class = _find(str(found.name or "AdamW"))
    options = found.options_for(optimizer_class)
    own = {key: options.pop(key) for key in _OPTIMIZER.own_keys if key in options}
    accepted = inspect.signature(optimizer_class).parameters
    if "weight_decay" not in accepted and own.get("weight_decay") and not own.get("decouple"):
        raise ConfigError(f"{optimizer_class.__name__} has no weight_decay of its own. Set decouple: true to add it.")
    if "betas" in accepted and own.keys() & {"adam_beta1", "adam_beta2"}:  # a script has them also when it takes SGD
        first, second, *others = options.get("betas", accepted["betas"].default)
        options["betas"] = (own.get("adam_beta1", first), own.get("adam_beta2", second), *others)
    default = getattr(accepted.get("weight_decay"), "default", 0.0)
    weight_decay = own.get("weight_decay", default if isinstance(default, int | float) else 0.0)
    if not isinstance(weight_decay, int | float) or not weight_decay >= 0:
        raise ConfigError(f"weight_decay: {weight_decay!r} is not valid: it must be a number, 0 or more.")
    by_decay = param_groups(model, weight_decay, own.get("exempt", ("bias", "norm")))
    if factors := _factors(model, own.get("lr_mult", 1)):
        if "lr" not in options:
            raise ConfigError("lr_mult multiplies the optimizer's lr, which is not given. Give it.")
        by_decay = _construct(lambda: with_rates(model, by_decay, options["lr"], factors), "optimizer")
    optimizer = _construct(lambda: optimizer_class(by_decay, **options), "optimizer")
    freeze(model, own.get("freeze", ()))
    return decouple_weight_decay(optimizer) if own.get("decouple") else optimizer


def build_scheduler(optimizer: Optimizer, cfg: SettingsObject | str | None = None, **overrides: object) -> LambdaLR:
    """Builds a warm-up and decay schedule from a config.

    Args:
        optimizer: The optimizer whose rates it sets.
        cfg: The `scheduler` section, a config that has one, or just a name. The keys are `warmup_schedule`'s
            arguments, with `name` for its `decay`, which may also be `constant`. Spellings such as `lr_scheduler`,
            `num_warmup_steps` and `min_lr` are read too.
        **overrides: Keys that override those of `cfg`. `total_steps` must be in one of the two.

    Returns:
        A scheduler to step once per update.

    Raises:
        ConfigError: `total_steps` is missing, a name or key is unknown, or a value is invalid.

    Example:
        >>> scheduler = build_scheduler(optimizer, "cosine", warmup=0.05, total_steps=10 * loader.updates_per_epoch)
    """
    found = find(_SCHEDULER, cfg, overrides)
    options = found.options_for(warmup_schedule)
    if "total_steps" not in options:  # which epochs and T_max do not tell
        raise ConfigError("The scheduler needs total_steps: pass total_steps=epochs * loader.updates_per_epoch.")
    own = {key: options.pop(key) for key in _SCHEDULER.own_keys if key in options}
    rates = {float(param_group.get("initial_lr", param_group["lr"])) for param_group in optimizer.param_groups}
    if (peak := plain(found.inside.get("lr"))) not in (None, *rates) and "lr" not in found.overrides:
        raise ConfigError(f"The scheduler's lr ({peak!r:.60}) is not the optimizer's, which is the peak. Keep one.")
    return _construct(lambda: warmup_schedule(optimizer, **_in_own_terms(rates, own, options)), "scheduler")


def _in_own_terms(rates: set[float], own: Mapping[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """`warmup_schedule`'s arguments, with what other libraries say in epochs and in rates. Those in `options` win."""
    name = str(own.get("name", "cosine")).lower()
    derived: dict[str, Any] = {"decay": _DECAYS.get(name, name)}
    if own.get("warmup_epochs") and not options.get("warmup"):
        if "epochs" not in own:
            raise ConfigError("warmup_epochs needs epochs beside it. Give that, or warmup as a number of updates.")
        options = options | {"warmup": round(options["total_steps"] * own["warmup_epochs"] / own["epochs"])}
    if own.get("min_lr") and "floor" not in options:
        if len(rates) > 1:
            raise ConfigError("min_lr is one rate, and the optimizer has several. Give floor, as a share of each.")
        derived["floor"] = own["min_lr"] / max(rates)
    options = derived | options
    return options | {"decay": "linear", "floor": 1} if options["decay"] == "constant" else options


def _factors(model: nn.Module, lr_mult: object) -> dict[str, Any]:
    """One number is for the parameters that the model lists in `init_params`, as X2-VLM's and its relatives do."""
    if isinstance(lr_mult, Mapping):
        return {str(pattern): plain(factor) for pattern, factor in lr_mult.items()}
    if lr_mult == 1:
        return {}
    if not isinstance(names := getattr(model, "init_params", None), list | tuple | set):
        raise ConfigError(
            f"lr_mult: {lr_mult!r:.60} does not say which parameters it is for. Map patterns of their names to "
            "factors, as in lr_mult={'head': 2}, or pass lr_mult=1."
        )
    return {name: lr_mult for name, _ in model.named_parameters() if name in names}


def _find(name: str) -> type[Optimizer]:
    torchs = {known: f"torch.optim.{known}" for known in torch.optim.__all__ if known[0].isupper()}
    known = {known.lower(): path for known, path in (torchs | _OPTIMIZERS).items()}
    path = name if "." in name else known.get(name.lower().replace("_", ""))
    if path is None:
        raise ConfigError(
            f"There is no optimizer '{name}'. {suggest(name, list(_OPTIMIZERS))} "
            "Any that is not torch's is named by its import path."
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


def _construct(make: Callable[[], T], section: str) -> T:
    try:
        return make()
    except (TypeError, ValueError) as error:
        raise ConfigError(f"The {section}'s settings are not valid: {error}") from error
