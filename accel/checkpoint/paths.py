"""Turns what a script gives as a checkpoint's place into a path."""

import os
import re
from pathlib import Path

from accel.errors import AccelError

# `Path` makes "s3://bucket" into "s3:/bucket". One letter would be a drive, and "::" chains fsspec's schemes.
_ANY_SCHEME = re.compile(r"([a-z][a-z0-9+.-]+::)*[a-z][a-z0-9+.-]+:", re.IGNORECASE)
# Further in, where `resolve()` or a join puts it, an unknown one is more likely a folder's name.
_COMMON_SCHEME = re.compile(r"(s3a?|gc?s|az|abfss?|adl|oss|r2|hf|hdfs|https?|s?ftp|ssh|file|memory):")


def local_path(given: str | os.PathLike[str]) -> Path:
    """`given` with `~` expanded. Raises for a URL, which would otherwise become a folder named after its scheme."""
    for parts in (Path(text).parts for text in (str(given), given)):  # a cloud path's `__fspath__` may be a local cache
        if any(map(_ANY_SCHEME.fullmatch, parts[:1])) or any(map(_COMMON_SCHEME.fullmatch, parts)):
            raise AccelError(
                f"{given} is a URL, and checkpoints and weights must be on a file system. Give a local or mounted "
                "path, and copy to or from the URL yourself. If it is a local folder, take the colon out of its name."
            )
    return Path(given).expanduser()
