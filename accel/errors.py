"""The errors that accel raises."""

from collections.abc import Sequence


class AccelError(Exception):
    """The base of every error from accel. Its message names the cause and the fix."""


class ConfigError(AccelError):
    """A config key or value is unknown, invalid, or at odds with another."""


class BackendUnavailableError(AccelError):
    """The backend or device that was named cannot run here."""


def first_few(names: Sequence[str]) -> str:
    """For a message."""
    return ", ".join(names[:4]) + " ..." * (len(names) > 4)
