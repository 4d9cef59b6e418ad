"""Finds where two runs of a script part, and says what usually causes that."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy

from accel.tools.diff.finding import counted
from accel.tools.diff.runs import DRIFT, GapTracker, Parting, Update, compare_options, compare_updates, updates
from accel.tools.record import GRADIENTS
from accel.tools.trial.launcher import Run
from accel.tools.verify.variables import AVERAGE, COUNTER, LIMIT, Variable

FIRST_UPDATES = 20  # beyond these, training may have amplified rounding until it looks like a fault
_TOLERANCE = 1e-3  # a script's faults are far larger, and a gradient whose true value is 0 can come near
_ROUNDING = 1e-5

CAUSES = {
    "scale": "a loss that is multiplied or divided by the process count. accel takes the mean over all processes by "
    "itself, so remove that factor",
    "rate": "a learning rate or schedule that depends on the process count. Take a schedule's length from "
    "loader.updates_per_epoch, and scale a rate by the global batch size",
    "data": "data that is chosen by rank. Build the same dataset and loader on every process, and let set_up_loader "
    "deal the batches",
    "unseeded": "a draw from an unseeded generator, such as numpy.random.default_rng() or random.Random(), or the "
    "clock. Give it a fixed seed, and set the key seed for the global ones",
    "model": "a model that is built or seeded by the rank or the process count",
    "draws": "a random draw that only some processes make, or a seed by rank inside the loop",
    "body": "a line of the loop that goes by the rank or the process count, such as one that picks data by rank; a "
    "generator of the script's own, or Python's or NumPy's, which draws alike on all processes where torch's does "
    "not; or a counter or statistic that each process keeps for its own batches",
    "paced": "a counter or an average that the script advances for each micro-batch, of which each process has fewer "
    "the more there are. Advance it only when optimizer_step() returns true",
    "length": "a count of updates or epochs that depends on the process count. Count by step.index",
    "place": "a resume that repeats or skips batches. Loop over range(loader.epoch, epochs), and after acc.load "
    "neither skip batches nor set the epoch. A script that resumes from its own files can do so only at an epoch's "
    "end, with loader.set_epoch(epoch)",
    "end": "a loop that counts its epochs or updates from where it resumes, and so repeats some. Loop over "
    "range(loader.epoch, epochs), or count by step.index",
    "schedule": "a schedule, or the counter that it goes by, that is missing from the checkpoint. Count by "
    "step.index, or keep it in acc.save's extra, or acc.register it. Save after scheduler.step()",
    "state": "a counter, average, schedule or generator that is missing from the checkpoint. Give it to acc.register, "
    "or keep it in acc.save's extra. Take the epoch from loader.epoch",
}


@dataclass
class Comparison:
    """What one check comes to. Its fields are those of a check in `--json`."""

    name: Literal["processes", "repeat", "resume"]
    verdict: Literal["same", "different", "not checked"]
    summary: str
    update: int | None = None  # at which the runs part
    what: str | None = None
    parameter: str | None = None
    cause: str | None = None
    gap: float | None = None  # there, or else the largest
    updates_compared: int = 0
    left_out: list[str] = field(default_factory=list)  # of a check that was made
    notes: list[str] = field(default_factory=list)


@dataclass
class Walk:
    """Two runs' updates, compared until they part."""

    parting: Parting | None = None
    compared: int = 0  # windows, of all update groups
    last: int = 0  # the number of the last update among them
    gap: float = 0.0
    is_exact: bool = True
    has_drifted: bool = False
    has_noise: bool = False  # weights that Adam moves on rounding alone, which `gap` leaves out
    pair: tuple[Update, Update] | None = None  # at the parting

    def describe(self) -> str:
        closeness = "to the last bit" if self.is_exact else f"to rounding (the largest gap is {self.gap:.1g})"
        return f"{counted(self.last, 'update')}, {closeness}"

    def ratio(self) -> float:
        """What the second run's loss, or else its gradient, is of the first's."""
        assert self.pair is not None
        a, b = self.pair
        if a.loss and not math.isclose(a.loss, b.loss, rel_tol=0.01):
            return b.loss / a.loss
        first, second = (float(numpy.linalg.norm(update.sketches[GRADIENTS]["norm"])) for update in self.pair)
        return second / first if first else math.nan


def read(run: Run) -> list[Update]:
    record = run.folder / "record"
    return list(updates(record)) if record.exists() else []


def has_as_many_batches(record: Sequence[Update], run: Run) -> bool:
    """Whether the first updates of both end on the same batch of the loader."""
    return _last_batch_of_first(record) == _last_batch_of_first(read(run))


def _last_batch_of_first(record: Sequence[Update]) -> int | None:
    return max((batch.number for batch in record[0].micro_batches), default=0) if record else None


def without_batches(record: Sequence[Update]) -> list[Update]:
    """For a script that accumulates by itself, whose record has only each process's last batch of an update."""
    return [
        dataclasses.replace(update, micro_batches=[batch._replace(epoch=None) for batch in update.micro_batches[:1]])
        for update in record
    ]


def walk(first: Sequence[Update], second: Sequence[Update], *, exact_from: int | None = None) -> Walk:
    """From the window `exact_from` on, runs that had the same bits so far must keep them."""
    tracker, found = GapTracker(_TOLERANCE), Walk()
    for number, (a, b) in enumerate(zip(first, second, strict=False)):
        was_close = tracker.first_over_tolerance is None
        parting = compare_updates(a, b, tracker, {})
        if number == exact_from and found.is_exact and tracker.largest > _ROUNDING:
            parting = parting or tracker.first_over_tolerance or tracker.small_jump or tracker.first_inexact
        if parting is not None and parting.gap is not None and not found.is_exact:  # it may be a ReLU that has flipped
            has_loss_jumped = was_close and not math.isclose(a.loss, b.loss, rel_tol=0.01, abs_tol=1e-4)
            found.has_drifted = not (has_loss_jumped or (parting.gap > DRIFT and a.number <= FIRST_UPDATES))
        found.has_drifted |= parting is None and tracker.drift is not None
        if found.has_drifted:
            break
        if parting is not None:
            found.parting, found.pair = parting, (a, b)
            break
        found.compared, found.last = number + 1, max(found.last, a.number)
        found.gap, found.is_exact = tracker.largest, tracker.first_inexact is None
        found.has_noise = bool(tracker.noisy)
        if number == exact_from and found.is_exact:
            exact_from += 1
    return found


def parted(name: Any, runs: str, parting: Parting, cause: str) -> Comparison:
    summary = f"{runs} part at update {parting.update.number}: {parting.detail}."
    gap = parting.gap if parting.gap is None or math.isfinite(parting.gap) else None
    return Comparison(
        name, "different", summary, parting.update.number, parting.what, parting.parameter, CAUSES[cause], gap
    )


def cause_on_processes(found: Walk, nproc: int) -> str:
    assert found.parting is not None
    what = found.parting.what
    if what in ("gradient", "loss") and is_scaled(found, nproc, tolerance=0.05):
        return "scale"
    causes = {"data": "data", "random draws": "draws", "learning rate": "rate", "optimizer": "rate"}
    return (causes | {"parameters": "model", "initial weights": "model"}).get(what, "body")


def is_scaled(found: Walk, nproc: int, tolerance: float) -> bool:
    return any(math.isclose(found.ratio(), factor, rel_tol=tolerance) for factor in (nproc, 1 / nproc))


def find_other_rate(first: Sequence[Update], second: Sequence[Update]) -> Parting | None:
    """For runs whose gradients cannot be compared. A rate that follows the loss may differ after the first updates."""
    pairs = zip(first[:FIRST_UPDATES], second, strict=False)
    return next(filter(None, (compare_options(a, b) for a, b in pairs)), None)


def find_later_rate(one: Run, many: Run) -> str | None:
    """A difference between the schedules that the updates so far have not shown."""
    first, second = (run.main.found.get("schedules", {}) for run in (one, many))
    for name in first.keys() & second.keys():
        if repr(first[name]) != repr(second[name]) and not math.isclose(first[name], second[name], rel_tol=1e-6):
            return f"{name} is {first[name]:g} in A and {second[name]:g} in B"
    return None


def find_unlike_variable(one: Run, many: Run, found: Walk) -> tuple[int, str] | None:
    """The first update after which a loop's end or a moving average differs with the process count, and how."""
    first, second = _variables_of(one), _variables_of(many)
    are_weights_alike = not (found.has_noise or many.main.found.get("has_shards"))
    for update, (own, other) in enumerate(zip(first[: min(found.last, FIRST_UPDATES)], second, strict=False), 1):
        for name in (name for name in own if name in other):
            if own[name].kind == LIMIT and _differ(own[name], other[name]):
                return update, _describe(name, own[name], other[name])
            is_average = own[name].kind == AVERAGE and are_weights_alike and _keeps_changing(name, first)
            if is_average and _differ(own[name], other[name], max(_TOLERANCE / 10, 30 * found.gap)):
                return update, _describe(name, own[name], other[name])
    return None


def find_lost_variables(whole: Run, stopped: Run, resumed: Run, update: int) -> dict[str, bool]:
    """How the script's variables differ after a resume from `update`, and whether that alters the run."""
    unbroken, before, after = map(_variables_of, (whole, stopped, resumed))
    places = range(min(3, len(after), len(unbroken) - update))  # one that the loop only sets anew is soon right again
    lost = {}
    for name, then in unbroken[update].items() if places else ():
        if not all(_differ(unbroken[update + place].get(name), after[place].get(name)) for place in places):
            continue
        if _differ(unbroken[update - 1].get(name), before[update - 1].get(name)):  # it goes by the clock, say
            continue
        if then.kind != AVERAGE or _keeps_changing(name, unbroken):
            lost[_describe(name, then, after[0][name])] = then.kind != COUNTER
    return lost


def _variables_of(run: Run) -> list[dict[str, Variable]]:
    return [{name: Variable(*fields) for name, fields in own.items()} for own in run.main.found["variables"]]


def _keeps_changing(name: str, by_update: Sequence[Mapping[str, Variable]]) -> bool:
    """Unlike a copy of the weights that is taken once."""
    return len({repr(variables.get(name)) for variables in by_update}) > 3


def _describe(name: str, a: Variable, b: Variable) -> str:
    if a.kind == AVERAGE:
        return f"`{name}`, which follows the weights, differs"
    first, second = (f"{own.numbers[0]:g}" + (f" of {own.bound:g}" if own.bound else "") for own in (a, b))
    return f"`{name}` is {first} in A and {second} in B"


def _differ(a: Variable | None, b: Variable | None, tolerance: float = _ROUNDING / 10) -> bool:
    """A count towards a bound is alike if as much of it is left, or as large a share."""
    if a is None or b is None or repr(a) == repr(b):
        return False
    if a.bound and b.bound:
        left = a.bound - a.numbers[0], b.bound - b.numbers[0]
        return left[0] != left[1] and not any(
            math.isclose((a.numbers[0] + begun) / a.bound, (b.numbers[0] + begun) / b.bound) for begun in (0, 1)
        )
    size = max(map(abs, (*a.numbers, *b.numbers)))
    return any(abs(one - other) > tolerance * size for one, other in zip(a.numbers, b.numbers, strict=True))
