"""Saving and loading, with all processes. One process touches the files, so hosts need not share a file system."""

import atexit
import functools
import os
import sys
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from accel.checkpoint import codec, format, store, transfer, weights
from accel.checkpoint.format import STATE_TENSORS, Content, DamagedError
from accel.checkpoint.state import Run
from accel.errors import AccelError, warn
from accel.tensors import copy_to_cpu

T = TypeVar("T")


class Checkpointer:
    def __init__(self, run: Run) -> None:
        self.run, self._comm = run, run.comm
        self._next_sequence = 1
        self._damaged: set[Path] = set()
        self._writer: threading.Thread | None = None
        self._write_failure: BaseException | None = None

    def register(self, name: str, obj: Any) -> None:
        if not (hasattr(obj, "state_dict") and hasattr(obj, "load_state_dict")):
            raise AccelError(
                f"register() needs state_dict and load_state_dict on '{name}'. Put plain values in extra=."
            )
        if self.run.registered.setdefault(name, obj) is not obj:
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
        self._comm.run_or_raise_on_all("save()", self.wait)
        random_state = self.run.randomness.state()
        self.run.randomness.seed("save()")
        processes = self._comm.all_gather_nested("save()", self._comm.run_or_raise_on_all("save()", self.run.own_state))
        self.run.groups.align("save()")
        self._comm.runtime.sync()

        is_main, is_sharded = self._comm.rank == 0, self._comm.runtime.is_sharded
        content = self._comm.run_or_raise_on_all(
            "save()", lambda: self.run.capture(processes, dict(extra or {})) if is_main or is_sharded else None
        )

        def write(fetch: transfer.Fetch) -> Path:
            assert content is not None
            content.fetch = fetch
            target, sequence = _on_disk(
                directory, lambda: store.plan(directory, content.step, name, self._next_sequence)
            )

            def commit() -> None:
                _on_disk(target, lambda: store.commit(target, content, sequence, keep, self._damaged))

            if blocking or is_sharded:  # the copy would be the whole state
                commit()
            else:
                content.tensors = copy_to_cpu(content.tensors)
                self._write_in_background(commit)
            return target

        tensors = content.tensors if content else None
        path = self._comm.run_or_raise_on_all(
            "save()", lambda: transfer.with_full_tensors(self._comm, "save()", tensors, write)
        )
        self.run.randomness.set_state(random_state)  # a run that saves must draw as one that does not
        written: Path = self._comm.all_gather_object("save()", path)[0]  # type: ignore[assignment]
        return written

    def load(self, path: Path) -> dict[str, Any] | None:
        found = self._find("load()", path)
        if found is None:
            return None
        entry, content, reader = found
        self._next_sequence = entry.sequence + 1
        targets = self.run.targets(content) if self._comm.runtime.is_sharded else {}
        content.tensors = transfer.deliver(self._comm, "load()", content.tensors, reader, targets)
        return self.run.restore(content, entry.path)

    def load_weights(self, model: nn.Module, path: Path, strict: bool) -> weights.LoadedKeys:
        comm, call, reader = self._comm, "load_weights()", 0
        if comm.all_gather_object(call, path.is_file())[0]:
            read = functools.partial(_on_disk, path, lambda: weights.read_weights_file(path), "read")
            own: Any = comm.run_or_raise_on_all(call, dict if comm.rank else read)
            options = [transfer.outline(comm, call, own, reader)]
        elif found := self._find(call, path):
            _, content, reader = found
            wanted = {name: each for name, each in content.tensors[STATE_TENSORS].items() if name.startswith("models")}
            rests = codec.decode(content.state["models"], transfer.deliver(comm, call, wanted, reader, {}).__getitem__)
            options = [content.tensors[format.model_file(number)] | rest for number, rest in enumerate(rests)]
        else:
            raise AccelError(f"There are no weights at {path}. Give a checkpoint, a directory of them, or a file.")
        chosen = weights.without_wrappers(self._best_fit(model, options or [{}]), model)
        advice = "Check the file, or pass strict=False if only keys are missing or unexpected."
        keys = weights.compare(model, chosen, strict=strict, source=path, advice=advice)
        weights.assign(model, transfer.deliver(comm, call, chosen, reader, weights.targets(model, chosen)))
        return keys

    def wait(self) -> None:
        """Waits for a background save, and raises its failure."""
        if self._writer is not None:
            self._writer.join()
            self._writer = None
            atexit.unregister(self._wait_at_exit)
        failure, self._write_failure = self._write_failure, None
        if failure is not None:
            raise AccelError(f"An earlier save with blocking=False failed. {failure}") from failure

    def _write_in_background(self, commit: Callable[[], None]) -> None:
        def run() -> None:
            try:
                commit()
            except BaseException as failure:
                self._write_failure = failure

        self._writer = threading.Thread(target=run, name="accel-save")
        self._writer.start()
        atexit.register(self._wait_at_exit)

    def _wait_at_exit(self) -> None:
        try:
            self.wait()
        except AccelError as error:  # raised here, it would leave the exit status at 0
            print(f"accel: {error}", file=sys.stderr, flush=True)
            sys.stdout.flush()
            os._exit(1)

    def _find(self, call: str, path: Path) -> tuple[store.Entry, Content, int] | None:
        """The outline of the newest whole checkpoint, and who has it: after a restart, rank 0 may be elsewhere."""
        comm = self._comm
        comm.run_or_raise_on_all(call, self.wait)
        looks = comm.rank == 0 or comm.runtime.ranks.local_rank == 0
        listed = comm.run_or_raise_on_all(
            call, lambda: _on_disk(path, lambda: store.entries(path), "read") if looks else []
        )
        copies = [
            (entry, rank) for rank, entries in enumerate(comm.all_gather_object(call, listed)) for entry in entries
        ]
        if not copies and store.names_one_checkpoint(path):
            raise AccelError(f"There is no checkpoint at {path}. Pass its directory to get the newest.")
        # Snapshots are for when there is nothing else: to fall back on "initial" would be a fresh start in silence.
        candidates = [(entry, rank) for entry, rank in copies if entry.is_numbered] or copies
        faults: dict[str, None] = {}
        for entry, reader in sorted(candidates, key=lambda copy: (-copy[0].sequence, copy[1])):
            outcome = comm.run_or_raise_on_all(call, functools.partial(_read, entry.path, comm.rank == reader))
            fault = comm.all_gather_object(call, outcome if isinstance(outcome, str) else None)[reader]
            if fault is None:
                for each in faults if comm.rank == 0 else ():
                    warn(f"Passing over a damaged checkpoint, {each}.")
                content: Any = transfer.outline(comm, call, outcome, reader)
                return entry, content, reader
            faults[f"{entry.path}: {fault}"] = None
            self._damaged.add(entry.path.absolute())
        if faults:
            raise AccelError(
                f"Every checkpoint at {path} is damaged ({'; '.join([*faults][:5])}). "
                "Restore one from a backup, or move them away to start afresh."
            )
        return None

    def _best_fit(self, model: nn.Module, options: list[dict[str, Any]]) -> dict[str, Any]:
        """Of a checkpoint's models, the one that this model was set up as, or else the one most like it."""
        models = self.run.groups.models
        if model in models and len(models) == len(options):
            return options[models.index(model)]
        own = {(key, getattr(value, "shape", None)) for key, value in weights.own_entries(model).items()}
        return max(options, key=lambda each: sum((key, getattr(v, "shape", None)) in own for key, v in each.items()))


def _read(path: Path, is_reader: bool) -> Content | str | None:
    """The content, or what is wrong with it."""
    try:
        return _on_disk(path, lambda: format.read(path), "read") if is_reader else None
    except DamagedError as damage:
        return str(damage)


def _on_disk(path: Path, action: Callable[[], T], verb: str = "write") -> T:
    try:
        return action()
    except OSError as error:
        kept = " Earlier checkpoints are untouched." * (verb == "write")
        raise AccelError(
            f"Cannot {verb} {path}: {error.strerror or error}.{kept} "
            "Check the disk's space, the path and its permissions."
        ) from error
