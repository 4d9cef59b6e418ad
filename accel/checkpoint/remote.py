"""Storage behind a URL, through fsspec."""

import errno
import functools
import io
import os
import re
import secrets
import shutil
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, cast

from accel.checkpoint.storage import LEFT, PART, SEAL, Leftover, Parts, Place, Storage, Url, changed_by_another_job
from accel.errors import AccelError

# An fsspec file system's calls, each of which ends in bounded time, fails as an `OSError`, and shows no secret.

T = TypeVar("T")
REQUEST_BYTES = 16 * 2**20
_ABOUT_THE_FILE = (FileNotFoundError, FileExistsError, PermissionError, NotADirectoryError, IsADirectoryError)
_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}


class Connection:
    """`patience` is how many seconds a request may take, with its library's own retries.

    fsspec's `exists`, `isdir` and `isfile` answer False when the server is down, so they are not used.
    """

    def __init__(self, url: Url, patience: float) -> None:
        _check_plug_in(url)
        self._url, self._patience = url, patience
        self._loss: str | None = None  # once set, requests fail at once: or each step of tidying up would wait anew

    @functools.cached_property
    def _system(self) -> Any:
        import fsspec

        return self.request(lambda: fsspec.url_to_fs(os.fspath(self._url), **self._url.options)[0])

    @property
    def is_object_store(self) -> bool:
        """Whether it has buckets and no folders, and shows an upload only once that is complete."""
        return bool(self._system.async_impl) and not self._url.scheme.startswith(("http", "sftp", "ssh"))

    def request(self, action: Callable[[], T]) -> T:
        """Runs `action` in a thread, which is left behind if it does not end in time."""
        if self._loss is not None:
            raise ConnectionError(errno.EIO, self._loss)
        outcome: Future[T] = Future()

        def run() -> None:
            try:
                outcome.set_result(action())
            except BaseException as failure:
                outcome.set_exception(failure)

        threading.Thread(target=run, name="accel-request", daemon=True).start()
        if not wait([outcome], self._patience).done:
            self._loss = f"no answer came in {self._patience:g} s, which is half of the config key timeout"
            raise ConnectionError(errno.ETIMEDOUT, self._loss)
        if (error := outcome.exception()) is None:
            return outcome.result()
        reason = self._url.without_secrets(f"{type(error).__name__}: {error}".rstrip(". "))
        if isinstance(error, ConnectionError | TimeoutError) or not isinstance(error, OSError):
            self._loss = reason
        # With no cause attached, since a traceback would print that one's message as it is.
        raise next((kind for kind in _ABOUT_THE_FILE if isinstance(error, kind)), ConnectionError)(errno.EIO, reason)

    def info(self, url: Url) -> dict[str, Any] | None:
        """fsspec's `type` and `size` of what is there, if anything."""
        with suppress(FileNotFoundError, NotADirectoryError):
            return dict(self._call("info", url))
        return None

    def listing(self, folder: Url) -> dict[str, bool]:
        """The names in a folder, and whether each is a folder itself."""
        try:
            entries = self._call("ls", folder, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        own = _path(folder).strip("/")  # a file lists itself, and so may a folder
        paths = {entry["name"].strip("/"): entry["type"] == "directory" for entry in entries}
        return {path.rpartition("/")[2]: is_folder for path, is_folder in paths.items() if path != own}

    def open(self, file: Url) -> io.RawIOBase:
        return _Reader(self, self._call("open", file, "rb", cache_type="none"))

    def write(self, file: Url, parts: Parts) -> None:
        """Makes a file appear whole or not at all."""
        if self.is_object_store:
            self._upload(file, parts)
            return
        self._call("makedirs", file.parent, exist_ok=True)
        scratch = file.with_name(f"{PART}{secrets.token_hex(6)}")
        try:
            self._upload(scratch, parts)
            self._call("mv", scratch, _path(file))
        except BaseException:
            with suppress(OSError):
                self.delete(scratch)
            raise

    def create(self, file: Url, content: bytes) -> bool:
        """Writes a small file unless there is one, and returns whether it has. Most stores do that in one step."""
        if self.info(file) is not None:
            return False
        if self.is_object_store:
            system = self._system

            def create_exclusively() -> bool | None:
                with suppress(OSError, NotImplementedError, TypeError, ValueError):  # not every store can
                    try:
                        system.pipe_file(_path(file), content, mode="create")
                    except FileExistsError:
                        return False
                    return True
                return None

            if (is_created := self.request(create_exclusively)) is not None:
                return is_created
        self.write(file, [content])
        return True

    def copy(self, source: Url, target: Url) -> None:
        """Within an object store, no byte of it leaves the server."""
        if self.is_object_store:
            self._call("cp_file", source, _path(target))
        else:
            with self.open(source) as file:
                self.write(target, iter(lambda: file.read(REQUEST_BYTES), b""))

    def delete(self, file: Url) -> None:
        with suppress(FileNotFoundError):
            self._call("rm_file", file)

    def delete_empty_folder(self, folder: Url) -> None:
        if not self.is_object_store:
            with suppress(FileNotFoundError):
                self._call("rmdir", folder)

    def _call(self, method: str, url: Url, *arguments: Any, **options: Any) -> Any:
        system = self._system
        system.invalidate_cache()  # other processes write there too
        return self.request(lambda: getattr(system, method)(_path(url), *arguments, **options))

    def _upload(self, file: Url, parts: Parts) -> None:
        stream = self._call("open", file, "wb")
        try:
            for part in parts:
                for start in range(0, len(part), REQUEST_BYTES):
                    self.request(functools.partial(stream.write, memoryview(part)[start : start + REQUEST_BYTES]))
            self.request(stream.close)
        except BaseException:
            with suppress(AttributeError):
                stream.closed = True  # or collecting it would publish what it has so far
            with suppress(OSError):
                self.request(stream.discard if self.is_object_store else stream.close)
            raise


class _Reader(io.RawIOBase):
    """Fetches exactly the bytes that are asked for."""

    def __init__(self, connection: Connection, file: Any) -> None:
        self._connection, self._file, self._position = connection, file, 0
        self._size: int = connection.request(lambda: file.seek(0, os.SEEK_END) or file.tell())

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readall(self) -> bytes:
        return self.read(max(0, self._size - self._position)) or b""

    def readinto(self, buffer: Any) -> int:
        out, done = memoryview(buffer).cast("B"), 0
        while (count := min(len(out) - done, self._size - self._position, REQUEST_BYTES)) > 0:
            if not (part := self._connection.request(functools.partial(self._fetch, self._position, count))):
                break
            out[done : done + len(part)] = part
            done, self._position = done + len(part), self._position + len(part)
        return done

    def close(self) -> None:
        if not self.closed:
            super().close()
            with suppress(Exception):  # it has only been read
                self._file.close()

    def _fetch(self, start: int, count: int) -> bytes:
        self._file.seek(start)
        return bytes(self._file.read(count))


def _path(url: Url) -> str:
    from fsspec.core import strip_protocol

    return str(strip_protocol(os.fspath(url)))


def _check_plug_in(url: Url) -> None:
    import fsspec

    try:
        kind = fsspec.get_filesystem_class(url.scheme)
    except ImportError as error:
        advice = f"Run: pip install {_PACKAGES[url.scheme]}" if url.scheme in _PACKAGES else f"fsspec says: {error}"
        raise AccelError(
            f"{url} needs fsspec's plug-in for {url.scheme}://, which is not installed. {advice}"
        ) from None
    except ValueError:
        raise AccelError(
            f"{url} is a URL whose scheme fsspec does not know. Check its spelling, or install the package that "
            f"provides {url.scheme}://."
        ) from None
    if _PACKAGES.get(url.scheme) == "s3fs" and not kind.async_impl:  # pip falls back on 0.4 beside a newer boto3
        raise AccelError(f"{url} needs a newer s3fs. Run: pip install 's3fs>=2024.6'")
    if url.has_credentials and not url.scheme.startswith("http") and url.user in _path(url):
        raise AccelError(
            f"{url} has credentials in it, which {url.scheme}:// does not take from there. Give them as its plug-in "
            "expects, such as in environment variables."
        )


# Storage behind a URL. An object store has no rename, so a folder is committed by the arrival of its last file.
# A mark beside a folder says that it is being written or removed: while it has a mark and no seal, it is not there. A
# folder that replaces another is first sealed under a name of its own, and stands in while it is copied into place.

_MARK = ".accel-unfinished-"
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
        if not path.name or self.is_committed(path) or not self.exists(_mark_of(path)):
            return path
        stand_ins = [sibling for sibling in self.committed_children(path.parent) if _stands_in_for(sibling) == path]
        return max(stand_ins, key=str, default=path)

    def is_file(self, path: Place) -> bool:
        return self._kind(path) == "file"

    def is_committed(self, path: Place) -> bool:
        if path.name.startswith(LEFT) or self._kind(path) != "directory":
            return False
        return not (path.name and self.exists(_mark_of(path))) or self._is_sealed(path)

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
        folders = [folder / name for name, is_folder in listing.items() if is_folder and not name.startswith(LEFT)]
        whole = [folder for folder in folders if _mark_of(folder).name not in listing or self._is_sealed(folder)]
        return [folder for folder in whole if _stands_in_for(folder) not in whole]

    def size(self, file: Place) -> int:
        if (info := self._connection.info(_url(file))) is None:
            raise FileNotFoundError(f"{file} is missing")
        return int(info["size"])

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

    @contextmanager
    def lock(self, directory: Place) -> Iterator[None]:
        """A store has no lock that ends with its holder. This only notes that a commit is over."""
        try:
            yield
        finally:
            _ended_marks.update(filter(None, [self._mark]))

    def prepare(self, directory: Place) -> list[Leftover]:
        self._earlier_names = listing = self._listing(directory)
        marked = [directory / name.removeprefix(_MARK) for name in listing if name.startswith(_MARK)]
        leftovers = []
        for folder in sorted(marked, key=_stand_ins_first, reverse=True):
            target, is_sealed = _stands_in_for(folder), self._is_sealed(folder)
            if target is not None and is_sealed and not self.is_committed(target):
                self._copy_into_place(folder, target, [])
                leftovers.append(Leftover(folder, is_partial=False))
            elif target is None and is_sealed:
                self.remove_file(_mark_of(folder))
            elif self._is_abandoned(folder):
                leftovers.append(Leftover(folder, is_partial=not is_sealed))
        return leftovers

    def begin(self, folder: Place) -> Place:
        self._mark = mark = f"{time.time():.0f} {secrets.token_hex(6)}".encode()
        if not self.exists(folder) and self._connection.create(_url(_mark_of(folder)), mark):
            return folder
        if folder.name not in self._earlier_names and _mark_of(folder).name not in self._earlier_names:
            raise changed_by_another_job(folder.parent)
        draft = folder.with_name(f".accel-new-{time.time_ns():016x}-{folder.name}")
        self.write_file(_mark_of(draft), [mark])
        return draft

    def has_draft(self, draft: Place) -> bool:
        return self.is_file(_mark_of(draft))

    def add(self, file: Place, parts: Parts) -> None:
        self.write_file(file, parts)

    def commit(self, draft: Place, folder: Place, seal: bytes, superseded: Sequence[str]) -> list[Leftover]:
        if self._read_mark(draft) != self._mark:
            raise changed_by_another_job(folder.parent)
        self.write_file(draft / SEAL, [seal])
        if draft == folder:
            with suppress(OSError):  # it is committed, and the next save tries again
                self.remove_file(_mark_of(folder))
        else:
            self._copy_into_place(draft, folder, superseded)
        return [] if draft == folder else [Leftover(draft, is_partial=False)]

    def set_aside(self, folder: Place, aside: Place) -> None:
        self._copy_into_place(folder, aside, [])

    def discard(self, draft: Place) -> None:
        """The mark stays until the next save, and hides any file that is still on its way."""
        if self._read_mark(draft) == self._mark and not self._is_sealed(draft):
            self.write_file(_mark_of(draft), [_REMOVING])
            for file in self.children(draft):
                self.remove_file(file)

    def remove(self, folder: Place, names: Sequence[str]) -> None:
        if (target := _stands_in_for(folder)) and self._is_sealed(folder) and not self.is_committed(target):
            return  # it is the only whole copy, until the next save has put it in place
        self.write_file(_mark_of(folder), [_REMOVING])
        for name in sorted(names, key=lambda name: name != SEAL):
            self.remove_file(folder / name)
        self._move_files(folder, folder.with_name(f"{LEFT}{folder.name.lstrip('.')}-{secrets.token_hex(2)}"))
        self.remove_file(_mark_of(folder))

    @functools.cached_property
    def _downloads(self) -> str:
        folder = tempfile.mkdtemp(prefix="accel-download-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return folder

    def _kind(self, path: Place) -> str | None:
        return (self._connection.info(_url(path)) or {}).get("type")

    def _listing(self, folder: Place) -> dict[str, bool]:
        return self._connection.listing(_url(folder))

    def _is_sealed(self, folder: Place) -> bool:
        return self.is_file(folder / SEAL)

    def _read_mark(self, folder: Place) -> bytes | None:
        with suppress(FileNotFoundError), self.open(_mark_of(folder)) as file:
            return file.read(100)
        return None

    def _is_abandoned(self, folder: Place) -> bool:
        if (mark := self._read_mark(folder)) is None:
            return False
        began = mark.partition(b" ")[0]
        return mark in _ended_marks or (began.isdigit() and time.time() - int(began) > ABANDONED_SECONDS)

    def _copy_into_place(self, source: Place, folder: Place, superseded: Sequence[str]) -> None:
        self.write_file(_mark_of(folder), [_REMOVING])
        for name in (SEAL, *superseded):
            self.remove_file(folder / name)
        files = [name for name, is_folder in self._listing(source).items() if not is_folder]
        for name in sorted(files, key=lambda name: name == SEAL):
            self._connection.copy(_url(source / name), _url(folder / name))
        self.remove_file(_mark_of(folder))

    def _move_files(self, source: Place, target: Place) -> None:
        for name, is_folder in self._listing(source).items():
            if is_folder:
                self._move_files(source / name, target / name)
            else:
                self._connection.copy(_url(source / name), _url(target / name))
                self.remove_file(source / name)
        self._connection.delete_empty_folder(_url(source))


def _url(path: Place) -> Url:
    assert isinstance(path, Url)
    return path


def _mark_of(folder: Place) -> Place:
    return folder.with_name(_MARK + folder.name)


def _stand_ins_first(folder: Place) -> tuple[bool, str]:
    """In reverse, this order has the newest stand-in before older ones, and before the folder that they replace."""
    return _stands_in_for(folder) is not None, folder.name


def _stands_in_for(folder: Place) -> Place | None:
    found = _STAND_IN.fullmatch(folder.name)
    return folder.with_name(found[1]) if found else None
