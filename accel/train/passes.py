"""How a backward pass begins and runs, and what happens when the script leaves a batch or an update out."""

import math
from contextlib import ExitStack

from torch import Tensor

from accel.backends.base.engine import BackwardPass
from accel.backends.base.gradients import discarded
from accel.data.batch_state import NEXT_FORWARD
from accel.errors import first_few
from accel.tensors import Scalar
from accel.train import misuse, weighting
from accel.train.group import UpdateGroup
from accel.train.window import LeftOut, Phase


def begin_pass(group: UpdateGroup, weight: Scalar) -> None:
    """Gets the window ready for a backward pass, or a skip in its place."""
    if group.config.bitwise:
        misuse.check_bitwise_pass(group)
    misuse.check_redo(group)
    if group.window.phase is Phase.DROPPED and not group.window.is_on_same_batch(group.batch_state):
        group.restart_window()
    if group.unit_weight is None:
        firsts = group.comm.all_gather_object("the first backward_step()", (float(weight), group.expects_joint))
        weights, expect_joint = zip(*firsts, strict=True)
        group.unit_weight = (weights[0] if group.config.bitwise else max(weights)) or 1.0
        group.expects_joint = any(expect_joint)
    group.window.begin_pass(group.batch_state)
    group.batch_state.open_windows.add(group.number)
    group.schedulers.begin_micro_batch()


def run(
    group: UpdateGroup, scaled_loss: Tensor, backward_pass: BackwardPass, retain_graph: bool = False
) -> list[Tensor]:
    """Has autograd add a loss's gradients to `.grad`. Returns the parameters outside the group that it reached.

    Their gradients are dropped. At a weight of 0 the engine drops all others too, NaNs included. Backward runs even
    then, since other processes may wait for its collectives.
    """
    engine = group.engine
    engine.announce_backward(backward_pass)
    try:
        with ExitStack() as scope:
            reached = scope.enter_context(discarded(group.other_parameters)) if group.other_parameters else []
            root = engine.begin_backward(scaled_loss, backward_pass, scope)
            root.backward(group.device.one_like(root), retain_graph=retain_graph)
            engine.end_backward(backward_pass)
    except BaseException:  # the script may catch it and go on, and a part of the pass is in .grad
        engine.abort_backward()
        interrupt(group)
        raise
    _guard_gradients(group)
    return [] if backward_pass.is_weightless else reached


def skip(group: UpdateGroup, backward_pass: BackwardPass) -> None:
    """Does what other processes need of this one for a pass that it does not make."""
    group.engine.announce_backward(backward_pass)
    group.engine.skip_backward(backward_pass)
    _guard_gradients(group)


def _guard_gradients(group: UpdateGroup) -> None:
    """From here on, an edit is misuse."""
    are_exact = group.window.are_gradients_exact and group.is_plain()
    group.engine.guard.watch(group.engine.parameters, are_exact=are_exact)


def skip_batch(group: UpdateGroup) -> None:
    """Stands in for a backward pass, and adds nothing."""
    window, batches = group.window, group.batch_state
    if batches.is_gather_pending():  # its backward needs every process, so either all skip or none
        group.comm.barrier("skip_batch() after gather(grad=True)")
    batches.note_training()
    batches.buffers.catch_up(NEXT_FORWARD)
    if weighting.begin_own_turn(group, 0.0) is not None:
        window.default_weight = None
    if window.passes and window.is_on_same_batch(batches):  # one of its losses is in .grad, and cannot be taken out
        drop(group)
    if group.window.phase is Phase.DROPPED and window.turn == batches.turn and group.attempt is None:
        group.window.is_given_up = True
    else:
        begin_pass(group, 0.0)
        # With a joint loss, the others' passes come later.
        skip(group, BackwardPass(group.is_in_last_micro_batch() and not group.expects_joint, has_weight=False))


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
    group.batch_state.open_windows.discard(group.number)


def interrupt(group: UpdateGroup) -> None:
    """Drops the update for an exception. Until the script goes on, a save has the window's batches still to come."""
    if group.window.phase is not Phase.DROPPED:
        drop(group)
    group.interrupted = group.window


def leave_out(group: UpdateGroup, left_out: LeftOut) -> None:
    """Does what is left to do for an update that the script has dropped, or has skipped every batch of."""
    if left_out.has_overflowed:
        group.overflow.record(group.index + 1, is_finite=False)
    if left_out.dropped_by:
        group.log_skip(f"its gradients were dropped on rank {first_few([*map(str, left_out.dropped_by)])}")
    group.schedulers.leave_out(group.index)  # as in PyTorch, where a step on no gradients still counts
