"""Files of tensors, in the safetensors format."""

import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from accel.errors import AccelError
from accel.tensors import as_bytes

_ORIGIN = "_file_and_offset"
_DTYPES = {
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
    return isinstance(value, Tensor) and value.layout == torch.strided and value.dtype in _DTYPES


def serialise(tensors: Mapping[str, Tensor], fetch: Callable[[Tensor], Tensor]) -> Iterator[bytes | memoryview]:
    """The file's bytes, a tensor at a time. The library's writer needs all on the CPU at once, and none tied."""
    names = sorted(tensors, key=lambda name: -tensors[name].element_size())  # so that each is aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name in names:
        tensor = tensors[name]
        span = [offset, offset := offset + tensor.numel() * tensor.element_size()]
        header[name] = {"dtype": _DTYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name in names:
        if tensors[name].numel():
            yield as_bytes(fetch(tensors[name]).detach().cpu()).numpy().data


def read(path: Path) -> dict[str, Tensor]:
    """The tensors are mapped, not read: copy any that must outlive the file."""
    from safetensors.torch import load_file

    tensors = load_file(path)
    with open(path, "rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        for name, tensor in tensors.items():
            vars(tensor)[_ORIGIN] = (path, file.tell() + header[name]["data_offsets"][0])
    return tensors


def read_alone(tensor: Tensor) -> Tensor:
    """A copy of one that `read` gave. Pages read through the mapping would stay, and add up to the whole file."""
    if _ORIGIN not in vars(tensor) or not tensor.numel():
        return tensor
    (path, offset), copy = vars(tensor)[_ORIGIN], torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    with open(path, "rb") as file:
        file.seek(offset)
        if file.readinto(as_bytes(copy).numpy().data) != copy.nbytes:
            raise AccelError(f"{path} was cut short while it was being loaded. Give each job a directory of its own.")
    return copy
