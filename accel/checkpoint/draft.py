"""A checkpoint between the choice of its name and its commit."""

from collections.abc import Collection
from typing import NamedTuple

from accel.checkpoint import format, store
from accel.checkpoint.storage import Storage
from accel.checkpoint.url import Place


class Draft(NamedTuple):
    """Rank 0 has it, while it holds the directory's lock."""

    storage: Storage
    folder: Place  # to add the files to. No reader sees it
    target: Place  # what it becomes
    step: int
    sequence: int
    keep: int | None
    spared: Collection[Place]  # checkpoints that `keep` neither counts nor removes

    def commit(self, files: format.Files, version: int) -> None:
        """Makes it appear as a checkpoint of these files, and then removes the older ones."""
        manifest = format.manifest_of(files, version, self.step, self.sequence)
        store.commit(self.storage, self.folder, self.target, manifest, self.keep, self.spared)
