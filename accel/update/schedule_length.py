"""Notices a schedule whose length was counted in batches, though it advances once per update."""

from collections.abc import Iterable

from torch.optim.lr_scheduler import SequentialLR

from accel import torch_private
from accel.data.batch_state import EpochLength
from accel.errors import warn


def check(schedulers: Iterable[object], epoch: EpochLength | None, epochs: int | None = None) -> None:
    """Warns of each per-update scheduler that lasts a whole number of `epochs`, if batches are taken for updates."""
    if epoch is None or epoch.is_known_to_script:
        return
    for scheduler in schedulers:
        length = length_of(scheduler)
        counts = [each for each in (epoch.batches, epoch.turns) if each != epoch.updates and length % each == 0]
        if length and (counts := [each for each in counts if epochs in (None, length // each)]):
            warn(
                f"{type(scheduler).__name__} lasts {length} steps, which is {length // counts[0]} x len(loader). But "
                f"it advances once per update, and an epoch has {epoch.updates} of those, not {counts[0]}, so the run "
                "may end before it does. Take its length from loader.updates_per_epoch, after set_up_loader()."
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
