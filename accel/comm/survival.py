"""Carries a script from the death of another process to its `save`.

From then on each collective is answered on the spot, as if all processes had sent what this one did. Nothing that is
computed from such an answer may be kept: `train/update.py` drops the update, and the save goes back to its start.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from accel.comm.by_rank import NO_TERMS, ByRank, Terms
from accel.comm.lifeline import Lifeline
from accel.comm.transport import Exchange, Transport, TransportWrapper
from accel.errors import AccelError, ProcessLostError
from accel.tensors import PendingRead


class Survival(TransportWrapper):
    """A transport that outlives the other processes.

    Attributes:
        lifeline: None where no death can be outlived.
        has_lost: Whether a call of the script's has met the death. So it changes only inside accel's calls.
        has_answered_in_part: Whether the script has since got a result that lacks the other processes' shares.
        fault: Why this process's state must not be saved, if the death has spoilt it.
        on_loss: Is called as `has_lost` turns true.
    """

    def __init__(self, inner: Transport, world_size: int, lifeline: Lifeline | None) -> None:
        super().__init__(inner)
        self.lifeline, self._world_size = lifeline, world_size
        self.has_lost = self.has_answered_in_part = False
        self.on_loss: Callable[[], object] = list
        self.fault: str | None = None
        self._needs_all = False
        self._blind_step: PendingRead | None = None
        if lifeline is not None:
            lifeline.cuts.insert(0, self._before_cut)

    @contextmanager
    def needing_all(self, *, changes_state: bool = False) -> Iterator[None]:
        """Inside the block a death is an error, as no answer in its place would do."""
        earlier, self._needs_all = self._needs_all, True
        try:
            yield
        except ProcessLostError:
            self._note_loss()
            if changes_state:
                self.fault = "the death came while its weights were being set"
            raise
        finally:
            self._needs_all = earlier

    @contextmanager
    def outliving(self) -> Iterator[None]:
        """A death only ends the block, which runs a library's own collectives."""
        try:
            yield
        except Exception as error:
            if not self.outlives(error):
                raise

    def outlives(self, error: BaseException) -> bool:
        """Takes note if an error comes of a death, and returns whether the script may then go on."""
        is_from_library = isinstance(error, RuntimeError) and self.lifeline is not None
        if isinstance(error, ProcessLostError) or (
            is_from_library and self.lifeline and self.lifeline.confirms_loss(0)
        ):
            self._note_loss()
            return not self._needs_all
        return False

    def check_none_lost(self, *, has_waited_for_device: bool = False) -> None:
        """Raises if an answer may have been made up. A device's collective that is aborted leaves garbage too."""
        if self.has_lost:
            raise ProcessLostError
        if has_waited_for_device and self.lifeline is not None and self.lifeline.is_cut:
            raise AccelError(self.lifeline.verdict) if self.lifeline.verdict else ProcessLostError

    def note_blind_step(self, mark: Callable[[], PendingRead]) -> None:
        """For a step that the device is given with no wait for its gradients. `mark` tells when it has got here."""
        if self.lifeline is not None and self.lifeline.is_wanted():
            self._blind_step = mark()

    def _before_cut(self) -> None:
        if self._blind_step is not None and not self._blind_step.is_ready():
            self.fault = "the device had been given a step whose gradients never came, as on_nonfinite is ignore"

    def note_metric(self) -> None:
        """Notes that a scheduler has been given a value of the script's."""
        if self.has_answered_in_part:
            self.fault = "a scheduler has stepped on a metric that lacks the dead process's part"

    def find_fault(self) -> str | None:
        """Why this process's state is unsound, if it is."""
        if self._blind_step is not None:
            self._blind_step.result()  # which comes by itself, or after the cut
        return self.fault

    def note_answer(self) -> None:
        """Notes that the script is getting a collective's result."""
        self.has_answered_in_part = self.has_lost

    def poll(
        self, call: str, message: bytes, timeout: float, terms: Terms = NO_TERMS, for_main: bytes | None = None
    ) -> ByRank[bytes]:
        try:
            return self.inner.poll(call, message, timeout, terms, for_main)
        except ProcessLostError as error:
            self._outlive(error)
        return ByRank([message], [(0, self._world_size)], [terms])

    def all_reduce(self, call: str, tensors: Sequence[Tensor]) -> None:
        try:
            self.inner.all_reduce(call, tensors)
        except ProcessLostError as error:
            self._outlive(error)

    def broadcast(self, call: str, tensors: Sequence[Tensor], source: int) -> None:
        try:
            self.inner.broadcast(call, tensors, source)
        except ProcessLostError as error:
            self._outlive(error)

    @contextmanager
    def all_to_all(self, call: str, exchange: Exchange) -> Iterator[Sequence[Tensor]]:
        try:
            with ExitStack() as stack:
                try:
                    arrived = stack.enter_context(self.inner.all_to_all(call, exchange))
                except ProcessLostError as error:
                    self._outlive(error)
                    sizes = exchange.incoming_sizes
                    arrived = torch.zeros(sum(sizes), dtype=exchange.dtype, device=exchange.device).split(sizes)
                yield arrived
        except ProcessLostError as error:  # as the block ends
            self._outlive(error)

    def attach(self, tensors: Sequence[Tensor]) -> object:
        return None if self.has_lost else self.inner.attach(tensors)

    def sum_attached(self, attached: Sequence[Any], tensors: Sequence[Tensor]) -> bool:
        return self.has_lost or self.inner.sum_attached(attached, tensors)

    def _outlive(self, error: Exception) -> None:
        if not self.outlives(error):
            raise error

    def _note_loss(self) -> None:
        if not self.has_lost:
            self.has_lost = True
            self.on_loss()
