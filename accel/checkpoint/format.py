"""One checkpoint's files: the run that they belong to, the tensors, and the manifest."""

import hashlib
import itertools
import json
import os
import secrets
import weakref
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from accel.checkpoint.connection import REQUEST_BYTES
from accel.checkpoint.local import LocalStorage
from accel.checkpoint.storage import OWN_FILE, SEAL, Parts, Place, Storage, Url
from accel.comm.heartbeat import note_progress
from accel.comm.stream import copy_rows
from accel.errors import AccelError
from accel.tensors import as_bytes, size_in_bytes

# Which run a checkpoint belongs to.


class Lineage(NamedTuple):
    """A run's identity: the job that is writing, and the jobs whose checkpoints it goes on from.

    One name for the whole run would not do. Two jobs that start from one checkpoint would then remove each other's.
    """

    job: str
    earlier_jobs: frozenset[str] = frozenset()

    @classmethod
    def new(cls) -> Self:
        return cls(secrets.token_hex(8))  # from the system, so it neither follows nor moves a seeded generator

    @classmethod
    def of(cls, folder: Place, manifest: Mapping[str, Any]) -> Self:
        """That of a checkpoint. Those of one directory that name no job count as one job's."""
        directory = str(folder.resolve().parent).encode(errors="backslashreplace")
        unnamed = hashlib.blake2b(directory, digest_size=8).hexdigest()
        return cls(manifest.get("job", unnamed), frozenset(manifest.get("earlier_jobs", ())))

    def for_manifest(self) -> dict[str, Any]:
        return {"job": self.job, "earlier_jobs": sorted(self.earlier_jobs)}

    def includes(self, other: "Lineage") -> bool:
        """Whether a checkpoint with the lineage `other` is this run's."""
        return other.job == self.job or other.job in self.earlier_jobs

    def after_loading(self, loaded: "Lineage") -> "Lineage":
        return Lineage(self.job, (self.earlier_jobs | loaded.earlier_jobs | {loaded.job}) - {self.job})


# Files of tensors, in the safetensors format.

MAX_HEADER_BYTES = 100_000_000  # the library opens no file with more
_METADATA = "__metadata__"
_ORIGIN = "_file_and_offset"
DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def is_storable(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and value.dtype in DTYPES and not value.is_nested


def check_storable(tensors: Mapping[str, Tensor]) -> None:
    """Raises unless these tensors make a file that can be read back."""
    for name, tensor in tensors.items():
        if name == _METADATA or not _is_utf_8(name):
            raise AccelError(f"save() cannot store a tensor named {name!a}, as safetensors cannot read it. Rename it.")
        if tensor.is_meta and tensor.numel():
            raise AccelError(
                f"save() cannot store {name}, which is on the meta device. Give it values, or leave it out."
            )
    if len(_header(tensors)) > MAX_HEADER_BYTES:
        raise AccelError(
            f"save() cannot store {len(tensors):,} separate tensors, such as {next(reversed([*tensors]))}: their names "
            f"and shapes pass safetensors' limit of {MAX_HEADER_BYTES:,} bytes. Stack them, or use .tolist()."
        )


def in_file_order(tensors: Mapping[str, Tensor]) -> list[Tensor]:
    """The tensors that have any numbers, in the order in which a file holds them."""
    return [tensors[name] for name in _names_in_order(tensors) if tensors[name].numel()]


def serialise(tensors: Mapping[str, Tensor], numbers: Iterable[Tensor]) -> Iterator[bytes | memoryview]:
    """A file's bytes, a tensor at a time. The library's writer needs all on the CPU at once, and none tied.

    `tensors` gives the names, types and shapes, and `numbers` the values, `in_file_order`.
    """
    header = _header(tensors)
    yield len(header).to_bytes(8, "little") + header
    for tensor in numbers:
        raw = as_bytes(tensor.detach().cpu().resolve_neg()).numpy().data
        for start in range(0, len(raw), REQUEST_BYTES):
            yield raw[start : start + REQUEST_BYTES]


def tensor_starts(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """The byte at which each tensor begins in what `serialise` gives."""
    names = _names_in_order(tensors)
    sizes = (size_in_bytes(tensors[name]) for name in names)
    return dict(zip(names, itertools.accumulate(sizes, initial=8 + len(_header(tensors))), strict=False))


def read_tensors(path: Path) -> dict[str, Tensor]:
    """A file's tensors by name. They are mapped, not read: `read_rows` gets their numbers."""
    from safetensors.torch import load_file

    with open(path, "rb") as file:
        tensors = load_file(path if _is_utf_8(str(path)) else f"/dev/fd/{file.fileno()}")  # it takes no other name
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        kept = _OpenFile(path, os.dup(file.fileno()))
        for name, tensor in tensors.items():
            vars(tensor)[_ORIGIN] = (kept, file.tell() + header[name]["data_offsets"][0])
    return tensors


def read_rows(tensor: Tensor, first_row: int, out: Tensor) -> None:
    """Fills `out` with rows of a tensor. Pages read through the mapping would stay, and add up to the file."""
    if _ORIGIN in vars(tensor):
        file, offset = vars(tensor)[_ORIGIN]
        file.read_into(out, offset + first_row * out[0].nbytes)
    else:
        copy_rows(tensor, first_row, out)


class _OpenFile:
    """A file that stays readable for as long as its tensors live, even if another job's save removes it."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self._path, self._file = path, os.fdopen(descriptor, "rb")
        weakref.finalize(self, self._file.close)

    def read_into(self, out: Tensor, offset: int) -> None:
        try:
            self._file.seek(offset)
            if self._file.readinto(as_bytes(out).numpy().data) == out.nbytes:
                return
            fault = "it was cut short. Give each job a directory of its own"
        except OSError as error:
            fault = f"reading it failed ({error.strerror or error}). Check the disk"
        raise AccelError(f"{self._path} could be loaded only in part, as {fault}, and load again.")


def _header(tensors: Mapping[str, Tensor]) -> bytes:
    header: dict[str, object] = {_METADATA: {"format": "pt"}}
    offset = 0
    for name in _names_in_order(tensors):
        tensor = tensors[name]
        span = [offset, offset := offset + tensor.numel() * tensor.element_size()]
        header[name] = {"dtype": DTYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    return text + b" " * (-len(text) % 8)


def _is_utf_8(text: str) -> bool:
    return text.encode(errors="replace").decode() == text


def _names_in_order(tensors: Mapping[str, Tensor]) -> list[str]:
    return sorted(tensors, key=lambda name: -tensors[name].element_size())  # so that each is aligned


# One checkpoint on disk: a folder of files, and a manifest with their sizes and checksums.

FORMAT = "accel-checkpoint"
WHOLE, SHARDED = 1, 2  # the format's versions
MANIFEST, STATE, STATE_TENSORS, INDEX = SEAL, "state.json", "state.safetensors", "index.json"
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
    parts = {name: serialise(tensors, numbers[name]) for name, tensors in content.tensors.items()}
    files = {name: add_file(storage, draft / name, file_parts) for name, file_parts in parts.items()}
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
    tensors = {name: read_tensors(copy) for name, copy in copies.items() if name != STATE}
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


def verify_file(storage: Storage, file: Place, expected: Mapping[str, int]) -> None:
    with missing_as_damage(file.name):
        if (size := storage.size(file)) != expected["size"]:
            raise DamagedError(f"{file.name} has {size} bytes, not {expected['size']}")
        if _checksum_of_file(storage, file) != expected["crc32"]:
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
            note_progress()
    return checksum


def _checksum(manifest: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode())
