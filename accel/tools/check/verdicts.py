"""Runs the scenarios in one process of a job, and judges them."""

import logging
import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from accel.accelerator import Accelerator
from accel.backends.choice import get_accelerator
from accel.errors import BackendUnavailableError
from accel.tools.check.parts import Make
from accel.tools.check.scenarios import SCENARIOS, Scenario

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
    rounding = made[-1]._backend.device.matmul_rounding if made else 0.0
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
    return [max(each, key=lambda result: result.difference) for each in zip(*by_process, strict=True)]
