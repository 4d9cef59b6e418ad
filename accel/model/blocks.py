"""Finds a model's repeated blocks, which are sharded, and recomputed, one at a time."""

from collections import Counter
from collections.abc import Collection, Iterator

from torch import nn


def has_forward(module: nn.Module) -> bool:
    """Whether the module can be called. A ModuleDict cannot, say: its children are."""
    return getattr(module.forward, "__func__", None) is not nn.Module.forward


def outermost_with_forward(module: nn.Module) -> Iterator[nn.Module]:
    """The module, or if it is only a container, the outermost beneath it that can be called."""
    if has_forward(module):
        yield module
    else:
        yield from (block for child in module.children() for block in outermost_with_forward(child))


def find_blocks(model: nn.Module, class_names: Collection[str] = ()) -> list[nn.Module]:
    """The outermost modules of those classes, or if there is none, the outermost that repeat in a container."""
    return list(dict.fromkeys(_named(model, class_names))) or list(dict.fromkeys(_repeated(model)))


def _named(module: nn.Module, class_names: Collection[str]) -> Iterator[nn.Module]:
    if not class_names:
        return
    for child in module.children():
        if type(child).__name__ in class_names and has_forward(child):
            yield child
        else:
            yield from _named(child, class_names)


def _repeated(module: nn.Module) -> Iterator[nn.Module]:
    is_container = isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict)
    counts = Counter(type(child) for child in module.children())
    for child in module.children():
        repeats = is_container and counts[type(child)] > 1 and has_forward(child)
        # A normalisation layer alone is too small to be a block.
        yield from [child] if repeats and any(param.ndim > 1 for param in child.parameters()) else _repeated(child)
