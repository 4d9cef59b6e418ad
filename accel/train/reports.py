"""What the processes tell each other: a `Report` to make the gradients final, and a `Signal` for what comes next."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel.backends.base.engine import UNUSED, check_parameter_counts
from accel.data.batch_state import UNEQUAL_LOADERS
from accel.errors import END_OF_BACKWARD, OPTIMIZER_STEP, SKIP_ADVICE, AccelError, by_rank, differ, first_few
from accel.model.replicas import named_parameters
from accel.randomness import Seeding
from accel.tensors import Scalar
from accel.tools.record import Share
from accel.train.checks import MIXED_REDUCTIONS, MIXED_WITH_JOINT
from accel.train.group import UpdateGroup
from accel.train.window import JOINT, Counted, Phase, Totals, divide, snapped, times

ByBatch = Sequence[tuple[Scalar, Scalar]]
_TOKENS_AND_SAMPLES = Counted.TOKENS.bit | Counted.SAMPLES.bit
_CROSS_ENTROPY = Counted.LABELS.bit | Counted.TOKENS.bit


class Report(NamedTuple):
    """One process's window, as its gradients are about to be summed."""

    weight: float | None  # None when it is on the device
    weighted_loss: float | None  # None when it is on the device
    micro_batches: int
    reduction: str | None  # None if it has had no loss
    scaling: tuple[float, float, bool] | None
    counted: int
    drops: tuple[int, ...] | None  # None if the update is given up
    sizes: tuple[int, int]  # of all its parameters, and of the frozen ones
    gradient_kinds: bytes  # from `Engine.finish_local`, as is the next
    metadata: Any
    place: tuple[int, int] | None  # the driving loader's epoch and turn
    orders: dict[object, object]  # each training loader's shuffle, which must be alike on all
    by_batch: list[tuple[float | None, float | None]]  # with `bitwise`: the first two fields, for each batch


class Upkeep(NamedTuple):
    """What keeps the processes alike, once for each update."""

    learning_rates: tuple[float, ...]
    buffers: tuple[int, int]  # from `Buffers.offer`, and the window's samples
    seeding: Seeding | None  # a torch.manual_seed of the script's since the last update
    wants_to_stop: bool
    wants_check: bool  # of the replicas' weights
    shares: list[Share]  # of earlier updates, for the record


# What a process does next with final gradients. One that has skipped its batch takes a LOOK at what others do.
ADD_TO_THEM, LOOK, WAIT, STEP = range(4)


class Signal(NamedTuple):
    """What one process has done with the final gradients, and is about to do."""

    intent: int
    place: tuple[int, int] | None
    has_dropped: bool
    has_edited: bool
    has_seen: bool  # they were final before the script's step


def exchange(group: UpdateGroup) -> tuple[list[Report], Totals]:
    """Returns every process's report, in rank order, and their totals. It raises on all if they do not fit."""
    window, batches = group.window, group.batch_state
    weight, micro_batches, by_batch = window.so_far()
    gradient_kinds, metadata = group.engine.finish_local()
    own = Report(
        weight=_if_on_host(weight),
        weighted_loss=_if_on_host(window.weighted_loss),
        micro_batches=micro_batches,
        reduction=window.reduction,
        scaling=window.scaling and tuple(window.scaling),  # type: ignore[arg-type]
        counted=window.counted,
        drops=None if window.is_given_up or window.phase is Phase.DROPPED else window.drops,
        sizes=group.replicas.measure(group.engine.parameters) if group.comm.world_size > 1 else (0, 0),
        gradient_kinds=gradient_kinds,
        metadata=metadata,
        place=batches.place,
        orders=batches.orders,
        by_batch=[(_if_on_host(w), _if_on_host(loss)) for w, loss in by_batch] if group.config.bitwise else [],
    )
    everyone = _all_gather(group, group.backward_call, own)
    _check_reports(group, everyone)
    return everyone, _total(group, everyone, weight, by_batch)


def signal(group: UpdateGroup, own: Signal, upkeep: Upkeep | None) -> tuple[list[Signal], list[Upkeep]]:
    """Returns every process's signal, and the upkeep of those that have one."""
    if group.comm.world_size == 1:
        return [own], [upkeep] if upkeep else []
    sent: list[Any] = group.comm.all_gather_object(group.step_call, (tuple(own), upkeep and tuple(upkeep)))
    signals = [Signal(*fields) for fields, _ in sent]
    _check_places([signal.place for signal in signals])
    return signals, [Upkeep(*fields) for _, fields in sent if fields]


def offer_upkeep(group: UpdateGroup) -> Upkeep:
    replicas, batches = group.replicas, group.batch_state
    return Upkeep(
        learning_rates=replicas.learning_rates() if group.comm.world_size > 1 else (),
        buffers=(batches.buffers.offer(group.models), group.window.samples),
        seeding=batches.randomness.offer(),
        wants_to_stop=group.shared.stop_request.received_at is not None,
        wants_check=replicas.is_check_due,
        shares=group.recorder.take_shares() if group.recorder else [],
    )


def keep_up(group: UpdateGroup, everyone: Sequence[Upkeep]) -> None:
    """Makes the buffers, the seed and `should_stop` alike on all processes, and checks their learning rates."""
    rates, buffers, seedings, wants_to_stop, wants_check, shares = zip(*everyone, strict=True)
    group.shared.stop_request.is_agreed = any(wants_to_stop)
    group.batch_state.randomness.note_update(seedings)
    group.replicas.is_check_due = any(wants_check)
    if group.recorder:
        group.recorder.receive(shares)
    if len(everyone) > 1:
        if differ(rates):
            shown = by_rank(", ".join(map(repr, own)) for own in rates)
            raise AccelError(
                f"The learning rates differ between processes ({shown}). Step the scheduler on every process, "
                "and give a plateau scheduler the same metric on all, from acc.reduce(metric, 'mean')."
            )
        group.batch_state.buffers.share(OPTIMIZER_STEP, buffers)
    group.shared.running_statistics.update()


def sum_now(group: UpdateGroup, call: str, values: Sequence[Scalar]) -> list[Scalar]:
    """Sums each value over the processes, in a message of its own, and with no wait for the device."""
    sent = group.comm.topology.per_data_rank(group.comm.all_gather_object(call, [*map(_if_on_host, values)]))
    return _sum(group, call, values, list(zip(*sent, strict=True)))


def _all_gather(group: UpdateGroup, call: str, own: Report) -> list[Report]:
    if group.comm.world_size == 1:
        return [own]
    sent: list[Any] = group.comm.all_gather_object(call, tuple(own))  # which pickles faster
    return [Report(*fields) for fields in sent]


def _total(group: UpdateGroup, everyone: Sequence[Report], own_weight: Scalar, by_batch: ByBatch) -> Totals:
    """Sums the window's weight and loss. What any process has on its device is summed there."""
    reports = group.comm.topology.per_data_rank(everyone)
    if group.config.bitwise:
        weight, weighted_loss = (_sum_by_batch(group, reports, by_batch, field) for field in (0, 1))
        micro_batches = sum(len(report.by_batch) for report in reports)
    else:
        weights, weighted_losses, counts, *_ = zip(*reports, strict=True)
        terms = [own_weight, group.window.weighted_loss]
        weight, weighted_loss = _sum(group, END_OF_BACKWARD, terms, [weights, weighted_losses])
        micro_batches = sum(counts)
    reduction, scaling, counted = None, (1.0, 1.0, False), 0
    for report in reports:
        reduction, scaling, counted = report.reduction or reduction, report.scaling or scaling, report.counted | counted
    gain, expected_weight, has_loss_scale = scaling
    per_expected = divide(expected_weight, weight) if reduction == "mean" else 1.0  # 1 in a full update of like batches
    return Totals(
        weight=weight,
        loss=times(weighted_loss, group.runtime.accel_scalar(per_expected)),
        micro_batches=micro_batches,
        factor=times(per_expected, snapped(1 / (gain * expected_weight))),
        has_loss_scale=has_loss_scale,
        dropped_by=_find_dropped_by(everyone, has_loss=reduction is not None),
        needs_weight=not counted & _CROSS_ENTROPY,
    )


def _find_dropped_by(everyone: Sequence[Report], *, has_loss: bool) -> list[int] | None:
    """Returns None if the update is to be made, as it is when all have dropped alike and then made new gradients."""
    drops = [report.drops for report in everyone]
    if None in drops or differ(drops):
        return [rank for rank, own in enumerate(drops) if own != ()]
    return None if has_loss else []


def _sum(group: UpdateGroup, call: str, own: Sequence[Scalar], reported: Sequence[Sequence[Any]]) -> list[Scalar]:
    """Sums each of this process's values: on the host if all processes have reported theirs, and else on the device."""
    on_device = {place: own[place] for place, terms in enumerate(reported) if None in terms}
    if on_device and group.comm.topology.data_size > 1:
        # By the model, which all processes have, as one may have had no loss. A line search needs all of its digits.
        dtype = torch.promote_types(group.engine.parameters[0].dtype.to_real(), torch.float32)
        sums = torch.stack([group.runtime.accel_as_tensor(value).to(dtype) for value in on_device.values()])
        group.comm.sum_over_data_ranks(call, [sums])
        on_device = dict(zip(on_device, sums.unbind(), strict=True))
    return [on_device[place] if place in on_device else float(sum(terms)) for place, terms in enumerate(reported)]


def _sum_by_batch(group: UpdateGroup, reports: Sequence[Report], by_batch: ByBatch, field: int) -> Scalar:
    """Sums one field of `by_batch`. The terms are sorted first, so that it cannot matter which process had which."""
    reported: list[Any] = [batch[field] for report in reports for batch in report.by_batch]
    if None not in reported:
        return float(sum(sorted(reported)))
    terms = torch.zeros(len(reported), dtype=torch.float32, device=group.runtime.device)
    if own := [group.runtime.accel_as_tensor(batch[field]).float() for batch in by_batch]:
        start = sum(len(report.by_batch) for report in reports[: group.comm.topology.data_rank])
        torch.stack(own, out=terms[start : start + len(own)])
    group.comm.sum_over_data_ranks(OPTIMIZER_STEP, [terms])
    return terms.sort().values.sum()


def _if_on_host(value: Scalar) -> float | None:
    return None if isinstance(value, Tensor) else value


def _check_reports(group: UpdateGroup, reports: Sequence[Report]) -> None:
    """Raises, on all processes alike, if they are not making the same update."""
    if len(reports) > 1:
        _check_alike(reports)
    _check_weights_alike(reports)
    if not group.config.find_unused_parameters and group.optimizers:
        _check_all_used(group, reports)
    earlier, group.last_kinds = group.last_kinds, [report.gradient_kinds for report in reports]
    if group.last_kinds != earlier:
        for kinds in set(group.last_kinds):
            group.trained.update(itertools.compress(group.engine.parameters, kinds))


def _check_places(places: Sequence[tuple[int, int] | None]) -> None:
    if differ(places):
        shown = by_rank("no batch" if place is None else "turn {1} of epoch {0}".format(*place) for place in places)
        raise AccelError(
            f"The processes are at different places in the training loader ({shown}). All must train on every batch, "
            f"and start the same passes and epochs. {SKIP_ADVICE}"
        )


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
    _check_places([report.place for report in reports])
    orders: dict[object, object] = {}
    for report in reports:
        if any(orders.setdefault(loader, order) != order for loader, order in report.orders.items()):
            raise AccelError(f"The processes' training loaders are not dealing the same batches. {UNEQUAL_LOADERS}")


def _check_weights_alike(reports: Sequence[Report]) -> None:
    counted = functools.reduce(operator.or_, [report.counted for report in reports])
    if counted & _TOKENS_AND_SAMPLES == _TOKENS_AND_SAMPLES:
        raise AccelError(
            "One update has a cross-entropy, which is weighed by its targets, and on another batch a loss that is "
            "weighed by its samples. Say what each is a mean over, with weight= in backward_step()."
        )


def _check_all_used(group: UpdateGroup, reports: Sequence[Report]) -> None:
    # Most ranks report the same, and frozen parameters are unused on all.
    places = {
        report.gradient_kinds: f"rank {rank}" for rank, report in reversed([*enumerate(reports)]) if report.weight != 0
    }
    if places and any(report.reduction == JOINT for report in reports):  # the loss's own parameters count on one rank
        places = {bytes(map(max, zip(*(report.gradient_kinds for report in reports), strict=True))): "any rank"}
    for gradient_kinds, place in places.items():
        if UNUSED not in gradient_kinds:
            continue
        kinds = dict(zip(group.engine.parameters, gradient_kinds, strict=True))
        named = named_parameters(group.models, group.optimizers)
        if unused := [name for name, param in named.items() if param.requires_grad and kinds.get(param) == UNUSED]:
            raise AccelError(
                f"No gradient reached {first_few(unused)} on {place}. "
                "Freeze what is not used, or set find_unused_parameters: true."
            )
