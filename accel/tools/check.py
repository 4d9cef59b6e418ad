"""`accel check`: holds each backend that can run here to the contract."""

import json
import logging
import math
import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch

from accel.accelerator import Accelerator
from accel.backends import choice
from accel.backends.choice import get_accelerator, resolve
from accel.config import Config, read_settings
from accel.config.merging import ENV_PREFIX
from accel.errors import AccelError, BackendUnavailableError
from accel.tools.launch import launch
from accel.tools.scenarios import SCENARIOS, Make, Scenario

# Runs the scenarios in one process of a job, and judges them.

NOT_OFFERED = "not run, as this backend does not offer it"
_TIMEOUT = 120  # a first compile on a TPU is slow


@dataclass
class Result:
    scenario: str
    difference: float
    tolerance: float
    error: str | None = None

    @property
    def passed(self) -> bool:
        return self.difference <= self.tolerance


def run_scenario(scenario: Scenario, make: Make) -> Result:
    made: list[Accelerator] = []
    with ExitStack() as stack:

        def make_and_close_later(**config: Any) -> Accelerator:
            made.append(stack.enter_context(make(**config)))
            return made[-1]

        try:
            difference, error = scenario.run(make_and_close_later), None
        except Exception as failure:
            difference, error = math.inf, f"{type(failure).__name__}: {failure}"
    rounding = made[-1]._runtime.matmul_rounding if made else 0.0
    tolerance = {"exact": 0.0, "scalar": 1e-5, "matmul": max(1e-5, rounding), "half": 1e-2}[scenario.arithmetic]
    return (
        Result(scenario.name, 0.0, tolerance, NOT_OFFERED)
        if difference is None
        else Result(scenario.name, difference, tolerance, error)
    )


def run_all(backend: str) -> tuple[str, list[Result]] | str:
    """The start line and the results, or else why the backend cannot run."""
    lines: list[str] = []
    handler = logging.Handler()
    vars(handler)["emit"] = lambda record: lines.append(record.getMessage())
    log = logging.getLogger("accel")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False

    def make(**config: Any) -> Accelerator:
        return get_accelerator(backend, timeout=_TIMEOUT, **config)

    try:
        make().close()
    except BackendUnavailableError as error:
        return str(error)
    return "".join(lines), [run_scenario(scenario, make) for scenario in SCENARIOS]


def worst(by_process: Sequence[Sequence[Result]]) -> list[Result]:
    return [max(results, key=lambda result: result.difference) for results in zip(*by_process, strict=True)]


# Starts a job for each backend, and reports as a table or as JSON.


@dataclass
class Report:
    backend: str
    available: bool
    detail: str  # the start line, or the reason and the fix
    results: list[Result] = field(default_factory=list)


def check(backend: str | None, nproc: int | None, as_json: bool) -> int:
    """Checks the backends, and returns the exit status: 1 if a scenario fails, or the named one cannot run."""
    names = choice.backends()
    if backend is not None:
        names = [resolve(read_settings(backend, environ={}, backends=choice.Names()).config)]
    if nproc is not None and nproc < 1:
        raise AccelError(f"--nproc must be 1 or more, not {nproc}.")
    reports = []
    for name in names:
        reports.append(_check(name, nproc))
        if not as_json:
            print(_table(reports[-1]), flush=True)
    results = [result for report in reports for result in report.results]
    failed = sum(not result.passed for result in results)
    passed = bool(results) and not failed
    print(_json(reports, passed) if as_json else f"{len(results) - failed} passed, {failed} failed")
    return 0 if passed else 1


def _check(name: str, nproc: int | None) -> Report:
    try:
        cls = choice.find(name)
        cls.check_available()
        nproc = nproc or cls.device_count(Config(backend=name)) or cls._processes_to_check
        answers = launch(_run_in_worker, name, nproc=nproc)
    except BackendUnavailableError as error:
        return Report(name, False, str(error))
    except AccelError as error:
        return Report(name, True, "the job failed", [Result("running the scenarios", math.inf, 0, str(error))])
    for answer in answers:
        if isinstance(answer, str):
            return Report(name, False, answer)
    finished = [answer for answer in answers if not isinstance(answer, str)]
    detail = finished[0][0].removeprefix(f"accel: backend {name}, ").removesuffix(", precision fp32")
    results = worst([results for _, results in finished])
    return Report(name, True, detail, [result for result in results if result.error != NOT_OFFERED])


def _run_in_worker(backend: str) -> tuple[str, list[Result]] | str:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a library prints must not get into the JSON
    for name in [name for name in os.environ if name.startswith(ENV_PREFIX) and name != f"{ENV_PREFIX}DEVICE"]:
        del os.environ[name]  # they would override the scenarios' own settings
    return run_all(backend)


def _table(report: Report) -> str:
    lines = [f"{report.backend}: {'available' if report.available else 'not available'}. {report.detail}"]
    if report.results:
        width = max(len(result.scenario) for result in report.results)
        lines.append(f"  {'scenario':{width}}  difference  tolerance  verdict")
        for result in report.results:
            numbers = f"{result.difference:10.1e}  {result.tolerance:9.0e}"
            lines.append(f"  {result.scenario:{width}}  {numbers}  {'pass' if result.passed else 'FAIL'}")
            if result.error:
                lines.append(f"    {result.error}")
    return "\n".join([*lines, ""])


def _json(reports: list[Report], passed: bool) -> str:
    def row(result: Result) -> dict[str, object]:
        difference = result.difference if math.isfinite(result.difference) else None
        return vars(result) | {"difference": difference, "passed": result.passed}

    listed = [vars(report) | {"results": [*map(row, report.results)]} for report in reports]
    return json.dumps({"passed": passed, "torch": torch.__version__, "backends": listed}, indent=2)
