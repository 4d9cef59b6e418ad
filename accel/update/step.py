"""One update, in the order in which it runs: weight, sum, normalise, skip, clip, step, drop.

Its gradient is sum(weight * gradient) / sum(weight), over all micro-batches of all processes. `group.engine` does what
differs between strategies, and `misuse` raises or warns if the script's calls cannot mean this.
"""

import math
from contextlib import ExitStack

from torch import Tensor

from accel.patching import patches
from accel.replicas import UPDATES_BETWEEN_CHECKS
from accel.strategies.engine import BackwardPass
from accel.strategies.gradients import discarded, zeroed_unless
from accel.update import misuse, reports
from accel.update.group import UpdateGroup
from accel.update.window import Phase, Step, Totals, Window


def backward(group: UpdateGroup, loss: Tensor, weight: object, retain_graph: bool) -> list[Tensor]:
    """Adds one loss's gradients to the window. Returns the parameters outside the group that the loss reached."""
    window, engine, device, batches = group.window, group.engine, group.device, group.batch_state
    weight = batches.weight_of_loss(weight)  # the script's, or else the batch's size; 0 for a filler
    loss, weight = misuse.checked_backward(group, loss, weight)
    backward_pass = BackwardPass(batches.is_last_in_window(window.micro_batches), counts=weight > 0)

    # WEIGHT the loss, in units of a typical weight so that token counts do not overflow fp16, and apply the loss scale.
    if group.unit_weight is None:
        group.unit_weight = max(group.comm.all_gather_object("the first backward_step()", float(weight))) or 1.0
    multiplier = device.scalar(weight * (group.loss_scale.value / group.unit_weight))
    scaled_loss = loss * multiplier if isinstance(multiplier, Tensor) or multiplier != 1 else loss

    with ExitStack() as scope:
        # DROP what the loss gives to parameters outside the group, and at a weight of 0 everything, NaNs too.
        # Backward runs even then, since other processes may wait for its collectives.
        reached_outsiders = scope.enter_context(discarded(group.outsiders)) if group.outsiders else []
        if backward_pass.counts is not True:  # an engine sees to its own shards
            unsharded = [each for each in engine.parameters if not group.comm.is_shard(each)]
            scope.enter_context(zeroed_unless(backward_pass.counts, unsharded))
        engine.begin_backward(scaled_loss, backward_pass, scope).backward(retain_graph=retain_graph)
        engine.end_backward(backward_pass)  # this process's gradients now add up in .grad
    engine.guard.watch(engine.parameters)
    window.add(loss, weight, device, batches)
    return [] if backward_pass.is_weightless else reached_outsiders


def end_micro_batch(group: UpdateGroup, max_norm: float | None = None) -> Step:
    """`optimizer_step`: closes the window if this was its last micro-batch."""
    misuse.check_optimizer_step(group)
    window = group.window
    if window.phase is Phase.FINISHED or group.batch_state.is_last_in_window(window.micro_batches):
        return close_window(group, max_norm)
    window.end_micro_batch()
    group.device.sync()
    return Step(False, False, group.index, loss_scale=group.loss_scale.value)


def close_window(group: UpdateGroup, max_norm: float | None = None) -> Step:
    """Makes the update, and starts a new window whether or not that succeeds."""
    try:
        step = _update(group, group.window.totals or _reduce(group), max_norm)
    finally:
        group.engine.reset()  # DROP the window's gradients: they have been applied, or the update was skipped
        group.window = Window()
    group.device.sync()
    if step.updated and group.comm.world_size > 1 and group.index % UPDATES_BETWEEN_CHECKS == 0:
        group.replicas.reconcile_weights()
    return step


def _reduce(group: UpdateGroup) -> Totals:
    """SUMs the gradients, weights and losses over the processes."""
    group.window.end_micro_batch()
    usage, metadata = group.engine.finish_local()
    everyone = reports.exchange(group, usage, metadata)  # the update's one message between the processes
    to_sum = group.engine.reduce([each.usage for each in everyone], [each.metadata for each in everyone])
    totals = reports.add_up(group, everyone)

    # NORMALISE: one factor divides by the summed weight, and takes out the unit and the loss scale. It is applied last.
    assert group.unit_weight is not None
    totals.factor = totals.factor * (to_sum * group.unit_weight / group.loss_scale.value)
    return totals


def _update(group: UpdateGroup, totals: Totals, max_norm: float | None) -> Step:
    engine, device, config = group.engine, group.device, group.config
    if group.window.phase is Phase.FINISHED:
        engine.adopt_edits()
    norm = engine.compute_norm() * device.scalar(totals.factor)
    loss, grad_norm = device.as_tensor(totals.loss), device.as_tensor(norm)

    # SKIP an update with no weight, or with an inf or NaN gradient. To know, it waits for the device once.
    if group.overflow.must_check:
        norm = reports.read_on_host(group, totals, norm)
    if not isinstance(totals.weight, Tensor):
        if not totals.weight:
            return Step(False, True, group.index, loss, grad_norm, group.loss_scale.value)
        if totals.weight / totals.micro_batches > 2 * (group.unit_weight or 0):
            group.unit_weight = totals.weight / totals.micro_batches
    if not isinstance(norm, Tensor) and group.overflow.decide_to_skip(group.index + 1, is_finite=math.isfinite(norm)):
        return Step(False, True, group.index, loss, grad_norm, group.loss_scale.value)

    # CLIP by norm, within the same factor, and then by value.
    factor, max_norm = totals.factor, config.clip_grad_norm if max_norm is None else max_norm
    if max_norm is not None and max_norm > 0:
        ratio = max_norm / (norm + 1e-6)  # as in torch's clip_grad_norm_
        factor = factor * (ratio.clamp(max=1.0) if isinstance(ratio, Tensor) else min(ratio, 1.0))
    if config.clip_grad_value is not None:
        engine.scale(device.scalar(factor))
        engine.clamp(config.clip_grad_value)
        factor = 1.0

    # STEP on the gradients times the factor, which a fused kernel applies as it reads them.
    with patches.suspended(group.optimizers, "step", "zero_grad"):
        engine.step(device.scalar(factor))
    group.index = group.schedulers.updates = group.index + 1  # the next scheduler.step() will advance
    return Step(True, False, group.index, loss, grad_norm, group.loss_scale.value)


def finish_gradients(group: UpdateGroup) -> bool:
    """In a window's last micro-batch, reduces and normalises now, so that the script can edit final gradients."""
    window, engine = group.window, group.engine
    if window.phase is not Phase.FINISHED:
        misuse.check_micro_batch(group, "finish_gradients()")
        if not group.batch_state.is_last_in_window(window.micro_batches):
            return False
        totals = _reduce(group)
        engine.scale(group.device.scalar(totals.factor))
        totals.factor, totals.norm_before_edits = 1.0, engine.compute_norm()
        engine.expose_gradients()
        window.finish(totals)
    return True


def flush(group: UpdateGroup) -> Step:
    """Closes the window, however few micro-batches it has."""
    if group.window.phase is not Phase.FINISHED:
        misuse.check_gradients(group, "flush()")
    if group.window.phase is Phase.EMPTY:
        return Step(False, False, group.index, loss_scale=group.loss_scale.value)
    return close_window(group)
