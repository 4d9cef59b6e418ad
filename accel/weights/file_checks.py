"""Finds files that fit a model key for key, and yet would not give it the weights that they stand for."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from accel import torch_private
from accel.checkpoint import LoadedKeys, Place, weights
from accel.checkpoint.storage import Storage
from accel.comm.communicator import Communicator
from accel.comm.stream import PIECE_BYTES
from accel.errors import AccelError, first_few
from accel.model import adapters, derived_adapters
from accel.weights import folder
from accel.weights.reading import WeightReader


def check_any_match(entries: Mapping[str, Any], keys: LoadedKeys, source: Place) -> None:
    if keys.missing_keys and len(keys.unexpected_keys) == len(entries):
        theirs, ours = first_few(keys.unexpected_keys) or "it has none", first_few(keys.missing_keys)
        raise AccelError(
            f"load_weights() would load nothing: no key in {source} ({theirs}) is one of the model's ({ours}). "
            "Pass the module that they belong to, or rename them."
        )


def check_types(comm: Communicator, model: nn.Module, entries: Mapping[str, Any], source: Place) -> None:
    """Raises where a cast would not give a parameter the numbers that the file means, as with quantised weights."""
    params, plain = weights.parameters(model), weights.plainly_loaded(comm, model)
    scaled = {key.rpartition(".")[0] for key in entries.keys() - weights.own_entries(model).keys() if "scale" in key}
    for key, param in params.items():
        if not (isinstance(saved := entries.get(key), Tensor) and (param in plain or param.is_meta)):
            continue  # a layer that loads itself may know what to do
        is_same_kind = (saved.is_floating_point(), saved.is_complex()) == (
            param.is_floating_point(),
            param.is_complex(),
        )
        has_scale = saved.element_size() == 1 < param.element_size() and key.rpartition(".")[0] in scaled
        if has_scale or not (is_same_kind or (saved.is_floating_point() and param.is_complex())):
            raise AccelError(
                f"{key} is {saved.dtype} in {source}, and {param.dtype} in the model, so a cast would not give its "
                "values. If the file is quantised, open it with the library that wrote it, or load unquantised weights."
            )


def check_numbers(model: nn.Module, entries: Mapping[str, Any], reader: WeightReader, source: Place) -> None:
    """Reads through these entries, and raises if one has NaN, or numbers that the model's type cannot hold."""
    for key, own in _checked(model, entries).items():
        for piece in _pieces(reader, entries[key]):
            if piece.isnan().any():
                refuse_nan([key], source)
            if own.dtype == torch.float16 != piece.dtype and (piece.half().isinf() > piece.float().isinf()).any():
                raise AccelError(
                    f"In {source}, {key} holds numbers beyond the range of float16. Use precision: bf16-true, or keep "
                    "the weights in fp32."
                )


def find_loaded(model: nn.Module, entries: Mapping[str, Any], test: Callable[[Tensor], Tensor]) -> list[str]:
    """The entries of which this process now holds a number that passes `test`."""
    return [key for key, own in _checked(model, entries).items() if test(torch_private.local_part(own).detach()).any()]


def refuse_nan(keys: Sequence[str], source: Place) -> None:
    if keys:
        raise AccelError(
            f"In {source}, {first_few(keys)} holds NaN, so the run that wrote it had diverged, or the file is damaged. "
            "Load other weights."
        )


def check_ties(model: nn.Module, entries: Mapping[str, Any], reader: WeightReader) -> None:
    """Raises if the file has two values for one tied weight, of which `load_state_dict` would drop one."""
    first_keys: dict[Tensor, str] = {}
    for key, param in weights.parameters(model).items():
        if isinstance(entries.get(key), Tensor):
            first = first_keys.setdefault(param, key)
            if entries[first] is not entries[key] and not _are_equal(reader, entries[first], entries[key]):
                raise AccelError(
                    f"{first} and {key} are one tied weight in the model, and differ in the file. Untie them before "
                    "set_up(), as by `head.weight = nn.Parameter(torch.empty_like(head.weight))`."
                )


def check_adapter(model: nn.Module, entries: Mapping[str, Any], storage: Storage, file: Place) -> None:
    """Raises if the config beside an adapter's file gives its numbers another meaning than the model does."""
    if not storage.is_file(path := file.with_name(folder.ADAPTER_CONFIG)):
        return
    saved = folder.read_json(storage, path)
    if odd := adapters.unlike_scaling(model, saved):
        raise AccelError(
            f"The adapter in {file} was trained with another {first_few(odd)}. Build the model with its config, which "
            "peft.PeftConfig.from_pretrained() reads."
        )
    change = derived_adapters.change_to_base(saved.get("init_lora_weights"))
    in_file = {param for key, param in weights.parameters(model).items() if key in entries}
    if change != adapters.change_to_base(model) and not derived_adapters.changeable(model) <= in_file:
        raise AccelError(
            f"The adapter in {file} has init_lora_weights={saved.get('init_lora_weights')!r}, and the model's has "
            "another. One of the two changes the base model's weights, so they belong to different bases. Build the "
            f"model with the adapter's config. For a base changed already, set that key to true in {path.name}."
        )


def _checked(model: nn.Module, entries: Mapping[str, Any]) -> dict[str, Tensor]:
    """The model's tensors in which NaN can only be a fault. Other buffers may hold it as a mark."""
    norms = (module for module in model.modules() if isinstance(module, torch_private.RunningNorm))
    tensors = {*model.parameters(), *(buffer for norm in norms for buffer in norm.buffers())}
    return {
        key: own
        for key, own in weights.own_entries(model).items()
        if isinstance(own, Tensor) and own in tensors
        if isinstance(saved := entries.get(key), Tensor) and saved.layout == torch.strided and saved.is_floating_point()
    }


def _are_equal(reader: WeightReader, first: Tensor, second: Tensor) -> bool:
    pairs = zip(_pieces(reader, first), _pieces(reader, second), strict=True)
    return all(torch.equal(ours, theirs.to(ours.dtype)) for ours, theirs in pairs)


def _pieces(reader: WeightReader, tensor: Tensor) -> Iterator[Tensor]:
    shape = tensor.shape or (1,)
    count = max(1, PIECE_BYTES // max(1, 4 * tensor.shape[1:].numel()))
    for start in range(0, shape[0] if tensor.numel() else 0, count):
        piece = torch.empty(min(count, shape[0] - start), *shape[1:], dtype=tensor.dtype, device="cpu")
        reader.read_rows(tensor, start, piece)
        yield piece
