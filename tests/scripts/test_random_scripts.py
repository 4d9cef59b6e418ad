"""`SCRIPTS=800 pytest tests/scripts -s` runs that many for each layout, and prints how they ended."""

import collections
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

SCRIPTS = int(os.environ.get("SCRIPTS", "25"))
FIRST_SEED = int(os.environ.get("FIRST_SEED", "0"))
TIMEOUT = 20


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


def outcome(make, script, history, evaluations, directory):
    """On this process: the first body with a message and that message, the first with other weights, and any crash."""
    told, wrong, crash, number = [], [], None, 0
    run = AccelRun(script, lambda **config: make(timeout=TIMEOUT, **config), directory)

    def note(message, *_):
        if not re.search(r"lr_scheduler\.step\(\)|Grad strides|stacklevel", str(message)):  # torch's own
            told.append((number, str(message)))

    with warnings.catch_warnings(action="always"):
        warnings.showwarning = note
        try:
            with run.acc:
                for number, (body, (samples, weights)) in enumerate(zip(script.bodies, history, strict=True)):
                    run.run_body(body, samples)
                    wrong += [number] * (not are_same(run.acc, run.model, weights))
                run.acc.barrier()
        except AccelError as error:
            note(error)
            crash = str(error) if re.search(rf"gave up after ({TIMEOUT - 1}|{TIMEOUT})\.", str(error)) else None
            run.acc.close()
        except Exception:
            crash = None if told else traceback.format_exc()
            run.acc.close()
    run.acc.close()
    if script.accumulation == 1 and run.evaluations != pytest.approx(evaluations, rel=1e-3):
        wrong.append(number)
    return told[:1], wrong[:1], crash


def run_scripts(make, seeds, directory):
    judge, endings, failures = make(backend="cpu"), collections.Counter(), []
    for seed in seeds:
        script, history, evaluations = valid_script(seed, judge.world_size)
        outcomes = judge.gather([outcome(make, script, history, evaluations, directory / str(seed))])
        told = min((each for found, _, _ in outcomes for each in found), default=None)
        wrong = min((each for _, found, _ in outcomes for each in found), default=None)
        crashes = [crash for _, _, crash in outcomes if crash]
        # A message may wait for the next call of accel's, in the next body.
        if crashes or (wrong is not None and (told is None or told[0] > wrong + 1)):
            bodies = "\n".join(f"  {number}: {body}" for number, body in enumerate(script.bodies))
            settings = {key: value for key, value in vars(script).items() if key != "bodies"}
            failures.append(
                f"seed {seed}: {settings}\n{bodies}\nwrong after {wrong}, told {told}\n{''.join(crashes[:1])}"
            )
        endings["the same weights" if told is None else re.sub(r"\d+", "N", told[1])[:90]] += 1
    return endings, failures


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
    assert endings["the same weights"] >= 0.4 * SCRIPTS  # so that refusing everything cannot pass
