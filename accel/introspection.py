"""What can be told of a script's optimizers and schedulers by looking at them."""

import inspect
import itertools
from collections.abc import Iterable

from torch.optim import Optimizer
from torch.optim.lr_scheduler import SequentialLR

from accel import torch_private


def has_two_passes(optimizer: Optimizer) -> bool:
    """Whether the optimizer has the two methods that SAM and its kin are known by."""
    return all(callable(getattr(optimizer, name, None)) for name in ("first_step", "second_step"))


def needs_closure(optimizer: Optimizer) -> bool:
    """Whether the optimizer's `step` cannot be called without a closure."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def has_modes(optimizer: object) -> bool:
    """Whether the optimizer has `train()` and `eval()`, as a schedule-free one does."""
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))


def learning_rates(optimizers: Iterable[Optimizer]) -> tuple[float, ...]:
    """The learning rates that can be read without waiting for the device."""
    rates = (param_group.get("lr") for optimizer in optimizers for param_group in optimizer.param_groups)
    return tuple(float(rate) for rate in rates if rate is not None and getattr(rate, "is_cpu", True))


def find_overlong_schedule(
    schedulers: Iterable[object], counts: Iterable[int], updates: int, epochs: float
) -> str | None:
    """Describes a per-update scheduler that lasts for one of these `counts` of batches in each epoch of a run."""
    for scheduler, count in itertools.product(schedulers, set(counts) - {updates}):
        if epochs % 1 == 0 and length_of(scheduler) == epochs * count > 0:
            return describe_overlong_schedule(scheduler, length_of(scheduler), updates, count)
    return None


def describe_overlong_schedule(scheduler: object, length: int, updates: int, count: int) -> str:
    return (
        f"{type(scheduler).__name__} counts {length} steps, which is {length // count} x len(loader). But it advances "
        f"once per update, and an epoch has {updates} of those, not {count}, so the run ends before it does. "
        "Take its length from loader.updates_per_epoch, after set_up_loader()."
    )


def length_of(scheduler: object) -> int:
    """The steps that a scheduler takes to reach its end, or 0 if it does not say."""
    if isinstance(scheduler, SequentialLR):
        start, last = torch_private.last_stage(scheduler)
        return start + length if (length := length_of(last)) else 0
    own = vars(scheduler)
    # transformers' schedules are partial functions, and accel's own look like those.
    functions = own.get("lr_lambdas", ())
    options = [own, *(getattr(function, name, {}) for function in functions for name in ("keywords", "__dict__"))]
    lengths = (
        settings.get(name)
        for settings in options
        for name in ("T_max", "total_steps", "total_iters", "num_training_steps")
    )
    return next((length for length in lengths if isinstance(length, int)), 0)
