"""One update, in the order in which it runs: weight, sum, normalise, skip, clip, step, drop.

Its gradient is sum(weight * gradient) / sum(weight) over all micro-batches of all processes, where a "weight" is what
a loss is a mean over. `group.engine` does what differs between strategies, `misuse` checks the script's calls, and
`passes` runs backward, or stands in for it. `joint` and `closures` make their updates from these parts.
"""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from accel.backends.base.engine import BackwardPass
from accel.errors import AccelError
from accel.patching import patches
from accel.tensors import Scalar
from accel.train import joint, misuse, passes, recording, reports, weighting
from accel.train.group import UpdateGroup
from accel.train.verdict import Verdict
from accel.train.window import JOINT, Counted, Phase, Step, Totals

NO_WEIGHT = "its weight is 0, and the schedule waits"


def backward(
    group: UpdateGroup, loss: Tensor, given_weight: object, reduction: str | None, retain_graph: bool
) -> list[Tensor]:
    """Adds one loss's gradients to the window. Returns the parameters outside the group that the loss reached."""
    device, batches = group.device, group.batch_state
    misuse.check_backward(group)
    weighed = weighting.weigh(group, loss, given_weight, reduction)
    weight, reduction = weighed.weight, weighed.reduction
    loss = misuse.checked_loss(loss, "backward_step()", is_weightless=not isinstance(weight, Tensor) and weight == 0)
    passes.begin_pass(group, weight)
    window, is_reused = group.window, group.attempt is not None and isinstance(weight, Tensor)
    group.latest_weighting = reduction, weight + 0 if is_reused else weight  # the window's is all-reduced in place

    # WEIGHT the loss, in units of a typical weight so that token counts do not overflow fp16, and apply the loss scale.
    window.reduction, window.unit = reduction, window.unit or group.unit_for(weight)
    is_one_unit = not isinstance(weight, Tensor) and weight == window.unit
    window.are_gradients_exact &= is_one_unit and group.is_plain()
    loss_scale = group.loss_scale.value
    multiplier = device.scalar(loss_scale if is_one_unit else weight * (loss_scale / window.unit))
    scaled_loss = loss * multiplier if isinstance(multiplier, Tensor) or multiplier != 1 else loss

    # SUM over the micro-batches. Rows that were gathered have gradients from other processes' losses, at any weight.
    has_weight = weighed.has_weight()
    backward_pass = BackwardPass(group.is_in_last_micro_batch(), batches.shares_rows() or has_weight)
    reached = passes.run(group, scaled_loss, backward_pass, retain_graph)

    # At a weight of 0 the loss counts for nothing, even if it is NaN.
    expected = group.expected_weight(window.unit)
    if isinstance(weight, Tensor):
        is_counted = has_weight if weighed.is_finite is None and isinstance(has_weight, Tensor) else weight > 0
        per_scaled = device.scalar(window.unit / (expected * loss_scale))
        weighted_loss: Scalar = torch.where(is_counted, scaled_loss.detach() * per_scaled, 0)
    else:
        weighted_loss = device.scalar(loss.detach()) * device.scalar(weight / expected) if weight else 0.0
    window.add(weighted_loss, weight, weighed.counted)
    window.samples += 0 if backward_pass.is_weightless else batches.samples
    return reached


def end_micro_batch(group: UpdateGroup, max_norm: float | None = None) -> Step:
    """Ends the micro-batch, as `optimizer_step` does, and closes the window if it was the last."""
    misuse.check_optimizer_step(group)
    window, is_finished = group.window, group.window.phase is Phase.FINISHED
    is_last = is_finished or group.is_in_last_micro_batch()
    group.count_micro_batch(window.micro_batches if is_finished else window.micro_batches + 1)
    recording.note_micro_batch(group)
    if is_last:
        return close_window(group, functools.partial(_update, max_norm=max_norm))
    window.end_micro_batch()
    group.batch_state.open_windows.add(group.number)
    group.engine.end_turn(group.step_call)
    group.device.sync()
    return outcome(group)


def close_window(group: UpdateGroup, update: Callable[[UpdateGroup], Step]) -> Step:
    """Runs `update`, and starts a new window even if that raises."""
    window, index = group.window, group.index
    try:
        step, fingerprint = update(group), group.window.fingerprint
    except BaseException as error:
        group.start_new_window()
        if group.index == index and not isinstance(error, AccelError):  # which would only come again
            group.interrupted = window
        raise
    group.start_new_window()  # DROP the gradients: they have been applied, or the update was skipped
    group.batch_state.closed_windows += 1
    group.device.sync()
    recording.note_update(group, fingerprint, step)
    if group.verdict is not None and group.overflow.may_raise():  # so that an error comes from this very call
        group.settle()
    if group.comm.world_size > 1 and group.is_replica_check_due() and step.updated:
        group.check_replicas()
    return step


def _reduce(group: UpdateGroup) -> Totals:
    if group.expects_joint and not group.window.has_joined:  # this process has skipped its last batch, or all flush
        joint.backward(group)

    # SUM the gradients, weights and losses over the processes. They first tell each other which gradients they have.
    group.window.end_micro_batch()
    everyone = reports.exchange(group, *group.engine.finish_local())
    mean_to_sum = group.engine.reduce([each.gradient_kinds for each in everyone], [each.metadata for each in everyone])
    weight, weighted_loss, micro_batches = reports.reduce_totals(group, everyone)
    group.running_statistics.update()

    # NORMALISE: one factor divides by the summed weight, and takes out the unit and the loss scale. It is applied last.
    reductions = {each.reduction for each in everyone}
    unit = 1.0 if JOINT in reductions else group.window.unit or group.unit_weight or 1.0
    expected = 1.0 if JOINT in reductions else group.expected_weight(unit)
    divisor = unit if reductions & {"sum", JOINT} else weight
    per_expected = _divide(expected, divisor)  # 1 in a full update of like batches
    factor = per_expected * (mean_to_sum * unit / (expected * group.loss_scale.value))
    loss = _times(weighted_loss, group.device.scalar(per_expected))
    needs_weight = not any(report.counted & (Counted.LABELS.bit | Counted.TOKENS.bit) for report in everyone)
    totals = Totals(weight, loss, micro_batches, factor, reports.find_left_out(everyone), needs_weight)
    return group.window.finish(totals)


def _divide(number: float, divisor: Scalar) -> Scalar:
    """0 where the divisor is."""
    if isinstance(divisor, Tensor):
        return torch.where(divisor > 0, divisor.reciprocal(), 0) * number
    return number / divisor if divisor else 0.0


def _times(value: Scalar, factor: Scalar) -> Scalar:
    """Multiplies with no launch where the factor is the number 1."""
    return value * factor if isinstance(factor, Tensor) or factor != 1 else value


def _update(group: UpdateGroup, max_norm: float | None = None) -> Step:
    engine, device, totals = group.engine, group.device, group.window.totals or _reduce(group)
    if totals.norm_before_edits is not None:  # the script has had the gradients, from finish_gradients
        engine.adopt_edits()
    recording.note_gradients(group, totals)
    norm = _times(engine.compute_norm(), device.scalar(totals.factor))
    loss, grad_norm = device.as_tensor(totals.loss), device.as_tensor(norm)
    group.settle()  # the update before this one, which the device has had until now to finish

    # SKIP an update that was dropped, or has no weight, or an inf or NaN gradient.
    if totals.left_out is not None:
        passes.leave_out(group, totals.left_out)
        return outcome(group, loss, grad_norm, skipped=True)
    # What stays on the device is judged there, as it steps, or with `on_nonfinite: ignore` not at all.
    device_decides = engine.has_step_if and _can_device_decide(group, totals)
    if group.overflow.must_check and not device_decides:
        norm = reports.read_and_agree_on_norm(group, totals, norm)  # the update's one wait for the device
    if not isinstance(totals.weight, Tensor):
        if totals.weight == 0 and totals.needs_weight:
            group.log_skip(NO_WEIGHT)
            return outcome(group, loss, grad_norm, skipped=True)
        if (typical_weight := totals.weight / totals.micro_batches) > 2 * (group.unit_weight or 0):
            group.unit_weight = typical_weight  # so that larger weights still fit fp16
    if not isinstance(norm, Tensor):
        group.overflow.record(group.index + 1, is_finite=math.isfinite(norm))  # this moves the loss scale, or raises
        if group.overflow.skipped_in_a_row:
            group.log_skip(group.overflow.describe())
            return outcome(group, loss, grad_norm, skipped=True)

    # CLIP by norm, within the same factor, and then by value.
    factor = clip(group, totals.factor, norm, max_norm)

    # STEP on the gradients times the factor, which a fused kernel applies as it reads them.
    group.is_half_stepped = True
    with patches.suspended(group.optimizers, "step", "zero_grad"):
        if device_decides:
            _step_unless_skipped(group, device.scalar(factor), grad_norm, totals.weight if totals.needs_weight else 1)
        else:
            engine.step(device.scalar(factor))
            group.index += 1
            group.schedulers.end_window(group.index)  # so the next scheduler.step() advances
    group.is_half_stepped = False
    return outcome(group, loss, grad_norm)


def clip(group: UpdateGroup, factor: Scalar, norm: Scalar, max_norm: float | None = None) -> Scalar:
    """Clips the gradients, which times `factor` have this norm. Returns the factor that they are still to get."""
    engine, device, config = group.engine, group.device, group.config
    max_norm = config.clip_grad_norm if max_norm is None else max_norm
    if max_norm is not None and max_norm > 0:
        ratio = max_norm / (norm + 1e-6)  # as in torch's clip_grad_norm_
        factor = device.scalar(factor) * ratio.clamp(max=1.0) if isinstance(ratio, Tensor) else factor * min(ratio, 1.0)
    if config.clip_grad_value is not None:
        engine.scale(device.scalar(factor))
        engine.clamp(config.clip_grad_value)
        factor = 1.0
    return factor


def _can_device_decide(group: UpdateGroup, totals: Totals) -> bool:
    """A loss scale must move before the next backward pass, and the script's edits may differ between processes."""
    is_host_needed = group.loss_scale.is_dynamic or totals.norm_before_edits is not None
    return group.overflow.must_check and not is_host_needed and group.engine.can_step_if()


def _step_unless_skipped(group: UpdateGroup, factor: Scalar, norm: Tensor, weight: Scalar) -> None:
    """Leaves SKIP to the device. The host counts the update as applied, until something reads the verdict."""
    is_finite = norm.isfinite()
    has_weight = weight != 0 if isinstance(weight, Tensor) else torch.ones_like(is_finite)
    take_back = group.engine.step_if(is_finite & has_weight, factor)
    group.index += 1
    group.verdict = Verdict(is_finite, has_weight, functools.partial(_settle, group, take_back))
    group.schedulers.end_window_if(group.verdict.read, group.index)


def _settle(group: UpdateGroup, take_back: list[Callable[[], None]], is_finite: bool, has_weight: bool) -> None:
    """The host's part of SKIP, once the verdict is read. `unit_weight` stays, as processes read at different times."""
    group.verdict = None
    update = group.index
    if not (is_finite and has_weight):
        group.index -= 1
        for each in take_back:
            each()
    if has_weight:
        group.overflow.record(update, is_finite=is_finite)
    if not (is_finite and has_weight):
        group.log_skip(group.overflow.describe() if has_weight else NO_WEIGHT)


def finish_gradients(group: UpdateGroup) -> bool:
    """In a window's last micro-batch, reduces and normalises early, so that the script can edit final gradients."""
    window, engine = group.window, group.engine
    if window.phase is not Phase.FINISHED:
        misuse.check_micro_batch(group, "finish_gradients()")
        if not group.is_in_last_micro_batch():
            return False
    totals = window.totals or _reduce(group)
    if totals.norm_before_edits is None:
        engine.scale(group.device.scalar(totals.factor))
        totals.factor = 1.0
        totals.norm_before_edits = engine.compute_norm()
        engine.expose_gradients()
    return True


def flush(group: UpdateGroup) -> Step:
    """Closes the window, however few micro-batches it has."""
    if group.window.phase is not Phase.FINISHED:
        misuse.check_gradients(group, "flush()")
    group.window_end.note_flush()
    return outcome(group) if group.window.phase is Phase.EMPTY else close_window(group, _update)


def outcome(group: UpdateGroup, loss: Tensor | None = None, norm: Tensor | None = None, skipped: bool = False) -> Step:
    """The `Step` of a window that has closed with this loss and norm, or with none, of one that is still open."""
    step = Step(loss is not None and not skipped, skipped, group.index, loss, norm, group.loss_scale.value)
    return step if group.verdict is None else group.verdict.defer(step)
