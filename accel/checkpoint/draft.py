"""A checkpoint that is being written, and the thread that may finish it."""

import atexit
import importlib
import os
import sys
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NamedTuple

from accel.checkpoint import format, store
from accel.checkpoint.format import Lineage
from accel.checkpoint.storage import Place, Storage
from accel.errors import AccelError

# A checkpoint between the choice of its name and its commit.


class Draft(NamedTuple):
    """Rank 0 has it, while it holds the directory's lock."""

    storage: Storage
    folder: Place  # to add the files to. No reader sees it
    target: Place  # what it becomes
    step: int
    sequence: int
    lineage: Lineage
    keep: int | None
    damaged: Collection[Place]  # checkpoints that `keep` neither counts nor removes
    log: Callable[[str], None]

    def commit(self, files: format.Files, version: int) -> None:
        """Makes it appear as a checkpoint of these files, and then removes the run's older ones."""
        storage, target = self.storage, self.target
        if storage.is_committed(target) and (aside := store.set_aside_if_foreign(storage, target, self.lineage)):
            self.log(f"accel: {target} was another run's, and is now {aside}")
        manifest = format.manifest_of(files, version, self.step, self.sequence, self.lineage)
        store.commit(storage, self.folder, target, manifest)
        if self.keep is not None:
            store.rotate(storage, target.parent, self.keep, self.lineage, self.damaged)


# Writes one checkpoint at a time in the background, and never lets its failure pass unseen.


class BackgroundWriter:
    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None

    def start(self, write: Callable[[], None]) -> None:
        """Runs `write` in a thread, for which exit waits. Call `wait` before starting another."""

        def run() -> None:
            try:
                write()
            except BaseException as failure:
                self._failure = failure

        self._thread = threading.Thread(target=run, name="accel-save")
        self._thread.start()
        atexit.register(self._wait_at_exit)
        # Exit first stops all thread pools, which a store's client needs to look up its host. The last hook runs first.
        importlib.import_module("concurrent.futures.thread")
        with suppress(RuntimeError):  # exit has begun
            threading._register_atexit(self._thread.join)  # type: ignore[attr-defined]

    def wait(self) -> None:
        """Waits for the write, if there is one, and raises its failure."""
        if self._thread is not None:
            self._thread.join()
            self._thread = None
            atexit.unregister(self._wait_at_exit)
        failure, self._failure = self._failure, None
        if failure is not None:
            raise AccelError(f"An earlier save with blocking=False failed. {failure}") from failure

    def _wait_at_exit(self) -> None:
        try:
            self.wait()
        except AccelError as error:  # raised here, it would leave the exit status at 0
            print(f"accel: {error}", file=sys.stderr, flush=True)
            sys.stdout.flush()
            os._exit(1)
