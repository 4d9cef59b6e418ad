"""Follows the gap between two runs' gradients and weights, and tells rounding from a fault.

Rounding starts small, and training may then amplify it without bound. So a gap counts as a fault only if it *jumps*:
if it is over the tolerance, and many times the largest gap before it.
"""

import math
from typing import Any, NamedTuple

import numpy
from numpy.typing import NDArray

from accel.run_settings import BOOKKEEPING, SPLIT, differences
from accel.tools.diff.finding import KINK, tolerance
from accel.tools.diff.inputs import Parting
from accel.tools.diff.updates import Update
from accel.tools.record.fingerprint import GRADIENTS, INITIAL_WEIGHTS, WEIGHTS

JUMP = 10
DRIFT = 0.25  # past this, no fault could be told by its jump
_SUMMING = 1e-5  # what the order of a sketch's own sums may change
_NOISE = 0.1  # a gradient that is this uncertain is rounding around a true 0, as for a bias before BatchNorm
_DWARFED = 30  # if the others are also this many times its size
_SUBJECTS = {GRADIENTS: "the gradient of {} differs", WEIGHTS: "the weights of {} differ"}


class _Gaps(NamedTuple):
    """By parameter."""

    relative: NDArray[Any]  # the distance, over its own size and a part of the model's typical size
    own: NDArray[Any]  # the distance over its own size alone
    is_scaled: NDArray[Any]  # whether one is a multiple of the other, which rounding never gives
    has_same_bits: NDArray[Any]


class GapTracker:
    """Takes two runs' updates in order."""

    def __init__(self) -> None:
        self.first_inexact: Parting | None = None  # the first difference in any bit
        self.first_over_tolerance: Parting | None = None
        self.small_jump: Parting | None = None  # the first that rounding may explain
        self.drift: Parting | None = None  # the first gap over DRIFT
        self.inherited: Parting | None = None  # a gap over the tolerance where the records begin
        self.largest = 0.0
        self.noisy: set[tuple[int, str]] = set()  # by update group and name
        self._largest_loss = self._largest_loss_gap = 0.0
        self._is_start_known = False
        self._suspect: Parting | None = None  # a small jump of the weights, in the update before

    def compare_start(self, a: Update, b: Update) -> Parting | None:
        if INITIAL_WEIGHTS not in a.sketches or INITIAL_WEIGHTS not in b.sketches:
            return None
        self._is_start_known = True
        gaps = _measure(a, b, INITIAL_WEIGHTS, floor=1)
        worst = int(gaps.relative.argmax())
        name, gap = a.names[worst], float(gaps.relative[worst])
        parting = Parting(a, "initial weights", f"the weights of {name} differ before it, by {gap:.2g}", name, gap)
        if not gaps.has_same_bits.all():
            self.first_inexact = self.first_inexact or parting
        return parting if gap > max(tolerance(a.settings, b.settings), JUMP * self.largest) else None

    def compare(self, a: Update, b: Update) -> Parting | None:
        """Returns a jump that rounding does not explain."""
        limit = tolerance(a.settings, b.settings)
        gradients, weights = _measure(a, b, GRADIENTS, floor=min(1, 1000 * limit)), _measure(a, b, WEIGHTS, floor=1)
        if not self._is_start_known:  # a record begins after a resume, so how the gap has come about is not known
            self._is_start_known, self.largest = True, min(KINK, float(weights.relative.max()))
            self.first_inexact = self._find_inexact(a, WEIGHTS, weights)
            self.inherited = self.first_inexact if self.largest > limit else None
        are_gradients_exact = a.factor == b.factor and bool(gradients.has_same_bits.all())
        if a.factor != b.factor:  # the bits were taken before scaling, so only the weights' can be compared
            gradients = gradients._replace(has_same_bits=gradients.own <= _SUMMING)
        self._largest_loss = max(self._largest_loss, abs(a.loss), abs(b.loss))  # since a loss may pass through 0
        loss_gap = abs(a.loss - b.loss) / (self._largest_loss or 1)
        has_loss_jumped = loss_gap > max(limit, JUMP * self._largest_loss_gap)
        self._largest_loss_gap = max(self._largest_loss_gap, loss_gap)
        suspect, self._suspect = self._suspect, None
        if suspect is not None and has_loss_jumped:
            return suspect._replace(detail=f"{suspect.detail}. That is more than rounding: the next loss jumps too")
        has_loss_jumped &= loss_gap > JUMP * self.largest  # or the gap in the weights explains it

        changed = differences(a.settings, b.settings).keys() - {*SPLIT, *BOOKKEEPING}
        is_other_precision = bool(changed & {"precision", "gradient_compression"})
        # From the same weights and batches, the same kernels make the same forward, with nothing to flip.
        is_same_forward = self.first_inexact is None and not changed and _has_same_batches(a, b)
        if fault := self._judge(
            a, GRADIENTS, gradients, limit, is_same_forward or is_other_precision or has_loss_jumped
        ):
            return fault
        if has_loss_jumped and gradients.relative.max() <= limit:
            return Parting(a, "loss", f"the loss is {a.loss:.8g} in A and {b.loss:.8g} in B", gap=loss_gap)

        # Adam takes full steps on a gradient that is only noise, in directions that change nothing.
        is_noise = (gradients.own > _NOISE) & (gradients.relative <= numpy.minimum(limit, gradients.own / _DWARFED))
        self.noisy |= {(a.group, a.names[each]) for each in is_noise.nonzero()[0]}
        if self.noisy:
            weights.relative[[(a.group, name) in self.noisy for name in a.names]] = 0
        is_same_step = self.first_inexact is None and are_gradients_exact
        return self._judge(a, WEIGHTS, weights, limit, is_same_step or is_other_precision)

    def _judge(self, a: Update, kind: str, gaps: _Gaps, limit: float, is_any_jump_a_fault: bool) -> Parting | None:
        jumps = gaps.relative > max(limit, JUMP * self.largest)
        worst = int(gaps.relative.argmax())
        parting, gap = _parting(a, kind, gaps, worst), float(gaps.relative[worst])
        if jumps.any():
            if is_any_jump_a_fault or gap > KINK or (jumps & gaps.is_scaled).any():
                others = f", and so do those of {count} more" if (count := int(jumps.sum()) - 1) else ""
                before = f"the gap was at most {self.largest:.2g}" if self.first_inexact else "there was no gap"
                verdict = f"That is more than rounding: the tolerance is {limit:g}, and before this {before}"
                return parting._replace(detail=f"{parting.detail}{others}. {verdict}")
            self.small_jump = self.small_jump or parting
            self._suspect = parting if kind == WEIGHTS else None
        self.first_inexact = self.first_inexact or self._find_inexact(a, kind, gaps)
        self.first_over_tolerance = self.first_over_tolerance or (parting if gap > limit else None)
        self.drift = self.drift or (parting if gap > DRIFT else None)
        self.largest = max(self.largest, gap)
        return None

    def _find_inexact(self, a: Update, kind: str, gaps: _Gaps) -> Parting | None:
        if gaps.has_same_bits.all():
            return None
        return _parting(a, kind, gaps, int(numpy.where(gaps.has_same_bits, -1, gaps.relative).argmax()))


def _parting(update: Update, kind: str, gaps: _Gaps, index: int) -> Parting:
    name, gap = update.names[index], float(gaps.relative[index])
    size = f"by {gap:.2g}" if math.isfinite(gap) else "by an inf or NaN"
    what = "gradient" if kind == GRADIENTS else "weights"
    return Parting(update, what, f"{_SUBJECTS[kind].format(name)} {size}", name, gap)


def _has_same_batches(a: Update, b: Update) -> bool:
    """Whether each forward had the same samples, also for BatchNorm's statistics, and its layers were split alike."""
    changed = differences(a.settings, b.settings)
    shares_statistics = a.settings.get("sync_batchnorm") and "processes" in changed
    return len(a.micro_batches) == len(b.micro_batches) and not shares_statistics and "tensor_parallel" not in changed


@numpy.errstate(all="ignore")
def _measure(a: Update, b: Update, kind: str, floor: float) -> _Gaps:
    """`floor` is the part of the model's typical size that is added to each tensor's, whose own may be 0."""
    first, second = a.sketches[kind], b.sketches[kind]
    norms = numpy.array([first["norm"], second["norm"]], numpy.float64)
    projections = numpy.array([first["projections"], second["projections"]], numpy.float64)
    is_finite = numpy.isfinite(norms)
    distance = numpy.maximum(abs(norms[0] - norms[1]), _root_mean_square(projections[0] - projections[1]))
    distance = numpy.where(is_finite.all(0), distance, numpy.where(is_finite.any(0), math.inf, 0))
    size = numpy.where(is_finite, norms, 0).max(0)
    typical = numpy.sqrt((size**2).sum() / max(1, a.sizes[size > 0].sum()) * a.sizes)
    relative, own = (numpy.where(distance > 0, distance / each, 0) for each in (size + floor * typical, size))
    directions = projections / norms[..., None]
    is_scaled = (_root_mean_square(directions[0] - directions[1]) < own / 100) & (a.sizes > 8)
    has_same_bits = ((first["bits"] == second["bits"]) & (own <= _SUMMING)) | ~is_finite.any(0)
    return _Gaps(relative, own, is_scaled, has_same_bits)


def _root_mean_square(projections: NDArray[Any]) -> NDArray[Any]:
    result: NDArray[Any] = numpy.sqrt((projections**2).mean(-1))
    return result
