"""Runs the script under the probe, and prints one screen."""

import dataclasses
import json
import os
import textwrap
from pathlib import Path
from typing import Any

from accel.errors import AccelError
from accel.tools.diff.command import printable
from accel.tools.job import available_cores, threads_for
from accel.tools.profile.diagnosis import Measures, diagnose
from accel.tools.profile.probe import ProfileProbe
from accel.tools.profile.timeline import PHASES
from accel.tools.profile.tracing import merge_traces
from accel.tools.trial.launcher import Run, Script, ScriptFailedError, Trial, trial
from accel.tools.trial.probe import Plan

_LETTERS = dict(zip(PHASES, "LFB.SO", strict=True))
_BAR, _WIDTH, _MOST_BARS = 60, 80, 8


def profile(script: Script, nproc: int, updates: int, trace: str | None, as_json: bool) -> int:
    if trace is not None and (os.path.isdir(trace) or not os.access(Path(trace).absolute().parent, os.W_OK)):
        raise AccelError(f"--trace: cannot write {trace}. Name a file in a folder that exists.")
    with trial("profile", script, threads_for(nproc)) as runs:
        run = _measure(runs, nproc, updates)
        if trace is not None:
            merged = merge_traces([run.folder / f"trace-{rank}.json" for rank in range(nproc)])
            Path(trace).write_text(json.dumps(merged), encoding="utf-8")
    findings = _conclude([facts.found for facts in run.facts], runs.notes)
    print(json.dumps(findings, indent=1) if as_json else "\n".join(map(printable, _lines(findings))))
    return 0


def _measure(runs: Trial, nproc: int, updates: int) -> Run:
    title, plan = f"on {nproc} process{'es' * (nproc > 1)}", Plan(updates, options={"counts_flops": True})
    try:
        run = runs.run_afresh(title, ProfileProbe, plan, nproc)
    except ScriptFailedError as error:
        if not (error.facts and error.facts.found.get("is_counting")):
            raise
        runs.notes.append("torch's FLOP counter fails on this script.")
        run = runs.run_afresh(title, ProfileProbe, dataclasses.replace(plan, options={"counts_flops": False}), nproc)
    if not all("phases" in facts.found for facts in run.facts):
        raise AccelError(
            f"The script ends after {run.main.updates} update(s), and a profile needs 6. Let it run longer."
        )
    return run


def _conclude(ranks: list[Measures], notes: list[str]) -> dict[str, Any]:
    diagnosis, main, cores = diagnose(ranks, available_cores()), ranks[0], available_cores()
    if main["device"] == "cpu" and len(ranks) > cores:
        notes = [*notes, f"{len(ranks)} processes share {cores} cores, so they also wait for each other's turn."]
    processes = [
        {
            "rank": rank,
            "seconds_per_update": own["seconds"],
            "phases": own["phases"],
            "memory": own["memory"],
            "flops_per_update": own.get("flops"),
            "flops_per_second": own["flops"] / own["seconds"] if "flops" in own else None,
            "slowest_lines": dict(own["lines"]),
        }
        for rank, own in enumerate(ranks)
    ]
    run = {
        "backend": main["backend"],
        "device": main["device"],
        "updates": main["timed"],
        "first_update": main["first"],
    }
    return diagnosis._asdict() | run | {"seconds_per_update": main["seconds"], "processes": processes, "notes": notes}


def _lines(findings: dict[str, Any]) -> list[str]:
    processes, slowest = findings["processes"], findings["slowest_rank"]
    count, seconds, first = len(processes), findings["seconds_per_update"], findings["first_update"]
    last = first + findings["updates"] - 1
    shown = (
        processes if count <= _MOST_BARS else [*processes[: _MOST_BARS - 1], processes[max(slowest, _MOST_BARS - 1)]]
    )
    lines = [
        f"{_time(seconds)} per update: backend {findings['backend']}, "
        f"{count} process{'es' * (count > 1)}, device {findings['device']}",
        f"Updates {first} to {last} were timed. For rarer work, such as saves, raise --updates.",
        *(f"rank {own['rank']:<3}|{_bar(own['phases'])}| {_time(sum(own['phases'].values()))}" for own in shown),
        " " * 9 + "  ".join(f"{letter} {phase}" for phase, letter in _LETTERS.items()),
        "",
    ]
    # With more, the table has rank 0 and the slowest, so that all fits a screen.
    rows = processes if count <= 3 else [processes[0], processes[slowest or count - 1]]
    lines += _table([*PHASES, "FLOP/s"], rows, lambda own: [*map(_time, own["phases"].values()), _flops(own)])
    kinds = ["weights", "gradients", "optimizer", "activations", "peak"]
    lines += _table(kinds, rows, lambda own: [_size(own["memory"][kind]) for kind in kinds])
    closing = [*findings["notes"], findings["summary"], findings["advice"]]
    return [*lines, "", *(line for text in closing for line in textwrap.wrap(text, _WIDTH))]


def _table(titles: list[str], rows: list[dict[str, Any]], cells_of: Any) -> list[str]:
    table = [["", *titles], *([f"rank {own['rank']}", *cells_of(own)] for own in rows)]
    widths = [max(map(len, column)) + 2 for column in zip(*table, strict=True)]
    return [row[0].ljust(8) + "".join(map(str.rjust, row[1:], widths[1:])) for row in table]


def _bar(phases: dict[str, float]) -> str:
    bar, so_far = "", 0.0
    for phase, seconds in phases.items():
        so_far += seconds
        bar = bar.ljust(round(_BAR * so_far / sum(phases.values())), _LETTERS[phase])
    return bar


def _time(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1e3 * seconds:.{1 if seconds < 0.1 else 0}f} ms"


def _size(size: int | None) -> str:
    return "?" if size is None else _scaled(size, "B")


def _flops(own: dict[str, Any]) -> str:
    return "?" if own["flops_per_second"] is None else _scaled(own["flops_per_second"], "").strip()


def _scaled(value: float, unit: str) -> str:
    power = min(5, max(0, (len(str(round(value))) - 1) // 3))
    return f"{value / 1000**power:.3g} {' kMGTP'[power].strip()}{unit}"
