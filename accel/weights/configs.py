"""The small files that `save_pretrained` writes beside a model's weights. Each library writes its own."""

import copy
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from accel.checkpoint import Place, weights
from accel.checkpoint.storage import Storage
from accel.errors import AccelError
from accel.model import adapters, hugging_face
from accel.weights import folder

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


def write(model: nn.Module, storage: Storage, path: Place) -> None:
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
    return (
        folder.read_json(storage, path) if _generates(adapters.base_model_of(model)) and storage.is_file(path) else None
    )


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
