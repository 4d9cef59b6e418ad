"""What the processes tell each other as a window closes, in one message, and the totals that come of it."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from accel.errors import OPTIMIZER_STEP, differ
from accel.tensors import Scalar
from accel.train.group import UpdateGroup
from accel.train.report_checks import check_reports
from accel.train.window import LeftOut, Report, Totals


def exchange(group: UpdateGroup, gradient_kinds: bytes, metadata: Any) -> list[Report]:
    """Returns every process's report, in rank order. The message also keeps the replicas and `should_stop` alike."""
    window, replicas, has_others = group.window, group.replicas, group.comm.world_size > 1
    own = Report(
        weight=_if_on_host(window.weight),
        weighted_loss=_if_on_host(window.weighted_loss),
        micro_batches=window.micro_batches,
        reduction=window.reduction,
        counted=window.counted,
        drops=None if window.is_given_up else window.drops,
        has_dropped_overflow=window.has_dropped_overflow,
        sizes=replicas.measure(group.engine.parameters) if has_others else (0, 0),
        gradient_kinds=gradient_kinds,
        metadata=metadata,
        learning_rates=replicas.learning_rates() if has_others else (),
        buffers=(group.batch_state.buffers.offer(group.models), window.samples),
        place=group.batch_state.place,
        orders=group.batch_state.orders,
        seeding=group.batch_state.randomness.offer(),
        wants_to_stop=group.stop_request.received_at is not None,
        wants_check=replicas.is_check_due,
        by_batch=[(_if_on_host(w), _if_on_host(loss)) for w, loss in window.by_batch] if group.config.bitwise else [],
        shares=group.recorder.take_shares() if group.recorder else [],
    )
    everyone = group.comm.all_gather_object(group.step_call, own)
    group.stop_request.is_agreed = any(each.wants_to_stop for each in everyone)
    group.batch_state.randomness.note_update([report.seeding for report in everyone])
    replicas.is_check_due = any(each.wants_check for each in everyone)
    if group.recorder:
        group.recorder.receive([each.shares for each in everyone])
    check_reports(group, everyone)
    if has_others:
        group.batch_state.buffers.share(OPTIMIZER_STEP, [report.buffers for report in everyone])
    return everyone


def find_left_out(everyone: Sequence[Report]) -> LeftOut | None:
    """Returns None if the update is to be made, as it is when all have dropped alike and then made new gradients."""
    drops = [each.drops for each in everyone]
    if None in drops or differ(drops):
        ranks = [rank for rank, each in enumerate(drops) if each != ()]
        return LeftOut(ranks, any(each.has_dropped_overflow for each in everyone))
    return None if any(each.reduction for each in everyone) else LeftOut([], has_overflowed=False)


def reduce_totals(group: UpdateGroup, everyone: Sequence[Report]) -> tuple[Scalar, Scalar, int]:
    """Sums the window's weight, weighted loss and micro-batches. What any process has on its device is summed there."""
    window, reports = group.window, group.comm.topology.per_data_rank(everyone)
    if group.config.bitwise:
        return _sum_by_batch(group, reports, 0), _sum_by_batch(group, reports, 1), sum(len(r.by_batch) for r in reports)
    weights, weighted_losses, micro_batches, *_ = zip(*reports, strict=True)
    weight = _start_sum(group, window.weight, weights)
    # By the model, which all processes have, as one may have had no loss. A line search needs all of its digits.
    is_double = None in weighted_losses and group.engine.parameters[0].dtype == torch.float64
    weighted_loss = _start_sum(
        group, window.weighted_loss, weighted_losses, torch.float64 if is_double else torch.float32
    )
    if on_device := [each for each in (weight, weighted_loss) if isinstance(each, Tensor)]:
        group.comm.sum_over_data_ranks(OPTIMIZER_STEP, on_device)
    return weight, weighted_loss, sum(micro_batches)


def sum_now(group: UpdateGroup, call: str, values: Sequence[Scalar]) -> list[Scalar]:
    """Sums each value over the processes, in a message of its own, and with no wait for the device."""
    by_rank = group.comm.topology.per_data_rank(group.comm.all_gather_object(call, [*map(_if_on_host, values)]))
    copies = (value.clone() if isinstance(value, Tensor) else value for value in values)
    sums = [_start_sum(group, own, terms) for own, terms in zip(copies, zip(*by_rank, strict=True), strict=True)]
    if on_device := [total for total in sums if isinstance(total, Tensor)]:
        group.comm.sum_over_data_ranks(call, on_device)
    return sums


def read_and_agree_on_norm(group: UpdateGroup, totals: Totals, norm: Scalar) -> float:
    """Returns the norm as a number, which is finite on all processes or on none.

    The same wait for the device also turns the weight and the factor in `totals` into numbers.
    """
    before_edits = totals.norm_before_edits
    norm, totals.weight, totals.factor, earlier_norm = group.device.read(
        [norm, totals.weight, totals.factor, 0.0 if before_edits is None else before_edits]
    )
    if before_edits is None:
        return norm
    # An edit may differ between processes, or hide an overflow from the loss scale.
    is_finite = math.isfinite(norm) and (math.isfinite(earlier_norm) or not group.loss_scale.is_dynamic)
    return (
        norm if all(group.comm.all_gather_object(f"{OPTIMIZER_STEP} after finish_gradients()", is_finite)) else math.nan
    )


def _start_sum(group: UpdateGroup, own: Scalar, reported: Sequence[Any], dtype: torch.dtype = torch.float32) -> Scalar:
    """The sum if every process reported its term, and else this process's term on the device, to be all-reduced."""
    if None not in reported:
        return float(sum(reported))
    if isinstance(own, Tensor):
        return own.to(dtype)
    return torch.full((), own, dtype=dtype, device=group.device.torch_device)


def _sum_by_batch(group: UpdateGroup, reports: Sequence[Report], field: int) -> Scalar:
    """Sums one field of `by_batch`. The terms are sorted first, so that it cannot matter which process had which."""
    reported: list[Any] = [each[field] for report in reports for each in report.by_batch]
    if None not in reported:
        return float(sum(sorted(reported)))
    terms = torch.zeros(len(reported), dtype=torch.float32, device=group.device.torch_device)
    if own := [group.device.as_tensor(each[field]).float() for each in group.window.by_batch]:
        start = sum(len(report.by_batch) for report in reports[: group.comm.topology.data_rank])
        torch.stack(own, out=terms[start : start + len(own)])
    group.comm.sum_over_data_ranks(OPTIMIZER_STEP, [terms])
    return terms.sort().values.sum()


def _if_on_host(value: Scalar) -> float | None:
    return None if isinstance(value, Tensor) else value
