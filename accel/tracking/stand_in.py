"""What `get_tracker` gives where nothing is to be written."""

from collections.abc import Iterator
from typing import Self


class StandIn:
    """Takes whatever a script does to a tracker's object, so that the same lines run on every process."""

    def __getattr__(self, name: str) -> Self:
        if name.startswith("__"):  # a protocol that a library looks for
            raise AttributeError(name)
        return self

    def __call__(self, *args: object, **kwargs: object) -> Self:
        return self

    __getitem__ = __setitem__ = __enter__ = __call__

    def __exit__(self, *exception: object) -> None:
        return

    def __iter__(self) -> Iterator[object]:
        return iter(())

    def __bool__(self) -> bool:
        return False
