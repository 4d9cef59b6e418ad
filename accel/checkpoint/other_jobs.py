"""Notices checkpoints that another job writes to a run's directory, between two of the run's own saves."""

from accel.checkpoint import store
from accel.checkpoint.storage import Storage
from accel.checkpoint.url import Place
from accel.errors import warn

_Series = tuple[Place, str | None]  # a directory's numbered checkpoints, or its snapshot of one name
# For the whole process, since its accelerators may take turns in one directory.
_last_sequence: dict[_Series, int] = {}


class OtherJobs:
    """What is there at a run's first save counts as its own, since a restart looks just like that."""

    def __init__(self) -> None:
        self.checkpoints: set[Place] = set()
        self._saved: set[_Series] = set()

    def note_save(self, storage: Storage, directory: Place, name: str | None, sequence: int) -> None:
        """Warns if the checkpoints that this save would rotate or replace include another job's."""
        series = directory.resolve(), name
        last = _last_sequence[series] if series in self._saved else sequence
        _last_sequence[series] = sequence
        self._saved.add(series)
        newer = (entry for entry in store.entries(storage, directory) if entry.sequence > last)
        theirs = [entry.path for entry in newer if (entry.path.name == name if name else entry.is_numbered)]
        self.checkpoints.update(theirs)
        if theirs:
            warn(
                f"Another job is saving to {directory} too, so one may remove or replace the other's checkpoints, and "
                "load() takes the newest of either. Give each job a directory of its own."
            )

    def note_load(self) -> None:
        """A run that has loaded may be going on from what other processes saved for it."""
        self._saved.clear()
