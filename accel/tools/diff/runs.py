"""`accel diff` on two records."""

import base64
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy
from numpy.typing import NDArray

from accel.errors import AccelError, first_few
from accel.run_settings import BOOKKEEPING, SPLIT, Settings, differences
from accel.tools.diff.finding import KINK, Finding, Verdict, counted, tolerance
from accel.tools.record import GRADIENTS, INITIAL_WEIGHTS, KINDS, WEIGHTS, MicroBatch, damaged_record, read_record
from accel.tools.sketch import SKETCH

# A record's updates, read one at a time, and two records' side by side.


@dataclass
class Update:
    """One line of a record, with the settings and parameters that were stated before it."""

    group: int
    number: int
    is_skipped: bool
    settings: Settings
    names: list[str]  # of the parameters, sorted, as are `sizes` and each of `sketches`
    sizes: NDArray[numpy.float64]
    micro_batches: list[MicroBatch]
    options: list[dict[str, float]]
    loss: float
    factor: float
    sketches: dict[str, NDArray[Any]]


def updates(path: Path) -> Iterator[Update]:
    settings: Settings | None = None
    parameters: dict[int, tuple[list[str], NDArray[Any], list[int]]] = {}
    for line_number, entry in enumerate(read_record(path), 2):
        try:
            if "settings" in entry:
                settings = dict(entry["settings"])
                float(settings["matmul_rounding"])
            elif "parameters" in entry:
                listed = [(str(name), float(size)) for name, size in entry["parameters"]]
                order = sorted(range(len(listed)), key=listed.__getitem__)
                sizes = numpy.array([listed[index][1] for index in order])
                parameters[entry["group"]] = [listed[index][0] for index in order], sizes, order
            else:
                yield _update(entry, settings, *parameters[entry["group"]])
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
            raise damaged_record(path, f"line {line_number} is not one that accel writes") from None


def _update(entry: Any, settings: Settings | None, names: list[str], sizes: NDArray[Any], order: list[int]) -> Update:
    sketches = {kind: numpy.frombuffer(base64.b64decode(entry[kind]), SKETCH) for kind in KINDS if kind in entry}
    if (
        settings is None
        or {GRADIENTS, WEIGHTS} - sketches.keys()
        or any(len(rows) != len(names) for rows in sketches.values())
    ):
        raise ValueError
    return Update(
        group=int(entry["group"]),
        number=int(entry["update"]),
        is_skipped=bool(entry["skipped"]),
        settings=settings,
        names=names,
        sizes=sizes,
        micro_batches=[MicroBatch(*map(_whole_number, fields)) for fields in entry["batches"]],
        options=[{key: _number(value) for key, value in options.items()} for options in entry["options"]],
        loss=_number(entry["loss"]),
        factor=_number(entry["factor"]),
        sketches={kind: rows[order] for kind, rows in sketches.items()},
    )


def _whole_number(value: Any) -> Any:
    return None if value is None else int(value)


def _number(value: Any) -> float:
    return math.nan if value is None else float(value)


class Pairs:
    """The updates that two records both have. Each update group's are matched by number, in the order of the files."""

    def __init__(self, first: Path, second: Path) -> None:
        self._streams = updates(first), updates(second)
        self.starts: tuple[dict[int, Update], ...] = {}, {}  # each group's first in each record
        self.ends: tuple[dict[int, int], ...] = {}, {}  # and the number of its latest

    def __iter__(self) -> Iterator[tuple[Update, Update]]:
        waiting: dict[int, tuple[deque[Update], deque[Update]]] = {}
        live = [0, 1]
        while live:
            # The record that is behind is read next, so that little has to wait in memory.
            side = min(live, key=lambda group: sum(len(queues[group]) for queues in waiting.values()))
            update = next(self._streams[side], None)
            if update is None:
                live.remove(side)
                continue
            self.starts[side].setdefault(update.group, update)
            self.ends[side][update.group] = update.number
            first, second = queues = waiting.setdefault(update.group, (deque(), deque()))
            if len(live) == 2 or queues[1 - side]:
                queues[side].append(update)
            while first and second:
                if first[0].number == second[0].number:
                    yield first.popleft(), second.popleft()
                else:
                    (first if first[0].number < second[0].number else second).popleft()


# Compares what goes into an update, which rounding cannot change: the data, the random draws, the learning rates.

_GENERATORS = {
    "torch_draws": "torch's CPU generator",
    "device_draws": "the device's generator",
    "python_draws": "Python's or NumPy's generator",
}
_OPTION_TOLERANCE = 1e-6  # one may have been kept in fp32


class Parting(NamedTuple):
    """What differs first."""

    update: Update
    what: str
    detail: str
    parameter: str | None = None
    gap: float | None = None


def compare_parameters(a: Update, b: Update) -> Parting | None:
    if a.names == b.names and (a.sizes == b.sizes).all():
        return None
    first, second = (set(zip(update.names, update.sizes, strict=True)) for update in (a, b))
    odd = sorted({name for name, _ in first ^ second})
    return Parting(a, "parameters", f"the runs train different parameters: {first_few(odd)}", next(iter(odd), None))


def compare_batches(a: Update, b: Update, notes: dict[str, None]) -> Parting | None:
    """The data, and then the draws. Adds to `notes` what could not be compared."""
    first, second = a.micro_batches, b.micro_batches
    if any(batch.epoch is None for batch in (*first, *second)):
        notes["The data was not compared where no driving loader from set_up_loader gave it."] = None
        is_other_split = differences(a.settings, b.settings).keys() & {"processes", "tensor_parallel"}
        if is_other_split or [batch[:2] for batch in first] != [batch[:2] for batch in second]:
            notes["The random draws were not compared there: with no loader they depend on the split."] = None
            return None
        return _compare_draws(a, b)
    samples = [sum(batch.samples or 0 for batch in side) for side in (first, second)]
    if samples[0] != samples[1]:
        return Parting(a, "data", f"the data differs: A has {counted(samples[0], 'sample')}, and B {samples[1]}")
    if len(first) != len(second) or a.settings.get("batch_size") != b.settings.get("batch_size"):
        notes[
            "The loaders' batch sizes differ, so only the count of samples was compared, and not the data or the "
            "random draws. Dropout draws differently at another batch size."
        ] = None
        return None
    for one, other in zip(first, second, strict=True):
        if one.data is None and other.data is None:
            notes["The data was not compared where a batch had no tensor, array, number or text on the host."] = None
        if one.samples != other.samples or (one.data != other.data and None not in (one.data, other.data)):
            where = f"in {_name(one)}" if one[:2] == other[:2] else f"between A's {_name(one)} and B's {_name(other)}"
            return Parting(a, "data", f"the data differs {where}")
    return _compare_draws(a, b)


def compare_options(a: Update, b: Update) -> Parting | None:
    if len(a.options) != len(b.options):
        counts = f"A has {counted(len(a.options), 'parameter group')}, and B {len(b.options)}"
        return Parting(a, "optimizer", f"the optimizers differ: {counts}")
    for number, (first, second) in enumerate(zip(a.options, b.options, strict=True)):
        for key in (key for key in first if key in second and repr(first[key]) != repr(second[key])):
            if not math.isclose(first[key], second[key], rel_tol=_OPTION_TOLERANCE):
                what, name = ("learning rate",) * 2 if key == "lr" else ("optimizer", f"optimizer's {key}")
                values = f"{first[key]:.8g} in A and {second[key]:.8g} in B"
                return Parting(a, what, f"the {name} of parameter group {number} is {values}")
    return None


def _compare_draws(a: Update, b: Update) -> Parting | None:
    is_same_device = a.settings.get("device") == b.settings.get("device")
    for one, other in zip(a.micro_batches, b.micro_batches, strict=True):
        for key, generator in _GENERATORS.items():
            states = getattr(one, key), getattr(other, key)
            if None not in states and states[0] != states[1] and (is_same_device or key != "device_draws"):
                detail = f"the random draws differ: {generator} is in another state after {_name(one)}"
                return Parting(a, "random draws", detail)
    return None


def _name(batch: MicroBatch) -> str:
    return f"micro-batch {batch.number}" if batch.epoch is None else f"batch {batch.number} of epoch {batch.epoch}"


# Follows the gap between two runs' gradients and weights, and tells rounding from a fault.
# Rounding starts small, and training may then amplify it without bound. So a gap counts as a fault only if it *jumps*:
# if it is over the tolerance, and many times the largest gap before it.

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

    def __init__(self, least_tolerance: float = 0.0) -> None:
        self._least_tolerance = least_tolerance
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
        limit = max(self._least_tolerance, tolerance(a.settings, b.settings))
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
        self.noisy |= {(a.group, a.names[index]) for index in is_noise.nonzero()[0]}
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
    relative, own = (numpy.where(distance > 0, distance / scale, 0) for scale in (size + floor * typical, size))
    directions = projections / norms[..., None]
    is_scaled = (_root_mean_square(directions[0] - directions[1]) < own / 100) & (a.sizes > 8)
    has_same_bits = ((first["bits"] == second["bits"]) & (own <= _SUMMING)) | ~is_finite.any(0)
    return _Gaps(relative, own, is_scaled, has_same_bits)


def _root_mean_square(projections: NDArray[Any]) -> NDArray[Any]:
    result: NDArray[Any] = numpy.sqrt((projections**2).mean(-1))
    return result


# Compares two records, update by update, until they part.

_FOR_CERTAINTY = "To be sure, run both with bitwise: true."


def compare_records(first: Path, second: Path) -> Finding:
    pairs, tracker = Pairs(first, second), GapTracker()
    finding = Finding("records", "identical", "")
    notes: dict[str, None] = {}
    parting, compared, are_bitwise = None, 0, True
    for a, b in pairs:
        if parting is None:  # after which the rest is read only to find damage
            compared += not a.is_skipped
            are_bitwise &= bool(a.settings.get("bitwise") and b.settings.get("bitwise"))
            finding.settings |= differences(a.settings, b.settings)
            finding.tolerance = tolerance(a.settings, b.settings)
            parting = compare_updates(a, b, tracker, notes)
    if finding.tolerance is None:
        spans = (f"{path} has {_span(pairs, side)}" for side, path in enumerate((first, second)))
        raise AccelError(f"The records have no update in common: {', and '.join(spans)}. Record the same stretch.")
    finding.updates_compared, finding.gap = compared, tracker.largest
    has_groups = len(pairs.starts[0].keys() | pairs.starts[1].keys()) > 1

    def place(parting: Parting) -> str:
        return f"update {parting.update.number}" + (f" of update group {parting.update.group}" if has_groups else "")

    def conclude(verdict: Verdict, summary: str, parting: Parting | None = None) -> None:
        finding.verdict, finding.summary = verdict, summary
        if parting is not None:
            finding.update, finding.group = parting.update.number, parting.update.group
            finding.what, finding.parameter, finding.gap = parting.what, parting.parameter, parting.gap

    if parting is None and (odd := pairs.starts[0].keys() ^ pairs.starts[1].keys()):
        alone = (pairs.starts[0] | pairs.starts[1])[min(odd)]
        if pairs.ends[0].items() <= pairs.ends[1].items() or pairs.ends[1].items() <= pairs.ends[0].items():
            parting = Parting(alone, "parameters", "only one of the runs makes it")
    drift, inexact = tracker.drift, tracker.first_inexact
    if drift is not None and (parting is None or parting.gap is not None):
        summary = (
            f"The runs have drifted apart by {place(drift)}: {drift.detail}. The gap grew as rounding does "
            f"when training amplifies it, but so can a small fault. {_FOR_CERTAINTY}"
        )
        conclude("drifted", summary, drift)
    elif parting is not None:
        conclude("different", f"The runs part at {place(parting)}: {parting.detail}.", parting)
    elif inexact is not None:
        size = f"The largest gap is {tracker.largest:.2g}, and the tolerance {finding.tolerance:g}."
        conclude("rounding", f"The runs are the same to rounding, over {counted(compared, 'update')}. {size}")
    else:
        finding.gap = 0.0
        conclude("identical", f"The runs are the same to the last bit, over {counted(compared, 'update')}.")

    if inexact is not None:
        promise = " Both runs have bitwise: true, under which no bit should differ." if are_bitwise else ""
        finding.notes.append(f"The first bits differ at {place(inexact)}: {inexact.detail}.{promise}")
    if (jump := tracker.small_jump) is not None and (parting is None or jump[:2] != parting[:2]):
        finding.notes.append(
            f"The gap jumps at {place(jump)}: {jump.detail}. Rounding does that when it flips a ReLU, or when Adam "
            f"amplifies it, but so can a small fault. {_FOR_CERTAINTY}"
        )
    elif jump is None and tracker.inherited is None and (over := tracker.first_over_tolerance) is not None:
        finding.notes.append(f"The gap passes the tolerance at {place(over)}, by growing gradually as rounding does.")
    if (inherited := tracker.inherited) is not None:
        finding.notes.append(
            f"The gap is already over the tolerance at {place(inherited)}, the first that both records have, so they "
            "cannot show whether rounding or a fault made it."
        )
    if tracker.noisy:
        names = first_few(sorted(name for _, name in tracker.noisy))
        finding.notes.append(f"The weights of {names} were not judged, as their gradients are only rounding noise.")
    if _span(pairs, 0) != _span(pairs, 1):
        finding.notes.append(f"A has {_span(pairs, 0)}, and B has {_span(pairs, 1)}. Only those in both were compared.")
    finding.notes += notes
    return finding


def compare_updates(a: Update, b: Update, tracker: GapTracker, notes: dict[str, None]) -> Parting | None:
    """In the order of cause and effect."""
    parting = compare_parameters(a, b) or compare_batches(a, b, notes) or tracker.compare_start(a, b)
    if parting is None and a.is_skipped != b.is_skipped:
        skipper, other = "AB" if a.is_skipped else "BA"
        return Parting(a, "skip", f"{skipper} skips it, as after an overflow, and {other} makes it")
    return parting or compare_options(a, b) or (None if a.is_skipped else tracker.compare(a, b))


def _span(pairs: Pairs, side: int) -> str:
    spans = [f"{start.number} to {pairs.ends[side][group]}" for group, start in sorted(pairs.starts[side].items())]
    return f"updates {' and '.join(spans)}" if spans else "no update"
