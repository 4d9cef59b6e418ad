"""How a backward pass begins, and what happens in its place or after it when the script leaves something out."""

import math

from accel.errors import first_few
from accel.strategies.engine import BackwardPass
from accel.tensors import Scalar
from accel.update import misuse
from accel.update.group import UpdateGroup
from accel.update.window import LeftOut, Phase


def begin_pass(group: UpdateGroup, weight: Scalar) -> BackwardPass:
    """Gets the window and the engine ready for a backward pass, or a skip in its place."""
    if group.config.bitwise:
        misuse.check_bitwise_pass(group)
    misuse.check_pass(group)
    if group.window.phase is Phase.DROPPED and not group.window.is_on_same_batch(group.batch_state):
        group.restart_window()
    if group.unit_weight is None:
        weights = group.comm.all_gather_object("the first backward_step()", float(weight))
        group.unit_weight = (weights[0] if group.config.bitwise else max(weights)) or 1.0
    group.window.begin_pass(group.batch_state)
    group.schedulers.begin_micro_batch()
    backward_pass = BackwardPass(group.is_in_last_micro_batch(), has_weight=weight > 0)
    group.engine.announce_backward(backward_pass)
    return backward_pass


def skip_batch(group: UpdateGroup) -> None:
    """Stands in for a backward pass, and adds nothing."""
    misuse.check_default_weight(group, is_skipped=True)
    window, batches = group.window, group.batch_state
    if window.passes and window.is_on_same_batch(batches):  # one of its losses is in .grad, and cannot be taken out
        drop(group)
    if group.window.phase is Phase.DROPPED and window.turn == batches.turn:
        group.window.is_given_up = True
    else:
        group.engine.skip_backward(begin_pass(group, 0.0))
        are_exact = group.window.are_gradients_exact and group.is_plain()
        group.engine.guard.watch(group.engine.parameters, are_exact=are_exact)


def zero_grad(group: UpdateGroup) -> None:
    """Drops the update so far for the script, which may have found an overflow that the loss scale must hear of."""
    window, totals = group.window, group.window.totals
    if group.loss_scale.is_dynamic and totals is None:
        window.has_dropped_overflow |= not math.isfinite(group.engine.read_local_norm())
    elif group.loss_scale.is_dynamic and totals and not math.isfinite(totals.norm_before_edits or 0):
        group.overflow.record(group.index + 1, is_finite=False)  # every process has the same norm
    drop(group)


def drop(group: UpdateGroup) -> None:
    """Throws the update so far away. Another backward pass starts it anew, and with none it is skipped."""
    if group.window.phase is Phase.FINISHED:
        group.engine.reset()
    else:
        group.engine.drop()
    group.window = group.window.dropped()


def leave_out(group: UpdateGroup, left_out: LeftOut) -> None:
    """Does what is left to do for an update that the script has dropped, or has skipped every batch of."""
    if left_out.has_overflowed:
        group.overflow.record(group.index + 1, is_finite=False)
    if left_out.dropped_by:
        group.log_skip(f"its gradients were dropped on rank {first_few([*map(str, left_out.dropped_by)])}")
    group.schedulers.end_window(group.index)  # as in PyTorch, where a step on no gradients still counts
