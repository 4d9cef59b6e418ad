"""How transformers and diffusers name, convert and cast a model's weights, and every private name of theirs in use.

Neither is imported unless the script has done so. tests/weights/ holds them to what is assumed here.
"""

import copy
import functools
import importlib
import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

INIT_WEIGHTS = "_init_weights"  # a model's method that initialises one module. nanoGPT and timm have it too
_ADDED_LEVELS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")
_OLD_BUFFERS = ("rotary_emb.inv_freq", "position_ids")  # which earlier releases saved


class Conversion(NamedTuple):
    """Merges, splits or transposes tensors. A mixture's experts, say, are one in the model and many in its files."""

    sources: list[str]
    run: Callable[[Sequence[Tensor]], dict[str, Tensor]]  # gets the tensors that `sources` names


class Translation(NamedTuple):
    """The way from a file's entries to a model's, or back. An entry that it does not name is dropped."""

    new_keys: dict[str, str]
    conversions: list[Conversion]


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` for a class of a library that may not be imported."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def is_transformers_model(module: nn.Module) -> bool:
    return is_instance(module, "transformers.modeling_utils", "PreTrainedModel")


def is_diffusers_model(module: nn.Module) -> bool:
    return is_instance(module, "diffusers.models.modeling_utils", "ModelMixin")


def is_adapted_layer(module: nn.Module) -> bool:
    return is_instance(module, "peft.tuners.tuners_utils", "BaseTunerLayer")


def without_added_levels(key: str) -> str:
    """A key as it was before peft wrapped its layer."""
    return _ADDED_LEVELS.sub("", key)


def is_named_for_fp32(model: Any, key: str, dtype: torch.dtype) -> bool:
    """Whether the model lists this entry among those that `from_pretrained` does not cast to `dtype`."""
    names = [*(model._keep_in_fp32_modules or ())]
    if is_diffusers_model(model):
        return not set(names).isdisjoint(key.split("."))
    patterns = [*(getattr(model, "_keep_in_fp32_modules_strict", None) or ()), *names * (dtype == torch.float16)]
    return _matches([pattern.replace("*", ".*") for pattern in patterns], key)


def reset_conv1d(layer: Any) -> None:
    """Does what the constructor of GPT-2's linear layer does, which has no method for it."""
    nn.init.normal_(layer.weight, std=0.02)
    nn.init.zeros_(layer.bias)


def from_file(model: Any, keys: Collection[str], own: Collection[str]) -> Translation:
    """How `from_pretrained` would take a file's `keys` to the model's `own`. One that fits none stays as it is."""
    renamings, converters = _transforms_of(model)
    prefix, buffers = f"{model.base_model_prefix}.", [name for name, _ in model.named_buffers()]
    obsolete = [f"{re.escape(old)}$" for old in _OLD_BUFFERS if any(buffer.endswith(old) for buffer in buffers)]
    obsolete += model._keys_to_ignore_on_load_unexpected or ()

    def own_key(key: str) -> str | None:
        return next((spelling for spelling in (key.removeprefix(prefix), prefix + key, key) if spelling in own), None)

    new_keys: dict[str, str] = {}
    merged: dict[tuple[str, Any], dict[str, str]] = {}
    for key in sorted(keys, key=_natural_order):  # experts are stacked in this order
        renamed = functools.reduce(lambda name, transform: transform.rename_source_key(name)[0], renamings, key)
        renamed, pattern, converter = _first_match(converters, renamed)
        if converter and (target := own_key(renamed)):
            merged.setdefault((target, converter), {})[key] = pattern
        elif (target := own_key(renamed) or own_key(key)) or not _matches(obsolete, key):
            new_keys[key] = target or key
    conversions = [
        Conversion([*patterns], functools.partial(_convert, model, *place, patterns))
        for place, patterns in merged.items()
    ]
    return Translation({key: new_keys[key] for key in keys if key in new_keys}, conversions)


def from_diffusers_file(model: Any, keys: Collection[str]) -> Translation:
    """How diffusers' `from_pretrained` would take a file's `keys` to the model's, as for an old attention layer."""
    old_keys = {key: key for key in keys}
    # The base class's, as an override may change the model.
    sys.modules["diffusers.models.modeling_utils"].ModelMixin._fix_state_dict_keys_on_load(model, old_keys)
    obsolete, own = model._keys_to_ignore_on_load_unexpected or (), model.state_dict(keep_vars=True)
    return Translation({old: new for new, old in old_keys.items() if new in own or not _matches(obsolete, new)}, [])


def to_file(model: Any, entries: Mapping[str, Tensor]) -> Translation:
    """How `save_pretrained` would write a model's entries."""
    tied_to = getattr(model, "all_tied_weights_keys", {})
    kept = [key for key, entry in entries.items() if entries.get(tied_to.get(key, "")) is not entry]
    if (library := sys.modules.get("transformers.core_model_loading")) is None:
        return Translation({key: key for key in kept}, [])

    def revert(keys: Sequence[str], tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        return dict(library.revert_weight_conversion(model, dict(zip(keys, tensors, strict=True))))

    outlines = {outline_of(entries[key]): key for key in kept}
    only_renamed = {outlines[tensor]: key for key, tensor in revert(kept, [*outlines]).items() if tensor in outlines}
    reverse = [transform.reverse_transform() for transform in reversed(_transforms_of(model)[1])]
    merged: dict[str, list[str]] = {}
    for key in (key for key in kept if key not in only_renamed):
        merged.setdefault(_first_match(reverse, key)[0], []).append(key)
    return Translation(only_renamed, [Conversion(keys, functools.partial(revert, keys)) for keys in merged.values()])


def may_be_missing(model: Any, key: str) -> bool:
    """Whether the model says that its files need not have this entry."""
    return _matches(model._keys_to_ignore_on_load_missing or (), key)


def resized_embeddings(model: Any) -> set[Tensor]:
    """The parameters with a row for each token, unless the config that the model came from has the same vocabulary."""
    if not (is_transformers_model(model) and model.config.name_or_path):
        return set()
    try:
        saved = type(model.config).from_pretrained(model.config.name_or_path, local_files_only=True)
    except (OSError, ValueError):  # saving them in vain costs only space
        return _embeddings_of(model) if _vocabulary_of(model.config) else set()
    return _embeddings_of(model) if _vocabulary_of(saved) != _vocabulary_of(model.config) else set()


def _vocabulary_of(config: Any) -> int | None:
    return getattr(config.get_text_config(), "vocab_size", None)


def _embeddings_of(model: Any) -> set[Tensor]:
    try:
        layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    except NotImplementedError:  # nor could it have resized them
        return set()
    return {param for layer in layers if layer is not None for param in layer.parameters()}


def outline_of(tensor: Tensor) -> Tensor:
    """A new tensor of the same shape and type, with no numbers."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _transforms_of(model: nn.Module) -> tuple[list[Any], list[Any]]:
    """What turns the keys in a model's files into its own, and what changes their tensors too."""
    try:
        mapping = importlib.import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
        converter = importlib.import_module("transformers.core_model_loading").WeightConverter
    except ImportError:  # before version 5, nearly all models had the keys of their files
        return [], []
    converters = [transform for transform in mapping if isinstance(transform, converter)]
    return [transform for transform in mapping if not isinstance(transform, converter)], converters


def _first_match(converters: Sequence[Any], key: str) -> tuple[str, str, Any]:
    """The key's new name, the pattern that it matches, and the converter that has that, if any does."""
    for converter in converters:
        renamed, pattern = converter.rename_source_key(key)
        if pattern is not None:
            return renamed, pattern, converter
    return key, "", None


def _convert(
    model: Any, target: str, converter: Any, patterns: Mapping[str, str], tensors: Sequence[Tensor]
) -> dict[str, Tensor]:
    converter = copy.deepcopy(converter)  # it collects its inputs
    for (key, pattern), tensor in zip(patterns.items(), tensors, strict=True):
        converter.add_tensor(target, key, pattern, tensor)
    made = converter.convert(target, model=model, config=model.config)
    return {key: result[0] if isinstance(result, list) else result for key, result in made.items()}


def _natural_order(key: str) -> list[str]:
    return [part.zfill(9) if part.isdecimal() else part for part in key.split(".")]


def _matches(patterns: Collection[str], key: str) -> bool:
    return any(re.search(pattern, key) for pattern in patterns)
