"""The files in a folder of weights, as transformers' and peft's `save_pretrained` name them."""

import json
from collections.abc import Mapping

from torch import Tensor

from accel.checkpoint import format
from accel.checkpoint.storage import SEAL, Storage
from accel.checkpoint.url import Place
from accel.errors import AccelError
from accel.tensors import size_in_bytes

SUFFIX = ".safetensors"
MODEL, INDEX, ADAPTER = f"model{SUFFIX}", f"model{SUFFIX}.index.json", f"adapter_model{SUFFIX}"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTERS = (ADAPTER, "adapter_model.bin")
_IN_ORDER_OF_CHOICE = (MODEL, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json", *ADAPTERS)


def find_weights(storage: Storage, folder: Place) -> list[Place]:
    """A folder's files of weights and indexes of such. The first is the one that `from_pretrained` would take."""
    return [folder / name for name in _IN_ORDER_OF_CHOICE if storage.is_file(folder / name)]


def is_checkpoint(storage: Storage, folder: Place) -> bool:
    """Whether `acc.save` has written the folder, in which case it may have a `MODEL` too."""
    return storage.is_file(folder / format.STATE) and storage.is_file(folder / SEAL)


def is_index(file: Place) -> bool:
    return file.name.endswith(".index.json")


def read_index(storage: Storage, index: Place) -> dict[str, list[str]]:
    """The keys in each of the files that an index names, all of which are beside it."""
    keys_in: dict[str, list[str]] = {}
    with storage.open(index) as file:
        try:
            for key, name in json.loads(file.read())["weight_map"].items():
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
