"""What becomes of an update whose gradients the script clears, or an exception cuts short, before its step."""

from collections.abc import Callable, Sequence

from torch import Tensor

from accel.errors import AccelError, first_few
from accel.train import checks, final
from accel.train.group import UpdateGroup
from accel.train.window import Phase


def zero_grad(group: UpdateGroup, parameters: Callable[[], Sequence[Tensor]], *, set_to_none: bool) -> None:
    """Follows a `zero_grad` of the script's. Between a backward pass and its step, it drops the update so far."""
    if not set_to_none:
        group.zeroed.update(param for param in parameters() if param.grad is not None)
    elif group.zeroed:
        group.zeroed.difference_update(parameters())
    window = group.window
    if window.phase not in (Phase.IN_MICRO_BATCH, Phase.FINAL):
        return
    if window.is_by_product and group.optimizers and group.batch_state.accumulation_steps > 1:
        raise AccelError(checks.ALTERNATING)
    window.cleared.update(parameters())
    # A hand-written update clears after every batch, and inside a window that must find nothing.
    may_be_by_hand = window.phase is Phase.IN_MICRO_BATCH and _may_be_updated_by_hand(group)
    if not may_be_by_hand and _covers_all(group, window.cleared):
        drop(group)
        if not set_to_none and window.phase is Phase.FINAL:
            final.add_zeros(group)


def notice_zero_grad(group: UpdateGroup) -> None:
    """Drops the update if the script has by now cleared all its gradients."""
    window = group.window
    if window.phase is Phase.FINAL:
        window.cleared.clear()
        if final.are_cleared(group):
            drop(group)
    elif window.cleared and not (_may_be_updated_by_hand(group) and _is_past(group, window.turn)):
        cleared, window.cleared = window.cleared, set()
        if _covers_all(group, cleared) or (group.engine.hidden and cleared.issuperset(group.engine.hidden)):
            drop(group)
        elif not cleared.isdisjoint(group.engine.hidden):
            raise AccelError(
                "zero_grad() came inside a window for only some parameters of one set_up(), whose gradients can "
                "only be dropped together. To treat them differently, give each optimizer its own set_up()."
            )


def _may_be_updated_by_hand(group: UpdateGroup) -> bool:
    return not group.has_stepped() and group.batch_state.accumulation_steps > 1


def _is_past(group: UpdateGroup, turn: int | None) -> bool:
    return turn != group.batch_state.turn or (turn is None and group.is_updated_by_hand())


def note_by_product(group: UpdateGroup) -> None:
    """Notes that another group has been stepped on the loss that last reached this one, which may need no step."""
    if group.window.phase in (Phase.IN_MICRO_BATCH, Phase.FINAL):
        group.window.is_by_product = True
    if group.window.phase is Phase.FINAL:
        group.batch_state.open_windows.discard(group.number)


def drop(group: UpdateGroup) -> None:
    """Throws the update so far away. Another backward pass starts it anew, and with none it is skipped."""
    if group.window.totals is None:
        group.engine.drop()
    else:
        group.engine.end_window()
        group.engine.zero_grad()
    group.window = group.window.dropped()
    group.batch_state.open_windows.discard(group.number)


def interrupt(group: UpdateGroup) -> None:
    """Drops the update for an exception. Until the script goes on, a save has the window's batches still to come."""
    if group.window.phase is not Phase.DROPPED:
        drop(group)
    group.interrupted = group.window


def leave_out(group: UpdateGroup, dropped_by: Sequence[int]) -> None:
    """Does what is left to do for an update that the script has dropped, or has skipped every batch of."""
    if dropped_by and not group.window.is_left_out_by_scaler:
        group.log_skip(f"its gradients were dropped on rank {first_few([*map(str, dropped_by)])}")
    group.schedulers.leave_out(group.index)  # as in PyTorch, where a step on no gradients still counts


def _covers_all(group: UpdateGroup, cleared: set[Tensor]) -> bool:
    return all(param in cleared for param in group.engine.parameters if param.requires_grad)
