"""peft's adapters."""

import copy
import functools
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from accel import torch_private
from accel.errors import AccelError
from accel.model.hugging_face import is_adapted_layer, is_instance, outline_of, resized_embeddings, without_added_levels
from accel.torch_private import plain_name

# The adapters that peft computes from the weights beneath them. Some, such as PiSSA, also change those weights.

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


def derived_change_to_base(init: object) -> str | None:
    """The value of `init_lora_weights`, if it is one with which peft changes the base model's weights."""
    return init.lower() if isinstance(init, str) and init.lower().startswith(_CHANGE_BASE) else None


def changeable_by_adapters(model: nn.Module) -> set[Tensor]:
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


def plan_derivation(model: nn.Module, loaded: Collection[Tensor], empties: Collection[Tensor]) -> list[Derivation]:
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
    return derived_change_to_base(_init_of(config)) if name in getattr(layer, "lora_A", ()) else None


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


# How peft names and initialises a model's adapters. It is never imported unless the script has done so.

_ORIGINAL = ".original_module."  # the frozen layer beside a copy that trains whole
_FROM_NOTHING = (True, False, "gaussian")  # the values of `init_lora_weights` that need no data or weights
_SCALING = ("lora_alpha", "use_rslora", "alpha_pattern", "alpha", "scaling")


def is_peft_model(module: nn.Module) -> bool:
    return is_instance(torch_private.uncompiled(module), "peft.peft_model", "PeftModel")


def base_model_of(model: nn.Module) -> nn.Module:
    """The model that the script built, before any peft or `torch.compile`."""
    outer: Any = torch_private.uncompiled(model)
    return torch_private.uncompiled(outer.get_base_model() if is_peft_model(outer) else outer)


def base_keys(model: nn.Module, keys: Collection[str]) -> dict[str, str]:
    """For each of a model's keys but its adapters', the one that it had before peft changed the model."""
    if not has_adapters(model):
        return {key: key for key in keys}
    prefixes = {module: f"{plain_name(path)}.".lstrip(".") for path, module in model.named_modules()}
    base = prefixes[base_model_of(model)]
    adapters = tuple(prefixes[adapter] for layer in prefixes for adapter in _adapters_in(layer))
    return {
        key: without_added_levels(key).removeprefix(base)
        for key in keys
        if key.startswith(base) and not key.startswith(adapters)
    }


def file_keys(model: nn.Module, entries: Mapping[str, Any]) -> dict[str, str]:
    """For each key of the file in which peft would save a model's adapter, the model's own key.

    There are none unless it is a peft model with one adapter, whose file is a plain choice of its entries.
    """
    outer: Any = torch_private.uncompiled(model)
    if not is_peft_model(outer) or len(outer.peft_config) > 1 or outer.active_peft_config.is_prompt_learning:
        return {}
    keys = {outline_of(entry): key for key, entry in entries.items() if isinstance(entry, Tensor)}
    # With "auto", peft would ask the hub whether the embeddings have been resized.
    with _keeping_vars(outer):
        saved = sys.modules["peft"].get_peft_model_state_dict(
            outer, {key: outline for outline, key in keys.items()}, outer.active_adapter, save_embedding_layers=False
        )
    return {key: keys[outline] for key, outline in saved.items()} if keys.keys() >= {*saved.values()} else {}


@contextmanager
def _keeping_vars(model: nn.Module) -> Iterator[None]:
    """Lets peft learn a layer's keys from its `state_dict`, which an empty or sharded one gives with `keep_vars`."""
    modules = [module for module in model.modules() if "state_dict" not in vars(module)]
    for module in modules:
        vars(module)["state_dict"] = functools.partial(module.state_dict, keep_vars=True)
    try:
        yield
    finally:
        for module in modules:
            del vars(module)["state_dict"]


def changed_in_base(model: nn.Module, entries: Mapping[str, Tensor], saved: Collection[str]) -> list[str]:
    """The keys that an adapter's file needs beside those `saved`, as the base model's files would not restore them."""
    unlike_base = resized_embeddings(base_model_of(model)) | changed_for_good(model)
    # Training moves buffers too, such as BatchNorm's statistics. Large integer ones are a quantised layer's weights.
    unlike_base |= {buffer for buffer in model.buffers() if buffer.is_floating_point() or buffer.ndim < 2}
    in_file = {entries[key] for key in saved}
    changed = (key for key, entry in entries.items() if entry.requires_grad or entry in unlike_base)
    return [key for key in changed if entries[key] not in in_file and _ORIGINAL not in key]


def drawn_at_random(model: nn.Module) -> set[Tensor]:
    """The frozen parameters that the base model's files may well lack, such as a new head and new embeddings."""
    heads = {param for name, param in model.named_parameters() if _ORIGINAL in name}
    return heads | resized_embeddings(base_model_of(model)) | changed_for_good(model)


def has_adapters(model: nn.Module) -> bool:
    return is_peft_model(model) or any(map(is_adapted_layer, model.modules()))


def unlike_scaling(model: nn.Module, saved: Mapping[str, Any]) -> list[str]:
    """The settings that scale a peft model's adapter otherwise than a `saved` config does."""
    outer: Any = torch_private.uncompiled(model)
    own = {key: getattr(outer.active_peft_config, key, None) for key in _SCALING if key in saved}
    return [f"{key} ({saved[key]}, not {value})" for key, value in own.items() if (saved[key] or 0) != (value or 0)]


def change_to_base(model: nn.Module) -> str | None:
    """How a peft model's adapter has changed the weights beneath it, if it has."""
    outer: Any = torch_private.uncompiled(model)
    return derived_change_to_base(getattr(outer.active_peft_config, "init_lora_weights", None))


def write_config(model: nn.Module, folder: Path) -> None:
    """Writes the adapter's config, as a peft model's `save_pretrained` does."""
    outer: Any = torch_private.uncompiled(model)
    config, base = copy.copy(outer.active_peft_config), base_model_of(model)
    config.inference_mode = True
    config.base_model_name_or_path = config.base_model_name_or_path or vars(base).get("name_or_path") or None
    if changed_for_good(model):  # the file has those weights, so peft need not change them again
        config.init_lora_weights = True
    kind = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    config.save_pretrained(str(folder), auto_mapping_dict=None if config.task_type else kind)


def adapter_modules(model: nn.Module) -> set[nn.Module]:
    """The modules that hold the adapters, which no initialiser but peft's own may touch."""
    return {module for layer in model.modules() for child in _adapters_in(layer) for module in child.modules()}


def adapter_parameters(model: nn.Module) -> set[Tensor]:
    return {param for module in adapter_modules(model) for param in module.parameters()}


def lora_initialisers(model: nn.Module) -> dict[nn.Module, Callable[[], None]]:
    """By layer, what initialises its LoRA adapters, unless they are of a kind that is computed from data or weights."""
    found: dict[nn.Module, Callable[[], None]] = {}
    for module in model.modules():
        if isinstance(configs := vars(module).get("peft_config"), Mapping):
            layers = [layer for layer in module.modules() if is_adapted_layer(layer) and hasattr(layer, "lora_A")]
            found |= {layer: functools.partial(_reset_lora, layer, configs) for layer in layers}
    return found


def _reset_lora(layer: Any, configs: Mapping[str, Any]) -> None:
    for name, config in configs.items():
        if config.peft_type == "LORA" and config.init_lora_weights in _FROM_NOTHING:
            for matrices in (factors for factors in (layer.lora_A, layer.lora_B) if name in factors):
                matrices[name].reset_parameters()
            layer.reset_lora_parameters(name, config.init_lora_weights)


def _adapters_in(layer: nn.Module) -> list[nn.Module]:
    return [child for name, child in layer.named_children() if name != "base_layer"] if is_adapted_layer(layer) else []
