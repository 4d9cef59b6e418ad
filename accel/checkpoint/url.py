"""A URL that behaves as a path does, and that never prints its credentials."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any, Self

from accel.config.secrets import AFTER_SCHEME, HIDDEN, secrets_of_url, without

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
        return cls(
            found["scheme"].lower(), found["host"], parts, found["user"] or "", found["query"] or "", {**options}
        )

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
