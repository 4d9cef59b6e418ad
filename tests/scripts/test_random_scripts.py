"""`SCRIPTS=800 pytest tests/scripts -s` runs that many for each layout, and prints how they ended."""

import collections
import functools
import math
import os
import pickle
import random
import re
import traceback
import warnings

import pytest
import torch

from accel import AccelError
from tests.scripts.lines import draw_script, parts_ways
from tests.scripts.on_accel import AccelRun, PlainestDraws
from tests.scripts.plain import PlainRun
from tests.scripts.runs import InvalidScript
from tests.support.pool import layouts

SCRIPTS = int(os.environ.get("SCRIPTS", "15"))
FIRST_SEED = int(os.environ.get("FIRST_SEED", "0"))
TIMEOUT = 20

SAME, WARNED, STOPPED = "the same weights", "the same weights, with a warning", "stopped in time"
FAILED = "FAILED"
PARTED = "stopped in time, as its processes go different ways, which no one process can"


def answer(make, seed, processes):
    """A script that plain PyTorch runs, with its result."""
    draws = random.Random(seed)
    while True:
        script = draw_script(draws, processes)
        plain = PlainRun(script, PlainestDraws(make, script))
        try:
            with warnings.catch_warnings(action="ignore"):
                return seed, script, plain.run(), plain.evaluations
        except AccelError:
            raise
        except (InvalidScript, RuntimeError, ValueError):
            continue


def answers(make, seeds, processes):
    """As bytes, since a pipe would open a file for each tensor."""
    return pickle.dumps([answer(make, seed, processes) for seed in seeds])


def find_difference(run, expected):
    """Compares this process's part of the weights, and its statistics, which needs no other process."""
    acc, norm = run.acc, run.model.norm
    close = functools.partial(torch.allclose, rtol=1e-4, atol=1e-5)
    for (name, ours), theirs in zip(run.model.named_parameters(), expected.weights, strict=True):
        if hasattr(ours, "to_local"):
            rows = -(-len(theirs) // acc.world_size)
            ours, theirs = ours.detach().to_local(), theirs[acc.rank * rows : (acc.rank + 1) * rows]
        if ours.dtype != theirs.dtype or not close(ours, theirs):
            return name
    reads, run.reads = run.reads, []
    if expected.reads is not None and reads != pytest.approx(expected.reads, rel=1e-3, abs=1e-5):
        return "a read of the gradients"
    if run.script.norm:
        ours = torch.stack([norm.running_mean, norm.running_var]).double()
        if not close(ours, expected.statistics[acc.rank]):
            return f"rank {acc.rank}'s running statistics"
    return None


class Outcome:
    """What a script did on one process. Each finding has the number of the body in which it came."""

    def __init__(self):
        self.body, self.warned, self.logged, self.errors, self.wrong, self.crashes = 0, [], [], [], [], []

    def note_warning(self, message, *_):
        if not re.search(r"lr_scheduler\.step\(\)|Grad strides", str(message)):  # torch's own
            self.warned.append((self.body, str(message)))

    def warning(self, text, *arguments):  # as the accelerator's logger
        self.logged.append((self.body, text % arguments))

    def info(self, _):
        pass


def run_script(make, script, history, evaluations, directory):
    outcome = Outcome()
    run = AccelRun(script, functools.partial(make, timeout=TIMEOUT, logger=outcome), directory)
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = outcome.note_warning
        try:
            for outcome.body, (body, expected) in enumerate(zip(script.bodies, history, strict=True)):
                run.run_body(body, expected.samples)
                if difference := find_difference(run, expected):
                    outcome.wrong.append((outcome.body, difference))
            run.acc.barrier()
            is_once_each = script.accumulation == 1 or "evaluate_once" in str(script)
            if is_once_each and run.evaluations != pytest.approx(evaluations, rel=1e-3):
                outcome.wrong.append((outcome.body, "an evaluation"))
        except Exception as error:
            has_hung = re.search(rf"gave up after ({TIMEOUT - 1}|{TIMEOUT})\.", str(error))
            if isinstance(error, AccelError) and not has_hung:
                outcome.errors.append((outcome.body, str(error)))
            else:
                outcome.crashes.append(traceback.format_exc())
            run.acc.close()
    run.acc.close()
    return vars(outcome)


def judge(found):
    """The verdict on all processes' findings, and the message that it rests on."""
    (wrong, _), (stop, error) = (min(found[key], default=(math.inf, "")) for key in ("wrong", "errors"))
    last_chance = wrong + 1  # a message may wait for accel's next call, in the next body
    if found["crashes"]:
        return FAILED, found["crashes"][0]
    if error and stop <= last_chance:
        return STOPPED, error
    if not found["wrong"]:
        return (WARNED, min(found["warned"])[1]) if found["warned"] else (SAME, "")
    told = [min(found[key]) for key in ("warned", "logged", "errors") if found[key]]
    return FAILED, f"first wrong in body and at {min(found['wrong'])}; told {told}"


def run_scripts(make, answered, directory):
    gatherer, endings, failures = make(backend="cpu"), collections.Counter(), []
    for seed, script, history, evaluations in pickle.loads(answered):
        verdict, message = judge(gatherer.gather(run_script(make, script, history, evaluations, directory / seed)))
        verdict = PARTED if verdict == STOPPED and parts_ways(script) else verdict
        if verdict == FAILED:
            failures.append(f"seed {seed}: {script}\n{message}")
        endings[verdict, "" if verdict == FAILED else re.sub(r"\d+", "N", message)[:110]] += 1
    return endings, failures


@pytest.mark.slow
@pytest.mark.timeout(600 + 3 * SCRIPTS)
@pytest.mark.parametrize(("processes", "backend"), layouts([1, 2, 3], ["cpu", "ddp", "fsdp"]))
def test_a_script_ends_on_pytorchs_weights_or_is_stopped(pools, tmp_path, processes, backend):
    endings, failures = collections.Counter(), []
    seeds = [f"{backend}-{processes}-{number}" for number in range(FIRST_SEED, FIRST_SEED + SCRIPTS)]
    for start in range(0, SCRIPTS, 50):
        [answered] = pools.run(
            1, __name__, "answers", "cpu", {"seeds": seeds[start : start + 50], "processes": processes}
        )
        arguments = {"answered": answered, "directory": tmp_path}
        counted, failed = pools.run(processes, __name__, "run_scripts", backend, arguments)[0]
        endings, failures = endings + counted, failures + failed
    print(f"\n{backend}, {processes} process(es)")
    totals = {verdict: sum(count for key, count in endings.items() if key[0] == verdict) for verdict, _ in endings}
    for verdict in sorted(totals, key=totals.get, reverse=True):
        reasons = (f"{count:10} {text}" for (its, text), count in endings.most_common() if its == verdict and text)
        print(f"{totals[verdict]:5} {verdict}", *reasons, sep="\n")
    assert not failures, f"{len(failures)} failed:\n\n" + "\n".join(failures[:20])
    # So that refusing everything cannot pass: 90% of those that one process can run, less three standard errors.
    runnable = SCRIPTS - totals.get(PARTED, 0)
    assert totals.get(SAME, 0) >= 0.9 * runnable - 3 * math.sqrt(0.9 * 0.1 * runnable)
