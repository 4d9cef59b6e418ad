"""The verdict on an update that the device has made or skipped by itself, which the host reads only once it must."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from accel.train.window import Step


class Verdict:
    """Whether an update's gradient is finite and has weight, as an output of that update's graph.

    Until it is read, the host counts the update as applied. The first read passes both answers to `settle`. It sends
    nothing and runs no graph, so each process may read at another moment.
    """

    def __init__(self, is_finite: Tensor, has_weight: Tensor, settle: Callable[[bool, bool], None]) -> None:
        self._unread: tuple[Tensor, Callable[[bool, bool], None]] | None = torch.stack([is_finite, has_weight]), settle
        self._is_applied = False

    def read(self) -> bool:
        """Returns whether the update was applied. The first call waits for the device, which must have had a `sync`."""
        if self._unread is not None:
            answers, settle = self._unread
            is_finite, has_weight = answers.cpu().tolist()
            self._unread, self._is_applied = None, is_finite and has_weight
            settle(is_finite, has_weight)
        return self._is_applied

    def defer(self, step: Step) -> Step:
        """Takes a `Step` that counts this update as applied, and returns one that reads the verdict when it is used."""
        deferred = object.__new__(_DeferredStep)
        object.__setattr__(deferred, "__dict__", vars(step) | {"verdict": self})
        return deferred


class _DeferredStep(Step):
    """Turns into a plain `Step` at the first use that depends on the verdict, such as `bool`, `==` or a pickle."""

    def __getattribute__(self, name: str) -> Any:
        if name not in ("loss", "grad_norm", "loss_scale"):
            fields = object.__getattribute__(self, "__dict__")
            if not fields["verdict"].read():
                fields.update(updated=False, skipped=fields["updated"], index=fields["index"] - 1)
            del fields["verdict"]
            object.__setattr__(self, "__class__", Step)
        return object.__getattribute__(self, name)
