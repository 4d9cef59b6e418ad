"""A model's weights under its plain keys, and reading them from files that others wrote."""

import argparse
import pickle
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from accel import torch_private
from accel.checkpoint import transfer
from accel.comm.communicator import Communicator
from accel.errors import AccelError, first_few
from accel.tensors import leaves
from accel.torch_private import plain_name


class LoadedKeys(NamedTuple):
    """The keys that `load_weights` could not match."""

    missing_keys: list[str]  # the model's, which keep their values
    unexpected_keys: list[str]  # the file's, which were not used


def own_entries(model: nn.Module) -> dict[str, Any]:
    """The model's `state_dict` under its plain keys, with its very parameters and buffers."""
    return {plain_name(key): value for key, value in model.state_dict(keep_vars=True).items()}


def parameters(model: nn.Module) -> dict[str, Tensor]:
    """The model's parameters under their plain keys. A tied one is there under each."""
    return {plain_name(name): param for name, param in model.named_parameters(remove_duplicate=False)}


def receive(
    comm: Communicator,
    receiver: transfer.Receiver,
    model: nn.Module,
    outline: Mapping[str, Any],
    masters: Mapping[Tensor, Tensor] = {},
) -> dict[str, Any]:
    """Fills in the outline of a model's weights, for `assign`. Every process must call it.

    Wherever `load_state_dict` would only copy a weight, that goes straight into the model's own tensor, or its master
    weight, and so takes no memory. The rest wait on the host, or as shards, for the layers that load themselves.
    """
    own = {key: entry for key, entry in own_entries(model).items() if key in outline}
    tensors = {
        key: entry for key, entry in own.items() if isinstance(entry, Tensor) and isinstance(outline[key], Tensor)
    }
    plain = plainly_loaded(comm, model)
    in_place = {
        key: tensor for key, tensor in tensors.items() if tensor in plain and tensor.shape == outline[key].shape
    }
    last_key = {tensor: key for key, tensor in in_place.items()}  # of a tied weight, that is the one that torch keeps
    passed_over = [key for key in outline if key not in own or (key in in_place and last_key[in_place[key]] != key)]
    filled = receiver.receive(
        dict(outline),
        into={outline[key]: masters.get(tensor, tensor) for tensor, key in last_key.items()},
        like={outline[key]: tensor for key, tensor in tensors.items() if comm.is_shard(tensor)},
        unwanted={leaf for leaf in leaves([outline[key] for key in passed_over]) if isinstance(leaf, Tensor)},
    )
    return {key: filled[last_key[in_place[key]] if key in in_place else key] for key in own}


def plainly_loaded(comm: Communicator, model: nn.Module) -> set[Tensor]:
    """The parameters and buffers whose loading no code of the script's can see or change."""
    if type(model).load_state_dict is not nn.Module.load_state_dict or "load_state_dict" in vars(model):
        return set()

    def tensors_of(module: nn.Module) -> set[Tensor]:
        return {*module.parameters(), *module.buffers()}

    found = tensors_of(model)
    for module in model.modules():
        if torch_private.has_own_loading(module):
            found -= tensors_of(module)
    return {tensor for tensor in found if comm.is_shard(tensor) or _is_ordinary(tensor)}


def _is_ordinary(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_meta or tensor.is_inference())
    return type(tensor) in (Tensor, nn.Parameter) and is_dense


def read_torch_file(file: Path, path: object) -> dict[str, Any]:
    """The `state_dict` in a `torch.save` file, which errors call `path`."""
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):  # scripts often save their arguments
            content = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise AccelError(
                f"{path} holds objects that only running its code could rebuild. "
                "If you trust it, load it yourself and save its state_dict alone."
            ) from None
        raise AccelError(f"{path} is damaged, or is neither safetensors nor a torch.save file.") from error
    for key in ("model", "state_dict", "model_state_dict"):
        if isinstance(content, Mapping) and isinstance(content.get(key), Mapping):
            content = content[key]
    if not isinstance(content, Mapping) or not any(isinstance(value, Tensor) for value in content.values()):
        raise AccelError(f"{path} holds no state_dict, either bare or under the key 'model'.")
    # A tensor is told from another by its identity, and a tied weight may be one object under two keys.
    return {str(key): value.detach() if isinstance(value, Tensor) else value for key, value in content.items()}


def without_wrappers(weights: Mapping[str, Any], model: nn.Module) -> dict[str, Any]:
    """Takes off DDP's `module.` only where that fits better, since a model may have a child of that name."""
    own = own_entries(model).keys()
    best = {plain_name(key): value for key, value in weights.items()}
    while best and all(key.startswith("module.") for key in best):
        stripped = {key.removeprefix("module."): value for key, value in best.items()}
        if len(own & best.keys()) >= max(1, len(own & stripped.keys())):
            break
        best = stripped
    return best


def compare(
    model: nn.Module,
    weights: Mapping[str, Any],
    *,
    strict: bool,
    source: object,
    advice: str,
    optional: Collection[str] = (),
) -> LoadedKeys:
    """Raises if the weights do not fit the model, and else returns the keys left over. It changes nothing.

    The model's keys in `optional` never count as missing.
    """
    own = own_entries(model)
    loaded = {id(value) for key, value in own.items() if key in weights}  # files often hold a tied weight once
    keys = LoadedKeys(
        [key for key, value in own.items() if id(value) not in loaded and key not in optional],
        [key for key in weights if key not in own],
    )
    shapes = [
        f"{key} is {tuple(weights[key].shape)} there and {tuple(value.shape)} here"
        for key, value in own.items()
        if isinstance(value, nn.Parameter)
        and isinstance(weights.get(key), Tensor)
        and weights[key].shape != value.shape
    ]
    faults = {"shapes differ": shapes} | ({"missing": keys[0], "unexpected": keys[1]} if strict else {})
    if any(faults.values()):
        listed = (f"{kind}: {first_few(keys)}" for kind, keys in faults.items() if keys)
        raise AccelError(f"The weights in {source} do not fit the model ({'; '.join(listed)}). {advice}")
    return keys


def assign(model: nn.Module, weights: Mapping[str, Any]) -> None:
    state = model.state_dict(keep_vars=True)  # it carries the metadata that tells layers their version
    for key in list(state):
        if plain_name(key) in weights:
            state[key] = weights[plain_name(key)]
        else:
            del state[key]
    try:
        result = model.load_state_dict(state, strict=False)
    except RuntimeError as error:  # a buffer's shape, which is not compared beforehand as some layers resize theirs
        raise AccelError(f"The weights do not fit the model, which is now partly loaded. {error}") from error
    if unread := getattr(
        result, "unexpected_keys", ()
    ):  # which layers give and do not take, as quantised ones do scales
        own = model.state_dict(keep_vars=True)
        if unlike := [key for key in unread if key in own and not _are_equal(own[key], state[key])]:
            raise AccelError(
                f"The model cannot load {first_few(unlike)}, and has other values there, so it is now partly loaded. "
                "Build it from the weights and the quantisation of the run that saved it."
            )


def _are_equal(own: object, saved: object) -> bool:
    return not (isinstance(own, Tensor) and isinstance(saved, Tensor)) or torch.equal(own.cpu(), saved.cpu())
