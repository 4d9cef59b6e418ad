"""Tensors inside the containers that batches, outputs and results come in."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from accel.errors import AccelError

# A number on the host, or a 0-d tensor that stays on the device because reading it would stall the device.
Scalar = float | Tensor


def map_tensors(change: Callable[[Tensor], Any], value: Any, other: Callable[[Any], Any] | None = None) -> Any:
    """A copy of `value` in the same containers, with `change` applied to its tensors and `other` to other leaves."""
    if isinstance(value, Tensor):
        return change(value)

    def visit(item: Any) -> Any:
        return map_tensors(change, item, other)

    if isinstance(value, PackedSequence):  # its batch_sizes must stay on the CPU
        return PackedSequence(visit(value.data), value.batch_sizes, *map(visit, value[2:]))
    if isinstance(value, tuple):
        return type(value)(*map(visit, value)) if hasattr(value, "_fields") else type(value)([*map(visit, value)])
    if type(value) is list:
        return [visit(item) for item in value]
    if type(value) is dict or (isinstance(value, Mapping) and not isinstance(value, MutableMapping)):
        return {key: visit(item) for key, item in value.items()}
    if isinstance(value, dict | UserDict | list):
        clone = copy.copy(value)
        for key, item in enumerate(value) if isinstance(value, list) else value.items():
            clone[key] = visit(item)
        return clone
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            if hasattr(value, field.name):
                object.__setattr__(record, field.name, visit(getattr(value, field.name)))  # it may be frozen
        return record
    return value if other is None else other(value)


def leaves(value: Any) -> Iterator[Any]:
    """Everything in `value` that is not a container, in order."""
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_tensors(note, value, note)
    return iter(found)


def copy_to_cpu(value: Any) -> Any:
    """`value` with each tensor replaced by a detached copy of its own on the CPU."""
    return map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), value)


def as_bytes(tensor: Tensor) -> Tensor:
    """Flat, and a view wherever `tensor` is contiguous. A lone element counts as that, whatever its stride."""
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def join(parts: Sequence[Any]) -> Any:
    """Joins like parts end to end: tensors along their first axis, lists, and dicts or tuples of those."""
    first = parts[0]
    if all(isinstance(part, Tensor) for part in parts):
        filled = [torch.atleast_1d(part) for part in parts if part.numel()] or [first]
        if len({part.shape[1:] for part in filled}) > 1:
            shapes = ", ".join(dict.fromkeys(str(tuple(part.shape)) for part in filled))
            raise AccelError(f"Cannot join tensors of shapes {shapes}: only the first axis may differ. Pad them.")
        return torch.cat(filled)
    if all(isinstance(part, list) for part in parts):
        return [item for part in parts for item in part]
    if all(isinstance(part, Mapping) and part.keys() == first.keys() for part in parts):
        return {key: join([part[key] for part in parts]) for key in first}
    if all(isinstance(part, tuple) and len(part) == len(first) for part in parts):
        columns = [join(column) for column in zip(*parts, strict=True)]
        return type(first)(*columns) if hasattr(first, "_fields") else tuple(columns)
    if any(isinstance(part, Tensor | list | Mapping | tuple) for part in parts):
        kinds = (f"a mapping of {list(part)}" if isinstance(part, Mapping) else type(part).__name__ for part in parts)
        raise AccelError(f"Cannot join {', '.join(dict.fromkeys(kinds))}. Give every part the same structure.")
    return list(parts)
