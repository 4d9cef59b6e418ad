"""`SCRIPTS=800 pytest tests/scripts -s` runs that many for each layout, and prints how they ended."""

import collections
import functools
import math
import os
import random
import re
import traceback
import warnings

import pytest
import torch

from accel import AccelError
from tests.scripts.lines import draw_script
from tests.scripts.runs import AccelRun, InvalidScript, PlainRun
from tests.support.pool import layouts

SCRIPTS = int(os.environ.get("SCRIPTS", "15"))
FIRST_SEED = int(os.environ.get("FIRST_SEED", "0"))
TIMEOUT = 20
SAME = "the same weights, and no message"


def valid_script(seed, processes):
    """A script that plain PyTorch runs, with its result."""
    draws = random.Random(seed)
    while True:
        script = draw_script(draws, processes)
        plain = PlainRun(script)
        try:
            with warnings.catch_warnings(action="ignore"):
                return script, plain.run(), plain.evaluations
        except (InvalidScript, RuntimeError, ValueError):
            continue


def are_same(acc, model, weights):
    """Compares this process's part of the weights, which needs no other process."""
    for ours, theirs in zip(model.parameters(), weights, strict=True):
        if hasattr(ours, "to_local"):
            rows = -(-len(theirs) // acc.world_size)
            ours, theirs = ours.detach().to_local(), theirs[acc.rank * rows : (acc.rank + 1) * rows]
        if ours.dtype != theirs.dtype or not torch.allclose(ours, theirs, rtol=1e-4, atol=1e-5):
            return False
    return True


class Outcome:
    """What a script did on one process. Each finding has the number of the body in which it came."""

    def __init__(self):
        self.body, self.messages, self.logged, self.wrong, self.crashes = 0, [], [], [], []

    def note_message(self, message, *_):
        if not re.search(r"lr_scheduler\.step\(\)|Grad strides", str(message)):  # torch's own
            self.messages.append((self.body, str(message)))

    def warning(self, text, *arguments):  # as the accelerator's logger
        self.logged.append((self.body, text % arguments))

    def info(self, _):
        pass


def run_script(make, script, history, evaluations, directory):
    outcome = Outcome()
    run = AccelRun(script, functools.partial(make, timeout=TIMEOUT, logger=outcome), directory)
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = outcome.note_message
        try:
            for outcome.body, (body, (samples, weights)) in enumerate(zip(script.bodies, history, strict=True)):
                run.run_body(body, samples)
                if not are_same(run.acc, run.model, weights):
                    outcome.wrong.append(outcome.body)
            run.acc.barrier()
            if script.accumulation == 1 and run.evaluations != pytest.approx(evaluations, rel=1e-3):
                outcome.wrong.append(outcome.body)
        except Exception as error:
            has_hung = re.search(rf"gave up after ({TIMEOUT - 1}|{TIMEOUT})\.", str(error))
            if isinstance(error, AccelError) and not has_hung:
                outcome.note_message(error)
            elif has_hung or not outcome.messages:
                outcome.crashes.append(traceback.format_exc())
            run.acc.close()
    run.acc.close()
    return vars(outcome)


def run_scripts(make, seeds, directory):
    judge, endings, failures = make(backend="cpu"), collections.Counter(), []
    for seed in seeds:
        script, history, evaluations = valid_script(seed, judge.world_size)
        found = judge.gather(run_script(make, script, history, evaluations, directory / seed))
        messages, wrong = found["messages"], min(found["wrong"], default=math.inf)
        # A skipped update is logged, which explains only weights that part there.
        messages += [(body, line) for body, line in found["logged"] if body >= wrong]
        body, message = min(messages, default=(math.inf, None))
        if found["crashes"] or body > wrong + 1:  # a message may wait for accel's next call, in the next body
            lines = [f"seed {seed}: {script}", f"wrong after body {wrong}; told in {body}: {message}"]
            failures.append("\n".join([*lines, *found["crashes"][:1]]))
        endings[re.sub(r"\d+", "N", message)[:90] if message else SAME] += 1
    return endings, failures


@pytest.mark.slow
@pytest.mark.parametrize(("processes", "backend"), layouts([1, 2, 3], ["cpu", "ddp", "fsdp"]))
def test_a_script_ends_on_pytorchs_weights_or_in_a_message(pools, tmp_path, processes, backend):
    endings, failures = collections.Counter(), []
    seeds = [f"{backend}-{processes}-{number}" for number in range(FIRST_SEED, FIRST_SEED + SCRIPTS)]
    for start in range(0, SCRIPTS, 50):
        arguments = {"seeds": seeds[start : start + 50], "directory": tmp_path}
        counted, failed = pools.run(processes, __name__, "run_scripts", backend, arguments)[0]
        endings, failures = endings + counted, failures + failed
    print("", *(f"{count:5} {ending}" for ending, count in endings.most_common()), sep="\n")
    assert not failures, f"{len(failures)} failed:\n\n" + "\n".join(failures[:12])
    assert endings[SAME] >= 0.4 * SCRIPTS  # so that refusing everything cannot pass
