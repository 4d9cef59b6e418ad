"""The checks on what the processes report as a window closes."""

import itertools
from collections.abc import Sequence

from accel.backends.base.engine import UNUSED, check_parameter_counts
from accel.data.batch_state import UNEQUAL_LOADERS
from accel.errors import SKIP_ADVICE, AccelError, by_rank, differ, first_few, warn
from accel.model.replicas import named_parameters
from accel.train.group import UpdateGroup
from accel.train.misuse import MIXED_REDUCTIONS, MIXED_WITH_JOINT
from accel.train.window import JOINT, Counted, Report


def check_reports(group: UpdateGroup, reports: Sequence[Report]) -> None:
    """Raises, on all processes alike, if they are not making the same update."""
    if len(reports) > 1:
        _check_alike(reports)
    _check_weights_alike(reports)
    if not group.config.find_unused_parameters:
        _check_all_used(group, reports)
    earlier, group.last_kinds = group.last_kinds, [report.gradient_kinds for report in reports]
    if group.last_kinds != earlier:
        for kinds in set(group.last_kinds):
            group.trained.update(itertools.compress(group.engine.parameters, kinds))
        _check_zeros_kept(group, earlier)


def _check_alike(reports: Sequence[Report]) -> None:
    check_parameter_counts([report.gradient_kinds for report in reports])
    if differ(sizes := [report.sizes[0] for report in reports]):
        raise AccelError(f"The parameters' sizes differ between processes ({by_rank(sizes)}). Resize them on all.")
    if differ(frozen := [report.sizes[1] for report in reports]):
        raise AccelError(
            f"The processes have frozen different parameters (numbers by {by_rank(frozen)}), so those would train on "
            "a part of the batch. Freeze and unfreeze on every process at the same step."
        )
    if len(reductions := {report.reduction for report in reports} - {None}) > 1:
        raise AccelError(MIXED_WITH_JOINT if JOINT in reductions else MIXED_REDUCTIONS)
    if differ(places := [report.place for report in reports]):
        shown = by_rank("no batch" if each is None else "turn {1} of epoch {0}".format(*each) for each in places)
        raise AccelError(
            f"The processes are at different places in the training loader ({shown}). All must train on every batch, "
            f"and start the same passes and epochs. {SKIP_ADVICE}"
        )
    orders: dict[object, object] = {}
    for report in reports:
        if any(orders.setdefault(loader, order) != order for loader, order in report.orders.items()):
            raise AccelError(f"The processes' training loaders are not dealing the same batches. {UNEQUAL_LOADERS}")
    if differ(rates := [report.learning_rates for report in reports]):
        shown = by_rank(", ".join(map(repr, each)) for each in rates)
        raise AccelError(
            f"The learning rates differ between processes ({shown}). Step the scheduler on every process, "
            "and give a plateau scheduler the same metric on all, from acc.reduce(metric, 'mean')."
        )


def _check_weights_alike(reports: Sequence[Report]) -> None:
    if all(any(report.counted & kind.bit for report in reports) for kind in (Counted.TOKENS, Counted.SAMPLES)):
        raise AccelError(
            "One update has a cross-entropy, which is weighed by its targets, and on another batch a loss that is "
            "weighed by its samples. Say what each is a mean over, with weight= in backward_step()."
        )


def _check_all_used(group: UpdateGroup, reports: Sequence[Report]) -> None:
    # Most ranks report the same, and frozen parameters are unused on all.
    places = {each.gradient_kinds: f"rank {rank}" for rank, each in reversed([*enumerate(reports)]) if each.weight != 0}
    if places and any(report.reduction == JOINT for report in reports):  # the loss's own parameters count on one rank
        places = {bytes(map(max, zip(*(each.gradient_kinds for each in reports), strict=True))): "any rank"}
    for gradient_kinds, place in places.items():
        if UNUSED not in gradient_kinds:
            continue
        kinds = dict(zip(group.engine.parameters, gradient_kinds, strict=True))
        named = named_parameters(group.models, group.optimizers)
        if unused := [name for name, each in named.items() if each.requires_grad and kinds.get(each) == UNUSED]:
            raise AccelError(
                f"No gradient reached {first_few(unused)} on {place}. "
                "Freeze what is not used, or set find_unused_parameters: true."
            )


def _check_zeros_kept(group: UpdateGroup, earlier: Sequence[bytes]) -> None:
    """Warns where PyTorch would step a parameter on the zeros that `zero_grad(set_to_none=False)` leaves."""
    if not group.optimizer_calls.keeps_zeros or not earlier:
        return
    then, now = ([any(kinds) for kinds in zip(*set(each), strict=True)] for each in (earlier, group.last_kinds))
    if any(was_used and not is_used for was_used, is_used in zip(then, now, strict=False)):
        warn(
            "A parameter has no gradient in this update, so it is not stepped. After zero_grad(set_to_none=False), "
            "PyTorch would step it on zeros, with momentum and decay. Add 0 * its sum to the loss for that, "
            "or remove set_to_none=False."
        )
