"""Saving and loading, with all processes. Unless a save is sharded, only one of them touches the files."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

from torch import Tensor

from accel.backends.base.runtime import DistributedRuntime
from accel.checkpoint import codec, format, store, transfer
from accel.checkpoint.codec import unwrap_config
from accel.checkpoint.draft import BackgroundWriter, Draft
from accel.checkpoint.finder import Finder, Found
from accel.checkpoint.format import STATE_TENSORS, Content, Lineage, check_storable, in_file_order
from accel.checkpoint.fresh_start import check_fresh_start
from accel.checkpoint.frozen import FrozenParameters, LeftOut
from accel.checkpoint.registered import Collected
from accel.checkpoint.shard_writer import ShardWriter, make_plan
from accel.checkpoint.state import RunState, put_in_substitutes, take_out_substitutes
from accel.checkpoint.storage import Place, Storage, explaining_failure
from accel.checkpoint.store import resolve
from accel.errors import AccelError, by_rank, differ, warn
from accel.tensors import leaves


class EmptyExtra(dict[str, Any]):
    """What `load` returns for a checkpoint with no `extra`. It is true, so that `if not acc.load(...)` is right."""

    def __bool__(self) -> bool:
        return True


class SaveCall(NamedTuple):
    """The arguments of `Accelerator.save`."""

    directory: str | os.PathLike[str]
    keep: int | None
    extra: Mapping[str, Any] | None
    blocking: bool
    name: str | None
    sharded: bool
    frozen: bool
    weights: Mapping[Tensor, Tensor] | None

    def check(self) -> None:
        keep, extra = self.keep, self.extra
        if keep is not None and (isinstance(keep, bool) or not isinstance(keep, int) or keep < 1):
            raise AccelError(f"save() got keep={keep!r}. Give a count of 1 or more, or None to keep all.")
        if extra is not None and not isinstance(extra, Mapping):
            raise AccelError(f"save() needs a mapping as extra, not a {type(extra).__name__}.")
        if self.name is not None:
            store.check_name(self.name)


class Checkpointer:
    def __init__(self, runtime: DistributedRuntime, run: RunState, log: Callable[[str], None]) -> None:
        self._runtime, self._comm, self._run, self._log = runtime, runtime.accel_comm, run, log
        self._lineage = self._comm.broadcast_object("get_accelerator()", Lineage.new())
        self._next_sequence, self._saves = 1, 0  # the second counts those since the last load
        self._last_sequence: dict[Place, int] = {}  # by directory, of the saves since the last load
        self._finder, self._writer = Finder(runtime), BackgroundWriter()
        self._frozen = FrozenParameters(runtime, run.update_groups)

    def note_backward(self) -> None:
        self._frozen.note_start()

    def save(self, arguments: SaveCall) -> Place:
        given, keep, extra, blocking, name, sharded, frozen, weights = arguments
        self._saves += 1
        comm, run, call = self._comm, self._run, "save()"
        storage, directory = self._resolve(call, given)
        comm.run_or_raise_on_all(call, self.wait)
        options = f"sharded={bool(sharded)}, frozen={bool(frozen)}" + (f", blocking={blocking}" if sharded else "")
        options += "" if weights is None else ", weights"
        if differ((ways := comm.poll(call, options)).values):
            raise AccelError(f"save() got different options ({by_rank(ways)}). Give the same on every process.")
        random_state = run.randomness.state_dict()
        run.randomness.share_seeding(call)
        processes = comm.gather_nested(call, comm.run_or_raise_on_all(call, run.of_this_process))
        # Survivors may have got to different lines of the script, so one stands for all.
        processes = processes[:1] if comm.survival.has_lost else [*comm.topology.per_data_rank(processes)]
        run.update_groups.check_weights(call)
        run.flush_record(call)
        self._runtime.sync()

        left_out = {} if frozen else self._frozen.choose(call)
        objects = run.registry.collect(call)
        takes_part = sharded or comm.rank == 0 or bool(self._runtime.accel_sharding.types)
        capture = functools.partial(self._capture, processes, objects, extra=extra, left_out=left_out, weights=weights)
        content = comm.run_or_raise_on_all(call, lambda: capture() if takes_part else Content(0, None, {}))
        begin = functools.partial(
            self._drafting, storage, directory.absolute(), step=content.step, name=name, keep=keep
        )
        if sharded:
            plan = make_plan(self._runtime, call, content, run.replicated(content))
            writer = ShardWriter(comm, call, storage, content, plan, patience=self._runtime.config.timeout / 2)
            path = writer.write(begin, None if blocking else self._writer)
        else:  # in the background, rank 0 would need a copy of the whole state, which a sharded model's may not fit
            path = self._write_whole(call, content, begin, blocking or comm.topology.is_sharded)
        run.randomness.rewind(random_state)  # a run that saves must draw as one that does not
        return path

    def save_for_all(self, arguments: SaveCall) -> Place:
        """Is `save`, for survivors. Their first may never have written a checkpoint, or have seen rank 0's disk."""
        self._next_sequence, self._saves = self._next_sequence + self._saves, 0
        self._last_sequence.clear()
        self._run.take_over_from_rank_0()
        return self.save(arguments._replace(blocking=True))

    def load(self, given: str | os.PathLike[str]) -> dict[str, Any] | None:
        failed_step, self._comm.failed_step = self._comm.failed_step, None
        try:
            storage, path = self._resolve("load()", given)
            found = self._find("load()", storage, path)
        except BaseException:
            self._comm.failed_step = failed_step
            raise
        if found is None:
            self._comm.failed_step = failed_step
            self._comm.run_or_raise_on_all("load()", lambda: self._start_afresh(storage, path.absolute()))
            return None
        take_out_substitutes(found.outline)
        extra = self._run.restore(found, self._frozen)
        if found.lineage is not None:
            self._lineage = self._lineage.after_loading(found.lineage)
        self._next_sequence, self._saves = found.entry.sequence + 1, 0
        self._last_sequence.clear()
        return extra or EmptyExtra()

    def list_checkpoints(self, given: str | os.PathLike[str]) -> list[Place]:
        call = "list_checkpoints()"
        storage, directory = self._resolve(call, given)

        def look() -> list[Place]:
            with explaining_failure("read", directory):
                return [entry.path for entry in store.entries(storage, directory.resolve())]

        found = self._comm.run_or_raise_on_all(call, lambda: look() if self._comm.rank == 0 else [])
        return self._comm.broadcast_object(call, found)

    def find_models(
        self, call: str, given: str | os.PathLike[str]
    ) -> tuple[list[dict[str, Any]], transfer.Receiver] | None:
        """The outline of each model's weights in the newest whole checkpoint, if any, and what fills it in."""
        if (found := self._find(call, *self._resolve(call, given))) is None:
            return None
        content, receiver = found.outline, found.receiver
        wanted = {name: tensor for name, tensor in content.tensors[STATE_TENSORS].items() if name.startswith("models")}
        rests = codec.decode(content.state["models"], receiver.receive(wanted).__getitem__)
        return [content.tensors[format.model_file(number)] | rest for number, rest in enumerate(rests)], receiver

    def wait(self) -> None:
        """Waits for a background save, and raises its failure."""
        self._writer.wait()

    def _start_afresh(self, storage: Storage, path: Place) -> None:
        if self._comm.rank == 0:
            check_fresh_start(storage, path)
            self._log(f"accel: no checkpoint at {path} yet, so nothing is loaded")

    def _capture(
        self,
        processes: list[dict[str, Any]],
        objects: Collected,
        extra: Mapping[str, Any] | None,
        left_out: LeftOut,
        weights: Mapping[Tensor, Tensor] | None,
    ) -> Content:
        """Raises for whatever could not be loaded, before anything on the disk has changed."""
        content = self._run.capture(processes, objects, dict(unwrap_config(extra) or {}), left_out)
        if weights is not None:
            put_in_substitutes(content, self._run.update_groups.models, weights)
        for tensors in content.tensors.values():
            check_storable(tensors)
        return content

    @contextmanager
    def _drafting(
        self, storage: Storage, given: Place, step: int, name: str | None, keep: int | None
    ) -> Iterator[Draft]:
        """Holds the directory's lock, and discards the draft if the block fails."""
        with explaining_failure("write", given):
            directory = store.directory_for(storage, given)
        with explaining_failure("write", directory), storage.lock(directory):
            target, sequence = store.reserve(storage, directory, step, name, self._next_sequence)
            self._note_other_runs(storage, directory, sequence)
            folder, damaged = storage.begin(target), set(self._finder.damaged)
            try:
                yield Draft(
                    storage,
                    folder,
                    target,
                    step=step,
                    sequence=sequence,
                    lineage=self._lineage,
                    keep=keep,
                    damaged=damaged,
                    log=self._log,
                )
            except BaseException:
                with suppress(OSError):  # the next save tries again
                    storage.discard(folder)
                raise

    def _note_other_runs(self, storage: Storage, directory: Place, sequence: int) -> None:
        """Their checkpoints are safe, but the script should know which run a `load` of this directory resumes."""
        last = self._last_sequence.get(directory)
        self._last_sequence[directory] = sequence
        if last == sequence - 1:
            return
        new = [entry.path for entry in store.entries(storage, directory) if entry.sequence > (last or 0)]
        if all(store.is_of_run(storage, path, self._lineage) for path in new):
            return
        outcome = "Each run's checkpoints stay, and load() of that directory resumes the run that saved last"
        if last is None:
            self._log(f"accel: {directory} holds another run's checkpoints. {outcome}")
        else:
            warn(f"Another job is saving to {directory} too. {outcome}. Give each job a directory of its own.")

    def _write_whole(
        self, call: str, content: Content, begin: Callable[[], AbstractContextManager[Draft]], blocking: bool
    ) -> Place:
        """Format 1: rank 0 writes, while the other processes hand it any shards that it asks for."""
        gatherer = transfer.Gatherer(self._runtime, call, leaves(content.tensors))

        def finish(draft: Draft, held: ExitStack) -> None:
            with held:
                in_files = content.tensors.items()
                numbers = {file: gatherer.full_tensors(in_file_order(tensors)) for file, tensors in in_files}
                draft.commit(format.write(draft.storage, draft.folder, content, numbers), format.WHOLE)

        def write() -> Place:
            try:
                if not blocking:
                    content.tensors = {
                        file: gatherer.copies_on_host(tensors) for file, tensors in content.tensors.items()
                    }
                draft = (held := ExitStack()).enter_context(begin())
                if blocking:
                    finish(draft, held)
                else:
                    self._writer.start(functools.partial(finish, draft, held))
            finally:
                gatherer.finish()
            return draft.target

        path = self._comm.run_or_raise_on_all(call, gatherer.serve if self._comm.rank else write)
        written = self._comm.broadcast_object(call, path)
        assert written is not None
        return written

    def _resolve(self, call: str, given: str | os.PathLike[str]) -> tuple[Storage, Place]:
        """One host may lack the plug-in that a URL needs."""
        return self._comm.run_or_raise_on_all(call, lambda: resolve(given, self._runtime.config.timeout))

    def _find(self, call: str, storage: Storage, path: Place) -> Found | None:
        self._comm.run_or_raise_on_all(call, self.wait)
        return self._finder.find(call, storage, path)
