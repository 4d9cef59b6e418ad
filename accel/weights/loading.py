"""`load_weights`, and its checks of the files."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from accel import torch_private
from accel.backends.base.runtime import DistributedRuntime
from accel.checkpoint import Checkpointer, LoadedKeys, Place, transfer, weights
from accel.checkpoint.storage import Storage, explaining_failure
from accel.checkpoint.store import resolve
from accel.comm.communicator import Communicator, digest_of
from accel.comm.stream import PIECE_BYTES, Destination, stream
from accel.errors import AccelError, differ, first_few
from accel.model import adapters, empty
from accel.model.adapters import Derivation, changeable_by_adapters, derived_change_to_base, plan_derivation
from accel.train import UpdateGroups
from accel.weights import folder, initialising
from accel.weights.folder import adopt_generation, read_generation
from accel.weights.reading import Match, WeightReader, match

# Finds files that fit a model key for key, and yet would not give it the weights that they stand for.


def check_any_match(entries: Mapping[str, Any], keys: LoadedKeys, source: Place) -> None:
    if keys.missing_keys and len(keys.unexpected_keys) == len(entries):
        theirs, ours = first_few(keys.unexpected_keys) or "it has none", first_few(keys.missing_keys)
        raise AccelError(
            f"load_weights() would load nothing: no key in {source} ({theirs}) is one of the model's ({ours}). "
            "Pass the module that they belong to, or rename them."
        )


def check_types(comm: Communicator, model: nn.Module, entries: Mapping[str, Any], source: Place) -> None:
    """Raises where a cast would not give a parameter the numbers that the file means, as with quantised weights."""
    params, plain = weights.parameters(model), weights.plainly_loaded(comm, model)
    scaled = {key.rpartition(".")[0] for key in entries.keys() - weights.own_entries(model).keys() if "scale" in key}
    for key, param in params.items():
        if not (isinstance(saved := entries.get(key), Tensor) and (param in plain or param.is_meta)):
            continue  # a layer that loads itself may know what to do
        is_same_kind = (saved.is_floating_point(), saved.is_complex()) == (
            param.is_floating_point(),
            param.is_complex(),
        )
        has_scale = saved.element_size() == 1 < param.element_size() and key.rpartition(".")[0] in scaled
        if has_scale or not (is_same_kind or (saved.is_floating_point() and param.is_complex())):
            raise AccelError(
                f"{key} is {saved.dtype} in {source}, and {param.dtype} in the model, so a cast would not give its "
                "values. If the file is quantised, open it with the library that wrote it, or load unquantised weights."
            )


def check_numbers(model: nn.Module, entries: Mapping[str, Any], reader: WeightReader, source: Place) -> None:
    """Reads through these entries, and raises if one has NaN, or numbers that the model's type cannot hold."""
    for key, own in _checked(model, entries).items():
        for piece in _pieces(reader, entries[key]):
            if piece.isnan().any():
                refuse_nan([key], source)
            if own.dtype == torch.float16 != piece.dtype and (piece.half().isinf() > piece.float().isinf()).any():
                raise AccelError(
                    f"In {source}, {key} holds numbers beyond the range of float16. Use precision: bf16-true, or keep "
                    "the weights in fp32."
                )


def find_loaded(model: nn.Module, entries: Mapping[str, Any], test: Callable[[Tensor], Tensor]) -> list[str]:
    """The entries of which this process now holds a number that passes `test`."""
    return [key for key, own in _checked(model, entries).items() if test(torch_private.local_part(own).detach()).any()]


def refuse_nan(keys: Sequence[str], source: Place) -> None:
    if keys:
        raise AccelError(
            f"In {source}, {first_few(keys)} holds NaN, so the run that wrote it had diverged, or the file is damaged. "
            "Load other weights."
        )


def check_ties(model: nn.Module, entries: Mapping[str, Any], reader: WeightReader) -> None:
    """Raises if the file has two values for one tied weight, of which `load_state_dict` would drop one."""
    first_keys: dict[Tensor, str] = {}
    for key, param in weights.parameters(model).items():
        if isinstance(entries.get(key), Tensor):
            first = first_keys.setdefault(param, key)
            if entries[first] is not entries[key] and not _are_equal(reader, entries[first], entries[key]):
                raise AccelError(
                    f"{first} and {key} are one tied weight in the model, and differ in the file. Untie them before "
                    "set_up(), as by `head.weight = nn.Parameter(torch.empty_like(head.weight))`."
                )


def check_adapter(model: nn.Module, entries: Mapping[str, Any], storage: Storage, file: Place) -> None:
    """Raises if the config beside an adapter's file gives its numbers another meaning than the model does."""
    if not storage.is_file(path := file.with_name(folder.ADAPTER_CONFIG)):
        return
    saved = folder.read_json(storage, path)
    if odd := adapters.unlike_scaling(model, saved):
        raise AccelError(
            f"The adapter in {file} was trained with another {first_few(odd)}. Build the model with its config, which "
            "peft.PeftConfig.from_pretrained() reads."
        )
    change = derived_change_to_base(saved.get("init_lora_weights"))
    in_file = {param for key, param in weights.parameters(model).items() if key in entries}
    if change != adapters.change_to_base(model) and not changeable_by_adapters(model) <= in_file:
        raise AccelError(
            f"The adapter in {file} has init_lora_weights={saved.get('init_lora_weights')!r}, and the model's has "
            "another. One of the two changes the base model's weights, so they belong to different bases. Build the "
            f"model with the adapter's config. For a base changed already, set that key to true in {path.name}."
        )


def _checked(model: nn.Module, entries: Mapping[str, Any]) -> dict[str, Tensor]:
    """The model's tensors in which NaN can only be a fault. Other buffers may hold it as a mark."""
    norms = (module for module in model.modules() if isinstance(module, torch_private.RunningNorm))
    tensors = {*model.parameters(), *(buffer for norm in norms for buffer in norm.buffers())}
    return {
        key: own
        for key, own in weights.own_entries(model).items()
        if isinstance(own, Tensor) and own in tensors
        if isinstance(saved := entries.get(key), Tensor) and saved.layout == torch.strided and saved.is_floating_point()
    }


def _are_equal(reader: WeightReader, first: Tensor, second: Tensor) -> bool:
    pairs = zip(_pieces(reader, first), _pieces(reader, second), strict=True)
    return all(torch.equal(ours, theirs.to(ours.dtype)) for ours, theirs in pairs)


def _pieces(reader: WeightReader, tensor: Tensor) -> Iterator[Tensor]:
    shape = tensor.shape or (1,)
    count = max(1, PIECE_BYTES // max(1, 4 * tensor.shape[1:].numel()))
    for start in range(0, shape[0] if tensor.numel() else 0, count):
        piece = torch.empty(min(count, shape[0] - start), *shape[1:], dtype=tensor.dtype, device="cpu")
        reader.read_rows(tensor, start, piece)
        yield piece


# Loads only a model's weights, with all processes.

_CALL = "load_weights()"
_ADVICE = "Check the file, or pass strict=False if only keys are missing or unexpected."


class _Source(NamedTuple):
    """What a process sees at the path. A path that is a file counts as the model's."""

    model: Place | None
    adapter: Place | None
    is_checkpoint: bool


class _Files(NamedTuple):
    storage: Storage
    reader: WeightReader
    file: Place | None  # only rank 0 is sure to see it, and only it has this
    is_pretrained: bool


class _Saved(NamedTuple):
    """Weights that are ready to be loaded. A checkpoint's have no `files`."""

    path: Place
    entries: dict[str, Any]
    receiver: transfer.Receiver
    files: _Files | None = None


def load_weights(
    runtime: DistributedRuntime,
    update_groups: UpdateGroups,
    checkpointer: Checkpointer,
    model: nn.Module,
    given: str | os.PathLike[str],
    strict: bool,
) -> LoadedKeys:
    """`Accelerator.load_weights`."""
    comm = runtime.accel_comm
    comm.run_or_raise_on_all(_CALL, lambda: initialising.check_model(_CALL, model))
    storage, path = comm.run_or_raise_on_all(_CALL, lambda: resolve(given, runtime.config.timeout))
    source = comm.run_or_raise_on_all(_CALL, lambda: None if comm.rank else _find_source(storage, path, model))
    kinds = source and (source.model == path, bool(source.model), bool(source.adapter), source.is_checkpoint)
    is_file, has_base, has_adapter, is_checkpoint = comm.broadcast_object(_CALL, kinds) or (False,) * 4

    if not is_file and (found := checkpointer.find_models(_CALL, given)):
        if (has_base or has_adapter) and not is_checkpoint:
            raise AccelError(
                f"{path} holds both checkpoints and a file of weights, which may differ. Give {_CALL} that file, or "
                "one checkpoint's folder."
            )
        saved = _best_fit(model, update_groups.models, found[0] or [{}])
        return _load(runtime, update_groups, model, _Saved(path, saved, found[1]), strict)
    if not (has_base or has_adapter):
        raise AccelError(
            f"There are no weights at {path}. Give a file, a save_pretrained folder, a checkpoint or a directory "
            "of them. For a model on the Hugging Face Hub, huggingface_hub.snapshot_download() gives its folder."
        )
    if has_base and has_adapter and not adapters.is_peft_model(model):
        raise AccelError(
            f"{path} holds a base model and an adapter, and this model has no place for the adapter. Wrap it with "
            "peft.get_peft_model() first. For the base alone, give its file or its index."
        )

    is_pretrained = not is_file or folder.is_index(path) or folder.is_pretrained(path)

    def load_file(pick: Callable[[_Source], Place | None]) -> LoadedKeys:
        with WeightReader(storage) as reader:
            entries, receiver = _open(runtime, reader, lambda: pick(source or _find_source(storage, path, model)))
            files = _Files(storage, reader, pick(source) if source else None, is_pretrained)
            return _load(runtime, update_groups, model, _Saved(path, entries, receiver, files), strict)

    base = load_file(lambda seen: seen.model) if has_base else LoadedKeys([], [])
    adapter = load_file(lambda seen: seen.adapter) if has_adapter else LoadedKeys([], [])
    return LoadedKeys(base.missing_keys + adapter.missing_keys, base.unexpected_keys + adapter.unexpected_keys)


def _find_source(storage: Storage, path: Place, model: nn.Module) -> _Source:
    with explaining_failure("read", path):
        if storage.is_file(path):
            return _Source(path, None, False)
        path = folder.find_component(storage, path, adapters.base_model_of(model))
        return _Source(
            folder.find_model(storage, path), folder.find_adapter(storage, path), folder.is_checkpoint(storage, path)
        )


def _load(
    runtime: DistributedRuntime, update_groups: UpdateGroups, model: nn.Module, saved: _Saved, strict: bool
) -> LoadedKeys:
    """Checks all that can be checked, and only then changes the model."""
    comm, path, files = runtime.accel_comm, saved.path, saved.files
    converter, is_pretrained = (files.reader.converter, files.is_pretrained) if files else (None, False)
    matched = comm.run_or_raise_on_all(
        _CALL, lambda: match(model, saved.entries, converter, is_pretrained=is_pretrained)
    )
    entries, is_base = matched.entries, bool(matched.optional) and not matched.is_adapter
    due = {key: param for key, param in weights.parameters(model).items() if key in entries}
    empties = set(empty.agree(comm, _CALL, [model]).values())
    # An empty parameter has nothing to lose, and is checked once it is filled. So a large model's files are read once.
    checked_later = {key: entry for key, entry in entries.items() if files is None or due.get(key) in empties}

    def check_fit() -> tuple[LoadedKeys, list[Derivation]]:
        check_types(comm, model, entries, path)
        keys = weights.compare(model, entries, strict=strict, source=path, advice=_ADVICE, optional=matched.optional)
        check_any_match(entries, keys, path)
        if matched.is_adapter:
            _check_base_is_filled(model, matched, empties)
        return keys, plan_derivation(model, {*due.values()}, empties) if is_base else []

    def check_files() -> dict[str, Any] | None:
        if files is None or files.file is None:
            return None
        checked_now = {key: entry for key, entry in entries.items() if key not in checked_later}
        check_numbers(model, checked_now, files.reader, path)
        check_ties(model, entries, files.reader)
        if matched.is_adapter:
            check_adapter(model, entries, files.storage, files.file)
        return read_generation(model, files.storage, files.file) if is_pretrained else None

    keys, derivations = comm.run_or_raise_on_all(_CALL, check_fit)
    generation = comm.broadcast_object(_CALL, comm.run_or_raise_on_all(_CALL, check_files))
    _fill(runtime, saved.receiver, model, entries)
    try:
        _check_loaded(comm, model, checked_later, saved)
    except AccelError:
        empty.make_empty_again(model, empties.intersection(due.values()))
        raise

    initialising.init_absent(runtime, _CALL, model, matched.optional if is_base else ())
    if derivations:
        initialising.derive_adapters(runtime, _CALL, model, derivations)
    if generation is not None:
        adopt_generation(model, generation)
    empty.guard(update_groups.models)
    return keys


def _check_loaded(comm: Communicator, model: nn.Module, entries: dict[str, Any], saved: _Saved) -> None:
    def find(test: Callable[[Tensor], Tensor]) -> list[str]:
        found = comm.all_gather_distinct(_CALL, find_loaded(model, entries, test))
        return [*dict.fromkeys(key for keys in found for key in keys)]

    if (files := saved.files) is None:
        refuse_nan(find(torch.isnan), saved.path)
    elif odd := {key: entries[key] for key in find(lambda numbers: ~numbers.isfinite())}:
        # Only the file tells an infinity that is meant from one that the cast has made.
        check = functools.partial(check_numbers, model, odd, files.reader, saved.path)
        comm.run_or_raise_on_all(_CALL, lambda: None if comm.rank else check())


def _best_fit(model: nn.Module, set_up: Sequence[nn.Module], options: list[dict[str, Any]]) -> dict[str, Any]:
    """Of a checkpoint's models, the one that this model was set up as, or else the one most like it."""
    if model in set_up and len(set_up) == len(options):
        return options[set_up.index(model)]
    own = {(key, getattr(value, "shape", None)) for key, value in weights.own_entries(model).items()}
    return max(
        options, key=lambda candidate: sum((key, getattr(v, "shape", None)) in own for key, v in candidate.items())
    )


def _open(
    runtime: DistributedRuntime, reader: WeightReader, find_file: Callable[[], Place | None]
) -> tuple[dict[str, Any], transfer.Receiver]:
    """The outline of the weights in rank 0's file, and what fills it in."""
    comm = runtime.accel_comm

    def open_file() -> None:
        if file := find_file():
            reader.open(file)

    comm.run_or_raise_on_all(_CALL, lambda: None if comm.rank else open_file())
    # Where each process needs everything, one read and a broadcast spare the storage.
    if comm.topology.is_sharded and comm.broadcast_object(_CALL, reader.can_read_parts):
        if comm.rank:
            with suppress(AccelError):  # the files may be on rank 0's host alone
                open_file()
        if not differ(comm.poll(_CALL, digest_of(reader.identity())).values):
            return reader.entries, _FileReceiver(runtime, reader, all_read=True)
    return transfer.broadcast_outline(comm, _CALL, reader.entries, 0), _FileReceiver(runtime, reader, all_read=False)


def _check_base_is_filled(model: nn.Module, matched: Match, empties: set[Tensor]) -> None:
    """Refuses an adapter for an empty base, whose later load would overwrite the layers that peft trains whole."""
    base = {param for key, param in weights.parameters(model).items() if key in matched.optional}
    if base and base <= empties:
        raise AccelError(f"{_CALL} got an adapter for a base model that is still empty. Load the base first.")


def _fill(runtime: DistributedRuntime, receiver: transfer.Receiver, model: nn.Module, entries: dict[str, Any]) -> None:
    comm = runtime.accel_comm
    due = {param for key, param in weights.parameters(model).items() if key in entries}
    comm.run_or_raise_on_all(_CALL, lambda: initialising.make_fillable(runtime, _CALL, model, due))
    # A receiver takes each tensor to one place, and peft's `modules_to_save` need theirs in a second.
    while entries:
        first_keys = {id(entry) if isinstance(entry, Tensor) else key: key for key, entry in reversed(entries.items())}
        now = set(first_keys.values())
        received = weights.receive(comm, receiver, model, {key: entry for key, entry in entries.items() if key in now})
        comm.run_or_raise_on_all(_CALL, lambda: weights.assign(model, received))  # noqa: B023
        entries = {key: entry for key, entry in entries.items() if key not in now}


class _FileReceiver(transfer.Receiver):
    """With `all_read`, each process reads its own rows from its `reader`. Else rank 0 reads all, and sends them."""

    def __init__(self, runtime: DistributedRuntime, reader: WeightReader, *, all_read: bool) -> None:
        super().__init__(runtime, _CALL, 0)
        self._reader, self._all_read = reader, all_read

    def _carry(self, routes: Sequence[tuple[Tensor, Destination | None]]) -> None:
        if self._all_read:
            self._comm.run_or_raise_on_all(_CALL, lambda: [self._read(*route) for route in routes])
        else:
            stream(self._comm, _CALL, routes, source=0, carrier=self._carrier, read=self._reader.read_rows)

    @torch.no_grad()
    def _read(self, saved: Tensor, destination: Destination | None) -> None:
        if destination is None or not destination.rows.numel():
            return
        own, first = torch.atleast_1d(destination.rows), destination.first_row
        if own.is_cpu and own.is_contiguous() and (own.dtype, own.shape[1:]) == (saved.dtype, saved.shape[1:]):
            return self._reader.read_rows(saved, first, own)
        count = max(1, PIECE_BYTES // (saved.shape[1:].numel() * saved.element_size()))
        buffer = torch.empty((min(count, len(own)), *saved.shape[1:]), dtype=saved.dtype, device="cpu")
        for start in range(first, first + len(own), count):
            self._reader.read_rows(saved, start, piece := buffer[: first + len(own) - start])
            destination.fill_from(piece, start)
