"""The tensors that a transformers or diffusers model keeps in fp32 when `from_pretrained` loads it in 16 bits."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from accel import torch_private
from accel.model import hugging_face
from accel.randomness import seeded


@contextmanager
def keeping_fp32(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Hides those tensors from a block that casts the model to `dtype`."""
    kept = _find(model, dtype)
    for tensor in (tensor for tensor in kept if tensor.dtype != torch.float32):
        tensor.data = tensor.data.float()
    places: list[tuple[Any, nn.Module, str, Tensor]] = [
        (put, module, name, tensor)
        for module in model.modules()
        for put, named in (
            (torch_private.put_parameter, module.named_parameters),
            (torch_private.put_buffer, module.named_buffers),
        )
        for name, tensor in named(recurse=False, remove_duplicate=False)
        if tensor in kept
    ]
    try:
        for put, module, name, _ in places:
            put(module, name, None)
        yield
    finally:
        for put, module, name, tensor in places:
            put(module, name, tensor)


def _find(module: nn.Module, dtype: torch.dtype) -> set[Tensor]:
    found: set[Tensor] = set()
    wide = None
    if hugging_face.is_transformers_model(module) or hugging_face.is_diffusers_model(module):
        wide = _built_in_fp32(module, dtype)
        for name, tensor in _floating(module):
            key = hugging_face.without_added_levels(f".{torch_private.plain_name(name)}")[1:]
            if key in (wide or ()) or hugging_face.is_named_for_fp32(module, key, dtype):
                found.add(tensor)
    return found.union(*(_find(child, dtype) for child in module.children() if wide is None))


def _built_in_fp32(model: Any, dtype: torch.dtype) -> set[str] | None:
    """The tensors that the constructor makes in fp32 whatever the default type, as it does rotary frequencies.

    Only building the model tells them from the others, so it is built once more, with no numbers. The result is None
    where that cannot be done. A script's own constructor is not run.
    """
    kind: Any = next(kind for kind in type(model).__mro__ if kind.__module__.startswith(("transformers", "diffusers")))
    is_diffusers, default = hugging_face.is_diffusers_model(model), torch.get_default_dtype()
    try:
        torch.set_default_dtype(dtype)
        with torch.device("meta"), seeded(0), warnings.catch_warnings(action="ignore"):
            outline = (
                kind.from_config(model.config)
                if is_diffusers
                else kind(_with_dtype(copy.deepcopy(model.config), dtype))
            )
    except Exception:  # it takes other arguments, say
        return None
    finally:
        torch.set_default_dtype(default)
    wide = {name for name, tensor in _floating(outline) if tensor.dtype == torch.float32}
    if not any(_floating(outline)):  # that class is only a base for the script's
        return None
    return wide - outline.state_dict().keys() if is_diffusers else wide  # diffusers casts whatever it loads


def _with_dtype(config: Any, dtype: torch.dtype) -> Any:
    """A transformers model builds each of its parts in the type that the part's own config names."""
    config.dtype = dtype
    for part in (getattr(config, name, None) for name in config.sub_configs):
        if part is not None:
            _with_dtype(part, dtype)
    return config


def _floating(module: nn.Module) -> list[tuple[str, Tensor]]:
    named = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    return [(name, tensor) for name, tensor in named if tensor.is_floating_point()]
