"""A checkpoint between the choice of its name and its commit."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from accel.checkpoint import format, store
from accel.checkpoint.lineage import Lineage
from accel.checkpoint.storage import Storage
from accel.checkpoint.url import Place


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
