"""A copy-on-write view of the file system, whose state is all on the disk, so that processes can share it."""

import errno
import hashlib
import os
import shutil
import stat
import tempfile
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

_MOST_LINKS = 40


class Overlay:
    """Says where a path is to be read or written. Its methods need the real `os`.

    What has been written is in a mirror of the tree under `folder`, and each path that has been removed has a mark
    there. Paths that start with one of the `real` prefixes are left as they are.
    """

    def __init__(self, folder: str, real: Sequence[str] = ()) -> None:
        self._copies, self._marks = os.path.join(folder, "files"), os.path.join(folder, "removed")
        self._real = tuple(real)
        for path in (self._copies, self._marks):
            os.makedirs(path, exist_ok=True)

    def shown(self, path: str) -> str:
        """The path that the script knows a copy by."""
        if not os.path.join(path, "").startswith(self._copies + os.sep):
            return path
        rest = path[len(self._copies) :]
        return f"{rest[1]}:{rest[2:] or os.sep}" if os.name == "nt" else rest or os.sep

    def resolve(self, path: str, *, follows: bool = True) -> str:
        """The absolute path, past the links in the view. Without `follows`, its last part may be one."""
        path = self.shown(os.path.join(os.getcwd(), path))
        if self.is_real(normal := os.path.normpath(path)):
            return normal
        marks, links = self._read_marks(), 0
        current, names = _split(path)
        while names:
            name = names.popleft()
            step = os.path.normpath(os.path.join(current, name))
            if (names or follows) and os.path.islink(link := self._locate(step, marks)):
                if links == _MOST_LINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
                current, more = _split(self.shown(os.path.join(current, os.readlink(link))))
                names, links = more + names, links + 1
            else:
                current = step
        return current

    def is_real(self, path: str) -> bool:
        """Whether a resolved path is outside the overlay. A file that someone keeps in memory is no device."""
        return os.path.join(path, "").startswith(self._real) and not path.startswith("/dev/shm/")

    # The rest takes resolved paths.

    def to_read(self, path: str) -> str:
        return self._locate(path, self._read_marks())

    def to_enter(self, folder: str) -> str:
        """The real folder if it is in the view, as other programs and native code go by the working directory."""
        return folder if os.path.isdir(folder) and not _is_marked(folder, self._read_marks()) else self.to_read(folder)

    def to_write(self, path: str, *, keeps: bool = True) -> str:
        """Where to make or change a file. Unless it `keeps` its bytes, a copy of one that exists is empty."""
        if self.is_real(path):
            return path
        copy, present = self._copy_of(path), self.to_read(path)
        if os.path.isdir(self.to_read(os.path.dirname(path))):
            os.makedirs(os.path.dirname(copy), exist_ok=True)
        if present == copy or not os.path.lexists(present):
            return copy
        mode = os.lstat(present).st_mode
        if stat.S_ISDIR(mode):
            os.makedirs(copy, exist_ok=True)
        elif stat.S_ISLNK(mode):
            os.symlink(os.readlink(present), copy)
        else:
            self._copy_file(present, copy, keeps=keeps and stat.S_ISREG(mode))
        return copy

    def is_changed(self, folder: str) -> bool:
        """Whether a folder's listing may differ from the real one."""
        return not self.is_real(folder) and (os.path.lexists(self._copy_of(folder)) or bool(self._read_marks()))

    def names_in(self, folder: str) -> list[str]:
        marks, copy = self._read_marks(), self._copy_of(folder)
        names = os.listdir(place := self._locate(folder, marks))
        if place == copy and os.path.isdir(folder) and not _is_marked(folder, marks):
            names = [*os.listdir(folder), *names]
        return [
            name
            for name in dict.fromkeys(names)
            if not marks or _mark(os.path.join(folder, name)) not in marks or os.path.lexists(os.path.join(copy, name))
        ]

    def remove(self, path: str) -> None:
        """Takes a file, or a folder and all that is in it, out of the view."""
        copy = self._copy_of(path)
        self._hide_original(path)
        if os.path.isdir(copy) and not os.path.islink(copy):
            shutil.rmtree(copy)
        elif os.path.lexists(copy):
            os.unlink(copy)

    def rename(self, source: str, target: str) -> None:
        is_folder, present = stat.S_ISDIR(os.lstat(self.to_read(source)).st_mode), self.to_read(target)
        if source == target:
            return
        if os.path.lexists(present):
            mismatch = is_folder != _is_folder(present) and (errno.ENOTDIR if is_folder else errno.EISDIR)
            if code := mismatch or (is_folder and self.names_in(target) and errno.ENOTEMPTY):
                raise OSError(code, os.strerror(code))
        os.replace(self._copy_tree(source), self.to_write(target, keeps=False))
        self._hide_original(source)
        self._hide_original(target)

    def _copy_tree(self, path: str) -> str:
        copy = self.to_write(path)
        if not self.is_real(path) and _is_folder(copy) and os.path.isdir(path):
            for name in self.names_in(path):
                self._copy_tree(os.path.join(path, name))
        return copy

    def _copy_file(self, source: str, copy: str, *, keeps: bool) -> None:
        """Another process may be doing the same, and then the first one's stays."""
        with tempfile.TemporaryDirectory(dir=os.path.dirname(self._copies)) as folder:
            draft = os.path.join(folder, "draft")
            if keeps:
                shutil.copyfile(source, draft)
            else:
                open(draft, "x").close()
            shutil.copystat(source, draft)
            with suppress(FileExistsError):
                os.link(draft, copy)

    def _hide_original(self, path: str) -> None:
        if not self.is_real(path) and os.path.lexists(path):
            open(os.path.join(self._marks, _mark(path)), "w").close()

    def _locate(self, path: str, marks: set[str]) -> str:
        copy = self._copy_of(path)
        return copy if (os.path.lexists(copy) or _is_marked(path, marks)) and not self.is_real(path) else path

    def _copy_of(self, path: str) -> str:
        drive, rest = os.path.splitdrive(path)
        return self._copies + (os.sep + drive.strip(":\\") if drive else "") + rest

    def _read_marks(self) -> set[str]:
        return set(os.listdir(self._marks))


def _split(path: str) -> tuple[str, deque[str]]:
    """An absolute path's root, and its names."""
    drive, rest = os.path.splitdrive(path.replace("/", os.sep))
    return drive + os.sep, deque(filter(None, rest.split(os.sep)))


def _is_folder(place: str) -> bool:
    return os.path.isdir(place) and not os.path.islink(place)


def _mark(path: str) -> str:
    return hashlib.blake2b(os.fsencode(os.path.normcase(path)), digest_size=16).hexdigest()


def _is_marked(path: str, marks: set[str]) -> bool:
    """Whether it, or a folder above it, has been removed."""
    while marks and _mark(path) not in marks:
        if path == (path := os.path.dirname(path)):
            return False
    return bool(marks)
