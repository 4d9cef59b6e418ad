"""What the processes tell each other: a `Report` to make the gradients final, and a `Signal` for what comes next."""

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
from accel.train.window import JOINT, Counted, Tally, Totals, divide, snapped, times

ByBatch = Sequence[tuple[float | None, float | None]]
_TOKENS_AND_SAMPLES = Counted.TOKENS | Counted.SAMPLES
_CROSS_ENTROPY = Counted.LABELS | Counted.TOKENS


class Report(NamedTuple):
    """One process's window, as its gradients are about to be summed."""

    weight: float | None  # None when it is on the device
    weighted_loss: float | None  # None when it is on the device
    micro_batches: int
    reduction: str | None  # None if it has had no loss
    scaling: tuple[float, float, bool] | None
    counted: int
    drops: tuple[int, ...] | None  # None if the update is given up
    gradient_kinds: bytes  # from `Engine.finish_local`, as is the next
    metadata: Any
    by_batch: ByBatch  # with `bitwise`: the first two fields, for each batch
    # What must be alike on all: the size of its parameters and of the frozen ones, the driving loader's epoch and turn,
    # and each training loader's shuffle.
    outline: Any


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


def exchange(group: UpdateGroup, own: Tally, by_batch: ByBatch = ()) -> list[Report]:
    """Returns every process's report, in rank order. It raises on all if they do not fit."""
    window, batches, engine, is_alone = group.window, group.batch_state, group.engine, group.comm.world_size == 1
    gradient_kinds, metadata = engine.finish_local()
    report = Report(
        weight=if_on_host(own.weight),
        weighted_loss=if_on_host(own.weighted_loss),
        micro_batches=own.micro_batches,
        reduction=window.reduction,
        scaling=window.scaling and tuple(window.scaling),  # type: ignore[arg-type]
        counted=window.counted,
        drops=window.drops_to_agree_on(),
        gradient_kinds=gradient_kinds,
        metadata=metadata,
        by_batch=by_batch,
        outline=None if is_alone else (*group.replicas.measure(engine.parameters), batches.place, batches.orders),
    )
    everyone = [report]
    if not is_alone:
        sent: list[Any] = group.comm.all_gather_plain(group.backward_call, tuple(report))  # which pickles faster
        everyone = [Report(*fields) for fields in sent]
        _check_alike(everyone)
    if not group.config.find_unused_parameters and group.optimizers:
        _check_all_used(group, everyone)
    return everyone


def add_up(group: UpdateGroup, everyone: Sequence[Report], own: Tally) -> Tally:
    """Sums the windows' weights and losses. What any process has on its device is summed there."""
    if len(everyone) == 1:
        return own
    weights, weighted_losses, counts, *_ = zip(*group.comm.topology.per_data_rank(everyone), strict=True)
    weight, weighted_loss = _sum(group, END_OF_BACKWARD, [own.weight, own.weighted_loss], [weights, weighted_losses])
    return Tally(weight, weighted_loss, sum(counts))


def conclude(group: UpdateGroup, everyone: Sequence[Report], total: Tally) -> Totals:
    """What the reports, and their `total`, make of the update."""
    reduction, scaling, counted = None, (1.0, 1.0, False), 0
    for report in everyone:
        reduction, scaling, counted = report.reduction or reduction, report.scaling or scaling, report.counted | counted
    if counted & _TOKENS_AND_SAMPLES == _TOKENS_AND_SAMPLES:
        raise AccelError(
            "One update has a cross-entropy, which is weighed by its targets, and on another batch a loss that is "
            "weighed by its samples. Say what each is a mean over, with weight= in backward_step()."
        )
    gain, expected_weight, has_loss_scale = scaling
    # This is 1 in a full update of like batches.
    per_expected = divide(expected_weight, total.weight) if reduction == "mean" else 1.0
    return Totals(
        weight=total.weight,
        loss=times(total.weighted_loss, group.runtime.accel_scalar(per_expected)),
        micro_batches=total.micro_batches,
        factor=times(per_expected, snapped(1 / (gain * expected_weight))),
        has_loss_scale=has_loss_scale,
        dropped_by=_find_dropped_by(everyone, has_loss=reduction is not None),
        needs_weight=not counted & _CROSS_ENTROPY,
    )


def signal(group: UpdateGroup, own: Signal, upkeep: Upkeep | None) -> tuple[list[Signal], list[Upkeep]]:
    """Returns every process's signal, and the upkeep of those that have one."""
    if group.comm.world_size == 1:
        return [own], [upkeep] if upkeep else []
    sent: list[Any] = group.comm.all_gather_plain(group.step_call, (tuple(own), upkeep and tuple(upkeep)))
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


def sum_now(group: UpdateGroup, call: str, values: Sequence[Scalar]) -> list[Scalar]:
    """Sums each value over the processes, in a message of its own, and with no wait for the device."""
    sent = group.comm.topology.per_data_rank(group.comm.all_gather_object(call, [*map(if_on_host, values)]))
    return _sum(group, call, values, list(zip(*sent, strict=True)))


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


def if_on_host(value: Scalar) -> float | None:
    return None if isinstance(value, Tensor) else value


def _check_places(places: Sequence[tuple[int, int] | None]) -> None:
    if differ(places):
        shown = by_rank("no batch" if place is None else "turn {1} of epoch {0}".format(*place) for place in places)
        raise AccelError(
            f"The processes are at different places in the training loader ({shown}). All must train on every batch, "
            f"and start the same passes and epochs. {SKIP_ADVICE}"
        )


def _check_alike(reports: Sequence[Report]) -> None:
    if not differ([(len(report.gradient_kinds), report.reduction, report.outline) for report in reports]):
        return
    check_parameter_counts([report.gradient_kinds for report in reports])
    sizes, frozen, places, orders_by_rank = zip(*(report.outline for report in reports), strict=True)
    if differ(sizes):
        raise AccelError(f"The parameters' sizes differ between processes ({by_rank(sizes)}). Resize them on all.")
    if differ(frozen):
        raise AccelError(
            f"The processes have frozen different parameters (numbers by {by_rank(frozen)}), so those would train on "
            "a part of the batch. Freeze and unfreeze on every process at the same step."
        )
    if len(reductions := {report.reduction for report in reports} - {None}) > 1:
        raise AccelError(MIXED_WITH_JOINT if JOINT in reductions else MIXED_REDUCTIONS)
    _check_places(places)
    orders: dict[object, object] = {}
    for own in orders_by_rank:
        if any(orders.setdefault(loader, order) != order for loader, order in own.items()):
            raise AccelError(f"The processes' training loaders are not dealing the same batches. {UNEQUAL_LOADERS}")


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
