"""Saving and loading, with all processes. One process touches the files, so hosts need not share a file system."""

import functools
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from accel.backend import Backend
from accel.checkpoint import codec, config_nodes, format, fresh_start, store, tensor_file, transfer, weights
from accel.checkpoint.background import BackgroundWriter
from accel.checkpoint.format import STATE_TENSORS, Content, DamagedError
from accel.checkpoint.other_jobs import OtherJobs
from accel.checkpoint.state import RunState, Stateful
from accel.checkpoint.storage import Storage
from accel.errors import AccelError, warn
from accel.tensors import leaves


class Checkpointer:
    def __init__(self, backend: Backend, run: RunState, storage: Storage) -> None:
        self._backend, self._comm, self._run, self._storage = backend, backend.comm, run, storage
        self._is_sharded = backend.comm.topology.shard_size > 1
        self._next_sequence = 1
        self._damaged: set[Path] = set()
        self._other_jobs = OtherJobs()
        self._writer = BackgroundWriter()

    def register(self, name: str, obj: Stateful) -> None:
        if not (hasattr(obj, "state_dict") and hasattr(obj, "load_state_dict")):
            raise AccelError(
                f"register() needs state_dict and load_state_dict on '{name}'. Put plain values in extra=."
            )
        if self._run.registered.setdefault(name, obj) is not obj:
            raise AccelError(f"Something else is already registered as '{name}'. Choose another name.")

    def save(
        self, directory: Path, keep: int | None, extra: Mapping[str, Any] | None, blocking: bool, name: str | None
    ) -> Path:
        if keep is not None and not (isinstance(keep, int) and keep >= 1):
            raise AccelError(f"save() got keep={keep!r}. Give 1 or more, or None to keep all.")
        if extra is not None and not isinstance(extra, Mapping):
            raise AccelError(f"save() needs a mapping as extra, not a {type(extra).__name__}.")
        if name is not None:
            store.check_name(name)
        comm, run, call = self._comm, self._run, "save()"
        comm.run_or_raise_on_all(call, self.wait)
        random_state = run.randomness.state_dict()
        run.randomness.agree_on_seed(call)
        processes = comm.gather_nested(call, comm.run_or_raise_on_all(call, run.of_this_process))
        run.update_groups.align_replicas(call)
        run.flush_record(call)
        self._backend.device.sync()

        has_a_part = comm.rank == 0 or bool(self._backend.strategy.shard_types)
        content = comm.run_or_raise_on_all(call, lambda: self._capture(processes, extra) if has_a_part else None)
        gatherer = transfer.Gatherer(self._backend, call, leaves(content.tensors if content else []))

        def write_or_serve() -> Path | None:
            if comm.rank or content is None:
                gatherer.serve()
                return None
            try:
                return self._write(directory, content, gatherer, keep, name, blocking)
            finally:
                gatherer.finish()

        path = comm.run_or_raise_on_all(call, write_or_serve)
        run.randomness.rewind(random_state)  # a run that saves must draw as one that does not
        written = comm.all_gather_object(call, path)[0]
        assert written is not None
        return written

    def load(self, path: Path, log: Callable[[str], None]) -> dict[str, Any] | None:
        found = self._find("load()", path)
        if found is None:
            comm, storage = self._comm, self._storage
            comm.run_or_raise_on_all("load()", lambda: None if comm.rank else log(fresh_start.announce(storage, path)))
            return None
        self._other_jobs.note_load()
        entry, content, reader = found
        self._next_sequence = entry.sequence + 1
        return self._run.restore(content, transfer.Courier(self._backend, "load()", reader), entry.path)

    def load_weights(self, model: nn.Module, path: Path, strict: bool) -> weights.LoadedKeys:
        backend, comm, call, reader = self._backend, self._comm, "load_weights()", 0
        if comm.all_gather_object(call, self._storage.is_file(path))[0]:
            own = comm.run_or_raise_on_all(call, lambda: {} if comm.rank else self._read_weights_file(path))
            options = [transfer.broadcast_outline(comm, call, own, reader)]
        elif found := self._find(call, path):
            _, content, reader = found
            wanted = {name: each for name, each in content.tensors[STATE_TENSORS].items() if name.startswith("models")}
            tensors = transfer.Courier(backend, call, reader).deliver(wanted)
            rests = codec.decode(content.state["models"], tensors.__getitem__)
            options = [content.tensors[format.model_file(number)] | rest for number, rest in enumerate(rests)]
        else:
            raise AccelError(f"There are no weights at {path}. Give a checkpoint, a directory of them, or a file.")
        chosen = weights.without_wrappers(self._best_fit(model, options or [{}]), model)
        advice = "Check the file, or pass strict=False if only keys are missing or unexpected."
        keys = comm.run_or_raise_on_all(
            call, lambda: weights.compare(model, chosen, strict=strict, source=path, advice=advice)
        )
        if comm.rank == 0:
            weights.warn_if_none_match(chosen, keys, path)
        received = weights.receive(comm, transfer.Courier(backend, call, reader), model, chosen)
        comm.run_or_raise_on_all(call, lambda: weights.assign(model, received))
        return keys

    def wait(self) -> None:
        """Waits for a background save, and raises its failure."""
        self._writer.wait()

    def _capture(self, processes: list[dict[str, Any]], extra: Mapping[str, Any] | None) -> Content:
        """Raises for whatever could not be loaded, before anything on the disk has changed."""
        content = self._run.capture(processes, dict(config_nodes.unwrap(extra) or {}))
        for tensors in content.tensors.values():
            tensor_file.check(tensors)
        return content

    def _write(
        self,
        directory: Path,
        content: Content,
        gatherer: transfer.Gatherer,
        keep: int | None,
        name: str | None,
        blocking: bool,
    ) -> Path:
        storage = self._storage
        with _explaining_failure("write", directory), ExitStack() as held:
            held.enter_context(storage.lock(directory))
            target, sequence = store.reserve(storage, directory, content.step, name, self._next_sequence)
            self._other_jobs.note_save(storage, directory, name, sequence)
            in_background = not (blocking or self._is_sharded)  # where it is sharded, the copy would be the whole state
            if in_background:
                content.tensors = {file: gatherer.copies_on_host(each) for file, each in content.tensors.items()}
            spared, lock = self._damaged | self._other_jobs.checkpoints, held.pop_all()

        def commit() -> None:
            with _explaining_failure("write", target), lock:
                in_files = content.tensors.items()
                numbers = {file: gatherer.full_tensors(tensor_file.in_file_order(each)) for file, each in in_files}
                store.commit(storage, target, format.serialise(content, numbers, sequence), keep, spared)

        if in_background:
            self._writer.start(commit)
        else:
            commit()
        return target

    def _find(self, call: str, path: Path) -> tuple[store.Entry, Content, int] | None:
        """The outline of the newest whole checkpoint, and who has it: after a restart, rank 0 may be elsewhere."""
        comm = self._comm
        comm.run_or_raise_on_all(call, self.wait)
        looks = comm.rank == 0 or comm.topology.local_rank == 0
        listed = comm.run_or_raise_on_all(call, lambda: self._list(path) if looks else [])
        copies = [
            (entry, rank) for rank, entries in enumerate(comm.all_gather_object(call, listed)) for entry in entries
        ]
        if not copies and store.names_one_checkpoint(path):
            raise AccelError(f"There is no checkpoint at {path}. Pass its directory to get the newest.")
        # Snapshots are for when there is nothing else: to fall back on "initial" would be a fresh start in silence.
        candidates = [(entry, rank) for entry, rank in copies if entry.is_numbered] or copies
        faults: dict[str, None] = {}
        for entry, reader in sorted(candidates, key=lambda copy: (-copy[0].sequence, copy[1])):
            outcome = comm.run_or_raise_on_all(call, functools.partial(self._read, entry.path, reader))
            fault = comm.all_gather_object(call, outcome if isinstance(outcome, str) else None)[reader]
            if fault is None:
                for each in faults if comm.rank == 0 else ():
                    warn(f"Passing over a damaged checkpoint, {each}.")
                return entry, self._share_outline(call, outcome, reader), reader
            faults[f"{entry.path}: {fault}"] = None
            self._damaged.add(entry.path.absolute())
        if faults:
            raise AccelError(
                f"Every checkpoint at {path} is damaged ({'; '.join([*faults][:5])}). "
                "Restore one from a backup, or move them away to start afresh."
            )
        return None

    def _share_outline(self, call: str, content: Any, reader: int) -> Content:
        """The state travels as text, since walking or pickling a deep one would run out of stack."""
        is_sender = self._comm.rank == reader and self._comm.world_size > 1
        own = Content(content.step, json.dumps(content.state), content.tensors) if is_sender else None
        sent: Any = transfer.broadcast_outline(self._comm, call, own, reader)
        outline: Content = (
            content if self._comm.rank == reader else Content(sent.step, json.loads(sent.state), sent.tensors)
        )
        return outline

    def _list(self, path: Path) -> list[store.Entry]:
        with _explaining_failure("read", path):
            return store.entries(self._storage, path)

    def _read(self, path: Path, reader: int) -> Content | str | None:
        """On rank `reader`, a checkpoint's content, or what is wrong with it."""
        try:
            with _explaining_failure("read", path):
                return format.read(self._storage, path) if self._comm.rank == reader else None
        except DamagedError as damage:
            return str(damage)

    def _read_weights_file(self, path: Path) -> dict[str, Any]:
        with _explaining_failure("read", path):
            return weights.read_weights_file(self._storage.local_file(path))

    def _best_fit(self, model: nn.Module, options: list[dict[str, Any]]) -> dict[str, Any]:
        """Of a checkpoint's models, the one that this model was set up as, or else the one most like it."""
        models = self._run.update_groups.models
        if model in models and len(models) == len(options):
            return options[models.index(model)]
        own = {(key, getattr(value, "shape", None)) for key, value in weights.own_entries(model).items()}
        return max(options, key=lambda each: sum((key, getattr(v, "shape", None)) in own for key, v in each.items()))


@contextmanager
def _explaining_failure(verb: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kept = " Earlier checkpoints are untouched." if verb == "write" else ""
        raise AccelError(
            f"Cannot {verb} {path}: {error.strerror or error}.{kept} "
            "Check the disk's space, the path and its permissions."
        ) from error
