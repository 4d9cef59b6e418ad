"""A batch's checksum. Checkpoints and records hold these, so what it gives for a batch must never change."""

import itertools
import zlib
from typing import Any

import numpy
import torch
from torch import Tensor

from accel.tensors import as_bytes, leaves


def sampled_checksum(data: Any, limit: int = 256) -> int:
    """A checksum of about `limit` numbers from each of a batch's arrays on the host, or 0 if it has nothing there."""
    checksum = 0
    for leaf in itertools.islice(leaves(data), limit):
        if (
            isinstance(leaf, Tensor)
            and leaf.is_cpu
            and leaf.layout == torch.strided
            and not (leaf.is_nested or leaf.is_quantized)
        ):
            sample = _spread(leaf.detach().reshape(-1), limit).resolve_conj().resolve_neg()
            checksum = zlib.crc32(as_bytes(sample).numpy().data, checksum)
        elif isinstance(leaf, numpy.ndarray) and leaf.dtype != object:
            checksum = zlib.crc32(_spread(leaf.reshape(-1), limit).tobytes(), checksum)
        elif isinstance(leaf, str | bytes | int | float):
            text = ascii(_spread(leaf, limit) if isinstance(leaf, str | bytes) else leaf)
            checksum = zlib.crc32(text.encode(), checksum)
    return checksum


def whole_checksum(data: Any) -> int:
    """A checksum of all of a batch's arrays, numbers and text."""
    checksum = 0
    for leaf in leaves(data):
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided:
            leaf = as_bytes(leaf.detach().cpu()).numpy()
        if isinstance(leaf, numpy.ndarray | numpy.generic) and leaf.dtype != object:
            checksum = zlib.crc32(leaf.tobytes(), checksum)
        elif isinstance(leaf, str | bytes | int | float):
            checksum = zlib.crc32(ascii(leaf).encode(), checksum)
    return checksum


def _spread(flat: Any, limit: int) -> Any:
    return flat[:: len(flat) // limit | 1]  # an odd step, so that it does not keep to one column
