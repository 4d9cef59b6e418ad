"""Tensors inside the containers that batches, outputs and results come in."""

import copy
import ctypes
import dataclasses
import operator
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from accel.errors import AccelError, first_few, warn

# A number on the host, or a 0-d tensor that stays on the device because reading it would stall the device.
Scalar = float | Tensor
_SMALLEST_PORTION = 2**16


def map_tensors(
    change: Callable[[Tensor], Any], value: Any, other: Callable[[Any], Any] | None = None, as_dicts: bool = False
) -> Any:
    """A copy of `value` in the same containers, with `change` applied to its tensors and `other` to other leaves.

    With `as_dicts`, read-only mappings become dicts, which are sure to pickle.
    """
    if isinstance(value, Tensor):
        return change(value)

    def visit(item: Any) -> Any:
        return map_tensors(change, item, other, as_dicts)

    if isinstance(value, PackedSequence):  # its batch_sizes must stay on the CPU
        return PackedSequence(visit(value.data), value.batch_sizes, *map(visit, value[2:]))
    if isinstance(value, tuple):
        return tuple(map(visit, value)) if type(value) is tuple else _map_tuple(visit, value)
    if type(value) is list:
        return [visit(item) for item in value]
    if type(value) is dict:
        return {key: visit(item) for key, item in value.items()}
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return {key: visit(item) for key, item in value.items()} if as_dicts else _map_read_only(visit, value)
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


def _map_tuple(visit: Callable[[Any], Any], value: Any) -> Any:
    """Goes round a subclass's constructor, which may take anything, and may change what it is given."""
    kind, items = type(value), [*map(visit, value)]
    if torch.compiler.is_compiling():  # the compiler follows only the constructor
        return kind(*items) if hasattr(value, "_fields") else kind(items)
    try:
        clone = tuple.__new__(kind, items)
    except TypeError:  # a class written in C
        return kind(items)
    if attributes := getattr(value, "__dict__", None):
        swaps = {id(old): new for old, new in zip(value, items, strict=True)}
        for name, attribute in attributes.items():
            is_another_tensor = isinstance(attribute, Tensor) and id(attribute) not in swaps
            vars(clone)[name] = visit(attribute) if is_another_tensor else swaps.get(id(attribute), attribute)
    return clone


def _map_read_only(visit: Callable[[Any], Any], value: Mapping[Any, Any]) -> Any:
    """No protocol builds a read-only mapping, so each way is tried, and its result is checked."""
    old = {key: value[key] for key in value}
    new = {key: visit(item) for key, item in old.items()}
    if torch.compiler.is_compiling():  # the compiler can follow none of them
        return new
    if all(map(operator.is_, old.values(), new.values())):
        return value
    swaps = {id(old[key]): new[key] for key in old}
    same = {key: swaps[id(item)] for key, item in old.items()}  # an item that is there twice stays one object
    kind: Any = type(value)
    ways: list[Callable[[], Any]] = [lambda: _copy_with(value, swaps), lambda: kind(same), lambda: kind(**same)]
    for build in ways:
        with suppress(Exception):
            clone = build()
            if len(clone) == len(same) and all(clone[key] is item for key, item in same.items()):
                return clone
    warn(f"A {kind.__name__} becomes a dict, as accel cannot rebuild it. Let its constructor take a dict.")
    return new


def _copy_with(value: object, swaps: dict[int, Any]) -> Any:
    """A shallow copy in which `swaps`, by id, replace the attributes and the entries of dicts, lists and tuples."""
    clone = object.__new__(type(value))
    state: Any = object.__getstate__(value)
    for attributes in state if isinstance(state, tuple) else [state]:  # its __dict__, and then any slots
        for name, attribute in (attributes or {}).items():
            if id(attribute) in swaps:
                attribute = swaps[id(attribute)]
            elif isinstance(attribute, dict):
                attribute = copy.copy(attribute)
                attribute.update({key: swaps[id(item)] for key, item in attribute.items() if id(item) in swaps})
            elif type(attribute) in (list, tuple):
                attribute = type(attribute)(swaps.get(id(item), item) for item in attribute)
            object.__setattr__(clone, name, attribute)
    return clone


def leaves(value: Any) -> Iterator[Any]:
    """Everything in `value` that is not a container, in order."""
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_tensors(note, value, note, as_dicts=True)
    return iter(found)


def copy_to_cpu(value: Any) -> Any:
    """`value` with each tensor replaced by a detached copy of its own on the CPU."""
    return map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), value, as_dicts=True)


def as_bytes(tensor: Tensor) -> Tensor:
    """Flat, and a view wherever `tensor` is contiguous. A lone element counts as that, whatever its stride."""
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def add_in_order(terms: Sequence[Tensor], out: Tensor) -> None:
    """Sums two or more tensors from the first to the last, so that every process that does gets the same bits."""
    first, second, *rest = terms
    torch.add(first, second, out=out)
    for term in rest:
        out += term


def by_dtype(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """The tensors in lists of one dtype each, since an op over a mixed list takes a launch for each tensor."""
    lists: dict[torch.dtype, list[Tensor]] = {}
    for tensor in tensors:
        lists.setdefault(tensor.dtype, []).append(tensor)
    return list(lists.values())


def in_portions(tensors: Sequence[Tensor], count: int) -> Iterator[list[Tensor]]:
    """The tensors in about `count` lists of one dtype each, for ops whose temporaries must stay small."""
    limit = max(_SMALLEST_PORTION, sum(map(Tensor.numel, tensors)) / count)
    for alike in by_dtype(tensors):
        portion: list[Tensor] = []
        size = 0
        for tensor in alike:
            if size >= limit:
                yield portion
                portion, size = [], 0
            portion.append(tensor)
            size += tensor.numel()
        yield portion


def in_batches(tensors: Iterable[Tensor], room: float) -> Iterator[list[Tensor]]:
    """The tensors in their order, in lists of at most `room` bytes. One that is larger has a list to itself."""
    batch: list[Tensor] = []
    used = 0
    for tensor in tensors:
        if batch and used + size_in_bytes(tensor) > room:
            yield batch
            batch, used = [], 0
        used += size_in_bytes(tensor)
        batch.append(tensor)
    yield batch


def size_in_bytes(tensor: Tensor) -> int:
    """That of the whole tensor, also for a shard or a sparse one."""
    return tensor.numel() * tensor.element_size()


def from_bytes(raw: bytes, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    """A CPU tensor with a copy of these bytes."""
    tensor = torch.empty(shape, dtype=dtype, device="cpu")  # one that is made from a buffer could not be resized
    ctypes.memmove(tensor.data_ptr(), raw, min(len(raw), tensor.nbytes))
    return tensor


def join(parts: Sequence[Any]) -> Any:
    """Joins like parts end to end: tensors along their first axis, lists, and dicts or tuples of those."""
    return _join(parts, join)


def join_batches(parts: Sequence[Any], batch_size: int | None = None) -> Any:
    """`join` for one result per batch. It also joins NumPy arrays, and the tuples of text that collation makes.

    Tuples of text whose length does not fit `batch_size` are records, such as (predicted, wanted), and join by column.
    """
    if all(isinstance(part, numpy.ndarray) for part in parts):
        filled = [numpy.atleast_1d(part) for part in parts if part.ndim == 0 or len(part)] or parts[:1]
        if len({part.shape[1:] for part in filled}) == 1:
            return (numpy.ma.concatenate if any(map(numpy.ma.isMaskedArray, filled)) else numpy.concatenate)(filled)
        shapes = first_few([*dict.fromkeys(str(part.shape) for part in filled)])
        warn(f"Arrays of shapes {shapes} cannot be joined, so they come as a list with one for each batch. Pad them.")
    if all(type(part) is tuple and all(isinstance(item, str | bytes) for item in part) for part in parts):
        lengths = {len(part) for part in parts}
        is_one_short_batch = len(parts) == 1 and len(parts[0]) < (batch_size or 0)
        if batch_size is None or len(lengths) > 1 or lengths == {batch_size} or is_one_short_batch:
            return tuple(item for part in parts for item in part)
    return _join(parts, lambda column: join_batches(column, batch_size))


def _join(parts: Sequence[Any], join_column: Callable[[Sequence[Any]], Any]) -> Any:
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
        return {key: join_column([part[key] for part in parts]) for key in first}
    if all(isinstance(part, tuple) and len(part) == len(first) for part in parts):
        columns = [join_column(column) for column in zip(*parts, strict=True)]
        return type(first)(*columns) if hasattr(first, "_fields") else tuple(columns)
    if any(isinstance(part, Tensor | list | Mapping | tuple) for part in parts):
        kinds = (f"a mapping of {list(part)}" if isinstance(part, Mapping) else type(part).__name__ for part in parts)
        raise AccelError(f"Cannot join {', '.join(dict.fromkeys(kinds))}. Give every part the same structure.")
    return list(parts)


class PendingRead(NamedTuple):
    """A tensor on its way to the host."""

    target: Tensor
    event: Any = None  # which follows the copy on the device, unless that is done

    def is_ready(self) -> bool:
        return self.event is None or bool(self.event.query())

    def result(self) -> Tensor:
        """The tensor on the host. Unless it `is_ready`, this waits for the device."""
        if not self.is_ready():
            self.event.synchronize()
        return self.target


def read_scalars(values: Sequence[Scalar]) -> list[float]:
    """Returns the values as numbers, waiting for their device at most once."""
    packed = pack_scalars(values)
    return list(values) if packed is None else unpack_scalars(values, packed)  # type: ignore[arg-type]


def pack_scalars(values: Sequence[Scalar]) -> Tensor | None:
    """Those of `values` that are tensors, as one tensor, or None if there are none."""
    tensors = [value.float() for value in values if isinstance(value, Tensor)]
    return torch.stack(tensors) if len(tensors) > 1 else tensors[0].reshape(1) if tensors else None


def unpack_scalars(values: Sequence[Scalar], packed: Tensor | None) -> list[float]:
    """Returns `values` as numbers, reading those that are tensors from what `pack_scalars` made of them."""
    numbers = iter([] if packed is None else packed.cpu().tolist())
    return [next(numbers) if isinstance(value, Tensor) else value for value in values]
