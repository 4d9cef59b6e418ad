"""The errors and warnings that accel gives."""

import inspect
import traceback
import warnings
from collections.abc import Sequence


class AccelError(Exception):
    """The base of every error from accel. Its message names the cause and the fix."""


class ConfigError(AccelError):
    """A config key or value is unknown, invalid, or at odds with another."""


class BackendUnavailableError(AccelError):
    """The backend or device that was named cannot run here."""


def warn(message: str) -> None:
    """Points at the script's own line, however deep in accel or torch this is."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames]
    outside = (level for level, package in enumerate(packages, 1) if package not in ("accel", "torch", "contextlib"))
    warnings.warn(message, stacklevel=next(outside, 2))


def first_few(names: Sequence[str]) -> str:
    """For a message."""
    return ", ".join(names[:4]) + " ..." * (len(names) > 4)
