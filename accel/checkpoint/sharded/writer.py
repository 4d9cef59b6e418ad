"""Each process adds its file to rank 0's draft, which rank 0 commits once all are there.

A background thread can make no collective. So there each process leaves a receipt in the draft: an empty file whose
name says how its write went, so that one listing tells rank 0 about all.
"""

import functools
import re
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress

from accel.checkpoint import format, tensor_file
from accel.checkpoint.background import BackgroundWriter
from accel.checkpoint.draft import Draft
from accel.checkpoint.format import Content, Files
from accel.checkpoint.sharded import index
from accel.checkpoint.sharded.plan import Plan
from accel.checkpoint.storage import PART, Storage, explaining_failure
from accel.checkpoint.url import Place
from accel.comm.communicator import Communicator
from accel.errors import AccelError, first_few
from accel.tensors import copy_to_cpu

_RECEIPT = re.compile(rf"{re.escape(PART)}of-(?P<rank>\d+)-(?:(?P<size>\d+)-(?P<crc32>\d+)|failed)")
_LONGEST_POLL_SECONDS = 1.0


class ShardWriter:
    """One process's part in one save. `patience` is how many seconds rank 0 waits for another receipt."""

    def __init__(
        self, comm: Communicator, call: str, storage: Storage, content: Content, plan: Plan, patience: float
    ) -> None:
        self._comm, self._call, self._storage, self._patience = comm, call, storage, patience
        self._state, self._own, self._index = content.state, plan.own, plan.tensors

    def write(self, begin: Callable[[], AbstractContextManager[Draft]], background: BackgroundWriter | None) -> Place:
        """Every process must call it. Rank 0 gets its draft from `begin`. Returns the checkpoint's path."""
        comm = self._comm
        on_all = functools.partial(comm.run_or_raise_on_all, self._call)
        if background is not None:
            self._own = on_all(lambda: copy_to_cpu(self._own))
        with ExitStack() as held:
            draft: Draft | None = on_all(lambda: None if comm.rank else held.enter_context(begin()))
            places = comm.all_gather_object(self._call, draft and (draft.folder, draft.target))[0]
            assert places is not None
            folder, target = places
            on_all(lambda: self._check_is_shared(folder, target))
            if background is not None:
                background.start(functools.partial(self._finish_alone, folder, target, draft, held.pop_all()))
                return target
            added = comm.all_gather_object(self._call, on_all(lambda: self._add_own(folder, target)))

            def commit() -> None:
                with held.pop_all():
                    if draft is not None:
                        self._commit(draft, {name: entry for files in added for name, entry in files.items()})

            on_all(commit)
        return target

    def _check_is_shared(self, folder: Place, target: Place) -> None:
        with explaining_failure("write", target):
            if self._comm.rank and not self._storage.has_draft(folder):
                raise AccelError(
                    f"save() with sharded=True needs storage that all processes share, and rank {self._comm.rank} does "
                    f"not see what rank 0 writes to {target.parent}. Use a shared directory or a URL, or sharded=False."
                )

    def _add_own(self, folder: Place, target: Place) -> Files:
        if not self._own:
            return {}
        name, own, self._own = index.shard_file(self._comm.rank), self._own, {}
        with explaining_failure("write", target):
            parts = tensor_file.serialise(own, tensor_file.in_file_order(own))
            return {name: format.add_file(self._storage, folder / name, parts)}

    def _commit(self, draft: Draft, files: Files) -> None:
        for name, value in ((format.INDEX, index.encode(self._index)), (format.STATE, self._state)):
            files[name] = format.add_file(self._storage, draft.folder / name, [format.as_json(value)])
        draft.commit(files, format.SHARDED)

    def _finish_alone(self, folder: Place, target: Place, draft: Draft | None, held: ExitStack) -> None:
        with held:
            if draft is not None:
                self._commit(draft, self._add_own(folder, target) | self._collect_receipts(draft))
                return
        receipt = f"{PART}of-{self._comm.rank}"
        try:
            for entry in self._add_own(folder, target).values():
                with explaining_failure("write", target):
                    self._storage.add(folder / f"{receipt}-{entry['size']}-{entry['crc32']}", [])
        except BaseException:
            with suppress(OSError):  # rank 0 then waits until its patience ends
                self._storage.add(folder / f"{receipt}-failed", [])
            raise

    def _collect_receipts(self, draft: Draft) -> Files:
        """Waits for the other processes' files, and returns their entries for the manifest."""
        all_stored = (each for tensors in self._index.values() for each in tensors.values())
        expected = {chunk.rank for stored in all_stored for chunk in stored.chunks} - {0}
        receipts: dict[int, re.Match[str]] = {}
        last_arrival = time.monotonic()
        while missing := sorted(expected - receipts.keys()):
            if (waited := time.monotonic() - last_arrival) > self._patience:
                raise AccelError(
                    f"Cannot write {draft.target}: rank {first_few([*map(str, missing)])} did not finish writing in "
                    f"{self._patience:g} s more than the others, which is half of the config key timeout. Earlier "
                    "checkpoints are untouched. Check those processes, or raise timeout."
                )
            time.sleep(min(waited / 4, _LONGEST_POLL_SECONDS))
            for found in filter(None, (_RECEIPT.fullmatch(each.name) for each in self._storage.children(draft.folder))):
                if found["size"] is None:
                    raise AccelError(
                        f"Cannot write {draft.target}: rank {found['rank']} failed, and its own error says why. "
                        "Earlier checkpoints are untouched."
                    )
                if int(found["rank"]) not in receipts:
                    receipts[int(found["rank"])], last_arrival = found, time.monotonic()
        for found in receipts.values():
            self._storage.remove_file(draft.folder / found[0])
        return {
            index.shard_file(rank): {"size": int(found["size"]), "crc32": int(found["crc32"])}
            for rank, found in sorted(receipts.items())
        }
