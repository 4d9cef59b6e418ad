"""Notices a schedule whose length was counted in batches, though it advances once per update."""

import inspect
import itertools
from collections.abc import Iterable

from torch.optim.lr_scheduler import SequentialLR

from accel import torch_private
from accel.data.batch_state import BatchState
from accel.errors import AccelError, warn


def find_fault(schedulers: Iterable[object], counts: Iterable[int], updates: int, epochs: float) -> str | None:
    """Describes a per-update scheduler that lasts for one of these `counts` of batches in each epoch of a run."""
    for scheduler, count in itertools.product(schedulers, set(counts) - {updates}):
        if epochs % 1 == 0 and length_of(scheduler) == epochs * count > 0:
            return _describe(scheduler, length_of(scheduler), updates, count)
    return None


def check_early(schedulers: Iterable[object], batches: BatchState, is_built_after_len: bool) -> None:
    """Objects before the number of epochs is known, unless the script has read an epoch's updates.

    `is_built_after_len` says that it had asked the loader that is set up for its length. Otherwise accel cannot know
    whether it asked the plain loader, or has a number that is a multiple by chance, and so only warns.
    """
    epoch = batches.epoch_length
    if epoch is None or epoch.is_known_to_script or epoch.updates == 1:
        return
    count = epoch.turns if is_built_after_len else epoch.batches
    may_have_divided = batches.update_size_key == "accumulation_steps" and count == epoch.turns
    for scheduler in schedulers if count != epoch.updates else ():
        if may_have_divided and (length_of(scheduler) or not is_built_after_len):  # a length is told as the run ends
            continue
        if length := next((number for number in _spans_of(scheduler) if number > 0 and number % count == 0), 0):
            if is_built_after_len:
                raise AccelError(
                    f"{_describe(scheduler, length, epoch.updates, count)} If that multiple is chance, reading "
                    "loader.updates_per_epoch once says so."
                )
            warn(_describe(scheduler, length, epoch.updates, count))


def _describe(scheduler: object, length: int, updates: int, count: int) -> str:
    return (
        f"{type(scheduler).__name__} counts {length} steps, which is {length // count} x len(loader). But it advances "
        f"once per update, and an epoch has {updates} of those, not {count}, so the run ends before it does. "
        "Take its length from loader.updates_per_epoch, after set_up_loader()."
    )


def _spans_of(scheduler: object) -> list[int]:
    """The numbers of steps that a scheduler goes by: its length, or else its periods and what its functions read."""
    if length := length_of(scheduler):
        return [length]
    own = vars(scheduler)
    found = [own.get("step_size"), own.get("T_0"), *own.get("milestones", ())]
    for function in filter(inspect.isfunction, own.get("lr_lambdas", ())):
        variables = inspect.getclosurevars(function)
        found += [*variables.nonlocals.values(), *variables.globals.values(), *(function.__defaults__ or ())]
    return [number for number in found if type(number) is int]


def length_of(scheduler: object) -> int:
    """The steps that a scheduler takes to reach its end, or 0 if it does not say."""
    if isinstance(scheduler, SequentialLR):
        start, last = torch_private.last_stage(scheduler)
        return start + length if (length := length_of(last)) else 0
    own = vars(scheduler)
    # transformers' schedules are partial functions, and accel's own look like those.
    functions = own.get("lr_lambdas", ())
    options = [own, *(getattr(each, name, {}) for each in functions for name in ("keywords", "__dict__"))]
    lengths = (
        each.get(name) for each in options for name in ("T_max", "total_steps", "total_iters", "num_training_steps")
    )
    return next((length for length in lengths if isinstance(length, int)), 0)
