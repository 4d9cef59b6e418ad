"""Notices a schedule whose length was counted in batches, though it advances once per update."""

import inspect
from collections.abc import Iterable

from accel.data.batch_state import BatchState
from accel.errors import AccelError, warn
from accel.introspection import describe_overlong_schedule, length_of


def check_early(schedulers: Iterable[object], batches: BatchState, is_built_after_len: bool) -> None:
    """Objects before the number of epochs is known, unless the script has read an epoch's updates.

    `is_built_after_len` says that it had asked the loader that is set up for its length. Otherwise accel cannot know
    whether it asked the plain loader, or has a number that is a multiple by chance, and so only warns.
    """
    epoch = batches.epoch_length
    if epoch is None or epoch.is_known_to_script or epoch.updates == 1:
        return
    count = epoch.turns if is_built_after_len else epoch.batches
    if count == epoch.updates:
        return
    may_have_divided = batches.update_size_key == "accumulation_steps" and count == epoch.turns
    for scheduler in schedulers:
        if may_have_divided and (length_of(scheduler) or not is_built_after_len):  # a length is told as the run ends
            continue
        if length := next((number for number in _spans_of(scheduler) if number > 0 and number % count == 0), 0):
            if is_built_after_len:
                fault = describe_overlong_schedule(scheduler, length, epoch.updates, count)
                raise AccelError(f"{fault} If that multiple is chance, reading loader.updates_per_epoch once says so.")
            warn(describe_overlong_schedule(scheduler, length, epoch.updates, count))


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
