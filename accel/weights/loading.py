"""Loads only a model's weights, with all processes."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from accel.backend import Backend
from accel.checkpoint import Checkpointer, LoadedKeys, Place, resolve, transfer, weights
from accel.checkpoint.storage import Storage, explaining_failure
from accel.comm.communicator import digest_of
from accel.comm.stream import PIECE_BYTES, Destination, stream
from accel.errors import AccelError, differ, warn
from accel.model import adapters, empty
from accel.update import UpdateGroups
from accel.weights import file_checks, folder, initialising
from accel.weights.matching import Match, match
from accel.weights.reading import WeightReader

_CALL = "load_weights()"
_ADVICE = "Check the file, or pass strict=False if only keys are missing or unexpected."


def load_weights(
    backend: Backend,
    update_groups: UpdateGroups,
    checkpointer: Checkpointer,
    model: nn.Module,
    given: str | os.PathLike[str],
    strict: bool,
) -> LoadedKeys:
    """`Accelerator.load_weights`."""
    comm = backend.comm
    comm.run_or_raise_on_all(_CALL, lambda: initialising.check_model(_CALL, model))
    storage, path = comm.run_or_raise_on_all(_CALL, lambda: resolve(given, backend.config.timeout))
    files = comm.run_or_raise_on_all(_CALL, lambda: [] if comm.rank else _find_files(storage, path))
    is_file, has_files = comm.all_gather_object(_CALL, (files == [path], bool(files)))[0]

    with WeightReader(storage) as reader:
        if not is_file and (found := checkpointer.find_models(_CALL, given)):
            saved, courier, converter = _best_fit(model, update_groups.models, found[0] or [{}]), found[1], None
            if comm.rank == 0 and files and not folder.is_checkpoint(storage, path):
                warn(f"{_CALL} takes the newest checkpoint in {path}. For the weights beside that, give {files[0]}.")
        elif has_files:
            (saved, courier), converter = _open(backend, reader, storage, path, files), reader.converter
            if comm.rank == 0 and len(files) > 1 and files[0].name not in folder.ADAPTERS:
                for adapter in (each for each in files if each.name in folder.ADAPTERS):
                    warn(f"{_CALL} takes the base model in {path}. For the adapter, call it again with {adapter}.")
        else:
            raise AccelError(
                f"There are no weights at {path}. Give a file, a save_pretrained folder, a checkpoint or a directory "
                "of them. For a model on the Hugging Face Hub, huggingface_hub.snapshot_download() gives its folder."
            )
        is_pretrained = not is_file or folder.is_index(path)
        matched = comm.run_or_raise_on_all(_CALL, lambda: match(model, saved, converter, is_pretrained=is_pretrained))
        keys = comm.run_or_raise_on_all(_CALL, lambda: _compare(model, matched, path, strict))

        def check_meaning() -> None:
            weights.warn_if_none_match(matched.entries, keys, path)
            if converter is not None:
                file_checks.check_ties(model, matched.entries, reader, is_pretrained=is_pretrained)
            if converter is not None and matched.is_adapter:
                file_checks.check_adapter(model, storage, files[0])
            elif matched.optional and adapters.depend_on_base(model):
                warn(
                    f"peft has computed this kind of adapter from the weights that {_CALL} replaces. Add it once the "
                    "base model is filled, unless a saved adapter is loaded next."
                )

        comm.run_or_raise_on_all(_CALL, lambda: None if comm.rank else check_meaning())
        if matched.is_adapter:
            _check_base_is_filled(backend, model, matched)
        _fill(backend, courier, model, matched.entries)

    initialising.init_absent(backend, _CALL, model, () if matched.is_adapter else matched.optional)
    empty.guard(update_groups.models)
    return keys


def _find_files(storage: Storage, path: Place) -> list[Place]:
    with explaining_failure("read", path):
        return [path] if storage.is_file(path) else folder.find_weights(storage, path)


def _best_fit(model: nn.Module, set_up: Sequence[nn.Module], options: list[dict[str, Any]]) -> dict[str, Any]:
    """Of a checkpoint's models, the one that this model was set up as, or else the one most like it."""
    if model in set_up and len(set_up) == len(options):
        return options[set_up.index(model)]
    own = {(key, getattr(value, "shape", None)) for key, value in weights.own_entries(model).items()}
    return max(options, key=lambda each: sum((key, getattr(v, "shape", None)) in own for key, v in each.items()))


def _open(
    backend: Backend, reader: WeightReader, storage: Storage, path: Place, files: Sequence[Place]
) -> tuple[dict[str, Any], transfer.Courier]:
    """The outline of the weights in the first of rank 0's `files`, and what fills it in."""
    comm = backend.comm
    comm.run_or_raise_on_all(_CALL, lambda: None if comm.rank else reader.open(files[0]))
    # Where each process needs everything, one read and a broadcast spare the storage.
    if comm.topology.is_sharded and comm.all_gather_object(_CALL, reader.can_read_parts)[0]:
        if comm.rank:
            with suppress(AccelError, IndexError):  # the files may be on rank 0's host alone
                reader.open(_find_files(storage, path)[0])
        if not differ(comm.all_gather_object(_CALL, digest_of(reader.identity()))):
            return reader.entries, _FileCourier(backend, reader, all_read=True)
    return transfer.broadcast_outline(comm, _CALL, reader.entries, 0), _FileCourier(backend, reader, all_read=False)


def _compare(model: nn.Module, matched: Match, path: Place, strict: bool) -> LoadedKeys:
    return weights.compare(
        model, matched.entries, strict=strict, source=path, advice=_ADVICE, optional=matched.optional
    )


def _check_base_is_filled(backend: Backend, model: nn.Module, matched: Match) -> None:
    """Refuses an adapter for an empty base, whose later load would overwrite the layers that peft trains whole."""
    base = {each for key, each in weights.parameters(model).items() if key in matched.optional}
    if base and base.issubset(empty.agree(backend.comm, _CALL, [model]).values()):
        raise AccelError(f"{_CALL} got an adapter for a base model that is still empty. Load the base first.")


def _fill(backend: Backend, courier: transfer.Courier, model: nn.Module, entries: dict[str, Any]) -> None:
    comm = backend.comm
    due = {each for key, each in weights.parameters(model).items() if key in entries}
    comm.run_or_raise_on_all(_CALL, lambda: initialising.make_fillable(backend, _CALL, model, due))
    # A delivery takes each tensor to one place, and peft's `modules_to_save` need theirs in a second.
    while entries:
        first_keys = {id(each) if isinstance(each, Tensor) else key: key for key, each in reversed(entries.items())}
        now = set(first_keys.values())
        received = weights.receive(comm, courier, model, {key: each for key, each in entries.items() if key in now})
        comm.run_or_raise_on_all(_CALL, lambda: weights.assign(model, received))  # noqa: B023
        entries = {key: each for key, each in entries.items() if key not in now}


class _FileCourier(transfer.Courier):
    """With `all_read`, each process reads its own rows from its `reader`. Else rank 0 reads all, and sends them."""

    def __init__(self, backend: Backend, reader: WeightReader, *, all_read: bool) -> None:
        super().__init__(backend, _CALL, 0)
        self._reader, self._all_read = reader, all_read

    def _carry(self, routes: Sequence[tuple[Tensor, Destination | None]]) -> None:
        if self._all_read:
            self._comm.run_or_raise_on_all(_CALL, lambda: [self._read(*route) for route in routes])
        else:
            stream(self._comm, _CALL, routes, 0, self._carrier, self._reader.read_rows)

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
