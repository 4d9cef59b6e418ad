"""A tracker with a server. None can take a value back, so each passes over any that its run has already."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from accel.tracking.rows import Row, digest, is_number

Refusal = tuple[Row, Exception]  # a value that a working tracker does not take, and why


class Service(ABC):
    """One run on a tracker's server.

    It is made from the config's options, the id of the run to resume, and that of the run which the script has open.
    """

    takes_rows_after_end: ClassVar[bool]  # else a row for the script's run must arrive before its next line
    run_id: str
    is_scripts_run: bool  # the script has started it, and will end it

    @abstractmethod
    def __init__(self, options: Mapping[str, Any], run_id: str | None, scripts_run_id: str | None) -> None: ...

    @staticmethod
    @abstractmethod
    def scripts_run_id() -> str | None:
        """The run that the script has open. It is asked on the script's thread, for each row."""

    @staticmethod
    def expect_resume() -> None:
        """Is called as a checkpoint has loaded, which may be long before the next row."""
        return

    @abstractmethod
    def hand_over(self) -> object:
        """The tracker's own object for the run, for the script to use."""

    @abstractmethod
    def write(self, rows: Sequence[Row]) -> list[Refusal]:
        """Sends what is new in these rows. It raises only if the tracker fails as a whole."""

    @abstractmethod
    def close(self, *, has_failed: bool) -> None:
        """Ends the run, as failed if the script has, unless it is the script's."""


def key_of(name: str, step: float, value: Any) -> int:
    """By which a value that has been sent is known."""
    return hash(f"{int(step)} {float(value) if is_number(value) else value} {name}")  # as text, NaN equals itself


def in_short(row: Row) -> Row:
    """With a digest for all that is no number."""
    return {name: value if is_number(value) else digest(value) for name, value in row.items()}
