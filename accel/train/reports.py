"""What the processes tell each other: a `Report` to make the gradients final, and a `Signal` for what comes next.

Both are alike on all processes, or of a few kinds. What differs, such as a loss, travels as terms that are summed.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel.backends.base.engine import UNUSED, check_parameter_counts
from accel.comm.by_rank import ByRank, Terms
from accel.data.batch_state import UNEQUAL_LOADERS
from accel.errors import END_OF_BACKWARD, OPTIMIZER_STEP, SKIP_ADVICE, AccelError, by_rank, differ, first_few
from accel.model.replicas import named_parameters
from accel.tensors import Scalar
from accel.train.checks import MIXED_REDUCTIONS, MIXED_WITH_JOINT
from accel.train.group import UpdateGroup
from accel.train.window import JOINT, Counted, Tally, Totals, divide, snapped, times

_TOKENS_AND_SAMPLES = Counted.TOKENS | Counted.SAMPLES
_CROSS_ENTROPY = Counted.LABELS | Counted.TOKENS


class Report(NamedTuple):
    """One process's window, as its gradients are about to be summed."""

    on_device: tuple[bool, bool]  # whether its weight is, and its weighted loss
    micro_batches: int
    reduction: str | None  # None if it has had no loss
    scaling: tuple[float, float, bool] | None
    counted: int
    drops: tuple[int, ...] | None  # None if the update is given up
    kinds_to_check: bytes | None  # its gradients', if it must have used every parameter
    metadata: Any  # from `Engine.finish_local`
    # What must be alike on all: the count and size of its parameters, the size of the frozen ones, the driving loader's
    # epoch and turn, and each training loader's shuffle.
    outline: Any


class Reports(NamedTuple):
    """All processes' windows."""

    by_rank: ByRank[Report]
    gradient_kinds: bytes  # for each parameter, a bit for each kind that any process has
    sums: Sequence[float | None]  # the weight and the weighted loss, or None for one that any has on its device
    micro_batches: int


class Upkeep(NamedTuple):
    """What keeps the processes alike, once for each update."""

    learning_rates: tuple[float, ...]
    buffers: int  # from `Buffers.offer`
    wants_to_stop: bool
    wants_check: bool  # of the replicas' weights
    registered: Any  # once, for each of the script's objects, what shows whether all have the same


# What a process does next with final gradients. One that has skipped its batch takes a LOOK at what others do.
ADD_TO_THEM, LOOK, WAIT, STEP = range(4)


class Signal(NamedTuple):
    """What one process has done with the final gradients, and is about to do."""

    intent: int
    place: tuple[int, int] | None
    has_dropped: bool
    has_edited: bool
    has_seen: bool  # they were final before the script's step
    upkeep: Any = None  # an `Upkeep`'s fields, with a STEP


class Offer(NamedTuple):
    """All that a process sends for the upkeep."""

    upkeep: Upkeep
    terms: Terms  # its window's samples, and any torch.manual_seed of the script's since the last update
    shares: bytes | None  # of earlier updates, for the record


def exchange(group: UpdateGroup, weight: Any, weighted_loss: Any, micro_batches: int) -> Reports:
    """Sums this process's numbers with the others', unless they are tensors. It raises on all if they do not fit."""
    window, batches, engine, comm = group.window, group.batch_state, group.engine, group.comm
    kinds, metadata = engine.finish_local()
    on_device = isinstance(weight, Tensor), isinstance(weighted_loss, Tensor)
    must_use_all = bool(group.optimizers) and not group.config.find_unused_parameters
    is_alone = comm.world_size == 1
    report = Report(
        on_device=on_device,
        micro_batches=micro_batches,
        reduction=window.reduction,
        scaling=window.scaling and tuple(window.scaling),  # type: ignore[arg-type]
        counted=window.counted,
        drops=window.drops_to_agree_on(),
        kinds_to_check=kinds if must_use_all and (on_device[0] or weight != 0) else None,
        metadata=metadata,
        outline=None
        if is_alone
        else (len(kinds), *group.replicas.measure(engine.parameters), batches.place, batches.orders),
    )
    own = (0 if on_device[0] else weight, 0 if on_device[1] else weighted_loss, micro_batches)
    everyone = ByRank.of_one(report)
    if not is_alone:
        terms = Terms((0, 0, 0) if comm.topology.tensor_rank else own, int.from_bytes(kinds))
        everyone = comm.poll(group.backward_call, tuple(report), terms).map(Report._make)  # a tuple pickles faster
        _check_alike(everyone)
        own, flags, _ = everyone.total
        kinds, on_device = flags.to_bytes(len(kinds)), _any_of([report.on_device for report in everyone.values])
    if must_use_all:
        _check_all_used(group, everyone, kinds)
    return Reports(everyone, kinds, (None if on_device[0] else own[0], None if on_device[1] else own[1]), own[2])


def add_up(group: UpdateGroup, everyone: Reports, own: Tally) -> Tally:
    """Sums the windows' weights and losses. What any process has on its device is summed there."""
    if group.comm.world_size == 1:
        return own
    weight, weighted_loss = _sum(group, END_OF_BACKWARD, [own.weight, own.weighted_loss], everyone.sums)
    return Tally(weight, weighted_loss, everyone.micro_batches)


def conclude(group: UpdateGroup, everyone: ByRank[Report], total: Tally) -> Totals:
    """What the reports, and their `total`, make of the update."""
    reduction, scaling, counted = None, (1.0, 1.0, False), 0
    for report in everyone.values:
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


def signal(group: UpdateGroup, own: Signal, offer: Offer | None) -> ByRank[Signal]:
    """Returns every process's signal, with what they have offered."""
    upkeep, terms, shares = offer or (None, Terms(), None)
    fields = (*own[:-1], upkeep and tuple(upkeep))
    signals = group.comm.poll(group.step_call, fields, terms, for_main=shares).map(Signal._make)
    if len(signals.values) > 1:
        _check_places(signals.map(lambda signal: signal.place))
    return signals


def offer_upkeep(group: UpdateGroup) -> Offer:
    replicas, batches = group.replicas, group.batch_state
    upkeep = Upkeep(
        learning_rates=replicas.learning_rates() if group.comm.world_size > 1 else (),
        buffers=batches.buffers.offer(group.models),
        wants_to_stop=group.shared.stop_request.received_at is not None,
        wants_check=replicas.is_check_due,
        registered=group.shared.offer_registered(),
    )
    samples = 0 if group.comm.topology.tensor_rank else group.window.samples
    shares = group.recorder.offer() if group.recorder else None
    return Offer(upkeep, Terms((samples,), least=batches.randomness.offer()), shares)


def keep_up(group: UpdateGroup, signals: ByRank[Signal]) -> None:
    """Makes the buffers, the seed and `should_stop` alike on all processes, and checks their learning rates."""
    rates, buffers, wants_to_stop, wants_check, registered = zip(*[sent.upkeep for sent in signals.values], strict=True)
    if any(registered):
        group.shared.compare_registered(registered)
    group.shared.stop_request.is_agreed = any(wants_to_stop)
    group.batch_state.randomness.note_update(signals.total.least)
    group.replicas.is_check_due = any(wants_check)
    if group.recorder:
        group.recorder.receive(signals.for_main)
    if group.comm.world_size > 1:
        upkeeps = signals.map(lambda signal: Upkeep._make(signal.upkeep))
        if differ(rates):
            shown = by_rank(", ".join(map(repr, upkeep.learning_rates)) for upkeep in upkeeps)
            raise AccelError(
                f"The learning rates differ between processes ({shown}). Step the scheduler on every process, "
                "and give a plateau scheduler the same metric on all, from acc.reduce(metric, 'mean')."
            )
        offers = ByRank([*buffers], signals.runs, signals.terms)
        group.batch_state.buffers.share(OPTIMIZER_STEP, offers, group.window.samples)


def sum_now(group: UpdateGroup, call: str, values: Sequence[Scalar]) -> list[Scalar]:
    """Sums each value over the processes, in a message of its own, and with no wait for the device."""
    on_device = [isinstance(value, Tensor) for value in values]
    own = [0.0 if isinstance(value, Tensor) or group.comm.topology.tensor_rank else value for value in values]
    sent = group.comm.poll(call, on_device, Terms(tuple(own)))
    sums = zip(_any_of(sent.values), sent.total.sums, strict=True)
    return _sum(group, call, values, [None if is_on_device else total for is_on_device, total in sums])


def _any_of(rows: Sequence[Sequence[bool]]) -> Any:
    return rows[0] if len(rows) == 1 else [*map(any, zip(*rows, strict=True))]


def _find_dropped_by(everyone: ByRank[Report], *, has_loss: bool) -> list[int] | None:
    """Returns None if the update is to be made, as it is when all have dropped alike and then made new gradients."""
    drops = [report.drops for report in everyone.values]
    if None in drops or differ(drops):
        return everyone.ranks_where(lambda report: report.drops != ())
    return None if has_loss else []


def _sum(group: UpdateGroup, call: str, own: Sequence[Scalar], on_host: Sequence[float | None]) -> list[Scalar]:
    """The sum of each of this process's values: that `on_host`, or where that is None, one made on the device."""
    on_device = {place: own[place] for place, total in enumerate(on_host) if total is None}
    if on_device and group.comm.topology.data_size > 1:
        # By the model, which all processes have, as one may have had no loss. A line search needs all of its digits.
        dtype = torch.promote_types(group.engine.parameters[0].dtype.to_real(), torch.float32)
        sums = torch.stack([group.runtime.accel_as_tensor(value).to(dtype) for value in on_device.values()])
        group.comm.sum_over_data_ranks(call, [sums])
        on_device = dict(zip(on_device, sums.unbind(), strict=True))
    return [on_device[place] if total is None else float(total) for place, total in enumerate(on_host)]


def _check_places(places: ByRank[tuple[int, int] | None]) -> None:
    if differ(places.values):
        shown = by_rank("no batch" if place is None else "turn {1} of epoch {0}".format(*place) for place in places)
        raise AccelError(
            f"The processes are at different places in the training loader ({shown}). All must train on every batch, "
            f"and start the same passes and epochs. {SKIP_ADVICE}"
        )


def _check_alike(reports: ByRank[Report]) -> None:
    if len(reports.values) == 1 or not differ([(report.reduction, report.outline) for report in reports.values]):
        return
    columns = zip(*(report.outline for report in reports.values), strict=True)
    counts, sizes, frozen, places, orders = (ByRank([*column], reports.runs, reports.terms) for column in columns)
    check_parameter_counts(counts)
    if differ(sizes.values):
        raise AccelError(f"The parameters' sizes differ between processes ({by_rank(sizes)}). Resize them on all.")
    if differ(frozen.values):
        raise AccelError(
            f"The processes have frozen different parameters (numbers by {by_rank(frozen)}), so those would train on "
            "a part of the batch. Freeze and unfreeze on every process at the same step."
        )
    if len(reductions := {report.reduction for report in reports.values} - {None}) > 1:
        raise AccelError(MIXED_WITH_JOINT if JOINT in reductions else MIXED_REDUCTIONS)
    _check_places(places)
    seen: dict[object, object] = {}
    for own in orders.values:
        if any(seen.setdefault(loader, order) != order for loader, order in own.items()):
            raise AccelError(f"The processes' training loaders are not dealing the same batches. {UNEQUAL_LOADERS}")


def _check_all_used(group: UpdateGroup, reports: ByRank[Report], on_any: bytes) -> None:
    # Most ranks report the same, and frozen parameters are unused on all.
    spans = reversed([*reports.spans()])
    places = {report.kinds_to_check: f"rank {ranks.start}" for ranks, report in spans if report.kinds_to_check}
    if places and any(report.reduction == JOINT for report in reports.values):  # the loss's own count on one rank
        places = {on_any: "any rank"}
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
