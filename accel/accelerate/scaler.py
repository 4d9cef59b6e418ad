"""`accelerator.scaler`, through which scripts and `Trainer` read, save and load fp16's loss scale."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from accel.accelerate.training import Training
from accel.errors import AccelError


class Scaler:
    """Has a `GradScaler`'s calls. accel scales each backward by itself, and `.grad` is never scaled."""

    def __init__(self, training: Training) -> None:
        self._training = training

    def state_dict(self) -> dict[str, Any]:
        """That of the optimizer with the lowest scale, since Accelerate has one for all."""
        states = [own.acc.loss_scale_state(own.optimizer) for own in self._training.optimizers if own.acc]
        if not states:
            raise AccelError("accelerator.scaler has no scale yet. Prepare the model and its optimizer first.")
        return min(states, key=lambda state: state["scale"])

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._training.get_ready()
        if not self._training.optimizers:
            raise AccelError("accelerator.scaler has no scale to load yet. Prepare the model and its optimizer first.")
        for own in self._training.optimizers:
            self._training.acc.load_loss_scale_state(state_dict, own.optimizer)

    def get_scale(self) -> float:
        return float(self.state_dict()["scale"])

    def is_enabled(self) -> bool:
        return True

    def scale(self, outputs: Tensor) -> Tensor:
        return outputs

    def unscale_(self, optimizer: Optimizer) -> None:
        """There is nothing to undo."""

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return optimizer.step(*args, **kwargs)

    def update(self) -> None:
        """The step has done it."""
