"""The protocol through which checkpoints reach a disk. It knows folders and files, and nothing of their format."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

Parts = Iterable[bytes | memoryview]  # one file's content, made as it is written


class Leftover(NamedTuple):
    """A folder that a commit no longer needs."""

    path: Path
    is_partial: bool  # its commit was cut off, so it may lack any of its files


class Storage(Protocol):
    """Folders of files, each of which appears whole or not at all. A failure is an `OSError`."""

    def locate(self, path: Path) -> Path:
        """Where the folder committed as `path` is. That is `path`, unless a kill has cut off its replacement."""

    def is_file(self, path: Path) -> bool: ...

    def is_committed(self, path: Path) -> bool:
        """Whether `path` is a folder, other than one that a commit or a removal is working on or has left."""

    def is_link(self, path: Path) -> bool: ...

    def exists(self, path: Path) -> bool: ...

    def children(self, folder: Path) -> list[Path]:
        """What is in a folder: nothing, if there is no such folder."""

    def size(self, file: Path) -> int:
        """A file's size in bytes. Raises FileNotFoundError if it is missing, as do `open` and `local_file`."""

    def open(self, file: Path) -> BinaryIO:
        """Opens a file for reading."""

    def local_file(self, file: Path) -> Path:
        """A file on this host with the same content, for readers that map it into memory."""

    def lock(self, directory: Path) -> AbstractContextManager[None]:
        """Keeps other jobs' saves out of a directory, where it can. `prepare`, `commit` and `remove` run inside it."""
        return nullcontext()

    def prepare(self, directory: Path) -> list[Leftover]:
        """Makes a directory ready for a commit, and returns what killed commits have left in it, to be removed."""

    def commit(self, folder: Path, files: Iterable[tuple[str, Parts]]) -> list[Leftover]:
        """Writes these files as `folder`, which appears only once all are durable.

        Returns the folder that this replaces, if any, to be removed.
        """

    def remove(self, folder: Path, names: Sequence[str]) -> None:
        """Makes a folder vanish at once, and deletes the files of these names. Any others must be kept somewhere."""
