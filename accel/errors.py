"""The errors and warnings that accel gives, and the phrases that their messages share."""

import inspect
import re
import sys
import traceback
import warnings
from collections.abc import Iterable, Sequence

import torch

OPTIMIZER_STEP = "optimizer_step()"  # the call that errors name for whatever an update does
END_OF_BACKWARD = "the end of backward()"
OUT_OF_MEMORY = "running out of memory"
RESUME_ADVICE = "Resume with the same script, or start from the weights alone with load_weights()."
SKIP_ADVICE = (
    "To leave a batch out on only some processes, call acc.skip_batch() and optimizer_step() in place of `continue`. "
    "For a gradient that is one process's own, as for a saliency map, use torch.autograd.grad or backward(inputs=...)."
)


class AccelError(Exception):
    """The base of every error from accel. Its message names the cause and the fix."""


class ConfigError(AccelError):
    """A config key or value is unknown, invalid, or at odds with another."""


class NotOfferedError(ConfigError):
    """A valid key asks for something that this backend, or this torch, does not have."""


class BackendUnavailableError(AccelError):
    """The backend or device that was named cannot run here."""


class ProcessLostError(AccelError):
    """Another process has died, in a job whose survivors can save."""


class OutOfMemoryError(AccelError, torch.OutOfMemoryError):
    """An update does not fit, whatever `retry_on_oom` has tried."""


class RetryWantedError(AccelError):
    """Another process has run out of memory. It takes this one to the end of its `retry_on_oom` block."""


class NameTakenError(AccelError):
    """Another object is registered under that name."""


def warn(message: str) -> None:
    """Warns at the script's own line, however deep in accel or torch the caller is."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames]
    outside = (level for level, package in enumerate(packages, 1) if package not in ("accel", "torch", "contextlib"))
    warnings.warn(message, stacklevel=next(outside, 2))


def is_failing() -> bool:
    """Whether this process is on its way out with an error, so that it must not wait for the others."""
    is_interactive = hasattr(sys, "ps1")  # a prompt or a notebook outlives its errors
    error = sys.exc_info()[1] or (None if is_interactive else getattr(sys, "last_value", None))
    return error is not None and not (isinstance(error, SystemExit) and not error.code)


def first_few(names: Sequence[str]) -> str:
    """'a, b, c, d ...', for a message."""
    return ", ".join(names[:4]) + (" ..." if len(names) > 4 else "")


def by_rank(values: Iterable[object]) -> str:
    """'rank 0, 2: a; rank 1: b', for a message."""
    ranks: dict[str, list[str]] = {}
    for rank, value in enumerate(values):
        ranks.setdefault(str(value), []).append(str(rank))
    return "; ".join(f"rank {first_few(who)}: {what}" for what, who in ranks.items())


def missed_call_advice(*calls: str) -> str:
    """Sentences to end a message with, when some process missed a call. It takes this one's, or each rank's."""
    training = (OPTIMIZER_STEP, "backward_step()", END_OF_BACKWARD)
    others = [call for call in calls if not any(name in call for name in training)]
    named = dict.fromkeys(f"{found[0]}()" for call in others if (found := re.match(r"\w+(?=\()", call)))
    names = [name for name in named if name not in ("get_accelerator()", "close()")]
    advice = f" Every process must call {' and '.join(names)}, so not under `if acc.is_main:`." if names else ""
    is_main_alone = bool(names) and others == [calls[0]]
    return advice if is_main_alone or len(others) == len(calls) else f"{advice} {SKIP_ADVICE}"


def differ(values: Sequence[object]) -> bool:
    """Whether any of the values is unequal to the first."""
    return len(values) > 1 and values.count(values[0]) < len(values)
