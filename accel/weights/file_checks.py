"""Finds files that fit a model key for key, and yet would not give it the weights that they stand for."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from accel.checkpoint import Place, weights
from accel.checkpoint.storage import Storage
from accel.comm.stream import PIECE_BYTES
from accel.errors import AccelError, first_few, warn
from accel.model import adapters
from accel.weights import folder
from accel.weights.reading import WeightReader


def check_ties(model: nn.Module, entries: Mapping[str, Any], reader: WeightReader, *, is_pretrained: bool) -> None:
    """Objects if the file has two values for one tied weight. `load_state_dict` takes the last, and so may accel."""
    first_keys: dict[Tensor, str] = {}
    for key, parameter in weights.parameters(model).items():
        if isinstance(entries.get(key), Tensor):
            first = first_keys.setdefault(parameter, key)
            if entries[first] is not entries[key] and not _are_equal(reader, entries[first], entries[key]):
                message = (
                    f"{first} and {key} are one tied weight in the model, and differ in the file. Untie them before "
                    "set_up(), as by `head.weight = nn.Parameter(torch.empty_like(head.weight))`."
                )
                if is_pretrained:
                    raise AccelError(message)
                warn(f"{message} Until then, the second counts.")


def check_adapter(model: nn.Module, storage: Storage, file: Place) -> None:
    """Warns if the config beside an adapter's file scales it otherwise than the model does."""
    path = file.with_name(folder.ADAPTER_CONFIG)
    try:
        with storage.open(path) as config:
            odd = adapters.unlike_scaling(model, {**json.loads(config.read())})
    except FileNotFoundError:  # `save_weights` writes none
        return
    except (OSError, ValueError, TypeError, RecursionError) as error:
        return warn(f"Cannot read {path} ({error}), so its lora_alpha was not checked. Copy or download it again.")
    if odd:
        warn(f"The adapter in {file} was trained with another {first_few(odd)}. Build the model with its config.")


def _are_equal(reader: WeightReader, *pair: Tensor) -> bool:
    shape = pair[0].shape or (1,)
    count = max(1, PIECE_BYTES // max(1, 4 * pair[0].shape[1:].numel()))
    for start in range(0, shape[0] if pair[0].numel() else 0, count):
        pieces = [
            torch.empty(min(count, shape[0] - start), *shape[1:], dtype=each.dtype, device="cpu") for each in pair
        ]
        for tensor, piece in zip(pair, pieces, strict=True):
            reader.read_rows(tensor, start, piece)
        if not torch.equal(pieces[0], pieces[1].to(pieces[0].dtype)):
            return False
    return True
