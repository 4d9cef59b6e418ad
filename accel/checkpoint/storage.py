"""Where checkpoints go: a path or a URL, and the protocol through which they reach a disk or a store."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NamedTuple, Protocol, Self

from accel.config.messages import AFTER_SCHEME, HIDDEN, secrets_of_url, without
from accel.errors import AccelError

# A URL that behaves as a path does, and that never prints its credentials.

_FORM = re.compile(rf"(?P<scheme>[a-z][a-z0-9+.-]+)://{AFTER_SCHEME}", re.IGNORECASE | re.DOTALL)
_NAMES_A_CONTAINER = ("abfs", "abfss", "az", "oci")  # before the @, where others have a user or a token


@dataclasses.dataclass(frozen=True, order=True)
class Url:
    """A place on an fsspec file system. `str` leaves out its credentials and query, and `os.fspath` has them."""

    scheme: str
    host: str  # or the bucket
    parts: tuple[str, ...]
    user: str = ""  # with any password
    query: str = ""
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)  # for the file system

    @classmethod
    def parse(cls, text: str, options: Mapping[str, Any] = {}) -> Self | None:
        """None if the text is no URL."""
        if (found := _FORM.fullmatch(text)) is None:
            return None
        parts = tuple(part for part in found["path"].split("/") if part not in ("", "."))
        user, query = found["user"] or "", found["query"] or ""
        return cls(found["scheme"].lower(), found["host"], parts, user=user, query=query, options={**options})

    def __fspath__(self) -> str:
        return self._spelled(self.user, self.query)

    def __str__(self) -> str:
        return self._spelled(HIDDEN if self.has_credentials else self.user, self.query and HIDDEN)

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    def __truediv__(self, name: str) -> Self:
        return dataclasses.replace(self, parts=(*self.parts, *PurePosixPath(name.lstrip("/")).parts))

    @property
    def has_credentials(self) -> bool:
        return bool(self.user) and (":" in self.user or self.scheme not in _NAMES_A_CONTAINER)

    @property
    def name(self) -> str:
        return self.parts[-1] if self.parts else ""

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> Self:
        """As for a path, the root is its own."""
        return dataclasses.replace(self, parts=self.parts[:-1])

    @property
    def parents(self) -> tuple[Self, ...]:
        return (self.parent, *self.parent.parents) if self.parts else ()

    def with_name(self, name: str) -> Self:
        return self.parent / name

    def absolute(self) -> Self:
        return self

    def resolve(self) -> Self:
        return self

    def without_secrets(self, text: str) -> str:
        """Another library's message, in which this URL's credentials may stand whole or in pieces."""
        return without(secrets_of_url(self.user if self.has_credentials else "", self.query), text)

    def _spelled(self, user: str, query: str) -> str:
        path = "".join(f"/{part}" for part in self.parts)
        return f"{self.scheme}://{user and f'{user}@'}{self.host}{path}{query and f'?{query}'}"


Place = Path | Url


# The protocol through which checkpoints reach a disk or a store. It knows folders and files, and not their format.

Parts = Iterable[bytes | memoryview]  # one file's content, made as it is written
SEAL = "manifest.json"  # the last file of a folder, whose arrival commits it where there is no rename
OWN_FILE = re.compile(r"(manifest|state|index)\.json|(state|model(-\d+)?|shard-\d+)\.safetensors")
PART = ".accel-part-"  # one file, until it is whole and gets its name
MARK = ".accel-unfinished-"  # beside a folder, which is then not there unless it has its seal
LEFT = "left-from-"  # other people's files, which were in a folder that has been removed
_LOCAL_SUSPECTS = "the disk's space, the path and its permissions"


class Leftover(NamedTuple):
    """A folder that a commit no longer needs."""

    path: Place
    is_partial: bool  # its commit was cut off, so it may lack any of its files


class Storage(Protocol):
    """Files, and folders of them, each of which appears whole or not at all.

    A failure is an `OSError`. It is a `ConnectionError` if it says nothing about the file, as when a server is down.
    """

    def locate(self, path: Place) -> Place:
        """Where the folder committed as `path` is. That is `path`, unless a kill has cut off its replacement."""

    def is_file(self, path: Place) -> bool: ...

    def is_committed(self, path: Place) -> bool:
        """Whether `path` is a folder, other than one that a commit or a removal is working on or has left."""

    def is_link(self, path: Place) -> bool: ...

    def exists(self, path: Place) -> bool: ...

    def lacks_root(self, path: Place) -> bool:
        """Whether `path` is in a bucket that does not exist, and that no write would make."""
        return False

    def children(self, folder: Place) -> list[Place]:
        """What is in a folder: nothing, if there is no such folder."""

    def committed_children(self, folder: Place) -> list[Place]:
        return [*filter(self.is_committed, self.children(folder))]

    def size(self, file: Place) -> int:
        """A file's size in bytes. Raises FileNotFoundError if it is missing, as do `open` and `local_file`."""

    def sizes(self, folder: Place) -> dict[str, int]:
        """The size of each file in a folder, by name, in one request."""
        return {file.name: self.size(file) for file in self.children(folder) if self.is_file(file)}

    def open(self, file: Place) -> BinaryIO:
        """Opens a file for reading. It can seek, and fetches little more than is asked for."""

    def local_file(self, file: Place) -> Path:
        """A file on this host with the same content, for readers that map it. A copy lasts as long as the storage."""

    def write_file(self, file: Place, parts: Parts) -> None:
        """Makes a file appear whole and durable or not at all, in place of any of that name. Creates its folder."""

    def remove_file(self, file: Place) -> None:
        """Deletes a file, if it is there."""

    def remove_files(self, folder: Place, names: Sequence[str]) -> None:
        """Deletes these files of a folder, in any order, and in few requests."""
        for name in names:
            self.remove_file(folder / name)

    def lock(self, directory: Place) -> AbstractContextManager[None]:
        """Keeps other jobs' saves out of a directory, where it can. The methods below run inside it."""
        return nullcontext()

    def prepare(self, directory: Place) -> list[Leftover]:
        """Makes a directory ready for a commit, and returns what killed commits have left in it, to be removed."""

    def begin(self, folder: Place) -> Place:
        """Starts the commit of `folder`. Returns the draft: a folder that no reader sees, to `add` the files to."""

    def has_draft(self, draft: Place) -> bool:
        """Whether this process sees a draft that another has begun."""

    def add(self, file: Place, parts: Parts) -> None:
        """Writes a new file of a draft, durably. Any process may, with no lock."""

    def commit(self, draft: Place, folder: Place, seal: bytes, superseded: Sequence[str]) -> list[Leftover]:
        """Adds the last file, `SEAL`, and makes the draft appear as `folder`. Returns what is then to be removed.

        `superseded` names the files of the folder that this replaces, if there is one.
        """

    def set_aside(self, folder: Place, aside: Place) -> None:
        """Gives a folder that a commit is about to replace the unused name `aside`. It may also stay where it is."""

    def discard(self, draft: Place) -> None:
        """Gives up a draft that has not been committed. What another process still adds to it is never seen."""

    def remove(self, folder: Place, names: Sequence[str]) -> None:
        """Makes a folder vanish at once, and deletes the files of these names. Any others must be kept somewhere."""


def mark_of(folder: Place) -> Place:
    return folder.with_name(MARK + folder.name)


def changed_by_another_job(directory: Place) -> AccelError:
    return AccelError(f"Another job or program changed {directory} during this save. Give each job its own directory.")


@contextmanager
def explaining_failure(verb: str, path: Place) -> Iterator[None]:
    """Turns a storage's failure to "read" or "write" a path into an error that says what to check."""
    try:
        yield
    except OSError as error:
        kept = " Earlier checkpoints are untouched." if verb == "write" else ""
        suspects = "the URL, the credentials and the connection" if isinstance(path, Url) else _LOCAL_SUSPECTS
        raise AccelError(f"Cannot {verb} {path}: {error.strerror or error}.{kept} Check {suspects}.") from error
