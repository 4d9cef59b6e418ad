"""The files in a folder of weights, as the `save_pretrained` of transformers, diffusers and peft names them."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from accel.checkpoint import format
from accel.checkpoint.storage import SEAL, Storage, explaining_failure
from accel.checkpoint.url import Place
from accel.errors import AccelError, first_few
from accel.tensors import size_in_bytes

SUFFIX = ".safetensors"


@dataclass(frozen=True)
class Naming:
    """What a library calls a model's files."""

    stem: str

    @property
    def single(self) -> str:
        return f"{self.stem}{SUFFIX}"

    @property
    def index(self) -> str:
        return f"{self.single}.index.json"


TRANSFORMERS, DIFFUSERS = Naming("model"), Naming("diffusion_pytorch_model")
ADAPTER, ADAPTER_CONFIG = f"adapter_model{SUFFIX}", "adapter_config.json"
_ADAPTERS = (ADAPTER, "adapter_model.bin")
_IN_ORDER_OF_CHOICE = (
    *(TRANSFORMERS.single, TRANSFORMERS.index, DIFFUSERS.index, DIFFUSERS.single),
    *("pytorch_model.bin", "pytorch_model.bin.index.json", f"{DIFFUSERS.stem}.bin.index.json", f"{DIFFUSERS.stem}.bin"),
)
# A variant, such as fp16, stands before a file's ending, or on either side of the word "index".
_VARIANT = re.compile(
    r"\.(\w+)(?=\.(?:safetensors|bin)$)|(?<=\.index)\.(\w+)(?=\.json$)|\.(?!safetensors|bin)(\w+)(?=\.index)"
)
_PIPELINE = "model_index.json"
_LFS_POINTER = b"version https://git-lfs"


def find_model(storage: Storage, folder: Place) -> Place | None:
    """The file of weights, or the index of such, that `from_pretrained` would take. Failing that, the only variant."""
    if plain := next((folder / name for name in _IN_ORDER_OF_CHOICE if storage.is_file(folder / name)), None):
        return plain
    names = sorted((file.name for file in storage.children(folder) if is_pretrained(file)), key=_rank_of, reverse=True)
    variants = {found[found.lastindex or 0]: name for name in names if (found := _VARIANT.search(name))}
    if len(variants) > 1:
        raise AccelError(f"{folder} has several variants of its weights: {first_few([*variants.values()])}. Give one.")
    return next((folder / name for name in variants.values()), None)


def find_adapter(storage: Storage, folder: Place) -> Place | None:
    return next((folder / name for name in _ADAPTERS if storage.is_file(folder / name)), None)


def find_component(storage: Storage, folder: Place, model: nn.Module) -> Place:
    """In a diffusers pipeline's folder, that of the model. Any other folder is returned as it is."""
    if not storage.is_file(folder / _PIPELINE):
        return folder
    listed = read_json(storage, folder / _PIPELINE).items()
    classes = {name: kind[1] for name, kind in listed if name.isidentifier() and isinstance(kind, list) and kind[1:]}
    own = [kind.__name__ for kind in type(model).__mro__]
    if len(fitting := [name for name, kind in classes.items() if kind in own]) != 1:
        raise AccelError(
            f"{folder} holds a whole pipeline, with {'several' if fitting else 'no'} {own[0]}. Give the folder of one "
            f"of its parts: {', '.join(fitting or [name for name, kind in classes.items() if kind])}."
        )
    return folder / fitting[0]


def has_diffusers_weights(storage: Storage, folder: Place) -> bool:
    return any(file.name.startswith(f"{DIFFUSERS.stem}.") for file in storage.children(folder))


def is_pretrained(file: Place) -> bool:
    """Whether the file has one of the names that `save_pretrained` gives to a model's weights or their index."""
    return _VARIANT.sub("", file.name) in _IN_ORDER_OF_CHOICE


def _rank_of(name: str) -> int:
    return _IN_ORDER_OF_CHOICE.index(_VARIANT.sub("", name))


def is_checkpoint(storage: Storage, folder: Place) -> bool:
    """Whether `acc.save` has written the folder, in which case it may have a model.safetensors too."""
    return storage.is_file(folder / format.STATE) and storage.is_file(folder / SEAL)


def is_index(file: Place) -> bool:
    return _VARIANT.sub("", file.name).endswith(".index.json") or file.name.endswith(".index.json")


def check_not_pointer(file: Place, start: bytes) -> None:
    """Raises if a file that begins so only stands for the real one."""
    if start.startswith(_LFS_POINTER):
        raise AccelError(
            f"{file} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository, or download the "
            "model with huggingface_hub.snapshot_download()."
        )


def read_json(storage: Storage, file: Place) -> dict[str, Any]:
    with explaining_failure("read", file), storage.open(file) as opened:
        check_not_pointer(file, text := opened.read())
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError, RecursionError) as error:
        raise AccelError(f"{file} is damaged ({error}). Copy or download it again.") from error


def read_index(storage: Storage, index: Place) -> dict[str, list[str]]:
    """The keys in each of the files that an index names, all of which are beside it."""
    keys_in: dict[str, list[str]] = {}
    with storage.open(index) as file:
        check_not_pointer(index, text := file.read())
        try:
            for key, name in json.loads(text)["weight_map"].items():
                if name.strip(".") == "" or set(name) & set("/\\\0"):
                    raise AccelError(f"{index} names {name!r}, which is no file in its own folder. Mend the index.")
                keys_in.setdefault(name, []).append(key)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise AccelError(f"{index} is damaged, or has no weight_map. Copy or download it again.") from error
    return keys_in


def index_of(files: Mapping[str, Mapping[str, Tensor]]) -> bytes:
    size = sum(size_in_bytes(each) for tensors in files.values() for each in tensors.values())
    weight_map = {key: name for name, tensors in files.items() for key in tensors}
    return json.dumps({"metadata": {"total_size": size}, "weight_map": weight_map}, indent=2).encode()
