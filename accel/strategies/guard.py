"""Notices when something other than `backward_step` has made or changed a window's gradients."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from accel import torch_private
from accel.errors import AccelError


class UnfinishedGradient(Tensor):
    """A gradient's class while its window is open. It is there only because edits through `.data` leave no trace."""

    __torch_function__ = torch_private.NO_TORCH_FUNCTION  # type: ignore[assignment]

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        torch.autograd.graph.increment_version(self)


class GradientGuard:
    def __init__(self, unfinished_types: Mapping[type, type]) -> None:
        self._unfinished = unfinished_types
        self._finished = {unfinished: own for own, unfinished in unfinished_types.items()}
        self._seen: dict[int, tuple[Tensor, int]] = {}  # by the parameter's id

    def remember(self, parameters: Sequence[Tensor]) -> None:
        self._seen = {}
        for parameter in parameters:
            gradient: Any = parameter.grad
            if gradient is not None:
                self._seen[id(parameter)] = (gradient, torch_private.version(gradient))
                if unfinished := self._unfinished.get(type(gradient)):
                    gradient.__class__ = unfinished

    def release(self) -> None:
        for gradient, _ in self._seen.values():
            if finished := self._finished.get(type(gradient)):
                gradient.__class__ = finished
        self._seen = {}

    def check(self, parameters: Sequence[Tensor], call: str) -> None:
        for parameter in parameters:
            gradient = parameter.grad
            seen, version = self._seen.get(id(parameter), (None, 0))
            if gradient is not seen or (gradient is not None and torch_private.version(gradient) != version):
                raise AccelError(f"{call} found that {_diagnosis(gradient, seen)}")


def _diagnosis(gradient: Tensor | None, seen: Tensor | None) -> str:
    if seen is None:
        return (
            "gradients were made by something other than backward_step(), so they have no weight or loss scale. "
            "Replace loss.backward() with acc.backward_step(loss)."
        )
    if gradient is None or not gradient.any():
        return (
            "the window's gradients were cleared before their update. "
            "Remove model.zero_grad(): optimizer_step() clears gradients itself."
        )
    return (
        "unfinished gradients were changed; they are still scaled, and not summed over the window and the processes. "
        "For clip_grad_norm_, set the config key clip_grad_norm. For loss.backward(), call acc.backward_step(loss). "
        "Put any other edit under `if acc.finish_gradients():`."
    )
