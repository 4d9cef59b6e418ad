"""Runs the checks, and prints what they find."""

import dataclasses
import json
import os
import sys
from collections.abc import Sequence
from typing import Any

from accel.backends import choice
from accel.config import read_settings
from accel.tools.diff.command import printable
from accel.tools.job import threads_for
from accel.tools.trial.launcher import Script, ScriptFailedError, trial
from accel.tools.verify.checks import Checks
from accel.tools.verify.comparing import Comparison

_STATUSES = {"same": 0, "different": 1, "not checked": 2}


def verify(script: Script, nproc: int, updates: int | None, to_resume: Sequence[str], as_json: bool) -> int:
    """Returns 0 for the same run, 1 if the runs part, and 2 if it cannot judge."""
    keys, notes = _choose_device(script, nproc)
    results: list[Comparison] = []
    failure = None
    with trial("verify", script, threads_for(nproc)) as runs:  # the same threads in all, as they change the rounding
        try:
            checks = Checks(runs, nproc, updates, keys)
            notes += checks.describe_changes()
            results.append(checks.processes())
            results.append(checks.resume(to_resume))
        except ScriptFailedError as error:
            failure = error
    findings = _conclude(results, notes, failure)
    if as_json:
        print(json.dumps(findings, indent=1))
    elif results:
        print("\n".join(_lines(findings, results)))
    if failure is not None:
        print(f"accel: {failure}", file=sys.stderr)
    return _STATUSES[findings["verdict"]]


def _choose_device(script: Script, nproc: int) -> tuple[dict[str, Any], list[str]]:
    config = read_settings(environ={**os.environ, **script.variables}).config
    devices = choice.find(name).device_count(config) if (name := choice.resolve(config)) in choice.Names() else None
    if devices is None or devices >= nproc:
        return {}, []
    return {"device": "cpu"}, [f"All ran on the CPU, as this host has fewer devices than {nproc}."]


def _conclude(results: list[Comparison], notes: list[str], failure: Exception | None) -> dict[str, Any]:
    by_verdict = {verdict: [result for result in results if result.verdict == verdict] for verdict in _STATUSES}
    skipped = [result.summary for result in by_verdict["not checked"]]
    skipped += [part for result in results for part in result.left_out]
    parted = next(iter(by_verdict["different"]), None)
    if parted is not None:
        verdict, summary = "different", parted.summary
    elif failure is not None or not by_verdict["same"]:
        verdict, summary = "not checked", "The script has failed." if failure else "Nothing could be compared."
    else:
        verdict, summary = "same", "It is the same run" + (", as far as that was checked." if skipped else ".")
    return {
        "same": None if verdict == "not checked" else verdict == "same",
        "verdict": verdict,
        "summary": summary,
        **{key: parted and getattr(parted, key) for key in ("update", "what", "parameter", "cause")},
        "checks": [*map(dataclasses.asdict, results)],
        "not_checked": skipped,
        "notes": [*notes, *(note for result in results for note in result.notes)],
        "error": failure and str(failure),
    }


def _lines(findings: dict[str, Any], results: list[Comparison]) -> list[str]:
    lines = [] if findings["verdict"] == "different" else [findings["summary"]]
    for result in results:
        if result.verdict == "different":
            lines += [result.summary, f"  The usual cause is {result.cause}."]
    lines += [f"- {result.summary}" for result in results if result.verdict == "same"]
    lines += [f"- Not checked: {summary[0].lower()}{summary[1:]}" for summary in findings["not_checked"]]
    lines += [f"- {note}" for note in findings["notes"]]
    return [*map(printable, lines)]
