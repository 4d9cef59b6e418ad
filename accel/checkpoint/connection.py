"""An fsspec file system's calls, each of which ends in bounded time, fails as an `OSError`, and shows no secret."""

import errno
import functools
import glob
import io
import os
import secrets
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, TypeVar

from accel.checkpoint.storage import PART, Parts, Url
from accel.comm.heartbeat import note_progress
from accel.errors import AccelError

T = TypeVar("T")
REQUEST_BYTES = 16 * 2**20
_ABOUT_THE_FILE = (FileNotFoundError, FileExistsError, PermissionError, NotADirectoryError, IsADirectoryError)
_AT_ONCE = 32  # requests
_COPIED_PER_WAIT = 2**30  # bytes, which a server may take all of `patience` to copy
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

    def request(self, action: Callable[[], T], waits: int = 1) -> T:
        """Runs `action` in a thread, which is left behind if it does not end within so many times the patience."""
        if self._loss is not None:
            raise ConnectionError(errno.EIO, self._loss)
        outcome: Future[T] = Future()

        def run() -> None:
            try:
                outcome.set_result(action())
            except BaseException as failure:
                outcome.set_exception(failure)

        threading.Thread(target=run, name="accel-request", daemon=True).start()
        for _ in range(waits):
            if wait([outcome], self._patience).done:
                break
            note_progress()
        else:
            self._loss = f"no answer came in {self._patience:g} s, which is half of the config key timeout"
            raise ConnectionError(errno.ETIMEDOUT, self._loss)
        note_progress()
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

    def listing(self, folder: Url) -> dict[str, int | None]:
        """The names in a folder, each with its size, or None if it is a folder itself."""
        try:
            entries = self._call("ls", folder, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        own = _path(folder).strip("/")  # a file lists itself, and so may a folder
        sizes = {
            info["name"].strip("/"): None if info["type"] == "directory" else info["size"] or 0 for info in entries
        }
        return {path.rpartition("/")[2]: size for path, size in sizes.items() if path != own}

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

    def copy(self, source: Url, target: Url, size: int) -> None:
        """Within an object store, no byte of it leaves the server."""
        if self.is_object_store:
            self._call("cp_file", source, _path(target), waits=1 + size // _COPIED_PER_WAIT)
        else:
            with self.open(source) as file:
                self.write(target, iter(lambda: file.read(REQUEST_BYTES), b""))

    def delete(self, file: Url) -> None:
        with suppress(FileNotFoundError):
            self._call("rm_file", file)

    def delete_all(self, files: Sequence[Url]) -> None:
        """An object store takes hundreds in one request, but fsspec would read a * or [ in their paths as a pattern."""
        paths = [*map(_path, files)]
        if len(paths) > 1 and self.is_object_store and not any(map(glob.has_magic, paths)):
            with suppress(FileNotFoundError):
                self.request(functools.partial(self._system.rm, paths), waits=1 + len(paths) // 1000)
                return
        self.for_each(self.delete, files)

    def delete_empty_folder(self, folder: Url) -> bool:
        """Returns whether it is gone. Most object stores have no folders, but one with a hierarchy keeps them."""
        if self.info(folder) is not None:
            for method in ("rmdir", "rm_file"):
                with suppress(PermissionError, FileNotFoundError, IsADirectoryError):
                    self._call(method, folder)
                if self.info(folder) is None:
                    return True
            return False
        return True

    def for_each(self, action: Callable[[T], object], items: Sequence[T]) -> None:
        """Makes many small requests, at once where the client is made for that."""
        with ThreadPoolExecutor(_AT_ONCE if self.is_object_store else 1) as pool:
            for _ in pool.map(action, items):
                pass

    def _call(self, method: str, url: Url, *arguments: Any, waits: int = 1, **options: Any) -> Any:
        system = self._system
        system.invalidate_cache()  # other processes write there too
        return self.request(lambda: getattr(system, method)(_path(url), *arguments, **options), waits)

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
