"""Files of tensors, in the safetensors format."""

import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from accel.tensors import as_bytes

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

    return load_file(path)
