"""Files of tensors, in the safetensors format."""

import itertools
import json
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from accel.comm.stream import copy_rows
from accel.errors import AccelError
from accel.tensors import as_bytes, size_in_bytes

MAX_HEADER_BYTES = 100_000_000  # the library opens no file with more
_METADATA = "__metadata__"
_ORIGIN = "_file_and_offset"
DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def is_storable(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and value.dtype in DTYPES and not value.is_nested


def check(tensors: Mapping[str, Tensor]) -> None:
    """Raises unless these tensors make a file that can be read back."""
    for name, tensor in tensors.items():
        if name == _METADATA or not _is_utf_8(name):
            raise AccelError(f"save() cannot store a tensor named {name!a}, as safetensors cannot read it. Rename it.")
        if tensor.is_meta and tensor.numel():
            raise AccelError(
                f"save() cannot store {name}, which is on the meta device. Give it values, or leave it out."
            )
    if len(_header(tensors)) > MAX_HEADER_BYTES:
        raise AccelError(
            f"save() cannot store {len(tensors):,} separate tensors, such as {next(reversed([*tensors]))}: their names "
            f"and shapes pass safetensors' limit of {MAX_HEADER_BYTES:,} bytes. Stack them, or use .tolist()."
        )


def in_file_order(tensors: Mapping[str, Tensor]) -> list[Tensor]:
    """The tensors that have any numbers, in the order in which a file holds them."""
    return [tensors[name] for name in _names_in_order(tensors) if tensors[name].numel()]


def serialise(tensors: Mapping[str, Tensor], numbers: Iterable[Tensor]) -> Iterator[bytes | memoryview]:
    """A file's bytes, a tensor at a time. The library's writer needs all on the CPU at once, and none tied.

    `tensors` gives the names, types and shapes, and `numbers` the values, `in_file_order`.
    """
    header = _header(tensors)
    yield len(header).to_bytes(8, "little") + header
    for tensor in numbers:
        yield as_bytes(tensor.detach().cpu().resolve_neg()).numpy().data


def starts(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """The byte at which each tensor begins in what `serialise` gives."""
    names = _names_in_order(tensors)
    sizes = (size_in_bytes(tensors[name]) for name in names)
    return dict(zip(names, itertools.accumulate(sizes, initial=8 + len(_header(tensors))), strict=False))


def read(path: Path) -> dict[str, Tensor]:
    """A file's tensors by name. They are mapped, not read: `read_rows` gets their numbers."""
    from safetensors.torch import load_file

    with open(path, "rb") as file:
        tensors = load_file(path if _is_utf_8(str(path)) else f"/dev/fd/{file.fileno()}")  # it takes no other name
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        kept = _OpenFile(path, os.dup(file.fileno()))
        for name, tensor in tensors.items():
            vars(tensor)[_ORIGIN] = (kept, file.tell() + header[name]["data_offsets"][0])
    return tensors


def read_rows(tensor: Tensor, first_row: int, out: Tensor) -> None:
    """Fills `out` with rows of a tensor. Pages read through `read`'s mapping would stay, and add up to the file."""
    if _ORIGIN in vars(tensor):
        file, offset = vars(tensor)[_ORIGIN]
        file.read_into(out, offset + first_row * out[0].nbytes)
    else:
        copy_rows(tensor, first_row, out)


class _OpenFile:
    """A file that stays readable for as long as its tensors live, even if another job's save removes it."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self._path, self._file = path, os.fdopen(descriptor, "rb")
        weakref.finalize(self, self._file.close)

    def read_into(self, out: Tensor, offset: int) -> None:
        try:
            self._file.seek(offset)
            if self._file.readinto(as_bytes(out).numpy().data) == out.nbytes:
                return
            fault = "it was cut short. Give each job a directory of its own"
        except OSError as error:
            fault = f"reading it failed ({error.strerror or error}). Check the disk"
        raise AccelError(f"{self._path} could be loaded only in part, as {fault}, and load again.")


def _header(tensors: Mapping[str, Tensor]) -> bytes:
    header: dict[str, object] = {_METADATA: {"format": "pt"}}
    offset = 0
    for name in _names_in_order(tensors):
        tensor = tensors[name]
        span = [offset, offset := offset + tensor.numel() * tensor.element_size()]
        header[name] = {"dtype": DTYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    return text + b" " * (-len(text) % 8)


def _is_utf_8(text: str) -> bool:
    return text.encode(errors="replace").decode() == text


def _names_in_order(tensors: Mapping[str, Tensor]) -> list[str]:
    return sorted(tensors, key=lambda name: -tensors[name].element_size())  # so that each is aligned
