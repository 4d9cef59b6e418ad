"""Turns what a script gives as a checkpoint's place into a storage and a path on it."""

import os
import re
from pathlib import Path

from accel.checkpoint.local import LocalStorage
from accel.checkpoint.remote import RemoteStorage
from accel.checkpoint.storage import Storage
from accel.checkpoint.url import Place, Url
from accel.errors import AccelError

# `Path` makes "s3://bucket" into "s3:/bucket". One letter would be a drive, and "::" chains fsspec's schemes.
_ANY_SCHEME = re.compile(r"([a-z][a-z0-9+.-]+::)*[a-z][a-z0-9+.-]+:", re.IGNORECASE)
# Further in, where `resolve()` or a join puts it, an unknown one is more likely a folder's name.
_COMMON_SCHEME = re.compile(r"(s3a?|gc?s|az|abfss?|adl|oss|r2|hf|hdfs|https?|s?ftp|ssh|file|memory):")
_CHAIN = re.compile(r"[a-z][a-z0-9+.-]+(://.*)?::[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_LOCAL = re.compile(r"(file|local)://(localhost(?=/))?", re.IGNORECASE)


def resolve(given: str | os.PathLike[str], timeout: float) -> tuple[Storage, Place]:
    """The storage that a path or a URL is on, and the place on it. Nothing is read yet.

    The storage gives up on a lock or a request after half of `timeout`, and so before the processes that wait for it
    do. One that has lost its server stays failed, so resolve anew for each of the script's calls.
    """
    text = str(given)  # a cloud path's `__fspath__` may be a local cache
    if local := _LOCAL.match(text):
        return LocalStorage(timeout / 2), Path(text[local.end() :]).expanduser()
    if _CHAIN.match(text):
        raise AccelError(
            "A chain of URLs, with '::', cannot be used: a cache or an archive would not show what is in the store "
            "now. Give the store's own URL."
        )
    url = given if isinstance(given, Url) else Url.parse(text, getattr(given, "storage_options", {}))
    return (LocalStorage(timeout / 2), local_path(given)) if url is None else (RemoteStorage(url, timeout / 2), url)


def local_path(given: str | os.PathLike[str]) -> Path:
    """`given` with `~` expanded. Raises for a URL, which would otherwise become a folder named after its scheme."""
    for parts in (Path(text).parts for text in (str(given), given)):
        if schemes := [*filter(_ANY_SCHEME.fullmatch, parts[:1]), *filter(_COMMON_SCHEME.fullmatch, parts)]:
            raise AccelError(
                f"The path with '{schemes[0]}/' in it is a URL that has been made into a local path. Give a URL as "
                "text, since pathlib drops one of its slashes. If it is a local folder, take the colon out of its name."
            )
    return Path(given).expanduser()
