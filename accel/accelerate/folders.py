"""The folder of `save_state`: accel's checkpoint in a subfolder, beside the weights and whatever hooks write."""

import json
import random
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy
import torch
from accelerate import utils

from accel.accelerate.loader import other_size_error
from accel.accelerate.scaler import Scaler
from accel.accelerate.training import Training
from accel.accelerator import Accelerator
from accel.errors import AccelError

CHECKPOINT = "accel"
Hook = Callable[..., object]


def numbered(folder: Path, stem: str, number: int, suffix: str) -> Path:
    return folder / f"{stem}{f'_{number}' if number else ''}{suffix}"


def is_saved(folder: Path) -> bool:
    return (folder / CHECKPOINT).is_dir() or (folder / "random_states_0.pkl").is_file()


def list_automatic(directory: Path) -> dict[int, Path]:
    """The whole folders that `automatic_checkpoint_naming` has made, by their numbers, the oldest first."""
    found = (re.fullmatch(r"checkpoint_(\d+)", path.name) for path in directory.glob("*") if is_saved(path))
    return dict(sorted((int(match[1]), directory / match[0]) for match in found if match))


def remove_oldest(directory: Path, keep: int) -> None:
    for folder in [*list_automatic(directory).values()][: -max(1, keep)]:
        shutil.rmtree(folder)


def save(training: Training, folder: Path, hooks: Sequence[Hook], *, is_safe: bool) -> None:
    """Where the main process holds all the state, it waits for no other, since those may not come."""
    acc = training.acc
    is_shared_out = acc.is_sharded or acc.config.shard_optimizer
    folder.mkdir(parents=True, exist_ok=True)
    weights = [{} if acc.is_sharded else model.state_dict() for model in training.models]
    for hook in hooks:
        hook([*training.models], weights, str(folder))
    if is_shared_out or acc.is_main:  # hooks are how a script keeps a frozen base out
        extra = {"micro_batches": training.micro_batches, "processes": acc.data_size}
        acc.save(folder, name=CHECKPOINT, extra=extra, frozen=not hooks, alone=not is_shared_out)
    if acc.is_sharded:  # a hook may have taken weights out on the main process alone
        weights = acc.broadcast(weights)
    for number, state in enumerate(weights):
        if acc.is_sharded:
            acc.save_weights(training.models[number], numbered(folder, "model", number, ".safetensors"))
        elif acc.is_main:
            name = ("model", number, ".safetensors") if is_safe else ("pytorch_model", number, ".bin")
            utils.save(state, numbered(folder, *name), safe_serialization=is_safe)
    own: dict[str, Any] = {"is_by_hand": training.is_by_hand, "micro_batches": training.micro_batches}
    if acc.rank and not any(acc.window(own.optimizer).step is None for own in training.optimizers):
        own |= {"python": random.getstate(), "numpy": numpy.random.get_state()}
    _own_file(folder, acc.rank).write_text(json.dumps(own, default=numpy.ndarray.tolist))


def _own_file(folder: Path, rank: int) -> Path:
    return folder / f"accel_rank_{rank}.json"


def load(training: Training, folder: Path) -> None:
    acc, file = training.acc, _own_file(folder, training.acc.rank)
    own = json.loads(file.read_bytes()) if file.is_file() else {}
    if acc.broadcast(own.get("is_by_hand", False)):
        training.set_steps(training.steps, is_by_hand=True)
    training.get_ready()
    batches = acc.batches_per_update
    extra = acc.load(folder / CHECKPOINT)
    if extra is None:
        raise AccelError(f"The save of {folder} was cut short. Load an earlier folder.")
    training.micro_batches, training.has_changed_size = extra["micro_batches"], acc.batches_per_update != batches
    if training.has_changed_size and any(loader.is_length_read for loader in training.loaders.values()):
        raise other_size_error(acc)
    for loader in training.loaders.values():
        share = loader.share
        loader.resumed_at = share.batches_done if share.has_trained else None
    if "python" in own and (own["micro_batches"], acc.data_size) == (extra["micro_batches"], extra["processes"]):
        version, words, gauss = own["python"]
        random.setstate((version, tuple(words), gauss))
        numpy.random.set_state(tuple(own["numpy"]))


def load_weights(acc: Accelerator, folder: Path, models: Sequence[Any], strict: bool) -> None:
    for number, model in enumerate(models):
        file = numbered(folder, "model", number, ".safetensors")
        acc.load_weights(model, file if file.exists() else numbered(folder, "pytorch_model", number, ".bin"), strict)


def load_accelerates(
    training: Training, folder: Path, models: Sequence[Any], objects: Sequence[Any], strict: bool
) -> None:
    """Loads a folder that Accelerate wrote, with no code run from it. It has no place in the data."""
    acc = training.acc
    training.get_ready()
    saved_objects = len([*folder.glob("custom_checkpoint_*.pkl")])
    if saved_objects != len(objects):
        raise AccelError(f"{folder} holds {saved_objects} registered object(s), and the script has {len(objects)}.")
    files = {
        **{numbered(folder, "optimizer", number, ".bin"): own for number, own in enumerate(training.optimizers)},
        **{numbered(folder, "scheduler", number, ".bin"): own for number, own in enumerate(training.schedulers)},
        **{folder / f"custom_checkpoint_{number}.pkl": own for number, own in enumerate(objects)},
    }
    if (folder / "scaler.pt").is_file():
        files[folder / "scaler.pt"] = Scaler(training)
    states = [(owner, _read(file)) for file, owner in files.items()]
    load_weights(acc, folder, models, strict)
    for owner, state in states:
        owner.load_state_dict(state)
    if (file := folder / f"random_states_{acc.rank}.pkl").is_file():
        generators = _read(file)
        random.setstate(generators["random_state"])
        numpy.random.set_state(generators["numpy_random_seed"])
        torch.set_rng_state(generators["torch_manual_seed"])


def _read(file: Path) -> Any:
    try:
        return utils.load(file, map_location="cpu", weights_only=True)
    except FileNotFoundError:
        raise AccelError(f"{file} is missing. Prepare what the run that saved this folder had, and no more.") from None
    except Exception as error:
        raise AccelError(
            f"{file} is damaged, or holds objects that could run code as they load. If you trust it, load it with "
            "Accelerate, and save only tensors and plain values."
        ) from error
