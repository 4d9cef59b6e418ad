"""One checkpoint on disk: a folder of files, and a manifest with their sizes and checksums."""

import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from accel.checkpoint import tensor_file
from accel.checkpoint.storage import Parts, Storage
from accel.errors import AccelError

FORMAT, VERSION = "accel-checkpoint", 1
MANIFEST, STATE, STATE_TENSORS = "manifest.json", "state.json", "state.safetensors"
OWN_FILE = re.compile(r"manifest\.json|state\.json|(state|model(-\d+)?)\.safetensors")


class DamagedError(AccelError):
    """A checkpoint is damaged. The message says how, without naming the checkpoint."""


@dataclass
class Content:
    """What one checkpoint holds."""

    step: int
    state: Any  # JSON, from the codec
    tensors: dict[str, dict[str, Tensor]]  # by file


def model_file(number: int) -> str:
    return f"model-{number + 1}.safetensors" if number else "model.safetensors"


def serialise(content: Content, numbers: Mapping[str, Iterable[Tensor]], sequence: int) -> Iterator[tuple[str, Parts]]:
    """A checkpoint's files, the manifest last. Each must be used up before the next is asked for.

    `numbers` gives each file's tensors in full and in `tensor_file.in_file_order`, since `content` may hold shards.
    """
    files: dict[str, dict[str, int]] = {}

    def recorded(name: str, parts: Parts) -> Parts:
        size = checksum = 0
        for part in parts:
            size, checksum = size + len(part), zlib.crc32(part, checksum)
            yield part
        files[name] = {"size": size, "crc32": checksum}

    for name, tensors in content.tensors.items():
        yield name, recorded(name, tensor_file.serialise(tensors, numbers[name]))
    yield STATE, recorded(STATE, [json.dumps(content.state, separators=(",", ":")).encode()])
    manifest = {"format": FORMAT, "version": VERSION, "sequence": sequence, "step": content.step}
    manifest |= {"torch": str(torch.__version__), "files": files}
    yield MANIFEST, [json.dumps(manifest | {"crc32": _checksum(manifest)}, indent=1).encode()]


def read(storage: Storage, folder: Path) -> Content:
    """Verifies a checkpoint, and returns its content. The tensors are mapped, not read."""
    manifest = verify(storage, folder)
    tensors = {name: tensor_file.read(storage.local_file(folder / name)) for name in manifest["files"] if name != STATE}
    return Content(manifest["step"], _read_json(storage, folder / STATE), tensors)


def verify(storage: Storage, folder: Path, *, contents: bool = True) -> dict[str, Any]:
    """Raises DamagedError, or returns the manifest. Without `contents`, it checks only the files' sizes."""
    manifest = read_manifest(storage, folder)
    for name, expected in manifest["files"].items():
        try:
            size = storage.size(folder / name)
            if size != expected["size"]:
                raise DamagedError(f"{name} has {size} bytes, not {expected['size']}")
            if contents and _checksum_of_file(storage, folder / name) != expected["crc32"]:
                raise DamagedError(f"{name} does not match its checksum")
        except FileNotFoundError:
            raise DamagedError(f"{name} is missing") from None
    return manifest


def read_manifest(storage: Storage, folder: Path) -> dict[str, Any]:
    try:
        manifest = _read_json(storage, folder / MANIFEST)
    except FileNotFoundError:
        raise DamagedError(f"{MANIFEST} is missing") from None
    except ValueError:
        raise DamagedError(f"{MANIFEST} is not valid JSON") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise DamagedError(f"{MANIFEST} is not accel's")
    if isinstance(manifest.get("version"), int) and manifest["version"] > VERSION:
        raise AccelError(
            f"{folder} has checkpoint format version {manifest['version']}, and this accel reads up to {VERSION}. "
            "Upgrade accel-torch."
        )
    if manifest.pop("crc32", None) != _checksum(manifest) or not all(map(OWN_FILE.fullmatch, manifest["files"])):
        raise DamagedError(f"{MANIFEST} does not match its checksum")
    return manifest


def _read_json(storage: Storage, path: Path) -> Any:
    with storage.open(path) as file:
        return json.load(file)


def _checksum_of_file(storage: Storage, path: Path) -> int:
    checksum = 0
    with storage.open(path) as file:
        while part := file.read(2**20):
            checksum = zlib.crc32(part, checksum)
    return checksum


def _checksum(manifest: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode())
