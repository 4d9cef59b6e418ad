"""What `bitwise` changes in an update: nothing may depend on which process, or which micro-batch, has had a batch."""

from collections.abc import Sequence
from typing import Any

import torch

from accel.errors import OPTIMIZER_STEP, AccelError
from accel.tensors import Scalar
from accel.train import reports
from accel.train.reports import Report, Upkeep, if_on_host
from accel.train.update import Update
from accel.train.window import Phase, Tally

_NO_STEP = "a batch that has no optimizer_step(). Call it after each, also after acc.skip_batch() or zero_grad()."


class BitwiseUpdate(Update):
    """Its engine sums the gradients in the order of their batches. This does the like for weights and losses."""

    def open(self, *, is_shared: bool = False) -> None:
        super().open(is_shared=is_shared)
        _check_pass(self)

    def _choose_unit_weight(self, first_weights: Sequence[float]) -> float:
        return first_weights[0]  # which is the first batch's on any split

    def _may_have_earlier_batches(self) -> bool:
        return True  # on another split

    def _keep_up(self, upkeeps: Sequence[Upkeep]) -> None:
        super()._keep_up(upkeeps)
        self.shared.running_statistics.update()

    def _exchange_reports(self) -> tuple[list[Report], Tally]:
        own = self.window.by_batch_so_far()
        on_host = [(if_on_host(weight), if_on_host(loss)) for weight, loss in own]
        everyone = reports.exchange(self, self.window.tally(), on_host)
        counted = self.comm.topology.per_data_rank(everyone)
        weight = self._sum_by_batch(counted, [weight for weight, _ in own], field=0)
        weighted_loss = self._sum_by_batch(counted, [loss for _, loss in own], field=1)
        return everyone, Tally(weight, weighted_loss, sum(len(report.by_batch) for report in counted))

    def _sum_by_batch(self, counted: Sequence[Report], own: Sequence[Scalar], field: int) -> Scalar:
        """Sums one field of `by_batch`. The terms are sorted first, so it cannot matter which process had which."""
        reported: list[Any] = [batch[field] for report in counted for batch in report.by_batch]
        if None not in reported:
            return float(sum(sorted(reported)))
        terms = torch.zeros(len(reported), dtype=torch.float32, device=self.runtime.device)
        if own:
            start = sum(len(report.by_batch) for report in counted[: self.comm.topology.data_rank])
            torch.stack([self.runtime.accel_as_tensor(term).float() for term in own], out=terms[start:][: len(own)])
        self.comm.sum_over_data_ranks(OPTIMIZER_STEP, [terms])
        return terms.sort().values.sum()


def _check_pass(group: Update) -> None:
    """Raises unless the pass that is about to begin has a place in the loader's order that every split agrees on."""
    window, batches = group.window, group.batch_state
    if batches.batch is None:
        fault = (
            "a batch that is not from a training loader, which numbers the batches and seeds their draws. Loop over "
            "acc.set_up_loader(loader), or over acc.set_up_loader(range(batches)) if the script draws its own."
        )
    elif batches.is_finished_with:
        fault = (
            "a backward_step() after its batch's optimizer_step(), as the split would decide which batches see the "
            "update. Make all of a batch's backward_step() calls first; to reuse a batch, have the loader repeat it."
        )
    elif group.is_updated_by_hand() or (window.totals is not None and not group.has_stepped()):
        return
    elif window.phase in (Phase.IN_MICRO_BATCH, Phase.DROPPED) and not window.is_on_same_batch(batches):
        fault = _NO_STEP
    elif window.phase is Phase.DROPPED:
        fault = (
            "another backward_step() after zero_grad() or an exception has dropped the update, as the split would "
            "decide which batches are lost. Call acc.skip_batch() and optimizer_step(), which skip that update."
        )
    else:
        return
    raise AccelError(f"bitwise cannot work with {fault}")
