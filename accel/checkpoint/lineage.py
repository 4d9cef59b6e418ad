"""Which run a checkpoint belongs to."""

import hashlib
import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from accel.checkpoint.url import Place


class Lineage(NamedTuple):
    """A run's identity: the job that is writing, and the jobs whose checkpoints it goes on from.

    One name for the whole run would not do. Two jobs that start from one checkpoint would then remove each other's.
    """

    job: str
    earlier_jobs: frozenset[str] = frozenset()

    @classmethod
    def new(cls) -> Self:
        return cls(secrets.token_hex(8))  # from the system, so it neither follows nor moves a seeded generator

    @classmethod
    def of(cls, folder: Place, manifest: Mapping[str, Any]) -> Self:
        """That of a checkpoint. Those of one directory that name no job count as one job's."""
        directory = str(folder.resolve().parent).encode(errors="backslashreplace")
        unnamed = hashlib.blake2b(directory, digest_size=8).hexdigest()
        return cls(manifest.get("job", unnamed), frozenset(manifest.get("earlier_jobs", ())))

    def for_manifest(self) -> dict[str, Any]:
        return {"job": self.job, "earlier_jobs": sorted(self.earlier_jobs)}

    def includes(self, other: "Lineage") -> bool:
        """Whether a checkpoint with the lineage `other` is this run's."""
        return other.job == self.job or other.job in self.earlier_jobs

    def after_loading(self, loaded: "Lineage") -> "Lineage":
        return Lineage(self.job, (self.earlier_jobs | loaded.earlier_jobs | {loaded.job}) - {self.job})
