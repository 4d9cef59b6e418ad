"""Choosing parameters by kind and by name."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from accel.config.values import suggest
from accel.errors import ConfigError
from accel.torch_private import plain_name

# By class name, as many libraries have norm layers of their own: LlamaRMSNorm, LayerNorm2d.
_KINDS: dict[str, Callable[[nn.Module, str], bool]] = {
    "bias": lambda module, name: "bias" in name.split("_"),
    "norm": lambda module, name: any(re.search(r"Norm(\dd)?$", kind.__name__) for kind in type(module).__mro__),
    "embedding": lambda module, name: isinstance(module, nn.Embedding | nn.EmbeddingBag),
}


def param_groups(
    model: nn.Module, weight_decay: float, exempt: str | Iterable[str] = ("bias", "norm")
) -> list[dict[str, Any]]:
    """Splits a model's parameters into those with weight decay and those without, for an optimizer.

    Frozen parameters are listed too, so that they train once they are unfrozen.

    Args:
        model: Any module.
        weight_decay: That of the first parameter group. The second has none.
        exempt: The kinds `bias`, `norm` and `embedding`, and name patterns such as `*.pos_embed`. A tied parameter is
            exempt if any of its uses is.

    Returns:
        The two parameter groups, less one that would be empty.

    Raises:
        ConfigError: A pattern matches no parameter.

    Example:
        >>> optimizer = torch.optim.AdamW(param_groups(model, 0.1, exempt=["bias", "norm", "embedding"]))
    """
    spared: set[Tensor] = set()
    for rule in _listed(exempt):
        if rule in _KINDS:
            spared |= {parameter for _, module, name, parameter in _uses(model) if _KINDS[rule](module, name)}
        else:
            spared |= set(_matching(model, rule, list(_KINDS)).values())
    decayed = [parameter for parameter in model.parameters() if parameter not in spared]
    rest = [parameter for parameter in model.parameters() if parameter in spared]
    return [
        {"params": params, "weight_decay": decay} for params, decay in ((decayed, weight_decay), (rest, 0.0)) if params
    ]


def with_rates(
    model: nn.Module, groups: list[dict[str, Any]], lr: float, factors: Mapping[str, float]
) -> list[dict[str, Any]]:
    """Splits parameter groups by the factor of `lr` that the last matching pattern gives each parameter."""
    by_param = {param: factor for pattern, factor in factors.items() for param in _matching(model, pattern).values()}
    return [
        group | {"params": params, "lr": lr * factor}
        for factor in dict.fromkeys([1, *factors.values()])
        for group in groups
        if (params := [param for param in group["params"] if by_param.get(param, 1) == factor])
    ]


def freeze(model: nn.Module, patterns: str | Iterable[str]) -> list[str]:
    """Stops training some of a model's parameters.

    Args:
        model: Any module.
        patterns: Shell-style patterns, each for the whole name of a parameter or of a module that holds it, such as
            `encoder` or `*.attn.bias`.

    Returns:
        The names of the parameters that it froze.

    Raises:
        ConfigError: A pattern matches no parameter. Nothing is frozen then.
    """
    matched = {name: param for pattern in _listed(patterns) for name, param in _matching(model, pattern).items()}
    for parameter in matched.values():
        parameter.requires_grad_(False)
    return list(matched)


def _matching(model: nn.Module, pattern: str, other_choices: Iterable[str] = ()) -> dict[str, Tensor]:
    """The parameters whose whole name, or that of a module that holds them, matches a shell-style pattern."""
    named = {path: parameter for path, _, _, parameter in _uses(model)}
    matched = {
        path: parameter
        for path, parameter in named.items()
        if fnmatch.fnmatchcase(path, pattern) or fnmatch.fnmatchcase(path, f"{pattern}.*")
    }
    if not matched:
        choices = [*other_choices, *dict.fromkeys(path.partition(".")[0] for path in named), *named]
        raise ConfigError(f"The pattern '{pattern}' matches no parameter. {suggest(pattern, choices, choices[:12])}")
    return matched


def _uses(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
    """Each place where a parameter is held: its whole name, its module, and its name there."""
    for path, module in model.named_modules(remove_duplicate=False):
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            yield plain_name(f"{path}.{name}".lstrip(".")), module, name, parameter


def _listed(patterns: str | Iterable[str]) -> list[str]:
    """The patterns as a list of text. YAML reads the name of a Sequential's layer as a number."""
    return [str(patterns)] if isinstance(patterns, str | int) else [str(pattern) for pattern in patterns]
