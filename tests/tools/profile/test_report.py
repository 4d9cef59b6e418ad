"""The diagnosis and the screen, from measures that are made up."""

import pytest

from accel.tools.cli import main
from accel.tools.profile import report, timeline
from accel.tools.profile.timeline import PHASES, Timeline

CONFIG = dict.fromkeys(["shard_optimizer", "gradient_compression", "global_batch_size", "bitwise", "compile"])


def measures(*seconds):
    """In the order of loading, forward, backward, waiting, the step, and other lines."""
    return {
        "phases": dict(zip(PHASES, seconds, strict=True)),
        "seconds": sum(seconds),
        "timed": 20,
        "first": 6,
        "lines": [("train.py:12", 0.9)],
        "backend": "ddp",
        "is_sharded": False,
        "overlaps": True,
        "device": "cuda",
        "samples": 8,
        "config": CONFIG | {"precision": "fp32", "fused": True},
        "memory": dict.fromkeys(["weights", "gradients", "optimizer", "activations", "peak"], 123_456_789_000),
        "flops": 1e15,
    }


@pytest.mark.parametrize(
    ("ranks", "bottleneck", "slowest", "words"),
    [
        ([(1, 30, 60, 4, 4, 1)] * 2, "compute", 0, "precision: bf16"),
        ([(15, 20, 40, 10, 10, 5)] * 2, "compute", 0, "60% of an update"),
        ([(50, 15, 30, 2, 2, 1)] * 2, "data", 0, "num_workers="),
        ([(1, 15, 30, 50, 3, 1)] * 2, "communication", 0, "gradient_compression"),
        ([(1, 10, 20, 20, 48, 1)] * 2, "optimizer", 0, "shard_optimizer"),
        ([(1, 15, 30, 2, 2, 50)], "script", 0, "train.py:12"),
        ([(1, 15, 30, 51, 2, 1)] * 2 + [(51, 15, 30, 1, 2, 1)], "straggler", 2, "rank 2's disk"),
        ([(1, 15, 30, 1, 2, 51)] + [(1, 15, 30, 51, 2, 1)] * 3, "straggler", 0, "what only rank 0 does"),
        (
            [(1, 15, 30, 51, 2, 1)] * 11 + [(1, 35, 60, 1, 2, 1)] + [(1, 15, 30, 51, 2, 1)] * 4,
            "straggler",
            11,
            "like size",
        ),
    ],
)
def test_the_bottleneck_is_named_on_one_screen(ranks, bottleneck, slowest, words):
    findings = report._conclude([measures(*own) for own in ranks], [])
    assert (findings["bottleneck"], findings["slowest_rank"]) == (bottleneck, slowest)
    assert words in findings["summary"] + findings["advice"]
    lines = report._lines(findings)
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 80
    bars = {int(line[5:8]): line.split("|")[1] for line in lines if "|" in line}
    assert len(bars) == min(len(ranks), 8)
    for letter, seconds in zip("LFB.SO", ranks[slowest], strict=True):
        assert bars[slowest].count(letter) == pytest.approx(0.6 * seconds, abs=1)


def test_a_batch_that_is_tiny_for_its_model_is_not_compute():
    findings = report._conclude([measures(1, 25, 50, 0, 23, 1) | {"flops": 3 * 123_456_789_000}], [])
    assert (findings["bottleneck"], "batch_size from 8" in findings["advice"]) == ("optimizer", True)


def test_time_belongs_to_the_innermost_phase(monkeypatch):
    ticks, line = iter(range(100)), Timeline()
    monkeypatch.setattr(timeline.time, "perf_counter", lambda: next(ticks))
    for _ in range(3):
        line.begin_update()
        with line.phase("backward"), line.phase("forward"), line.phase("waiting"):  # as a checkpoint's forward
            pass
    line.begin_update()
    phases, wall, updates = line.seconds(skipped=1)
    assert (phases, wall, updates) == (dict.fromkeys(PHASES, 0) | {"other": 2, "backward": 2, "waiting": 1}, 5, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("verify --nproc 1", "--nproc must be 2 or more"),
        ("profile --updates 0", "--updates must be 1 or more"),
        ("verify --set precison=bf16", "Did you mean 'precision'"),
        ('verify --resume-with "a', "Cannot read --resume-with"),
        ("profile --trace no/such/trace.json", "cannot write no/such/trace.json"),
    ],
)
def test_a_bad_option_is_refused_before_any_run(arguments, message, capsys):
    assert main([*arguments.split(), __file__]) == 2
    assert message in capsys.readouterr().err
