"""Reads saved weights, under the names and in the layout that a model has for them."""

import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor, nn

from accel.checkpoint import weights
from accel.checkpoint.format import DTYPES, MAX_HEADER_BYTES
from accel.checkpoint.storage import Place, Storage, explaining_failure
from accel.comm.stream import copy_rows
from accel.errors import AccelError, first_few
from accel.model import adapters, hugging_face
from accel.model.hugging_face import Conversion, Translation, outline_of
from accel.tensors import as_bytes
from accel.weights import folder

# Converts tensors between a model's layout and that of its files, each only when it is needed.


class Converter:
    """Keeps the results of only its latest conversion. `fetch` gives the whole numbers of a conversion's sources."""

    def __init__(self, fetch: Callable[[Sequence[Tensor]], Iterable[Tensor]]) -> None:
        self._fetch = fetch
        self._origins: dict[Tensor, tuple[Conversion, list[Tensor], str]] = {}
        self._latest: Conversion | None = None
        self._results: dict[str, Tensor] = {}

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor in self._origins

    def translate(self, entries: Mapping[str, Any], translation: Translation) -> dict[str, Any]:
        """The entries under their new keys. Those that are converted have no numbers: `compute` gives them."""
        translated = {translation.new_keys[key]: entry for key, entry in entries.items() if key in translation.new_keys}
        for conversion in translation.conversions:
            sources = [entries[key] for key in conversion.sources]
            try:
                outlines = conversion.run([*map(outline_of, sources)])
            except (RuntimeError, ValueError) as error:
                raise AccelError(
                    f"transformers cannot convert {first_few(conversion.sources)} ({error}). "
                    "Check that the model was built from the config that belongs to these weights."
                ) from error
            for key, outline in outlines.items():
                translated[key] = outline_of(outline)
                self._origins[translated[key]] = conversion, sources, key
        return translated

    def compute(self, outline: Tensor) -> Tensor:
        conversion, sources, key = self._origins[outline]
        if conversion is not self._latest:
            self._results = {}  # first, so that two are never held
            self._results, self._latest = conversion.run([*self._fetch(sources)]), conversion
        return self._results[key]


# Reads weights from a file or an index of files. Of safetensors, only the headers and the rows that are asked for.

# Besides those that accel writes.
_DTYPES = {name: dtype for dtype, name in DTYPES.items()} | {
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "C64": torch.complex64,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
}


class _Origin(NamedTuple):
    path: Place
    file: BinaryIO
    offset: int


class WeightReader(ExitStack):
    """Holds its files open until its `with` block ends, so that a save which replaces them changes nothing here.

    Attributes:
        entries: What the files hold. A tensor may have only its shape and type: `read_rows` gets its numbers.
        can_read_parts: Whether reading some rows costs less than reading all.
        converter: For tensors that are computed from those entries, which `read_rows` then takes too.
    """

    def __init__(self, storage: Storage) -> None:
        super().__init__()
        self.entries: dict[str, Any] = {}
        self.can_read_parts = True
        self.converter = Converter(self._read_whole)
        self._storage = storage
        self._origins: dict[Tensor, _Origin] = {}
        self._stamps: list[object] = []
        self.callback(delattr, self, "converter")  # its cycle would keep a file mapped, which Windows cannot replace

    def open(self, path: Place) -> None:
        """Adds the entries of a file, or of all that an index names."""
        if not folder.is_index(path):
            self.entries |= self._open_file(path)
            return
        with explaining_failure("read", path):
            keys_in = folder.read_index(self._storage, path)
            absent = [name for name in keys_in if not self._storage.is_file(path.with_name(name))]
        if absent:
            raise AccelError(f"{path} names files that are missing: {first_few(absent)}. Copy or download them too.")
        for name, keys in keys_in.items():
            held = self._open_file(path.with_name(name))
            if lacking := [key for key in keys if key not in held]:
                raise AccelError(f"{name} lacks {first_few(lacking)}, which {path} lists. Copy or download both again.")
            self.entries |= {key: held[key] for key in keys}

    def identity(self) -> object:
        """Is equal on processes that have opened the same files, and not merely files of the same names and shapes."""
        return self._stamps, [(key, entry.shape, entry.dtype) for key, entry in self.entries.items()]

    def read_rows(self, tensor: Tensor, first_row: int, out: Tensor) -> None:
        """Fills `out`, which is contiguous and on the host, with rows of one of the tensors."""
        if tensor not in self._origins:
            copy_rows(self.converter.compute(tensor) if tensor in self.converter else tensor, first_row, out)
            return
        path, file, offset = self._origins[tensor]
        with explaining_failure("read", path):
            file.seek(offset + first_row * out[0].nbytes)
            if file.readinto(as_bytes(out).numpy().data) != out.nbytes:  # type: ignore[attr-defined]
                raise AccelError(f"{path} was cut short while it was being read, so the model is partly loaded.")

    def _read_whole(self, tensors: Sequence[Tensor]) -> Iterator[Tensor]:
        for tensor in tensors:
            whole = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            if whole.numel():
                self.read_rows(tensor, 0, torch.atleast_1d(whole))
            yield whole

    def _open_file(self, path: Place) -> dict[str, Any]:
        with explaining_failure("read", path):
            file = self.enter_context(self._storage.open(path))
            folder.check_not_pointer(path, start := file.read(64))
            if start[8:9] != b"{":
                self.can_read_parts = False
                return weights.read_torch_file(self._storage.local_file(path), path)
            try:
                placed = _read_header(file)
            except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
                raise AccelError(f"{path} is damaged or cut short ({error}). Copy or download it again.") from error
            self._stamps.append(os.fstat(file.fileno()).st_mtime_ns if isinstance(path, Path) else str(path))
        self._origins |= {tensor: _Origin(path, file, offset) for tensor, offset in placed.values()}
        return {key: tensor for key, (tensor, _) in placed.items()}


def _read_header(file: BinaryIO) -> dict[str, tuple[Tensor, int]]:
    """Each tensor's outline and offset, in the file's order. The library reads only local files, and maps them."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    length = int.from_bytes(file.read(8), "little")
    if length > min(size, MAX_HEADER_BYTES):
        raise ValueError("its header is too long")
    header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    placed, used = {}, 0
    for key, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        if (dtype := _DTYPES.get(entry["dtype"])) is None:
            raise ValueError(f"{key} has the unknown type {entry['dtype']}")
        end = used + math.prod(entry["shape"]) * dtype.itemsize
        if entry["data_offsets"] != [used, end]:
            raise ValueError(f"the place of {key} does not fit its shape")
        placed[key], used = (torch.empty(entry["shape"], dtype=dtype, device="meta"), 8 + length + used), end
    if 8 + length + used != size:
        raise ValueError(f"it has {size:,} bytes, and its header tells of {8 + length + used:,}")
    return placed


# Decides which saved entry goes to which of a model's, as the library that built the model would.


class Match(NamedTuple):
    entries: dict[str, Any]  # the saved ones under the model's keys. One that has none there keeps its own
    optional: set[str]  # the model's keys that such a file need not have
    is_adapter: bool = False  # the file has only that


def match(model: nn.Module, saved: Mapping[str, Any], converter: Converter | None, *, is_pretrained: bool) -> Match:
    """Takes `saved` for the model's whole state, or if it has adapters, for those alone or for the rest alone.

    Args:
        model: The model to be loaded.
        saved: The entries of a file or a checkpoint.
        converter: With None, transformers and diffusers have no say.
        is_pretrained: Whether they are from a `save_pretrained` folder, which transformers may convert even if all
            its keys are the model's.
    """
    own = weights.own_entries(model)
    saved = weights.without_wrappers(saved, model)
    in_adapter_file = adapters.file_keys(model, own)
    if not saved.keys().isdisjoint(in_adapter_file.keys() - own.keys()):
        entries = {in_adapter_file.get(key, key): entry for key, entry in saved.items()}
        return Match(entries, own.keys() - in_adapter_file.values(), is_adapter=True)
    base_keys = adapters.base_keys(model, own)
    in_base = set(base_keys.values())
    if not saved.keys().isdisjoint(own.keys() - in_base):
        return Match(saved, set())

    base, optional = adapters.base_model_of(model), own.keys() - base_keys.keys()
    if converter is not None and hugging_face.is_transformers_model(base):
        optional |= {key for key, name in base_keys.items() if hugging_face.may_be_missing(base, name)}
        if is_pretrained or not in_base.issuperset(saved):
            saved = converter.translate(saved, hugging_face.from_file(base, saved, in_base))
    elif converter is not None and hugging_face.is_diffusers_model(base):
        saved = converter.translate(saved, hugging_face.from_diffusers_file(base, saved))
    entries = {key: saved[name] for key, name in base_keys.items() if name in saved}
    # peft's copy of a tied head has no entry under its own name.
    by_weight = {id(own[key]): entry for key, entry in entries.items()}
    tied = {name: by_weight[id(own[key])] for key, name in base_keys.items() if id(own[key]) in by_weight}
    entries |= {key: tied[name] for key, name in base_keys.items() if name in tied and id(own[key]) not in by_weight}
    return Match(entries | {key: entry for key, entry in saved.items() if key not in in_base}, optional)
