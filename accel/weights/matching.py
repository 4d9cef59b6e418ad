"""Decides which saved entry goes to which of a model's, as the library that built the model would."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from accel.checkpoint import weights
from accel.model import adapters, hugging_face
from accel.weights.conversions import Converter


class Match(NamedTuple):
    entries: dict[str, Any]  # the saved ones under the model's keys. One that has none there keeps its own
    optional: set[str]  # the model's keys that such a file need not have
    is_adapter: bool = False  # the file has only that


def match(model: nn.Module, saved: Mapping[str, Any], converter: Converter | None, *, is_pretrained: bool) -> Match:
    """Takes `saved` for the model's whole state, or if it has adapters, for those alone or for the rest alone.

    Args:
        model: The model to be loaded.
        saved: The entries of a file or a checkpoint.
        converter: With None, transformers and diffusers have no say.
        is_pretrained: Whether they are from a `save_pretrained` folder, which transformers may convert even if all
            its keys are the model's.
    """
    own = weights.own_entries(model)
    saved = weights.without_wrappers(saved, model)
    in_adapter_file = adapters.file_keys(model, own)
    if not saved.keys().isdisjoint(in_adapter_file.keys() - own.keys()):
        entries = {in_adapter_file.get(key, key): each for key, each in saved.items()}
        return Match(entries, own.keys() - in_adapter_file.values(), is_adapter=True)
    base_keys = adapters.base_keys(model, own)
    in_base = set(base_keys.values())
    if not saved.keys().isdisjoint(own.keys() - in_base):
        return Match(saved, set())

    base, optional = adapters.base_model_of(model), own.keys() - base_keys.keys()
    if converter is not None and hugging_face.is_transformers_model(base):
        optional |= {key for key, name in base_keys.items() if hugging_face.may_be_missing(base, name)}
        if is_pretrained or not in_base.issuperset(saved):
            saved = converter.translate(saved, hugging_face.from_file(base, saved, in_base))
    elif converter is not None and hugging_face.is_diffusers_model(base):
        saved = converter.translate(saved, hugging_face.from_diffusers_file(base, saved))
    entries = {key: saved[name] for key, name in base_keys.items() if name in saved}
    # peft's copy of a tied head has no entry under its own name.
    by_weight = {id(own[key]): each for key, each in entries.items()}
    tied = {name: by_weight[id(own[key])] for key, name in base_keys.items() if id(own[key]) in by_weight}
    entries |= {key: tied[name] for key, name in base_keys.items() if name in tied and id(own[key]) not in by_weight}
    return Match(entries | {key: each for key, each in saved.items() if key not in in_base}, optional)
