"""Leads Python's own file functions through an overlay."""

import builtins
import errno
import functools
import io
import os
import shutil
import stat
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any, NamedTuple, Self

from .overlay import Overlay

Function = Callable[..., Any]


class Use(Enum):
    READ = auto()
    CHANGE = auto()
    OVERWRITE = auto()
    ENTER = auto()
    READ_LINK = auto()  # like the next, without following one
    CREATE = auto()  # which fails if anything is there


class Argument(NamedTuple):
    """A function's path."""

    place: int
    keyword: str
    use: Use | Callable[..., Use]  # or what says so from the function's arguments


class _Thread(threading.local):
    is_inside = False  # the overlay, whose own calls must reach the real files


_thread = _Thread()


@contextmanager
def _inside() -> Iterator[None]:
    earlier, _thread.is_inside = _thread.is_inside, True
    try:
        yield
    finally:
        _thread.is_inside = earlier


class _Replacement:
    """Stands in for a function of the standard library's. Like a built-in, it does not bind as a method."""

    def __init__(self, original: Function, instead: Function, name: str) -> None:
        functools.update_wrapper(self, original)
        self._original, self._instead, self._name = original, instead, name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return (self._original if _thread.is_inside else self._instead)(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        import pkgutil

        return pkgutil.resolve_name, (self._name,)


def _is_path(value: object) -> bool:
    return isinstance(value, str | bytes | os.PathLike) and bool(os.fspath(value))


def _place_for(overlay: Overlay, given: Any, use: Use, *, follows: bool = True) -> str:
    path = overlay.resolve(os.fsdecode(given), follows=follows and use not in (Use.READ_LINK, Use.CREATE))
    if use is Use.ENTER:
        return overlay.to_enter(path)
    if use in (Use.READ, Use.READ_LINK) or (use is Use.CREATE and os.path.lexists(overlay.to_read(path))):
        return overlay.to_read(path)
    return overlay.to_write(path, keeps=use is Use.CHANGE)


def redirected(overlay: Overlay, original: Function, *arguments: Argument) -> Function:
    """`original`, with these of its arguments taken through the overlay."""

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        values: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        given_for: dict[str, Any] = {}
        with _inside():
            for place, keyword, use in arguments:
                given: Any = values.get(key := keyword if keyword in kwargs else place)
                if _is_path(given):
                    use = use if isinstance(use, Use) else use(*args, **kwargs)
                    if _is_relative_to_descriptor(given, kwargs, only_reads=use in (Use.READ, Use.READ_LINK)):
                        continue
                    found = _place_for(overlay, given, use, follows=kwargs.get("follow_symlinks", True))
                    if found != os.path.abspath(given) or overlay.shown(os.getcwd()) != os.getcwd():
                        values[key], given_for[found] = found, os.fspath(given)
        try:
            return original(*map(values.get, range(len(args))), **{key: values[key] for key in kwargs})
        except OSError as error:
            if error.filename in given_for:
                error.filename = given_for[error.filename]
            raise

    return call


def _is_relative_to_descriptor(given: Any, kwargs: dict[str, Any], *, only_reads: bool) -> bool:
    if os.path.isabs(given) or all(value is None for key, value in kwargs.items() if key.endswith("dir_fd")):
        return False
    if not only_reads:
        raise PermissionError(errno.EACCES, "accel's trial run cannot keep a change through dir_fd apart", given)
    return True


def use_of_mode(file: object = None, mode: object = "r", *_: object, **__: object) -> Use:
    uses = {"x": Use.CREATE, "w": Use.OVERWRITE, "a": Use.CHANGE, "+": Use.CHANGE}
    return next((use for letter, use in uses.items() if letter in str(mode)), Use.READ)


def _use_of_flags(path: object, flags: int, *_: object, **__: object) -> Use:
    if flags & os.O_EXCL and flags & os.O_CREAT:
        return Use.CREATE
    writes = flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_APPEND)
    return Use.OVERWRITE if flags & os.O_TRUNC else Use.CHANGE if writes else Use.READ


class _Entry:
    """An `os.DirEntry` of a folder that has changed."""

    def __init__(self, folder: Any, name: Any) -> None:
        self.name, self.path = name, os.path.join(folder, name)

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self.path).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def is_junction(self) -> bool:
        return False


class _Listing(Iterator[_Entry]):
    def __init__(self, folder: Any, names: list[Any]) -> None:
        self._entries = (_Entry(folder, name) for name in names)

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries.close()


class _Folders:
    """The functions that take more than another path. Each gets the original first, and runs `_inside`."""

    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay

    def getcwd(self, original: Function) -> str:
        return self._overlay.shown(original())

    def listdir(self, original: Function, path: Any = None) -> Any:
        if isinstance(path, int):
            return original(path)
        folder = self._overlay.resolve(os.fsdecode(path or "."))
        names = self._overlay.names_in(folder) if self._overlay.is_changed(folder) else original(folder)
        return [*map(os.fsencode, names)] if isinstance(path, bytes) else names

    def scandir(self, original: Function, path: Any = None) -> Any:
        if isinstance(path, int):
            return original(path)
        given = os.fspath(path or ".")
        folder = self._overlay.resolve(os.fsdecode(given))
        if self._overlay.is_changed(folder) or folder != os.path.realpath(given):
            return _Listing(given, self.listdir(os.listdir, given))
        return original(given)

    def unlink(self, original: Function, path: Any, **options: Any) -> None:
        if (found := self._own(original, path, options)) is not None:
            if stat.S_ISDIR(os.lstat(self._overlay.to_read(found)).st_mode):
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
            self._overlay.remove(found)

    remove = unlink

    def rmdir(self, original: Function, path: Any, **options: Any) -> None:
        if (found := self._own(original, path, options)) is not None:
            if self._overlay.names_in(found):
                raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
            self._overlay.remove(found)

    def rmtree(self, original: Function, path: Any, *args: Any, **options: Any) -> None:
        _is_relative_to_descriptor(path, options, only_reads=False)
        found = self._overlay.resolve(os.fsdecode(path), follows=False)
        place = self._overlay.to_read(found)
        if self._overlay.is_real(found) or os.path.islink(place) or not os.path.isdir(place):
            original(place, *args, **options)  # which in the overlay only fails, as the script expects
        else:
            self._overlay.remove(found)

    def rename(self, original: Function, src: Any, dst: Any, **options: Any) -> None:
        for path in (src, dst):
            _is_relative_to_descriptor(path, options, only_reads=False)
        self._overlay.rename(*(self._overlay.resolve(os.fsdecode(path), follows=False) for path in (src, dst)))

    replace = rename

    def _own(self, original: Function, path: Any, options: dict[str, Any]) -> str | None:
        """The resolved path if it is the overlay's to remove. Any other is removed now."""
        _is_relative_to_descriptor(path, options, only_reads=False)
        if not self._overlay.is_real(found := self._overlay.resolve(os.fsdecode(path), follows=False)):
            return found
        original(found)
        return None


def redirect(overlay: Overlay) -> None:
    def replace(module: Any, name: str, make: Callable[[Function], Function]) -> None:
        if (original := getattr(module, name, None)) is not None:
            setattr(module, name, _Replacement(original, make(original), f"{module.__name__}:{name}"))

    def take_through(module: Any, names: str, *arguments: Argument) -> None:
        for name in names.split():
            replace(module, name, lambda original: redirected(overlay, original, *arguments))

    def run_inside(method: Function, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        with _inside():
            return method(original, *args, **kwargs)

    def open_file(original: Function) -> Function:
        """An opener, such as `tempfile`'s, is the one to know the path, and calls `os.open`."""
        through = redirected(overlay, original, Argument(0, "file", use_of_mode))
        return lambda *args, **kwargs: (original if kwargs.get("opener") else through)(*args, **kwargs)

    replace(builtins, "open", open_file)
    io.open = builtins.open
    take_through(os, "open", Argument(0, "path", _use_of_flags))
    take_through(os, "stat access statvfs getxattr listxattr", Argument(0, "path", Use.READ))
    take_through(os, "chdir", Argument(0, "path", Use.ENTER))
    take_through(os, "lstat readlink", Argument(0, "path", Use.READ_LINK))
    take_through(os, "chmod chown utime truncate chflags setxattr removexattr", Argument(0, "path", Use.CHANGE))
    take_through(os, "mkdir mkfifo mknod", Argument(0, "path", Use.CREATE))
    take_through(os, "symlink", Argument(1, "dst", Use.CREATE))
    take_through(os, "link", Argument(0, "src", Use.CHANGE), Argument(1, "dst", Use.CREATE))
    if os.name == "nt":  # where these do not call os.stat
        take_through(os.path, "exists isdir isfile", Argument(0, "path", Use.READ))
        take_through(os.path, "lexists islink", Argument(0, "path", Use.READ_LINK))
    folders = _Folders(overlay)
    for name in ("getcwd", "listdir", "scandir", "unlink", "remove", "rmdir", "rename", "replace", "rmtree"):
        method = functools.partial(run_inside, getattr(folders, name))
        replace(shutil if name == "rmtree" else os, name, functools.partial(functools.partial, method))
