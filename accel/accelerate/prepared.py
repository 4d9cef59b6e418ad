"""What `prepare` returns for a model, an optimizer and a scheduler."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from accel.accelerator import Accelerator
from accel.errors import AccelError


class PreparedModel(nn.DataParallel[nn.Module]):
    """Has DDP's `module` and `no_sync`, and else the model's own attributes. Libraries unwrap it by its base."""

    def __init__(self, model: nn.Module, no_sync: Callable[[], AbstractContextManager[None]]) -> None:
        nn.Module.__init__(self)
        self.module, self.no_sync, self.training = model, no_sync, model.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.module.zero_grad(set_to_none)

    def __getattr__(self, name: str) -> Any:
        if name == "module" or name.startswith("__"):
            return super().__getattr__(name)
        return getattr(self.module, name)


class PreparedOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """Passes its calls on to an optimizer that is set up."""

    acc: Accelerator | None = None  # until it is set up, and after `free_memory`
    around_step: Callable[["PreparedOptimizer"], AbstractContextManager[None]]
    stepped_at = -1  # the count of backward passes at the script's latest step
    has_new_backward = False  # whether `accelerator.backward` has run since

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer, device_placement=False)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if self.acc is None:
            raise AccelError("This optimizer has had no accelerator.backward(), or free_memory() has let go of it.")
        with self.around_step(self):
            return self.optimizer.step() if closure is None else self.optimizer.step(closure)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        if self.gradient_state.sync_gradients:
            self.optimizer.zero_grad(**({} if set_to_none is None else {"set_to_none": set_to_none}))

    @property
    def step_was_skipped(self) -> bool:
        step = None if self.acc is None else self.acc.window(self.optimizer).step
        return step is not None and step.skipped

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("acc", "around_step")}


class Stride(LRScheduler):
    """Steps a scheduler `pace` times for each step of its own.

    Checkpoints hold this in the scheduler's place. So they count updates, and a resume with another pace, or with a
    schedule that is stretched for another process count, winds the script's schedule to the same update.
    """

    def __init__(self, scheduler: LRScheduler, optimizer: Optimizer, pace: float = 1) -> None:
        self.scheduler, self.optimizer, self.pace, self.last_epoch = scheduler, optimizer, pace, 0
        self.counts_epochs = False

    def step(self, epoch: int | None = None) -> None:
        pace, self.last_epoch = 1 if self.counts_epochs else self.pace, self.last_epoch + 1
        for _ in range(math.floor(self.last_epoch * pace) - math.floor((self.last_epoch - 1) * pace)):
            if self.scheduler.last_epoch < getattr(self.scheduler, "total_steps", math.inf):  # as OneCycleLR has
                self.scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        own = {"last_epoch": self.last_epoch, "counts_epochs": self.counts_epochs}
        return own | {"scheduler": self.scheduler.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.scheduler.load_state_dict(state_dict["scheduler"])
        self.last_epoch = state_dict["last_epoch"]
        self.counts_epochs |= state_dict["counts_epochs"]


class PreparedScheduler(AcceleratedScheduler):  # type: ignore[misc]
    """Steps when an update has been made, and then once for each process.

    Attributes:
        may_be_stretched: Whether the script knew the process count as it made the schedule.
    """

    def __init__(
        self,
        scheduler: LRScheduler,
        optimizer: PreparedOptimizer,
        is_between_epochs: Callable[[], bool],
        *,
        step_with_optimizer: bool,
        may_be_stretched: bool,
    ) -> None:
        super().__init__(scheduler, optimizer, step_with_optimizer)
        self.stride, self.may_be_stretched = Stride(scheduler, optimizer.optimizer), may_be_stretched
        self._is_between_epochs = is_between_epochs

    def step(self, *args: Any, **kwargs: Any) -> None:
        is_per_epoch = not self.may_be_stretched and self._is_between_epochs()
        waits = self.step_with_optimizer and not is_per_epoch
        if waits and (not self.gradient_state.sync_gradients or self.optimizers[0].step_was_skipped):
            return
        if args or kwargs:  # a plateau's patience must not run out sooner on more processes
            self.scheduler.step(*args, **kwargs)
        else:
            self.stride.counts_epochs |= is_per_epoch and not self.stride.last_epoch
            self.stride.step()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.scheduler.load_state_dict(state_dict)
        self.stride.last_epoch = round(self.scheduler.last_epoch / self.stride.pace)
