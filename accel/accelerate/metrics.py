"""Accelerate's collectives on accel's. Each takes tensors in lists, tuples and dicts."""

from collections.abc import Callable
from typing import Any

import numpy
import torch
from accelerate import utils
from torch import Tensor

from accel.accelerate.loader import Loop
from accel.accelerator import Accelerator


def _at_once(collective: Callable[[dict[int, Tensor]], dict[int, Tensor]], data: Any) -> Any:
    """Runs one collective for all the tensors in `data`."""
    tensors: list[Tensor] = []
    utils.recursively_apply(tensors.append, data, error_on_other_type=True)
    results = iter(collective(dict(enumerate(tensors))).values())
    return utils.recursively_apply(lambda _: next(results), data)


def gather(acc: Accelerator, data: Any) -> Any:
    return _at_once(acc.gather, utils.recursively_apply(torch.atleast_1d, data))


def reduce(acc: Accelerator, data: Any, reduction: str) -> Any:
    return _at_once(lambda tensors: acc.reduce(tensors, reduction if reduction in ("mean", "max") else "sum"), data)


def has_only_tensors(data: Any) -> bool:
    try:
        utils.recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
    except TypeError:
        return False
    return True


def without_repeats(data: Any, loop: Loop, *, is_object: bool) -> Any:
    """Leaves out a filler's results, and the rows beyond a short batch, as `loss.repeat(batch_size)` has."""
    share, batch_size = loop.loader.share, loop.loader.own_batch_size

    def cut(rows: Any) -> Any:
        if isinstance(rows, Tensor) and not rows.ndim:
            return rows.reshape(1)[:0] if share.is_filler else rows
        return rows[: share.samples_in_batch] if share.is_filler or len(rows) == batch_size else rows

    if not is_object:
        return utils.recursively_apply(cut, data)
    return cut(data) if isinstance(data, list | tuple | Tensor | numpy.ndarray) else data


def pad(acc: Accelerator, data: Any, dim: int, value: float, *, is_at_start: bool) -> Any:
    def pad_all(tensors: dict[int, Tensor]) -> dict[int, Tensor]:
        padded = {key: tensor for key, tensor in tensors.items() if -tensor.ndim <= dim < tensor.ndim}
        for key, size in acc.reduce({key: tensor.shape[dim] for key, tensor in padded.items()}, "max").items():
            if (missing := size - (tensor := tensors[key]).shape[dim]) > 0:
                shape = [*tensor.shape]
                shape[dim] = missing
                parts = [tensor, tensor.new_full(shape, value)]
                tensors[key] = torch.cat(parts[::-1] if is_at_start else parts, dim)
        return tensors

    return _at_once(pad_all, data)
