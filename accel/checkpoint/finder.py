"""Finds and verifies the newest whole checkpoint, with all processes."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from accel.backends.base.runtime import DistributedRuntime
from accel.checkpoint import format, per_process, store, transfer
from accel.checkpoint.format import Content, DamagedError, Lineage
from accel.checkpoint.per_process import PerProcess
from accel.checkpoint.shard_reader import open_on_all
from accel.checkpoint.storage import Place, Storage, Url, explaining_failure
from accel.errors import AccelError, warn


class Found(NamedTuple):
    entry: store.Entry
    lineage: Lineage | None
    outline: Content  # of what all processes need
    per_process: PerProcess | None  # the rest, on the receiver's source
    receiver: transfer.Receiver  # fills in the outline's tensors


class Finder:
    """On disks each host looks for itself, since after a restart rank 0 may be on another.

    Attributes:
        damaged: The checkpoints that it has passed over.
    """

    def __init__(self, runtime: DistributedRuntime) -> None:
        self._runtime, self._comm = runtime, runtime.accel_comm
        self.damaged: set[Place] = set()

    def find(self, call: str, storage: Storage, path: Place) -> Found | None:
        comm = self._comm
        faults: dict[str, None] = {}
        read_by_all: set[store.Entry] = set()
        latest_run: Lineage | None = None
        for entry, reader in self._candidates(call, storage, path, read_by_all):
            lineage = self._read_lineage(call, storage, entry.path, reader)
            latest_run = latest_run or lineage
            if latest_run and lineage and not latest_run.includes(lineage):  # it cannot stand in for a damaged one
                continue
            try:
                content, receiver = self._open(call, storage, entry, reader, read_by_all)
            except DamagedError as damage:
                faults[f"{entry.path}: {damage}"] = None
                self.damaged.add(entry.path.absolute())
                continue
            if comm.rank == 0:
                for fault in faults:
                    warn(f"Passing over a damaged checkpoint, {fault}.")
            of_each = per_process.take_out(content) if content else None
            return Found(entry, lineage, self._share_outline(call, content, receiver.source), of_each, receiver)
        if faults:
            raise AccelError(
                f"Every checkpoint of the latest run at {path} is damaged ({'; '.join([*faults][:5])}). "
                "Restore one from a backup, or move them away to start afresh."
            )
        if store.names_one_checkpoint(path):
            raise AccelError(f"There is no checkpoint at {path}. Pass its directory to get the newest.")
        return None

    def _candidates(
        self, call: str, storage: Storage, path: Place, read_by_all: set[store.Entry]
    ) -> Iterator[tuple[store.Entry, int]]:
        """Each host's checkpoints with the rank that sees them, the newest first. Only rank 0 has the list."""
        comm = self._comm

        def look() -> list[store.Entry]:
            looks = comm.rank == 0 or (comm.topology.local_rank == 0 and not isinstance(path, Url))
            with explaining_failure("read", path):
                return store.entries(storage, path) if looks else []

        by_rank = comm.gather_nested(call, comm.run_or_raise_on_all(call, look))
        copies = [(entry, rank) for rank, entries in enumerate(by_rank) for entry in entries]
        # Snapshots are for when there is nothing else: to fall back on "initial" would be a fresh start in silence.
        copies = [(entry, rank) for entry, rank in copies if entry.is_numbered] or copies
        copies.sort(key=lambda copy: (-copy[0].sequence, copy[1]))
        left = (copy for copy in copies if copy[0] not in read_by_all)  # which is another host's view of the same files
        while (candidate := comm.broadcast_object(call, next(left, None))) is not None:
            yield candidate

    def _read_lineage(self, call: str, storage: Storage, folder: Place, reader: int) -> Lineage | None:
        def read() -> Lineage | None:
            with explaining_failure("read", folder):
                return store.lineage_of(storage, folder) if self._comm.rank == reader else None

        return self._comm.broadcast_object(call, self._comm.run_or_raise_on_all(call, read), reader)

    def _open(
        self, call: str, storage: Storage, entry: store.Entry, reader: int, read_by_all: set[store.Entry]
    ) -> tuple[Content | None, transfer.Receiver]:
        """Verifies rank `reader`'s checkpoint. Its receiver's source gets the content. On damage, all raise."""
        comm, folder = self._comm, entry.path

        def read() -> Content | None:
            manifest = format.read_manifest(storage, folder) if comm.rank == reader else None
            return None if manifest is None or format.is_sharded(manifest) else format.read(storage, folder, manifest)

        content = transfer.read_on_all(comm, call, folder, read)
        if comm.broadcast_object(call, content is not None, reader):
            return content, transfer.Receiver(self._runtime, call, reader)
        read_by_all.add(entry)
        return open_on_all(self._runtime, call, storage, folder)

    def _share_outline(self, call: str, content: Content | None, source: int) -> Content:
        """The state travels as text, since walking or pickling a deep one would run out of stack."""
        if self._comm.world_size > 1:
            own = content and Content(content.step, json.dumps(content.state), content.tensors)
            sent = transfer.broadcast_outline(self._comm, call, own, source)
            content = content or (sent and Content(sent.step, json.loads(sent.state), sent.tensors))
        assert content is not None
        return content
