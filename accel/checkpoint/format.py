"""One checkpoint on disk: a folder of files, and a manifest with their sizes and checksums."""

import json
import os
import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from accel.checkpoint import tensor_file
from accel.errors import AccelError

FORMAT, VERSION = "accel-checkpoint", 1
MANIFEST, STATE, STATE_TENSORS = "manifest.json", "state.json", "state.safetensors"
OWN_FILE = re.compile(r"manifest\.json|state\.json|(state|model(-\d+)?)\.safetensors")


class DamagedError(AccelError):
    """Its message says what is wrong, without naming the checkpoint."""


@dataclass
class Content:
    step: int
    state: Any  # JSON, from the codec
    tensors: dict[str, dict[str, Tensor]]  # by file
    fetch: Callable[[Tensor], Tensor] = Tensor.detach  # gives each one's numbers, as it is about to be written


def model_file(number: int) -> str:
    return f"model-{number + 1}.safetensors" if number else "model.safetensors"


def write(folder: Path, content: Content, sequence: int) -> None:
    files = {
        name: _write_file(folder / name, tensor_file.serialise(tensors, content.fetch))
        for name, tensors in content.tensors.items()
    }
    files[STATE] = _write_file(folder / STATE, [json.dumps(content.state, separators=(",", ":")).encode()])
    manifest = {"format": FORMAT, "version": VERSION, "sequence": sequence, "step": content.step}
    manifest |= {"torch": str(torch.__version__), "files": files}
    _write_file(folder / MANIFEST, [json.dumps(manifest | {"crc32": _checksum(manifest)}, indent=1).encode()])


def read(folder: Path) -> Content:
    manifest = verify(folder)
    tensors = {name: tensor_file.read(folder / name) for name in manifest["files"] if name != STATE}
    return Content(manifest["step"], json.loads((folder / STATE).read_bytes()), tensors)


def verify(folder: Path, *, contents: bool = True) -> dict[str, Any]:
    """Returns the manifest. Without `contents`, the files are checked only for their sizes."""
    manifest = read_manifest(folder)
    for name, expected in manifest["files"].items():
        try:
            size = (folder / name).stat().st_size
            if size != expected["size"]:
                raise DamagedError(f"{name} has {size} bytes, not {expected['size']}")
            if contents and _checksum_of_file(folder / name) != expected["crc32"]:
                raise DamagedError(f"{name} does not match its checksum")
        except FileNotFoundError:
            raise DamagedError(f"{name} is missing") from None
    return manifest


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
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


def _write_file(path: Path, parts: Iterable[bytes | memoryview]) -> dict[str, int]:
    checksum = 0
    with open(path, "xb") as file:
        for part in parts:
            file.write(part)
            checksum = zlib.crc32(part, checksum)
        file.flush()
        os.fsync(file.fileno())
        return {"size": file.tell(), "crc32": checksum}


def _checksum_of_file(path: Path) -> int:
    checksum, buffer = 0, memoryview(bytearray(2**20))
    with open(path, "rb", buffering=0) as file:
        while count := file.readinto(buffer):
            checksum = zlib.crc32(buffer[:count], checksum)
    return checksum


def _checksum(manifest: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode())
