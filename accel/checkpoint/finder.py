"""Finds and verifies the newest whole checkpoint, with all processes."""

import json
from typing import Any, NamedTuple

from accel.backends.base.backend import Backend
from accel.checkpoint import format, store, transfer
from accel.checkpoint.format import Content, DamagedError
from accel.checkpoint.lineage import Lineage
from accel.checkpoint.sharded.reader import open_on_all
from accel.checkpoint.storage import Storage, explaining_failure
from accel.checkpoint.url import Place
from accel.errors import AccelError, warn


class Found(NamedTuple):
    entry: store.Entry
    lineage: Lineage | None
    outline: Content
    courier: transfer.Courier  # fills in the outline's tensors


class Finder:
    """Each host looks for itself, since after a restart rank 0 may be on another.

    Attributes:
        damaged: The checkpoints that it has passed over.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend, self._comm = backend, backend.comm
        self.damaged: set[Place] = set()

    def find(self, call: str, storage: Storage, path: Place) -> Found | None:
        comm = self._comm

        def look() -> list[store.Entry]:
            with explaining_failure("read", path):
                return store.entries(storage, path) if comm.rank == 0 or comm.topology.local_rank == 0 else []

        by_rank = comm.all_gather_object(call, comm.run_or_raise_on_all(call, look))
        copies = [(entry, rank) for rank, entries in enumerate(by_rank) for entry in entries]
        if not copies and store.names_one_checkpoint(path):
            raise AccelError(f"There is no checkpoint at {path}. Pass its directory to get the newest.")
        # Snapshots are for when there is nothing else: to fall back on "initial" would be a fresh start in silence.
        candidates = [(entry, rank) for entry, rank in copies if entry.is_numbered] or copies
        faults: dict[str, None] = {}
        read_by_all: set[store.Entry] = set()
        latest_run: Lineage | None = None
        for entry, reader in sorted(candidates, key=lambda copy: (-copy[0].sequence, copy[1])):
            if entry in read_by_all:  # another host's view of the same files
                continue
            lineage = self._read_lineage(call, storage, entry.path, reader)
            latest_run = latest_run or lineage
            if latest_run and lineage and not latest_run.includes(lineage):  # it cannot stand in for a damaged one
                continue
            try:
                if isinstance(opened := self._open(call, storage, entry.path, reader), Content):
                    found = Found(entry, lineage, opened, transfer.Courier(self._backend, call, reader))
                else:
                    read_by_all.add(entry)
                    found = Found(entry, lineage, *open_on_all(self._backend, call, storage, entry.path, opened))
            except DamagedError as damage:
                faults[f"{entry.path}: {damage}"] = None
                self.damaged.add(entry.path.absolute())
                continue
            for each in faults if comm.rank == 0 else ():
                warn(f"Passing over a damaged checkpoint, {each}.")
            return found
        if faults:
            raise AccelError(
                f"Every checkpoint of the latest run at {path} is damaged ({'; '.join([*faults][:5])}). "
                "Restore one from a backup, or move them away to start afresh."
            )
        return None

    def _read_lineage(self, call: str, storage: Storage, folder: Place, reader: int) -> Lineage | None:
        def read() -> Lineage | None:
            with explaining_failure("read", folder):
                return store.lineage_of(storage, folder) if self._comm.rank == reader else None

        return self._comm.all_gather_object(call, self._comm.run_or_raise_on_all(call, read))[reader]

    def _open(self, call: str, storage: Storage, folder: Place, reader: int) -> Content | dict[str, Any]:
        """The outline of rank `reader`'s checkpoint, or if that is sharded, its manifest. On damage, all raise."""

        def read() -> Content | dict[str, Any] | DamagedError:
            try:
                with explaining_failure("read", folder):
                    manifest = format.read_manifest(storage, folder)
                    return manifest if format.is_sharded(manifest) else format.read(storage, folder, manifest)
            except DamagedError as damage:
                return damage

        comm = self._comm
        own = comm.run_or_raise_on_all(call, lambda: read() if comm.rank == reader else None)
        told = comm.all_gather_object(call, None if isinstance(own, Content) else own)[reader]
        if isinstance(told, DamagedError):
            raise told
        return self._share_outline(call, own, reader) if told is None else told

    def _share_outline(self, call: str, content: Any, reader: int) -> Content:
        """The state travels as text, since walking or pickling a deep one would run out of stack."""
        is_sender = self._comm.rank == reader and self._comm.world_size > 1
        own = Content(content.step, json.dumps(content.state), content.tensors) if is_sender else None
        sent: Any = transfer.broadcast_outline(self._comm, call, own, reader)
        outline: Content = (
            content if self._comm.rank == reader else Content(sent.step, json.loads(sent.state), sent.tensors)
        )
        return outline
