"""Which micro-batch is a window's last."""

from typing import Any

from accel.data import BatchState
from accel.errors import AccelError, warn


class WindowEnd:
    """A window ends when it is full, or with the last micro-batch that is made of the driving loader's last batch.

    A script may make several of one batch, as PPO does. The last batch is taken to serve for as many as the one
    before it, and where that proves wrong, there is a warning.
    """

    def __init__(self, batch_state: BatchState) -> None:
        self._batch_state = batch_state
        self._turn: int | None = None  # of the latest micro-batch
        self._uses = 0  # the micro-batches that have been made of that turn's batch
        self._earlier_uses = 1  # and of the batch before it
        self._has_closed_early = False  # that turn's batch has ended a window that was not full

    def is_next(self, micro_batches_done: int) -> bool:
        """Whether the current micro-batch ends its window."""
        return micro_batches_done + 1 >= self._batch_state.accumulation_steps or self._ends_the_pass()

    def is_batch_new(self) -> bool:
        """Whether the driving loader has handed over a batch since the latest micro-batch ended."""
        return self._batch_state.turn not in (None, self._turn)

    def has_missed_batch(self) -> bool:
        """Whether a micro-batch has ended on the batch before the current one, and none on this."""
        return self._turn is not None and self._batch_state.turn == self._turn + 1

    def count_micro_batch(self, number: int) -> None:
        """Notes that the current micro-batch ends. `number` is its place in the window, from 1."""
        batch_state, ends_the_pass = self._batch_state, self._ends_the_pass()
        if batch_state.turn != self._turn:
            self._earlier_uses = self._uses or self._earlier_uses
            self._turn, self._uses, self._has_closed_early = batch_state.turn, 0, False
        elif self._uses and batch_state.accumulation_steps > 1 and batch_state.update_size_key != "accumulation_steps":
            raise AccelError(
                f"One batch has served for two micro-batches, so {batch_state.update_size_key} would count it twice, "
                "and the run would depend on the process count. For inner epochs, as in PPO, have the loader repeat "
                "each update's batches. Or raise its batch size until an update needs no accumulation."
            )
        elif self._has_closed_early:
            warn(
                "The loader's last batch has ended a window early, and is now trained on again, more often than the "
                "batch before it was. Pass drives=False to set_up_loader, and call acc.flush() after the loop."
            )
        self._uses += batch_state.batch is not None
        is_short = number < batch_state.accumulation_steps
        self._has_closed_early = is_short and ends_the_pass
        is_on_last_batch = batch_state.batch is not None and batch_state.batch.is_last
        batch_state.note_reuse(self, is_expected=is_short and is_on_last_batch and self._uses < self._earlier_uses)

    def note_flush(self) -> None:
        self._batch_state.note_reuse(self, is_expected=False)

    def state_dict(self) -> dict[str, Any]:
        uses = self._uses or self._earlier_uses
        return {} if uses == 1 else {"uses_of_a_batch": uses}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._turn, self._uses, self._earlier_uses = self._batch_state.turn, 0, state.get("uses_of_a_batch", 1)
        self._has_closed_early = False

    def _ends_the_pass(self) -> bool:
        batch = self._batch_state.batch
        if batch is None or not batch.is_last:
            return False
        if self._batch_state.turn != self._turn:
            return (self._uses or self._earlier_uses) == 1
        return self._uses + 1 == self._earlier_uses
