"""A model's precision."""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from accel import torch_private
from accel.backends.base.device import LocalRuntime
from accel.config import Config
from accel.model import hugging_face
from accel.randomness import seeded
from accel.tensors import leaves, map_tensors

# The tensors that a transformers or diffusers model keeps in fp32 when `from_pretrained` loads it in 16 bits.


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


# What each precision does to a model's weights and forward.

NEAREST_TO_OPT_LEVEL = {"O0": "fp32", "O1": "fp16", "O2": "fp16", "O3": "fp16-true"}


def choose_precision(config: Config, runtime: LocalRuntime) -> str:
    """The precision that `precision` and `opt_level` come to on this device."""
    if config.opt_level and "precision" not in config.model_fields_set:
        return runtime.resolve_precision(
            NEAREST_TO_OPT_LEVEL[config.opt_level].replace("fp16", runtime.accel_half_precision)
        )
    return runtime.resolve_precision(config.precision)


class Precision:
    """One precision, by torch's autocast or by casting the weights. `dtype` is None in fp32."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.name = name
        self.dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(name[:4])
        self.casts_weights = name.endswith("-true")
        self.device, self._device_type = device, device.type

    def prepare(self, model: nn.Module) -> None:
        """Casts a model's weights, if this precision does."""
        if self.casts_weights and self.dtype is not None:
            with keeping_fp32(model, self.dtype):  # model.to(dtype) would make complex buffers real
                model.half() if self.dtype == torch.float16 else model.bfloat16()

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.dtype is None else torch.autocast(self._device_type, self.dtype)

    def run(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs a forward in this 16-bit precision, and returns its output in fp32."""
        if self.casts_weights:
            lowered = {name: self._lower(value) for name, value in kwargs.items()}
            return map_tensors(_to_fp32, forward(*map(self._lower, args), **lowered))
        misses_autocast = self._device_type != "cuda" and not (torch.is_grad_enabled() or torch.compiler.is_compiling())
        with self.autocast(), _without_attention_fast_path() if misses_autocast else nullcontext():
            output = forward(*args, **kwargs)
        return map_tensors(_to_fp32, output)

    def _lower(self, argument: Any) -> Any:
        """Casts one argument. A container with nothing to cast is not copied, as the forward may fill it."""
        if not any(isinstance(leaf, Tensor) and self._is_wide(leaf) for leaf in leaves(argument)):
            return argument
        return map_tensors(lambda tensor: tensor.to(self.dtype) if self._is_wide(tensor) else tensor, argument)

    def _is_wide(self, tensor: Tensor) -> bool:
        return tensor.is_floating_point() and tensor.dtype != self.dtype


@contextmanager
def _without_attention_fast_path() -> Iterator[None]:
    """Turns off nn.TransformerEncoder's fast path, which fails under any autocast but CUDA's."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def _to_fp32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
