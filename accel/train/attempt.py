"""What is kept of an update while its optimizer looks at several gradients."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from accel import torch_private
from accel.backends.base.gradients import copies, copy_all
from accel.introspection import needs_closure
from accel.tools.record import Fingerprint


class Attempt:
    """The results of the passes so far, and the way back: the optimizer moves the weights between them."""

    def __init__(self, optimizer: Optimizer, parameters: Sequence[Tensor]) -> None:
        self.loss: Tensor | None = None  # of the first pass, as are the next two
        self.norm: Tensor | None = None
        self.fingerprint: Fingerprint | None = None
        self.dropped_by: list[int] | None = None  # as in `Totals`
        self.has_weight = self.is_finite = True
        self._optimizer, self._parameters = optimizer, [param for param in parameters if param.requires_grad]
        self._weights = copies(self._own_parts())
        # L-BFGS changes its tensors between passes. Others do so after their last, and a copy would double their state.
        changing = (list, Tensor) if needs_closure(optimizer) else list
        self._state = {
            key: {name: _copy(value) if isinstance(value, changing) else value for name, value in entry.items()}
            for key, entry in optimizer.state.items()
            if isinstance(entry, dict)
        }

    @property
    def has_failed(self) -> bool:
        """Whether a pass has had gradients that the optimizer may not see, so that the update is skipped."""
        return self.dropped_by is not None or not (self.has_weight and self.is_finite)

    def take_back(self) -> None:
        """Gives the optimizer the weights and the entries of its state from before the first pass."""
        copy_all(self._own_parts(), self._weights)
        state = self._optimizer.state
        for key in [key for key, entry in state.items() if isinstance(entry, dict)]:
            del state[key]
        state.update(self._state)

    def _own_parts(self) -> list[Tensor]:
        with torch_private.without_torch_function():
            return [torch_private.local_part(param).data for param in self._parameters]


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else list(value)
