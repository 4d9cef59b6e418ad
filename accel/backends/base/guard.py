"""Notices when a script edits a gradient that is not final, or reads one that plain PyTorch would not have given it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel import torch_private
from accel.errors import REMOVE_GRAD_SCALER, AccelError, warn

METADATA = {"__get__", "__set__", "__len__", "numel", "size", "dim", "is_inference", "is_complex", "is_floating_point"}
_HARMLESS = {*METADATA, "zero_", "requires_grad_", "element_size", "stride", "is_contiguous", "data_ptr"}

PARTIAL = (
    "This line reads an unfinished gradient, which is scaled, and not yet summed over the window and the processes. "
    "Put it under `if acc.finish_gradients():`. To clip, set the config key clip_grad_norm; to log, use step.grad_norm."
)
STRAY = (
    "This line reads a gradient from the script's own backward(), which is not summed over the processes. "
    "To train, call set_up(model, optimizer) and acc.backward_step(loss); make a hand-written update an Optimizer."
)


def warn_if_read(func: Callable[..., Any], message: str) -> None:
    """Gives `message` if `func`, which has been called on a gradient, looks at its numbers."""
    name = getattr(func, "__name__", "")
    if name == torch_private.GRAD_SCALER_UNSCALE:
        raise AccelError(
            f"A GradScaler cannot work on gradients that span micro-batches or processes. {REMOVE_GRAD_SCALER}"
        )
    if name not in _HARMLESS:
        warn(message)


class UnfinishedGradient(Tensor):
    """A gradient's class while its window is open. It counts edits through `.data`, which leave no trace otherwise."""

    __torch_function__: Any = torch_private.NO_TORCH_FUNCTION

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        torch.autograd.graph.increment_version(self)


class PartialGradient(UnfinishedGradient):
    """An unfinished gradient whose numbers are not those of one plain process. Reading them draws a warning."""

    message = PARTIAL

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        warn_if_read(func, cls.message)
        return torch_private.NO_TORCH_FUNCTION(func, types, args, kwargs or {})


class StrayGradient(PartialGradient):
    """A gradient that the script's own `backward()` has made from one process's batch."""

    message = STRAY


class GuardClasses(NamedTuple):
    """The classes that a gradient is given while its window is open."""

    exact: type  # if it is what one plain process would have at this point
    partial: type


class GradientGuard:
    """Notices when something other than accel has made, changed or relied on a window's gradients."""

    def __init__(self, classes: Mapping[type, GuardClasses]) -> None:
        """`classes` goes by a gradient's own class."""
        self._own_class = {guarded: own for own, pair in classes.items() for guarded in pair}
        self._classes = {**classes, **{guarded: classes[own] for guarded, own in self._own_class.items()}}
        self._watched: Sequence[Tensor] = ()
        self._seen: dict[int, tuple[Tensor, int]] = {}  # by the parameter's id: its gradient, and that one's version

    def watch(self, parameters: Sequence[Tensor], *, are_exact: bool) -> None:
        """Takes these parameters' gradients, as they are now, to be accel's own."""
        self._watched, self._seen = parameters, {}
        with torch_private.without_torch_function():
            for parameter in parameters:
                gradient: Any = parameter.grad
                if gradient is not None:
                    self._seen[id(parameter)] = (gradient, torch_private.version(gradient))
                    if classes := self._classes.get(type(gradient)):
                        gradient.__class__ = classes.exact if are_exact else classes.partial

    def accept_changes(self) -> None:
        """Watches the same parameters anew, after accel itself has mixed other processes' gradients into theirs."""
        self.watch(self._watched, are_exact=False)

    def release(self) -> None:
        """Stops watching, and makes the gradients ordinary tensors again."""
        for gradient, _ in self._seen.values():
            if own := self._own_class.get(type(gradient)):
                gradient.__class__ = own
        self._seen = {}

    def first_change(self, parameters: Sequence[Tensor]) -> tuple[Tensor | None, Tensor | None] | None:
        """The first gradient that is not as accel left it, as (then, now), or None if all are."""
        with torch_private.without_torch_function():
            for parameter in parameters:
                gradient = parameter.grad
                seen, version = self._seen.get(id(parameter), (None, 0))
                if gradient is not seen or (gradient is not None and torch_private.version(gradient) != version):
                    return seen, gradient
        return None
