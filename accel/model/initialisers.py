"""Finds the code that gives a model's parameters their first values, in the order in which building it would run."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import nn

from accel import torch_private
from accel.model import adapters, empty, hugging_face

ADAPTER = "adapter"  # the stage in which peft's own initialisers run
FN = "fn"  # the stage in which the script's function runs
_RESETS = ("reset_parameters", torch_private.RESET_PARAMETERS, "init_weights")


class Initialiser(NamedTuple):
    """One call, which may write to any parameter beneath its module."""

    stage: str  # with `path`, it names the call, and so its random numbers
    path: str
    module: nn.Module
    run: Callable[[], object]

    @property
    def code(self) -> object:
        return getattr(inspect.unwrap(getattr(self.run, "func", self.run)), "__code__", None)

    @property
    def has_options(self) -> bool:
        """Whether a constructor may call it with other arguments than accel does, as timm's do."""
        return bool(inspect.signature(self.run).parameters)


def find_initialisers(model: nn.Module, fn: Callable[[nn.Module], object] | None) -> list[Initialiser]:
    """Each module's own reset, then the model's `_init_weights`, then peft's for its adapters, and last `fn`."""
    visits = list(_children_first(model, "", None, set()))
    borrowers = _borrowers(model)
    passed_over = adapters.adapter_modules(model) | {each for each, has_more in borrowers.items() if not has_more}
    # Borrowers go first, so that a tied weight ends with the numbers of the layer that made it.
    own = sorted((visit for visit in visits if visit[1] not in passed_over), key=lambda each: each[1] not in borrowers)
    lora = adapters.lora_initialisers(model)
    return [
        *(Initialiser("reset", path, each, reset) for path, each, _ in own if (reset := _reset_of(each))),
        *(Initialiser("model", path, each, functools.partial(init, each)) for path, each, init in own if init),
        *(Initialiser(ADAPTER, path, each, lora[each]) for path, each, _ in visits if each in lora),
        *(Initialiser(FN, path, each, functools.partial(fn, each)) for path, each, _ in visits if fn),
    ]


def _children_first(
    module: nn.Module, path: str, init: Callable[..., object] | None, seen: set[nn.Module]
) -> Iterator[tuple[str, nn.Module, Callable[..., object] | None]]:
    """Each module, with its path and the `_init_weights(module)` of the nearest model around it that has one."""
    seen.add(module)
    if own := _method(module, hugging_face.INIT_WEIGHTS, module):
        init = None if _reset_of(module) else own  # a reset beside it applies it as it sees fit
    for name, child in module.named_children():
        if child not in seen:
            yield from _children_first(child, f"{path}.{name}", init, seen)
    yield torch_private.plain_name(path), module, init


def _reset_of(module: nn.Module) -> Callable[[], object] | None:
    if hugging_face.is_transformers_model(module):  # its `init_weights` does nothing a second time
        return None
    if hugging_face.is_instance(module, "transformers.pytorch_utils", "Conv1D"):
        return functools.partial(hugging_face.reset_conv1d, module)
    return next(filter(None, (_method(module, name) for name in (*_RESETS, hugging_face.INIT_WEIGHTS))), None)


def _method(module: nn.Module, name: str, *arguments: object) -> Callable[..., object] | None:
    """The module's method, if it takes these arguments. One that a wrapper only forwards to does not count."""
    if not callable(getattr(type(module), name, None)):
        return None
    method: Callable[..., object] = getattr(module, name)
    try:
        inspect.signature(method).bind(*arguments)
    except TypeError:
        return None
    return method


def _borrowers(model: nn.Module) -> dict[nn.Module, bool]:
    """The layers with a parameter that another has made, as a tied head has, and whether they have others too."""
    makers = empty.makers(model)
    layers = (each for each in model.modules() if not list(each.children()))
    are_own = {layer: [makers[each] is layer for each in layer.parameters()] for layer in layers}
    return {layer: any(each) for layer, each in are_own.items() if not all(each)}
