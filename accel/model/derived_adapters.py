"""The adapters that peft computes from the weights beneath them. Some, such as PiSSA, also change those weights."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from accel.errors import AccelError
from accel.model.hugging_face import is_adapted_layer
from accel.torch_private import plain_name

# Values of `init_lora_weights`. The second set follows from the weights alone, and the rest from data or draws too.
_CHANGE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_REPEATABLE = ("pissa", "olora")
# Kinds of adapter, other than LoRA, that keep factors, norms or copies of the weights that they were added to.
_COPY_BASE = ("ADAMSS", "DELORA", "FROD", "OSF", "PSOFT", "SUPERTUNING", "TINYLORA", "TRAINABLE_TOKENS")


class Derivation(NamedTuple):
    """Computes one adapter of one layer from that layer's weights."""

    path: str
    name: str
    layer: Any
    run: Callable[[], None]


def change_to_base(init: object) -> str | None:
    """The value of `init_lora_weights`, if it is one with which peft changes the base model's weights."""
    return init.lower() if isinstance(init, str) and init.lower().startswith(_CHANGE_BASE) else None


def changeable(model: nn.Module) -> set[Tensor]:
    """The base model's weights that one of those values would change."""
    return {
        layer.get_base_layer().weight for _, layer, name, _ in _adapted(model) if name in getattr(layer, "lora_A", ())
    }


def changed_for_good(model: nn.Module) -> set[Tensor]:
    """The base model's weights that peft has changed in a way that it cannot repeat from the base's files."""
    return {
        layer.get_base_layer().weight
        for _, layer, name, config in _adapted(model)
        if _change_in(layer, name, config) not in (None, *_REPEATABLE)
    }


def plan(model: nn.Module, loaded: Collection[Tensor], empties: Collection[Tensor]) -> list[Derivation]:
    """What must be computed once the set of `loaded` weights is replaced. Raises if something cannot be."""
    due = []
    for path, layer, name, config in _adapted(model):
        if not any(param in loaded for param in layer.get_base_layer().parameters()):
            continue
        change = _change_in(layer, name, config)
        is_repeatable = change in _REPEATABLE and layer.lora_A[name].weight in empties
        if (change and not is_repeatable) or config.peft_type in _COPY_BASE:
            kind = change or config.peft_type.value
            raise AccelError(
                f"peft has computed this model's {kind} adapter from the weights that load_weights() would replace, "
                "so the two would no longer fit. Load the base model first, and then call get_peft_model()"
                + (", or build both inside init_empty()." if change in _REPEATABLE else ".")
                + (" For a base that peft has changed already, set init_lora_weights=True." if change else "")
            )
        if change or getattr(config, "use_dora", False) or _init_of(config) == "mica":
            is_empty = any(param in empties for param in _factors(layer, name))
            run = functools.partial(_derive, layer, name, _init_of(config), is_empty)
            due.append(Derivation(path, name, layer, run))
    return due


def _derive(layer: Any, name: str, init: Any, is_empty: bool) -> None:
    if not is_empty and all(factor.any() for factor in _factors(layer, name)):
        return  # it has been trained: in a new adapter of these kinds, one factor is zero
    if init == "pissa" and name in layer.lora_A:
        layer.pissa_init(name, init)
    elif init == "olora" and name in layer.lora_A:
        layer.olora_init(name)
    elif init == "mica":
        layer.mica_init(name)
    if name in layer.lora_magnitude_vector:
        magnitude, (down, up) = layer.lora_magnitude_vector[name], _factors(layer, name)
        new = type(magnitude)(fan_in_fan_out=magnitude.fan_in_fan_out)
        new.update_layer(base_layer=layer.get_base_layer(), lora_A=down, lora_B=up, scaling=layer.scaling[name])
        magnitude.weight.copy_(new.weight)


def _factors(layer: Any, name: str) -> tuple[Tensor, Tensor]:
    if name in layer.lora_A:
        return layer.lora_A[name].weight, layer.lora_B[name].weight
    return layer.lora_embedding_A[name], layer.lora_embedding_B[name]


def _change_in(layer: Any, name: str, config: Any) -> str | None:
    """`change_to_base` for one layer. An embedding's adapter never changes it."""
    return change_to_base(_init_of(config)) if name in getattr(layer, "lora_A", ()) else None


def _init_of(config: Any) -> Any:
    init = getattr(config, "init_lora_weights", None)
    return init.lower() if isinstance(init, str) else init


def _adapted(model: nn.Module) -> Iterator[tuple[str, Any, str, Any]]:
    """For each adapter of each layer: the layer's path, the layer, and the adapter's name and config."""
    found: dict[tuple[nn.Module, str], tuple[str, Any]] = {}
    for path, module in model.named_modules():
        if isinstance(configs := vars(module).get("peft_config"), Mapping):
            for inner, layer in module.named_modules(prefix=path):
                kept_in: Any = layer.adapter_layer_names if is_adapted_layer(layer) else ()
                holders = [getattr(layer, holder, ()) for holder in kept_in]
                names = (name for name in configs if any(name in holder for holder in holders))
                found |= {(layer, name): (plain_name(inner), configs[name]) for name in names}
    return ((path, layer, name, config) for (layer, name), (path, config) in found.items())
