"""Python state as JSON beside a table of tensors, so that loading it runs no code."""

import base64
import math
import pathlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy
import torch
from torch import Tensor

from accel.checkpoint.tensor_file import is_storable
from accel.errors import AccelError

_MAPPINGS: dict[str, Callable[..., Any]] = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
_FACTORIES = {each.__name__: each for each in (int, float, list, dict, set)}
_SEQUENCES: dict[str, Callable[..., Any]] = {"tuple": tuple, "set": set, "frozenset": frozenset}


def encode(value: Any, where: str, tensors: dict[str, Tensor]) -> Any:
    """`value` as JSON, in which each object is `{kind: content}`. Its tensors are added to `tensors`, not copied."""

    def inner(item: Any, step: object = "") -> Any:
        return encode(item, f"{where}/{step}".rstrip("/"), tensors)

    if isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biufcSU":
        raw = torch.from_numpy(numpy.frombuffer(value.tobytes(), numpy.uint8).copy())
        shape = list(value.shape) if isinstance(value, numpy.ndarray) else None
        return {"numpy": [value.dtype.str, shape, inner(raw)]}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor):
        if value.is_sparse:
            value = value.coalesce()
            return {"sparse": [inner(value.indices(), "indices"), inner(value.values(), "values"), list(value.shape)]}
        if value.is_complex():
            return {"complex": inner(torch.view_as_real(value.resolve_conj()))}
        if is_storable(value):
            name = where if where not in tensors else f"{where}#{len(tensors)}"
            tensors[name] = value.detach()
            return {"tensor": name}
    if isinstance(value, defaultdict) and value.default_factory in _FACTORIES.values():
        return {"default_dict": [value.default_factory.__name__, inner(dict(value))]}  # type: ignore[union-attr]
    if isinstance(value, Mapping) and not isinstance(value, defaultdict):
        kind = "counter" if isinstance(value, Counter) else "ordered_dict" if type(value) is OrderedDict else "dict"
        return {kind: [[inner(key), inner(item, key)] for key, item in value.items()]}
    if isinstance(value, list | tuple | set | frozenset | deque) and not hasattr(value, "_fields"):
        items = [inner(item, place) for place, item in enumerate(value)]
        if isinstance(value, deque):
            return {"deque": [items, value.maxlen]}
        return (
            items if isinstance(value, list) else {"tuple" if isinstance(value, tuple) else type(value).__name__: items}
        )
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, pathlib.PurePath):
        return {"path": str(value)}
    if isinstance(value, torch.dtype | torch.device):
        return {type(value).__name__: str(value).removeprefix("torch.")}
    raise AccelError(
        f"save() cannot store the {type(value).__name__} at {where}, since loading must run no code. "
        "Use numbers, text, tensors, arrays, and lists or dicts of them: vars(args) in place of args, say."
    )


def outline(node: Any, tensors: Mapping[str, Tensor]) -> Any:
    """`decode` for tensors that have no numbers yet. What would be computed from those is None."""
    return decode(node, tensors.__getitem__, leave_out=("numpy", "sparse", "complex"))


def decode(node: Any, tensor: Callable[[str], Tensor], leave_out: Collection[str] = ()) -> Any:
    def inner(item: Any) -> Any:
        return decode(item, tensor, leave_out)

    if not isinstance(node, dict):
        return [inner(item) for item in node] if isinstance(node, list) else node
    ((kind, content),) = node.items()
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]({inner(key): inner(item) for key, item in content})
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](inner(content))
    readers: dict[str, Callable[[], Any]] = {
        "tensor": lambda: tensor(content),
        "float": lambda: float(content),
        "numpy": lambda: _array(*inner(content)),
        "sparse": lambda: torch.sparse_coo_tensor(*inner(content), check_invariants=True),
        "complex": lambda: torch.view_as_complex(inner(content)),
        "default_dict": lambda: defaultdict(_FACTORIES[content[0]], inner(content[1])),
        "deque": lambda: deque(*inner(content)),
        "bytes": lambda: base64.b64decode(content),
        "path": lambda: pathlib.Path(content),
        "dtype": lambda: vars(torch)[content],
        "device": lambda: torch.device(content),
    }
    return None if kind in leave_out else readers[kind]()


def _array(dtype: str, shape: list[int] | None, raw: Tensor) -> Any:
    flat = numpy.frombuffer(raw.numpy().tobytes(), dtype)
    return flat[0] if shape is None else flat.reshape(shape).copy()
