"""Python state as JSON and tensors."""

import base64
import enum
import math
import pathlib
import re
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NoReturn

import numpy
import torch
from torch import Tensor

from accel.checkpoint.format import is_storable
from accel.errors import AccelError

# OmegaConf's nodes as plain data. A script that has such a node has imported OmegaConf, so this never does.


def unwrap_config(value: Any) -> Any:
    """A node's outermost level as a dict, list or tuple. Any other value is returned as it is.

    Each entry is what the script would read. One that cannot be read, such as `???`, is the text that was written.
    """
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf is None or not omegaconf.OmegaConf.is_config(value):
        return value
    written = omegaconf.OmegaConf.to_container(value, resolve=False)

    def read(key: Any) -> Any:
        try:
            return _enum_by_name(value[key])
        except omegaconf.errors.OmegaConfBaseException:
            return written[key]

    if isinstance(written, dict):
        return {_enum_by_name(key): read(key) for key in written}
    return type(written)(map(read, range(len(written)))) if isinstance(written, list | tuple) else written


def _enum_by_name(value: object) -> object:
    """As OmegaConf writes an enum to YAML. One that is also a number or text is plain enough."""
    return value.name if isinstance(value, enum.Enum) and not isinstance(value, int | float | str) else value


# Python state as JSON beside a table of tensors, so that loading it runs no code. Whatever encodes, decodes.

MAX_DEPTH = 100  # decoding takes up to 5 of Python's 1000 frames for each level
_MAX_INT_BITS = 2000  # Python may refuse to write or read a longer one in decimal
# A file has room for about a million tensors, and each is slow to open. So further small NumPy values go in the JSON.
_ARRAYS_AS_TENSORS, _SMALL_BYTES = 1000, 4096
_SURROGATE_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")  # JSON would read it as one character
ON_DEVICE = "@device"  # ends the name of a tensor that was not on the host
_MAPPINGS: dict[str, Callable[..., Any]] = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}


def encode(value: Any, where: str, tensors: dict[str, Tensor]) -> Any:
    """`value` as JSON, in which each object is `{kind: content}`. Its tensors are added to `tensors`, not copied."""
    return _Encoder(tensors).encode(value, (where,))


class _Encoder:
    """Encodes one value. A `place` is the keys and indices that lead to a part of it."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._tensors = tensors
        self._arrays = 0
        self._enclosing: set[int] = set()

    def encode(self, value: Any, place: tuple[object, ...]) -> Any:
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biufcSU":
            return self._array(value, place)
        # Through the base classes, since a subclass, such as an enum, may print or convert as something else.
        if isinstance(value, int):
            number = int.__int__(value)
            return number if number.bit_length() <= _MAX_INT_BITS else {"int": hex(number)}
        if isinstance(value, float):
            return float.__float__(value) if math.isfinite(value) else {"float": float.__repr__(value)}
        if isinstance(value, str):
            text = str.__str__(value)
            return {"text": _base64(text.encode(errors="surrogatepass"))} if _SURROGATE_PAIR.search(text) else text
        if isinstance(value, Tensor):
            return self._tensor(value, place)
        if isinstance(value, bytes):
            return {"bytes": _base64(value)}
        if isinstance(value, pathlib.PurePath):
            return {"path": self.encode(str(value), place)}
        if isinstance(value, torch.dtype | torch.device):
            return {type(value).__name__: str(value).removeprefix("torch.")}
        if id(value) in self._enclosing:
            _refuse(value, place, "it contains itself. Leave that reference out.")
        if len(self._enclosing) > MAX_DEPTH:
            _refuse(value, place[:4], f"it is nested more than {MAX_DEPTH} deep. Flatten it.")
        self._enclosing.add(id(value))
        node = self._container(unwrap_config(value), place)
        self._enclosing.remove(id(value))
        return node

    def _container(self, value: Any, place: tuple[object, ...]) -> Any:
        if isinstance(value, defaultdict):
            if value.default_factory in _FACTORIES.values():
                return {"default_dict": [value.default_factory.__name__, self._container(dict(value), place)]}  # type: ignore[union-attr]
        elif isinstance(value, Mapping):
            kind = "counter" if isinstance(value, Counter) else "ordered_dict" if type(value) is OrderedDict else "dict"
            pairs = [[self.encode(key, place), self.encode(item, (*place, key))] for key, item in value.items()]
            self._check_keys(value, [key for key, _ in pairs], place)
            return {kind: pairs}
        elif isinstance(value, list | tuple | set | frozenset | deque) and not hasattr(value, "_fields"):
            items = [self.encode(item, (*place, index)) for index, item in enumerate(value)]
            if isinstance(value, set | frozenset):
                self._check_keys(value, items, place)
                # Sorted, since equal sets of text have another order in each process.
                return {"set" if isinstance(value, set) else "frozenset": sorted(items, key=repr)}
            if isinstance(value, deque):
                return {"deque": [items, value.maxlen]}
            return items if isinstance(value, list) else {"tuple": items}
        elif value is None or isinstance(value, str):  # what a config node with no content unwraps to
            return self.encode(value, place)
        _refuse(
            value,
            place,
            "loading must run no code. "
            "Use numbers, text, tensors, arrays, and lists or dicts of them: vars(args) in place of args, say.",
        )

    def _check_keys(self, container: object, nodes: list[Any], place: tuple[object, ...]) -> None:
        """A subclass comes back as its base class, which may not be hashable, or may equal another key."""
        try:
            are_distinct = len({decode(node, self._tensors.__getitem__) for node in nodes}) == len(nodes)
        except TypeError:
            are_distinct = False
        if not are_distinct:
            _refuse(container, place, "as plain data its keys are unhashable or alike. Use numbers, text or tuples.")

    def _array(self, value: Any, place: tuple[object, ...]) -> Any:
        if isinstance(value, numpy.ndarray) and numpy.ma.isMaskedArray(value):
            masked: Any = value
            fill = None if value is numpy.ma.masked else masked.fill_value
            return {"masked": [self.encode(part, place) for part in (masked.data, masked.mask, fill)]}
        raw, shape = value.tobytes(), list(value.shape) if isinstance(value, numpy.ndarray) else None
        self._arrays += 1
        if self._arrays > _ARRAYS_AS_TENSORS and len(raw) <= _SMALL_BYTES:
            return {"small_numpy": [value.dtype.str, shape, _base64(raw)]}
        as_tensor = torch.from_numpy(numpy.frombuffer(raw, numpy.uint8).copy())
        return {"numpy": [value.dtype.str, shape, self._tensor(as_tensor, place)]}

    def _tensor(self, value: Tensor, place: tuple[object, ...]) -> Any:
        if value.is_sparse:
            try:
                value = value.detach().coalesce()
                torch.sparse_coo_tensor(value.indices(), value.values(), value.shape, check_invariants=True)
            except RuntimeError as error:
                _refuse(value, place, f"it could not be rebuilt: {error}")
            parts = {"indices": value.indices(), "values": value.values()}
            return {"sparse": [*(self._tensor(parts[name], (*place, name)) for name in parts), list(value.shape)]}
        if value.is_complex() and value.layout == torch.strided and not value.is_nested:
            return {"complex": self._tensor(torch.view_as_real(value.resolve_conj()), place)}
        if not is_storable(value):
            layout = "nested" if value.is_nested else value.layout
            _refuse(value, place, f"it is {value.dtype} and {layout}. Convert it to a dense one of a common dtype.")
        name = _name(place)
        end = "" if value.is_cpu or value.is_meta else ON_DEVICE
        while name + end in self._tensors or name.endswith(ON_DEVICE):
            name = f"{name}#{len(self._tensors)}"
        name += end
        self._tensors[name] = value.detach()
        return {"tensor": name}


def _name(place: Iterable[object]) -> str:
    """A place as short, valid UTF-8, whatever its keys are."""
    labels = []
    for step in place:
        try:
            labels.append(f"{step}"[:200].rstrip("/"))
        except ValueError:  # an int with too many digits
            labels.append("?")
    return "/".join(filter(None, labels)).encode(errors="backslashreplace").decode()


def _refuse(value: object, place: Iterable[object], reason: str) -> NoReturn:
    raise AccelError(f"save() cannot store the {type(value).__name__} at {_name(place)}, since {reason}")


def _base64(raw: bytes) -> str:
    return base64.b64encode(raw).decode()


def tensor_names(node: Any) -> Iterator[str]:
    """The names of the tensors that an encoded value refers to."""
    if isinstance(node, dict) and "tensor" in node:
        yield node["tensor"]
    elif isinstance(node, dict | list):
        for item in node.values() if isinstance(node, dict) else node:
            yield from tensor_names(item)


def placed(tensors: Mapping[str, Tensor], device: torch.device) -> Callable[[str], Tensor]:
    """For `decode`: gives each tensor on the device if it was saved from one."""
    return lambda name: tensors[name].to(device) if name.endswith(ON_DEVICE) else tensors[name]


def outline(node: Any, tensors: Mapping[str, Tensor]) -> Any:
    """`decode` for tensors that have no numbers yet. What would be computed from those is None."""
    return decode(node, tensors.__getitem__, leave_out=("numpy", "masked", "sparse", "complex"))


def decode(node: Any, tensor: Callable[[str], Tensor], leave_out: Collection[str] = ()) -> Any:
    if not isinstance(node, dict):
        return [decode(item, tensor, leave_out) for item in node] if isinstance(node, list) else node
    ((kind, content),) = node.items()
    if kind in leave_out:
        return None
    if kind == "tensor":
        return tensor(content)
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]({decode(k, tensor, leave_out): decode(v, tensor, leave_out) for k, v in content})
    return _READERS[kind](decode(content, tensor, leave_out))


def _array(dtype: str, shape: list[int] | None, raw: bytes) -> Any:
    kind = numpy.dtype(dtype)
    if shape is None and kind.kind in "SU":  # an array would drop the zeros at its end, and cannot hold an empty one
        raw, encoding = raw[: kind.itemsize], "utf-32-be" if dtype.startswith(">") else "utf-32-le"
        return numpy.bytes_(raw) if kind.kind == "S" else numpy.str_(raw.decode(encoding, "surrogatepass"))
    array: Any = numpy.ndarray(shape or (), kind, bytearray(raw))
    return array[()] if shape is None else array


# Each takes its decoded content.
_READERS: dict[str, Callable[[Any], Any]] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "int": lambda digits: int(digits, 16),
    "float": float,
    "text": lambda text: base64.b64decode(text).decode(errors="surrogatepass"),
    "bytes": base64.b64decode,
    "path": pathlib.Path,
    "numpy": lambda parts: _array(parts[0], parts[1], parts[2].numpy().tobytes()),
    "small_numpy": lambda parts: _array(parts[0], parts[1], base64.b64decode(parts[2])),
    "masked": lambda parts: numpy.ma.masked_array(parts[0], parts[1], fill_value=parts[2]),
    "sparse": lambda parts: torch.sparse_coo_tensor(*parts, check_invariants=True),
    "complex": torch.view_as_complex,
    "default_dict": lambda parts: defaultdict(_FACTORIES[parts[0]], parts[1]),
    "deque": lambda parts: deque(*parts),
    "dtype": lambda name: vars(torch)[name],
    "device": torch.device,
}
