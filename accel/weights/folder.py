"""A folder of weights and configs, as `save_pretrained` writes it."""

import copy
import json
import re
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from accel.checkpoint import format, weights
from accel.checkpoint.storage import SEAL, Place, Storage, explaining_failure
from accel.errors import AccelError, first_few
from accel.model import adapters, hugging_face
from accel.tensors import size_in_bytes

# The files in a folder of weights, as the `save_pretrained` of transformers, diffusers and peft names them.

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
    size = sum(size_in_bytes(tensor) for tensors in files.values() for tensor in tensors.values())
    weight_map = {key: name for name, tensors in files.items() for key in tensors}
    return json.dumps({"metadata": {"total_size": size}, "weight_map": weight_map}, indent=2).encode()


# The small files that `save_pretrained` writes beside a model's weights. Each library writes its own.

_CONFIG, _GENERATION = "config.json", "generation_config.json"


def describe_weights(model: nn.Module, entries: Mapping[str, Tensor]) -> None:
    """Puts a transformers model's class and type in its config, as `save_pretrained` does.

    `from_pretrained` casts the weights to that type, and the script may save this config again.
    """
    base: Any = adapters.base_model_of(model)
    if hugging_face.is_transformers_model(base) and not adapters.is_peft_model(model):
        types = (entries[key].dtype for key in weights.parameters(model) if key in entries)
        base.config.dtype = next((dtype for dtype in types if dtype.is_floating_point), None)
        base.config.architectures = [type(base).__name__]


def write_configs(model: nn.Module, storage: Storage, path: Place) -> None:
    """Adds them to a folder that has the weights."""
    base: Any = adapters.base_model_of(model)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            if adapters.is_peft_model(model):
                adapters.write_config(model, Path(scratch))
            elif hugging_face.is_diffusers_model(base) and hasattr(base, "save_config"):
                base.save_config(scratch)
            elif hugging_face.is_transformers_model(base):
                _write_for_transformers(base, Path(scratch), has_generation=storage.is_file(path / _GENERATION))
        except (TypeError, ValueError) as error:
            raise AccelError(
                f"save_weights() has written the weights to {path}, but cannot write the model's config ({error}). "
                "Keep only what JSON can hold in it."
            ) from error
        for file in sorted(Path(scratch).iterdir()):
            storage.write_file(path / file.name, [file.read_bytes()])


def read_generation(model: nn.Module, storage: Storage, file: Place) -> dict[str, Any] | None:
    """The settings for `generate` that lie beside a file of weights, if the model has a use for them."""
    path = file.with_name(_GENERATION)
    return read_json(storage, path) if _generates(adapters.base_model_of(model)) and storage.is_file(path) else None


def adopt_generation(model: nn.Module, saved: Mapping[str, Any]) -> None:
    """Gives a model those settings, as `from_pretrained` does. What has been set on the model stays."""
    base: Any = adapters.base_model_of(model)
    vars(base.generation_config).update(vars(type(base.generation_config).from_dict({**saved})) | _set_on(base))


def _write_for_transformers(model: Any, scratch: Path, *, has_generation: bool) -> None:
    config = copy.deepcopy(model.config)
    if getattr(model, "is_remote_code", bool)():
        sys.modules["transformers.dynamic_module_utils"].custom_object_save(model, scratch, config=config)
    _save(config, scratch / _CONFIG)
    if not _generates(model):
        return
    generation = model.generation_config
    # A model that was built from its config, and then resumed, has not been given its base's settings.
    if not _set_on(model) and (of_base := _generation_of_base(model)):
        generation = of_base
    elif not _set_on(model) and has_generation:
        return
    _save(generation, scratch / _GENERATION)


def _generation_of_base(model: Any) -> Any:
    with suppress(OSError, ValueError):
        if model.config.name_or_path:
            return type(model.generation_config).from_pretrained(model.config.name_or_path, local_files_only=True)
    return None


def _save(config: Any, file: Path) -> None:
    try:
        config.save_pretrained(file.parent)
    except ValueError:  # it objects to settings that it would load, such as a temperature without sampling
        config.to_json_file(file)


def _generates(model: Any) -> bool:
    return hugging_face.is_transformers_model(model) and getattr(model, "generation_config", None) is not None


def _set_on(model: Any) -> dict[str, Any]:
    """The settings for `generate` that do not follow from the model's config."""
    default = vars(type(model.generation_config).from_model_config(model.config))
    own = vars(model.generation_config).items()
    return {name: value for name, value in own if not name.startswith("_") and value != default.get(name)}
