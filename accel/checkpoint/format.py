"""One checkpoint on disk: a folder of files, and a manifest with their sizes and checksums."""

import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from accel.checkpoint import tensor_file
from accel.checkpoint.connection import REQUEST_BYTES
from accel.checkpoint.lineage import Lineage
from accel.checkpoint.local import LocalStorage
from accel.checkpoint.storage import SEAL, Parts, Storage
from accel.checkpoint.url import Place, Url
from accel.errors import AccelError

FORMAT = "accel-checkpoint"
WHOLE, SHARDED = 1, 2  # the format's versions
MANIFEST, STATE, STATE_TENSORS, INDEX = SEAL, "state.json", "state.safetensors", "index.json"
OWN_FILE = re.compile(r"(manifest|state|index)\.json|(state|model(-\d+)?|shard-\d+)\.safetensors")
Files = dict[str, dict[str, int]]  # each one's size and checksum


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


def write(storage: Storage, draft: Place, content: Content, numbers: Mapping[str, Iterable[Tensor]]) -> Files:
    """Adds all the files of a checkpoint in format 1 but its manifest.

    `numbers` gives each file's tensors in full and in `tensor_file.in_file_order`, since `content` may hold shards.
    """
    parts = {name: tensor_file.serialise(tensors, numbers[name]) for name, tensors in content.tensors.items()}
    files = {name: add_file(storage, draft / name, each) for name, each in parts.items()}
    return files | {STATE: add_file(storage, draft / STATE, [as_json(content.state)])}


def add_file(storage: Storage, file: Place, parts: Parts) -> dict[str, int]:
    """Adds a file to a draft, and returns its entry in the manifest."""
    entry = {"size": 0, "crc32": 0}

    def recorded() -> Parts:
        for part in parts:
            entry.update(size=entry["size"] + len(part), crc32=zlib.crc32(part, entry["crc32"]))
            yield part

    storage.add(file, recorded())
    return entry


def as_json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def manifest_of(files: Files, version: int, step: int, sequence: int, lineage: Lineage) -> bytes:
    manifest = {"format": FORMAT, "version": version, "sequence": sequence, "step": step}
    manifest |= lineage.for_manifest() | {"torch": str(torch.__version__), "files": files}
    return json.dumps(manifest | {"crc32": _checksum(manifest)}, indent=1).encode()


def is_sharded(manifest: Mapping[str, Any]) -> bool:
    return bool(manifest["version"] == SHARDED)


def read(storage: Storage, folder: Place, manifest: Mapping[str, Any]) -> Content:
    """Verifies a checkpoint in format 1, and returns its content. The tensors are mapped, not read."""
    copies = {name: verified_copy(storage, folder / name, expected) for name, expected in manifest["files"].items()}
    tensors = {name: tensor_file.read(copy) for name, copy in copies.items() if name != STATE}
    return Content(manifest["step"], _read_json(LocalStorage(), copies[STATE]), tensors)


def verified_copy(storage: Storage, file: Place, expected: Mapping[str, int]) -> Path:
    """The file on this host. What is behind a URL is downloaded once, and checked here."""
    with missing_as_damage(file.name):
        copy = storage.local_file(file)
    verify_file(LocalStorage(), copy, expected)
    return copy


def verify(storage: Storage, folder: Place) -> None:
    """Raises DamagedError unless the checkpoint is whole."""
    for name, expected in read_manifest(storage, folder)["files"].items():
        verify_file(storage, folder / name, expected)


def verify_file(storage: Storage, file: Place, expected: Mapping[str, int], *, contents: bool = True) -> None:
    with missing_as_damage(file.name):
        if (size := storage.size(file)) != expected["size"]:
            raise DamagedError(f"{file.name} has {size} bytes, not {expected['size']}")
        if contents and _checksum_of_file(storage, file) != expected["crc32"]:
            raise DamagedError(f"{file.name} does not match its checksum")


@contextmanager
def missing_as_damage(name: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise DamagedError(f"{name} is missing") from None


def read_manifest(storage: Storage, folder: Place) -> dict[str, Any]:
    try:
        manifest = _read_json(storage, folder / MANIFEST)
    except FileNotFoundError:
        raise DamagedError(f"{MANIFEST} is missing") from None
    except ValueError:
        raise DamagedError(f"{MANIFEST} is not valid JSON") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise DamagedError(f"{MANIFEST} is not accel's")
    if isinstance(manifest.get("version"), int) and manifest["version"] > SHARDED:
        raise AccelError(
            f"{folder} has checkpoint format version {manifest['version']}, and this accel reads up to {SHARDED}. "
            "Upgrade accel-torch."
        )
    if manifest.pop("crc32", None) != _checksum(manifest) or not all(map(OWN_FILE.fullmatch, manifest["files"])):
        raise DamagedError(f"{MANIFEST} does not match its checksum")
    return manifest


def _read_json(storage: Storage, path: Place) -> Any:
    with storage.open(path) as file:
        return json.load(file)


def _checksum_of_file(storage: Storage, path: Place) -> int:
    size = REQUEST_BYTES if isinstance(path, Url) else 2**18  # which stays in the processor's cache
    checksum, buffer = 0, memoryview(bytearray(size))
    with storage.open(path) as file:
        while count := file.readinto(buffer):  # type: ignore[attr-defined]
            checksum = zlib.crc32(buffer[:count], checksum)
    return checksum


def _checksum(manifest: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode())
