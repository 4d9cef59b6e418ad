"""Notices a schedule whose length was counted in batches, though it advances once per update."""

from collections.abc import Iterable

from torch.optim.lr_scheduler import SequentialLR

from accel import torch_private
from accel.data.batch_state import EpochLength
from accel.errors import warn


def check(schedulers: Iterable[object], epoch: EpochLength, epochs: float) -> None:
    """Warns of each per-update scheduler that lasts for the batches, not the updates, of a run of so many epochs."""
    for scheduler in schedulers:
        for count in {epoch.batches, epoch.turns} - {epoch.updates}:
            if epochs.is_integer() and length_of(scheduler) == epochs * count > 0:
                _warn(scheduler, epoch, count)


def check_early(schedulers: Iterable[object], epoch: EpochLength | None, is_built_after_len: bool) -> None:
    """Warns before the number of epochs is known, where the script cannot have known an epoch's updates.

    `is_built_after_len` says that it had asked the loader that is set up for its length, and so knew the turns.
    """
    if epoch is None or epoch.is_known_to_script or epoch.updates == 1:
        return
    count = epoch.turns if is_built_after_len else epoch.batches
    # A script that has set accumulation_steps may have divided by it.
    if count != epoch.updates and (epoch.is_accumulation_derived or count != epoch.turns):
        for scheduler in schedulers:
            if (length := length_of(scheduler)) and length % count == 0:
                _warn(scheduler, epoch, count)


def _warn(scheduler: object, epoch: EpochLength, count: int) -> None:
    length = length_of(scheduler)
    warn(
        f"{type(scheduler).__name__} lasts {length} steps, which is {length // count} x len(loader). But it advances "
        f"once per update, and an epoch has {epoch.updates} of those, not {count}, so the run ends before it does. "
        "Take its length from loader.updates_per_epoch, after set_up_loader()."
    )


def length_of(scheduler: object) -> int:
    """The steps that a scheduler takes to reach its end, or 0 if it does not say."""
    if isinstance(scheduler, SequentialLR):
        start, last = torch_private.last_stage(scheduler)
        return start + length if (length := length_of(last)) else 0
    own = vars(scheduler)
    # transformers' schedules are partial functions, and accel's own have an attribute.
    functions = own.get("lr_lambdas", ())
    options = [own, *(getattr(each, name, {}) for each in functions for name in ("keywords", "__dict__"))]
    lengths = (
        each.get(name) for each in options for name in ("T_max", "total_steps", "total_iters", "num_training_steps")
    )
    return next((length for length in lengths if isinstance(length, int)), 0)
