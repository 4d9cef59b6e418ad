"""What `save` writes where the run is not between two updates: the state in which the unfinished window began."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from accel.comm.communicator import Communicator
from accel.data import BatchState
from accel.data.batch_state import Forward, LostWindow
from accel.errors import AccelError, differ, first_few
from accel.train.group import UpdateGroup

_SAVE_LATER = "Save when optimizer_step() returns true, or call acc.flush() first."


@contextmanager
def rewound(call: str, comm: Communicator, groups: Sequence[UpdateGroup], batches: BatchState) -> Iterator[None]:
    """Inside the block, the draws, buffers and schedules are as a resume needs them. Every process must call it.

    The gradients so far are not saved, so a resume runs the window again from its first batch.
    """
    mark = batches.mark if batches.batch is not None or batches.open_windows else None
    is_begun = any(group.unfinished_start() is not None for group in groups)
    is_in_body = batches.batch is not None and (not batches.is_loop_left or sys.exception() is not None)
    is_fetched = bool(groups) and is_in_body and not batches.is_trained_on
    has_run = is_begun or (is_fetched and batches.forward is Forward.AWAITING_BACKWARD)
    if batches.lost_window is None:
        fault = _find_fault(groups, batches, has_run=has_run)
    else:
        mark, is_begun, has_run = batches.mark, True, True
        fault = batches.lost_window.fault or _find_fault_in_state(groups, batches, has_run=True)
    faults, closed, have_run = zip(*comm.poll(call, (fault, batches.closed_windows, has_run)).values, strict=True)
    if differ(closed):
        faults += ("after an interruption that came before an update's end on some processes, and after it on others",)
    if fault := next(filter(None, faults), None):
        raise AccelError(f"{call} came {fault} Nothing was written, and earlier checkpoints stay.")
    with ExitStack() as stack:
        if mark is not None and (is_begun or is_fetched) and mark.closed_windows == batches.closed_windows:
            batches.rewound_to = mark
            stack.callback(setattr, batches, "rewound_to", None)
            for group in groups:
                stack.enter_context(group.schedulers.rewound(mark))
        if mark is not None and any(have_run):
            stack.enter_context(batches.buffers.rewound())
        else:
            batches.buffers.align(call)
        yield


def hold(group: UpdateGroup) -> None:
    """Keeps the way back to the start of a window that is dropped for a dead process, whatever the script does next."""
    batches = group.batch_state
    if batches.lost_window is not None:
        return
    fault = None
    if batches.mark is None or batches.turn is None:
        fault = "after a dropped update that no training loader can give again: loop over acc.set_up_loader(...)."
    elif batches.closed_windows != batches.mark.closed_windows:
        fault = "between two update groups' steps on one batch, so a resume would repeat the first or lose the second."
    batches.lost_window = LostWindow(group.window.start or batches.cursors.positions(after=False), fault)
    for other in group.shared.groups:
        other.schedulers.is_held = True


def _find_fault(groups: Sequence[UpdateGroup], batches: BatchState, *, has_run: bool) -> str | None:
    """Why no checkpoint could lead to the unbroken run, as the end of a sentence."""
    if fault := _find_fault_in_state(groups, batches, has_run=False):
        return fault
    if batches.mark is None or not (batches.batch is not None or batches.open_windows):
        is_lost = any(group.window.micro_batches and group.window.totals is None for group in groups)
        return (
            f"inside a window, and there is no training loader to give its batches again. {_SAVE_LATER}"
            if is_lost
            else None
        )
    if has_run and batches.closed_windows != batches.mark.closed_windows:
        return f"inside a window whose batches another update has trained on, and a resume would repeat. {_SAVE_LATER}"
    is_cut_short = sys.exception() is not None and batches.closed_windows != batches.mark.closed_windows
    if is_cut_short and any(group.window_end.has_missed_batch() for group in groups):
        return "after an exception between two update groups' steps on one batch, so a resume would lose the second."
    return _find_fault_in_state(groups, batches, has_run=has_run)


def _find_fault_in_state(groups: Sequence[UpdateGroup], batches: BatchState, *, has_run: bool) -> str | None:
    if any(group.is_half_stepped for group in groups):
        return (
            "after an exception inside the optimizer's step, which may have changed only some of the weights. Resume "
            "from the last checkpoint. To stop at Ctrl-C with nothing lost, save when acc.should_stop is true."
        )
    if has_run and (lost := batches.buffers.find_lost()):
        return f"inside the first window that has written to {first_few(lost)}, with no way back. {_SAVE_LATER}"
    return None
