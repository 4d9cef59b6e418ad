"""Writes only a model's weights, as other tools read them. Rank 0 does, and gathers each tensor when its turn comes."""

import itertools
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from torch import Tensor, nn

from accel.backends.base.runtime import DistributedRuntime
from accel.checkpoint import Place, transfer, weights
from accel.checkpoint.format import check_storable, in_file_order, is_storable, serialise
from accel.checkpoint.storage import Storage, explaining_failure
from accel.checkpoint.store import resolve
from accel.errors import AccelError, first_few
from accel.model import adapters, empty, hugging_face
from accel.tensors import size_in_bytes
from accel.train import UpdateGroups
from accel.weights import folder, initialising
from accel.weights.folder import describe_weights, write_configs
from accel.weights.reading import Converter

FILE_BYTES = 5 * 10**9  # a model that is larger gets several files and an index
_CALL = "save_weights()"


def save_weights(
    runtime: DistributedRuntime, update_groups: UpdateGroups, model: nn.Module, given: str | os.PathLike[str]
) -> None:
    """`Accelerator.save_weights`."""
    comm = runtime.accel_comm
    comm.run_or_raise_on_all(_CALL, lambda: initialising.check_model(_CALL, model))
    storage, path = comm.run_or_raise_on_all(_CALL, lambda: resolve(given, runtime.config.timeout))
    empty.refuse(_CALL, empty.agree(comm, _CALL, [model]))
    update_groups.align_replicas(_CALL)
    if update_groups.master_weights():
        for group in update_groups.groups:
            group.refresh()
    masters, entries = update_groups.master_weights(), weights.own_entries(model)
    entries |= {key: masters[param] for key, param in weights.parameters(model).items() if param in masters}
    comm.run_or_raise_on_all(_CALL, lambda: _check(entries))
    comm.check_layout(_CALL, entries)
    gatherer = transfer.Gatherer(runtime, _CALL, entries.values())

    def write_or_serve() -> None:
        if comm.rank:
            return gatherer.serve()
        try:
            with explaining_failure("write", path):
                _Writer(storage, gatherer).write(model, entries, path)
        finally:
            gatherer.finish()

    if path.suffix != folder.SUFFIX:
        describe_weights(model, entries)
    comm.run_or_raise_on_all(_CALL, write_or_serve)


def _check(entries: Mapping[str, Tensor]) -> None:
    if unfit := [key for key, entry in entries.items() if not is_storable(entry)]:
        raise AccelError(
            f"{_CALL} writes only dense tensors of real numbers, and cannot hold {first_few(unfit)}. "
            "Use acc.save(directory), or torch.save with acc.state_dict(model)."
        )
    check_storable(entries)


class _Writer:
    def __init__(self, storage: Storage, gatherer: transfer.Gatherer) -> None:
        self._storage, self._gatherer = storage, gatherer
        self._converter = Converter(
            lambda sources: (tensor.detach().cpu() for tensor in gatherer.full_tensors(sources))
        )

    def write(self, model: nn.Module, entries: dict[str, Tensor], path: Place) -> None:
        is_file = path.suffix == folder.SUFFIX
        if not is_file and self._storage.is_file(path):
            raise AccelError(f"{path} is a file. Give a folder, or a name that ends in {folder.SUFFIX}.")
        if not is_file and path.suffix in (".pt", ".pth", ".bin", ".ckpt") and not self._storage.exists(path):
            raise AccelError(f"{_CALL} writes safetensors, not {path.name}. Give a folder or a {folder.SUFFIX} file.")
        if folder.is_checkpoint(self._storage, path.parent if is_file else path):
            raise AccelError(
                f"{_CALL} would write into a checkpoint at {path}, and could damage it. Give another path."
            )
        if is_file:
            return self._write_file(path, entries)
        if adapters.is_peft_model(model):
            self._write_adapter(model, entries, path)
        else:
            path = folder.find_component(self._storage, path, base := adapters.base_model_of(model))
            self._write_model(base, entries, path)
        write_configs(model, self._storage, path)

    def _write_adapter(self, model: nn.Module, entries: dict[str, Tensor], path: Place) -> None:
        if not (keys := adapters.file_keys(model, entries)):
            raise AccelError(
                f"{_CALL} can make a folder only of one adapter, and not for prompt learning. Give a "
                f"{folder.SUFFIX} file, or call model.save_pretrained(path, state_dict=acc.state_dict(model))."
            )
        keys |= {key: key for key in adapters.changed_in_base(model, weights.own_entries(model), keys.values())}
        self._write_file(path / folder.ADAPTER, {key: entries[own] for key, own in keys.items()})

    def _write_model(self, model: nn.Module, entries: dict[str, Tensor], path: Place) -> None:
        is_transformers, is_diffusers = (
            hugging_face.is_transformers_model(model),
            hugging_face.is_diffusers_model(model),
        )
        if (is_transformers or is_diffusers) and adapters.has_adapters(model):
            raise AccelError(
                f"{_CALL} cannot make a folder of a model that has had add_adapter(), as from_pretrained() would not "
                f"open it. Give a {folder.SUFFIX} file, or use peft.get_peft_model() instead."
            )
        if is_transformers:
            if self._storage.is_file(path / folder.ADAPTER_CONFIG):
                raise AccelError(
                    f"{path} holds an adapter, which from_pretrained() would add to these weights. Give them another "
                    "folder, or remove the adapter."
                )
            entries = self._converter.translate(entries, hugging_face.to_file(model, entries))
        elif is_diffusers or folder.has_diffusers_weights(self._storage, path):
            self._write_folder(path, entries, folder.DIFFUSERS)
            return self._remove(path, [folder.TRANSFORMERS.single, folder.TRANSFORMERS.index])  # they are read first
        self._write_folder(path, entries, folder.TRANSFORMERS)

    def _write_folder(self, path: Place, entries: Mapping[str, Tensor], naming: folder.Naming) -> None:
        """One write or removal takes readers from the old weights to the new, whichever file they prefer."""
        groups = _split(entries)
        old: list[str] = []
        with suppress(FileNotFoundError, AccelError):
            old += [
                name for name in folder.read_index(self._storage, path / naming.index) if name.endswith(folder.SUFFIX)
            ]
        if len(groups) == 1:
            self._write_file(path / naming.single, entries)
            kept = [naming.single]
        else:
            parts = [f"{number + 1:05}-of-{len(groups):05}{folder.SUFFIX}" for number in range(len(groups))]
            kept = [f"{naming.stem}-{part}" for part in parts]
            if not set(kept).isdisjoint(old):
                mark = secrets.token_hex(4)
                kept = [f"{naming.stem}-{mark}-{part}" for part in parts]
            self._write_indexed(path / naming.index, dict(zip(kept, groups, strict=True)))
            kept.append(naming.index)
        self._remove(path, [name for name in dict.fromkeys([naming.single, naming.index, *old]) if name not in kept])

    def _remove(self, path: Place, names: Sequence[str]) -> None:
        for name in names:
            self._storage.remove_file(path / name)

    def _write_indexed(self, index: Place, files: Mapping[str, Mapping[str, Tensor]]) -> None:
        try:
            for name, tensors in files.items():
                self._write_file(index.with_name(name), tensors)
        except BaseException:
            with suppress(OSError):
                self._remove(index.parent, [*files])
            raise
        # If this fails, the index may still have arrived, so its files stay.
        self._storage.write_file(index, [folder.index_of(files)])

    def _write_file(self, path: Place, tensors: Mapping[str, Tensor]) -> None:
        self._storage.write_file(path, serialise(tensors, self._numbers(in_file_order(tensors))))

    def _numbers(self, tensors: Sequence[Tensor]) -> Iterator[Tensor]:
        for is_converted, run in itertools.groupby(tensors, lambda tensor: tensor in self._converter):
            alike = [*run]
            yield from map(self._converter.compute, alike) if is_converted else self._gatherer.full_tensors(alike)


def _split(entries: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    """The entries of each file."""
    files: list[dict[str, Tensor]] = [{}]
    used = 0
    for key, tensor in entries.items():
        if files[-1] and used + size_in_bytes(tensor) > FILE_BYTES:
            files.append({})
            used = 0
        files[-1][key] = tensor
        used += size_in_bytes(tensor)
    return files
