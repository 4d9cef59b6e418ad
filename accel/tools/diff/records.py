"""Compares two records, update by update, until they part."""

from pathlib import Path

from accel.errors import AccelError, first_few
from accel.run_settings import differences
from accel.tools.diff import inputs
from accel.tools.diff.finding import Finding, Verdict, counted, tolerance
from accel.tools.diff.gaps import GapTracker
from accel.tools.diff.inputs import Parting
from accel.tools.diff.updates import Pairs, Update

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
            parting = _compare(a, b, tracker, notes)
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


def _compare(a: Update, b: Update, tracker: GapTracker, notes: dict[str, None]) -> Parting | None:
    """In the order of cause and effect."""
    parting = inputs.compare_parameters(a, b) or inputs.compare_batches(a, b, notes) or tracker.compare_start(a, b)
    if parting is None and a.is_skipped != b.is_skipped:
        skipper, other = "AB" if a.is_skipped else "BA"
        return Parting(a, "skip", f"{skipper} skips it, as after an overflow, and {other} makes it")
    return parting or inputs.compare_options(a, b) or (None if a.is_skipped else tracker.compare(a, b))


def _span(pairs: Pairs, side: int) -> str:
    spans = [f"{start.number} to {pairs.ends[side][group]}" for group, start in sorted(pairs.starts[side].items())]
    return f"updates {' and '.join(spans)}" if spans else "no update"
