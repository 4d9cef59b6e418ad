"""What `bitwise` changes in an update: nothing may depend on which process, or which micro-batch, has had a batch."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from accel.comm.by_rank import ByRank
from accel.errors import OPTIMIZER_STEP, AccelError
from accel.tensors import Scalar
from accel.train import reports
from accel.train.reports import Reports, Signal
from accel.train.update import Update
from accel.train.window import Phase, Tally

_NO_STEP = "a batch that has no optimizer_step(). Call it after each, also after acc.skip_batch() or zero_grad()."


class BitwiseUpdate(Update):
    """Its engine sums the gradients in the order of their batches. This does the like for weights and losses."""

    def open(self, *, is_shared: bool = False) -> None:
        super().open(is_shared=is_shared)
        _check_pass(self)

    def _may_set_unit_weight(self) -> bool:
        return self.comm.rank == 0  # which has the first batch on any split

    def _may_have_earlier_batches(self) -> bool:
        return True  # on another split

    def _keep_up(self, signals: ByRank[Signal]) -> None:
        super()._keep_up(signals)
        self.shared.running_statistics.update()

    def _exchange_reports(self) -> tuple[Reports, Tally]:
        by_batch = self.window.by_batch_so_far()
        own = [weight for weight, _ in by_batch], [loss for _, loss in by_batch]
        everyone = reports.exchange(self, _exact_sum(own[0]), _exact_sum(own[1]), len(by_batch))
        weight, weighted_loss = (
            self._sum_on_device(everyone, terms) if total is None else float(total)
            for terms, total in zip(own, everyone.sums, strict=True)
        )
        return everyone, Tally(weight, weighted_loss, everyone.micro_batches)

    def _sum_on_device(self, everyone: Reports, own: Sequence[Scalar]) -> Tensor:
        """Sums a term for each batch. They are sorted first, so it cannot matter which process had which."""
        topology = self.comm.topology
        terms = torch.zeros(everyone.micro_batches, dtype=torch.float32, device=self.runtime.device)
        if own:
            earlier = range(topology.rank - topology.tensor_rank)
            spans = everyone.by_rank.spans()
            start = sum(len(earlier[ranks.start : ranks.stop]) * report.micro_batches for ranks, report in spans)
            place = terms[start // topology.tensor_size :][: len(own)]
            torch.stack([self.runtime.accel_as_tensor(term).float() for term in own], out=place)
        self.comm.sum_over_data_ranks(OPTIMIZER_STEP, [terms])
        return terms.sort().values.sum()


def _exact_sum(terms: Sequence[Any]) -> Any:
    """A sum that is not rounded, and so the same in any order. If any term is a tensor, that stands in for it."""
    if on_device := [term for term in terms if isinstance(term, Tensor)]:
        return on_device[0]
    return sum(Fraction(term) if math.isfinite(term) else term for term in terms)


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
