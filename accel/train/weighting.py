"""A loss's weight: the one that the script gives, or else what its graph states, or else the batch's samples."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from accel import torch_private
from accel.data.batch_state import Batch, BatchState
from accel.model import losses
from accel.tensors import Scalar
from accel.train import checks, reports
from accel.train.group import UpdateGroup
from accel.train.scaler import LossScale
from accel.train.window import Counted, Phase, Scaling


class Weighting(NamedTuple):
    """How one loss enters its update."""

    weight: Scalar
    reduction: str = "mean"
    counted: Counted = Counted.BY_SCRIPT
    is_finite: bool | Tensor | None = None  # whether its gradients are free of a 0 / 0, if its graph tells

    def has_weight(self) -> bool | Tensor:
        """For its backward pass. A tensor has the gradients masked, and False leaves none at all."""
        return self.weight > 0 if self.is_finite is None else self.is_finite


def weigh(group: UpdateGroup, loss: object, weight: object, reduction: str | None) -> Weighting:
    """Takes `backward_step`'s arguments. Where the script accumulates by itself, every process must call it."""
    batches, window = group.batch_state, group.window
    checks.check_weighting(weight, reduction)
    given = None if weight is None else checks.checked_weight(batches.weight_of_loss(weight))
    is_weightless = isinstance(given, float) and not given  # it leaves a batch out of a sum too
    stated = _read(group, loss) if reduction != "sum" and (given is None or is_weightless) else None
    samples, latest_reduction = batches.samples, group.latest_weighting and group.latest_weighting[0]
    if reduction == "batch" and isinstance(stated, losses.Sum) and given is None and batches.samples:
        is_mean = math.isclose(stated.factor * batches.samples, 1)
        samples = batches.samples if is_mean else batches.batch_size or 1  # so that a short batch counts like any
    if reduction is None and given is None and isinstance(stated, losses.Sum):
        if stated.factor != 1:
            checks.check_scaled_sum(stated.factor, batches)
        if stated.factor != 1 or (batches.samples <= 1 and latest_reduction == "mean"):  # as 1 / n is for one sample
            stated = None
    follows_sum = is_weightless and latest_reduction == "sum"
    if reduction == "sum" or (reduction is None and (isinstance(stated, losses.Sum) or follows_sum)):
        weighting = Weighting(checks.checked_weight(batches.weight_of_loss(0 if is_weightless else 1)), "sum")
    elif given is not None:
        weighting = Weighting(given)
    elif isinstance(stated, losses.Mean) and not (batches.batch and batches.batch.is_filler):
        weighting = _weigh_mean(stated, batches)
    else:
        weighting = Weighting(float(samples), "mean", Counted.SAMPLES)
    checks.check_reduction(group, weighting.reduction)

    # Later losses of a micro-batch add to its first, as in PyTorch, whatever they are means over.
    is_default = weighting.counted is not Counted.BY_SCRIPT
    if (share := begin_own_turn(group, weighting.weight if is_default else 0.0)) is None:
        share = window.running.default_weight if window.phase is Phase.IN_MICRO_BATCH else None
    if share is None or not is_default:
        return weighting
    return weighting._replace(weight=share, counted=Counted.WITH_FIRST)


def choose_scaling(group: UpdateGroup, weighting: Weighting, scale: LossScale | None) -> Scaling:
    """How to scale a window's losses, given its first, so that its summed gradients are usually final as they are."""
    loss_scale, has_loss_scale = (1.0, False) if scale is None else (scale.value, scale.is_dynamic or scale.value != 1)
    if weighting.reduction == "sum":
        return Scaling(loss_scale, 1.0, has_loss_scale)
    assert group.unit_weight is not None
    assert group.batch_state.sharding is not None
    may_choose = not group.batch_state.do_weights_matter()  # several processes could not do the same
    weight = weighting.weight
    unit = weight if isinstance(weight, float) and weight and may_choose else group.unit_weight
    expected = unit * group.batch_state.sharding.per_update
    # A share of a large update would be too small for fp16's range. Those gradients are multiplied afterwards anyway.
    has_little_range = group.shared.precision.dtype == torch.float16 or group.config.gradient_compression
    return Scaling(loss_scale / (unit if has_little_range else expected), expected, has_loss_scale)


def begin_own_turn(group: UpdateGroup, weight: Scalar) -> Scalar | None:
    """Where a script that accumulates by itself has gone on to another batch, returns that batch's default weight.

    Over all processes, each turn then counts as much as the micro-batch's first that had any weight. So the turns'
    means add up, as they do in one plain process. Elsewhere it returns None, and sends nothing.
    """
    window, batches = group.window, group.batch_state
    is_open = window.phase is Phase.IN_MICRO_BATCH or (window.phase is Phase.DROPPED and group.accumulates_by_itself)
    if not is_open or None in (window.turn, batches.turn) or window.turn == batches.turn:
        return None
    group.accumulates_by_itself = True
    window.has_missed_step |= batches.update_size_key != "accumulation_steps" and bool(window.running.passes)
    own_first = window.running.first_turn_weight if window.phase is Phase.IN_MICRO_BATCH else 0.0
    first, total = reports.sum_now(group, "backward_step() on a further batch", [own_first, weight])
    if window.phase is Phase.DROPPED:
        return None
    is_first = first == 0  # arithmetic in place of branches, as these may be on the device
    window.running.take_as_first_turn(weight * is_first)
    share: Scalar = weight * (first + total * is_first) / (total + (total == 0))
    return share


def _read(group: UpdateGroup, loss: object) -> losses.Stated:
    batches = group.batch_state
    # After a gather, the loss covers other processes' samples too.
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not batches.do_weights_matter() or batches.has_gathered():
        return None
    stated = losses.read(loss, batches.traced_loss)
    is_no_count = isinstance(stated, losses.Mean) and stated.total.is_cpu and not 0 <= stated.total.item() < math.inf
    return None if is_no_count else stated


def _weigh_mean(mean: losses.Mean, batches: BatchState) -> Weighting:
    target, weight = mean.target, _total(mean, batches.batch)
    is_plain = target is not None and mean.class_weights is None
    counted = (
        Counted.LABELS if is_plain and target is not None and target.numel() == batches.samples else Counted.TOKENS
    )
    # A cross-entropy's gradients are zeros when all its targets are ignored, and NaN when their classes weigh nothing.
    if is_plain or (isinstance(weight, float) and weight):
        return Weighting(weight, "mean", counted, is_finite=True)
    is_positive = weight > 0 if isinstance(weight, Tensor) else torch.tensor(False)
    return Weighting(
        weight, "mean", counted, is_positive if target is None else is_positive | (target == mean.ignore_index).all()
    )


def _total(mean: losses.Mean, batch: Batch | None) -> Scalar:
    """The mean's total. A number costs the device no launch, so labels that the loader has moved are counted here."""
    if batch is not None and mean.target is not None and mean.class_weights is None:
        for moved, on_host in batch.integers:
            if torch_private.version(moved) == 0 and losses.are_same_numbers(mean.target, moved):
                return float(torch.count_nonzero(on_host != mean.ignore_index))
    return checks.checked_weight(mean.total)
