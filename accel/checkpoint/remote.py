"""Storage behind a URL. An object store has no rename, so a folder is committed by the arrival of its last file.

A mark beside a folder says that it is being written or removed: while it has a mark and no seal, it is not there. A
folder that replaces another is first sealed under a name of its own, and stands in while it is copied into place.
"""

import errno
import functools
import re
import secrets
import shutil
import tempfile
import time
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, cast

from accel.checkpoint.connection import REQUEST_BYTES, Connection
from accel.checkpoint.storage import (
    LEFT,
    MARK,
    SEAL,
    Leftover,
    Parts,
    Place,
    Storage,
    Url,
    changed_by_another_job,
    mark_of,
)
from accel.errors import AccelError

_STAND_IN = re.compile(r"\.accel-new-[0-9a-f]{16}-(.+)", re.DOTALL)
ABANDONED_SECONDS = 3600  # with no lock to go by, a save that began this long ago has been killed
_REMOVING = b"0"  # a mark that is as old as can be, so that any later save finishes the removal
_ended_marks: set[bytes] = set()  # of this process's own commits, which it knows to be over


class RemoteStorage(Storage):
    """`patience` is how many seconds a request may take."""

    def __init__(self, url: Url, patience: float) -> None:
        self._connection = Connection(url, patience)
        self._mark: bytes | None = None  # of the commit in progress
        self._earlier_names: Collection[str] = ()  # what was in the directory as that commit chose its name

    def locate(self, path: Place) -> Place:
        if not path.name or self.is_committed(path) or not self.exists(mark_of(path)):
            return path
        stand_ins = [sibling for sibling in self.committed_children(path.parent) if _stands_in_for(sibling) == path]
        return max(stand_ins, key=str, default=path)

    def is_file(self, path: Place) -> bool:
        return self._kind(path) == "file"

    def is_committed(self, path: Place) -> bool:
        if path.name.startswith(LEFT) or self._kind(path) != "directory":
            return False
        return not (path.name and self.exists(mark_of(path))) or self._is_sealed(path)

    def is_link(self, path: Place) -> bool:
        return False

    def exists(self, path: Place) -> bool:
        return self._kind(path) is not None

    def lacks_root(self, path: Place) -> bool:
        return self._connection.is_object_store and not self.exists((path, *path.parents)[-1])

    def children(self, folder: Place) -> list[Place]:
        return [folder / name for name in self._listing(folder)]

    def committed_children(self, folder: Place) -> list[Place]:
        listing = self._listing(folder)
        folders = [folder / name for name, size in listing.items() if size is None and not name.startswith(LEFT)]
        whole = [folder for folder in folders if mark_of(folder).name not in listing or self._is_sealed(folder)]
        return [folder for folder in whole if _stands_in_for(folder) not in whole]

    def size(self, file: Place) -> int:
        if (info := self._connection.info(_url(file))) is None:
            raise FileNotFoundError(f"{file} is missing")
        return int(info["size"])

    def sizes(self, folder: Place) -> dict[str, int]:
        return {name: size for name, size in self._listing(folder).items() if size is not None}

    def open(self, file: Place) -> BinaryIO:
        return cast(BinaryIO, self._connection.open(_url(file)))

    def local_file(self, file: Place) -> Path:
        copy = Path(tempfile.mkdtemp(dir=self._downloads), file.name)
        try:
            with self.open(file) as source, copy.open("wb") as target:
                shutil.copyfileobj(source, target, REQUEST_BYTES)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise AccelError(f"{copy.parent} has no room for {file}. Set TMPDIR to a larger disk.") from error
            raise
        return copy

    def write_file(self, file: Place, parts: Parts) -> None:
        self._connection.write(_url(file), parts)

    def remove_file(self, file: Place) -> None:
        self._connection.delete(_url(file))

    def remove_files(self, folder: Place, names: Sequence[str]) -> None:
        self._connection.delete_all([_url(folder / name) for name in names])

    @contextmanager
    def lock(self, directory: Place) -> Iterator[None]:
        """A store has no lock that ends with its holder. This only notes that a commit is over."""
        try:
            yield
        finally:
            _ended_marks.update(filter(None, [self._mark]))

    def prepare(self, directory: Place) -> list[Leftover]:
        self._earlier_names = listing = self._listing(directory)
        marked = [directory / name.removeprefix(MARK) for name in listing if name.startswith(MARK)]
        leftovers = []
        for folder in sorted(marked, key=_stand_ins_first, reverse=True):
            target, is_sealed = _stands_in_for(folder), self._is_sealed(folder)
            if target is not None and is_sealed and not self.is_committed(target):
                self._copy_into_place(folder, target, [])
                leftovers.append(Leftover(folder, is_partial=False))
            elif target is None and is_sealed:
                self._unmark(folder)
            elif self._is_abandoned(folder):
                leftovers.append(Leftover(folder, is_partial=not is_sealed))
        return leftovers

    def begin(self, folder: Place) -> Place:
        self._mark = mark = f"{time.time():.0f} {secrets.token_hex(6)}".encode()
        if not self.exists(folder) and self._connection.create(_url(mark_of(folder)), mark):
            return folder
        if folder.name not in self._earlier_names and mark_of(folder).name not in self._earlier_names:
            raise changed_by_another_job(folder.parent)
        draft = folder.with_name(f".accel-new-{time.time_ns():016x}-{folder.name}")
        self.write_file(mark_of(draft), [mark])
        return draft

    def has_draft(self, draft: Place) -> bool:
        return self.is_file(mark_of(draft))

    def add(self, file: Place, parts: Parts) -> None:
        self.write_file(file, parts)

    def commit(self, draft: Place, folder: Place, seal: bytes, superseded: Sequence[str]) -> list[Leftover]:
        if self._read_mark(draft) != self._mark:
            raise changed_by_another_job(folder.parent)
        self.write_file(draft / SEAL, [seal])
        if draft == folder:
            with suppress(OSError):  # it is committed, and the next save tries again
                self.remove_file(mark_of(folder))
        else:
            self._copy_into_place(draft, folder, superseded)
        return [] if draft == folder else [Leftover(draft, is_partial=False)]

    def set_aside(self, folder: Place, aside: Place) -> None:
        self._copy_into_place(folder, aside, [])

    def discard(self, draft: Place) -> None:
        """The mark stays until the next save, and hides any file that is still on its way."""
        if self._read_mark(draft) == self._mark and not self._is_sealed(draft):
            self.write_file(mark_of(draft), [_REMOVING])
            self.remove_files(draft, [*self.sizes(draft)])

    def remove(self, folder: Place, names: Sequence[str]) -> None:
        if (target := _stands_in_for(folder)) and self._is_sealed(folder) and not self.is_committed(target):
            return  # it is the only whole copy, until the next save has put it in place
        self.write_file(mark_of(folder), [_REMOVING])
        if SEAL in names:
            self.remove_file(folder / SEAL)
        self.remove_files(folder, [name for name in names if name != SEAL])
        if not set(names).isdisjoint(left := self._listing(folder)):  # a bulk request need not say what it left
            raise PermissionError(errno.EACCES, "some of its files could not be deleted")
        aside = folder.with_name(f"{LEFT}{folder.name.lstrip('.')}-{secrets.token_hex(2)}")
        if self._move_files(folder, left, aside):  # an empty folder that has to stay is hidden by its mark
            self.remove_file(mark_of(folder))

    @functools.cached_property
    def _downloads(self) -> str:
        folder = tempfile.mkdtemp(prefix="accel-download-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return folder

    def _kind(self, path: Place) -> str | None:
        return (self._connection.info(_url(path)) or {}).get("type")

    def _listing(self, folder: Place) -> dict[str, int | None]:
        return self._connection.listing(_url(folder))

    def _is_sealed(self, folder: Place) -> bool:
        info = self._connection.info(_url(folder / SEAL))
        return info is not None and info["type"] == "file" and info["size"] != 0

    def _unseal(self, folder: Place) -> None:
        try:
            self.remove_file(folder / SEAL)
        except PermissionError:  # credentials that may not delete may still overwrite
            self.write_file(folder / SEAL, [])

    def _unmark(self, folder: Place) -> None:
        with suppress(PermissionError):  # beside a sealed folder it means nothing
            self.remove_file(mark_of(folder))

    def _read_mark(self, folder: Place) -> bytes | None:
        with suppress(FileNotFoundError), self.open(mark_of(folder)) as file:
            return file.read(100)
        return None

    def _is_abandoned(self, folder: Place) -> bool:
        if (mark := self._read_mark(folder)) is None:
            return False
        began = mark.partition(b" ")[0]
        return mark in _ended_marks or (began.isdigit() and time.time() - int(began) > ABANDONED_SECONDS)

    def _copy_into_place(self, source: Place, folder: Place, superseded: Sequence[str]) -> None:
        sizes = self.sizes(source)

        def copy(name: str) -> None:
            self._connection.copy(_url(source / name), _url(folder / name), sizes[name])

        self.write_file(mark_of(folder), [_REMOVING])
        self._unseal(folder)
        with suppress(PermissionError):  # the new manifest does not name them
            self.remove_files(folder, [name for name in superseded if name not in sizes])
        self._connection.for_each(copy, [name for name in sizes if name != SEAL])
        copy(SEAL)
        self._unmark(folder)

    def _move_files(self, source: Place, listing: Mapping[str, int | None], target: Place) -> bool:
        """Returns whether the folder itself is gone."""
        for name, size in listing.items():
            if size is None:
                self._move_files(source / name, self._listing(source / name), target / name)
            else:
                self._connection.copy(_url(source / name), _url(target / name), size)
                self.remove_file(source / name)
        return self._connection.delete_empty_folder(_url(source))


def _url(path: Place) -> Url:
    assert isinstance(path, Url)
    return path


def _stand_ins_first(folder: Place) -> tuple[bool, str]:
    """In reverse, this order has the newest stand-in before older ones, and before the folder that they replace."""
    return _stands_in_for(folder) is not None, folder.name


def _stands_in_for(folder: Place) -> Place | None:
    found = _STAND_IN.fullmatch(folder.name)
    return folder.with_name(found[1]) if found else None
