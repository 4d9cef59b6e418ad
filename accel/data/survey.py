"""Tells map-style datasets apart by what they hold for their samples, such as a split's indices.

It loads no sample: those may be random, and loading one may open a file that workers must open for themselves.
"""

import math
import os
import weakref
from collections import UserDict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, StackDataset, Subset, TensorDataset

from accel.comm.communicator import Communicator, digest_of
from accel.errors import AccelError

Survey = dict[str, list[Any]]  # by the path of a list or array, a few numbers or names from all over it

_ROWS = 64
_FEWEST_ROWS = 8  # of an array that is shorter than its dataset, as when each entry gives several samples
_DEPTH = 8
_CONTAINERS = (Subset, ConcatDataset, TensorDataset, StackDataset)


class Surveys:
    """An array of the script's own dataset is surveyed once, since each process may then fill it as a cache."""

    def __init__(self) -> None:
        self._known: weakref.WeakKeyDictionary[Any, dict[str, tuple[int, Survey]]] = weakref.WeakKeyDictionary()

    def of(self, dataset: Any) -> Survey:
        return dict(self._walk(dataset, "dataset", 0, _DEPTH))

    def name(self, dataset: Any) -> str:
        """A name that is the same for a dataset that is built again, also in a later job."""
        labels = [value for value in getattr(dataset, "__dict__", {}).values() if isinstance(value, str)]
        return digest_of((type(dataset).__name__, _length(dataset), labels, self.of(dataset))).hex()

    def _walk(self, value: Any, path: str, samples: int, depth: int) -> Iterator[tuple[str, list[Any]]]:
        """The lists and arrays in `value` that may hold so many samples."""
        if not depth or isinstance(value, str | bytes | type):
            return
        if isinstance(value, dict | UserDict):  # another mapping may read from a file
            for key in list(value)[:_ROWS] if len(value) < samples else ():
                yield from self._walk(value[key], f"{path}[{key!r}]", samples, depth - 1)
        elif type(value) in (list, tuple) and value and _holds_samples(value[0], samples, len(value)):
            for place, part in enumerate(value[:_ROWS]):
                yield from self._walk(part, f"{path}[{place}]", samples, depth - 1)
        elif _is_array(value):
            if (length := _length(value)) >= min(max(samples, 1), _FEWEST_ROWS):
                rows = getattr(value, "iloc", value)  # pandas
                yield path, [_summary(rows[place]) for place in range(0, length, math.ceil(length / _ROWS))]
        elif isinstance(value, Dataset) or (not samples and hasattr(value, "__dict__")):
            yield from ((path + rest, found) for rest, found in self._attributes(value, depth).items())

    def _attributes(self, dataset: Any, depth: int) -> Survey:
        known: dict[str, tuple[int, Survey]] = {}
        if type(dataset) not in _CONTAINERS:
            with suppress(TypeError):  # it is not hashable
                known = self._known.setdefault(dataset, known)
        samples, attributes = max(_length(dataset), 1), getattr(dataset, "__dict__", {})
        for name, value in attributes.items():
            if name not in known or known[name][0] != id(value):
                known[name] = id(value), dict(self._walk(value, f".{name}", samples, depth - 1))
        return {path: found for name in attributes for path, found in known[name][1].items()}


def check_alike(comm: Communicator, call: str, survey: Survey) -> None:
    """Raises on all processes unless their datasets hold the same."""
    first, *others = comm.all_gather_distinct(call, survey)
    for other in others:
        for path in sorted(first.keys() & other.keys()):
            if not all(map(_is_close, first[path], other[path])):
                raise AccelError(
                    f"The dataset differs between processes, in {path}, so samples would be lost, or leak between the "
                    "parts of a split. After set_up(), or with a seed by rank, each process draws its own numbers: "
                    "split or shuffle before that, or with generator=torch.Generator().manual_seed(0). If each process "
                    "is meant to have other data, pass sharded=True to set_up_loader; if the samples are in fact "
                    "the same, sharded=False."
                )


def _is_array(value: Any) -> bool:
    """Whether indexing it runs none of the script's code."""
    if type(value) is Tensor:
        return value.layout == torch.strided and not value.is_nested
    return type(value) in (list, tuple, range, numpy.ndarray, numpy.memmap) or hasattr(type(value), "iloc")


def _holds_samples(first: Any, samples: int, length: int) -> bool:
    """Whether a list that begins with `first` is one of datasets or of columns, and not of samples."""
    if isinstance(first, Dataset):
        return True
    return length < samples and isinstance(first, list | tuple | Tensor | numpy.ndarray)


def _summary(row: Any, depth: int = 3) -> Any:
    """A sample's entry as a few numbers and names, with None for what cannot be compared."""
    if isinstance(row, str | os.PathLike):
        return os.path.basename(row)[-80:]  # hosts may keep the same files in different folders
    if isinstance(row, bool | int | float):
        return float(row) if isinstance(row, float) else int(row)  # a subclass may not pickle
    if isinstance(row, Tensor):
        if type(row) is not Tensor or row.layout != torch.strided or row.is_meta or row.is_quantized or row.is_nested:
            return None
        row = _spread(row.detach().reshape(-1)).cpu()
        row = (row.abs().float() if row.is_complex() else row.float() if row.is_floating_point() else row).numpy()
    if hasattr(type(row), "iloc"):
        row = row.to_numpy()
    if isinstance(row, numpy.ndarray | numpy.generic):
        flat = _spread(numpy.asarray(row).reshape(-1))
        if flat.dtype.kind in "biuf":
            return (float if flat.dtype.kind == "f" else int)(flat.sum(dtype="f8" if flat.dtype.kind == "f" else "i8"))
        row = flat.tolist()
    row = row if isinstance(row, dict | UserDict | list | tuple) else getattr(row, "__dict__", None)  # a record
    parts = list(row.values()) if isinstance(row, dict | UserDict) else row
    return [_summary(part, depth - 1) for part in parts[:8]] if depth and isinstance(parts, list | tuple) else None


def _is_close(one: Any, other: Any) -> bool:
    """Hosts may round differently, and only one may have filled a cache."""
    if isinstance(one, list) and isinstance(other, list):
        return all(map(_is_close, one, other))
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=1e-4, abs_tol=1e-4) or (math.isnan(one) and math.isnan(other))
    return one is None or other is None or bool(one == other)


def _spread(flat: Any) -> Any:
    return flat[:: len(flat) // _ROWS | 1]


def _length(sized: Any) -> int:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return 0
