"""`accel profile`, on scripts with a bottleneck planted. Only `make test-trials` judges by the clock."""

import json
from pathlib import Path

import pytest

from tests.support.jobs import ACCEL, ROOT, run

SLOW = Path(__file__).with_name("slow.py")
LINE = next(number for number, line in enumerate(SLOW.read_text().splitlines(), 1) if "the slow line" in line)
NUMBERS = 4 * (512 * 512 + 512) + 512 * 10 + 10


def profile(folder, *arguments):
    findings = json.loads(run(*ACCEL, "profile", "--json", *arguments, cwd=folder)[0])
    for own in findings["processes"]:
        assert sum(own["phases"].values()) == pytest.approx(own["seconds_per_update"], rel=0.05)
    return findings


def test_memory_flops_and_the_trace_are_as_worked_out_on_paper(tmp_path):
    findings = profile(tmp_path, "--nproc", 2, "--updates", 3, "--trace", "trace.json", SLOW)
    assert (findings["updates"], len(findings["processes"])) == (3, 2)
    for own in findings["processes"]:
        memory = own["memory"]
        assert memory["weights"] == memory["gradients"] == 4 * NUMBERS
        assert memory["optimizer"] == 2 * 4 * NUMBERS + 4 * 10  # and a count of steps for each tensor
        assert memory["activations"] == pytest.approx(5 * 512 * 512 * 4, rel=0.03)  # the batch, and each ReLU's result
        # Each layer has three products, but for the first, whose input needs no gradient.
        assert own["flops_per_update"] == 2 * 512 * (11 * 512 * 512 + 3 * 512 * 10)
    events = json.loads((tmp_path / "trace.json").read_bytes())["traceEvents"]
    ranks = {event["pid"]: event["args"]["name"] for event in events if event.get("name") == "process_name"}
    for phase in ("loading", "forward", "backward", "waiting", "step"):
        assert {ranks[event["pid"]] for event in events if event.get("name") == f"accel: {phase}"} == {
            "rank 0",
            "rank 1",
        }
    assert [path.name for path in tmp_path.iterdir()] == ["trace.json"]


@pytest.mark.trials
@pytest.mark.parametrize(
    ("word", "nproc", "bottlenecks", "named"),
    [
        ("data", 1, {"data"}, "num_workers=2"),
        ("data", 2, {"data"}, "num_workers=2"),
        ("script", 2, {"script"}, f"slow.py:{LINE}"),
        (
            "straggler",
            2,
            {"straggler"},
            f"rank 1, which is slower in the script's other lines, mostly at slow.py:{LINE}",
        ),
        ("large", 1, {"optimizer"}, "batch_size from 2"),
        ("large", 2, {"optimizer", "communication"}, "batch_size from 2"),
    ],
)
def test_a_planted_bottleneck_is_named_and_the_advice_helps(tmp_path, word, nproc, bottlenecks, named):
    before, after = (profile(tmp_path, "--nproc", nproc, SLOW, word, *more) for more in ([], ["advised"]))
    assert before["bottleneck"] in bottlenecks
    assert named in before["summary"] + before["advice"]
    assert before["slowest_rank"] == 1 or word != "straggler"
    rates = [findings["processes"][0]["flops_per_second"] for findings in (before, after)]
    print(f"{word} on {nproc}: {before['summary']} The advice gives {rates[1] / rates[0]:.1f} times the speed.")
    assert rates[1] > 1.5 * rates[0]


@pytest.mark.trials
@pytest.mark.parametrize(
    "arguments",
    ["--nproc 1", "--nproc 2", "--nproc 2 --set backend=ddp", "--nproc 1 by-layer", "--nproc 1 --set compile=true"],
)
def test_with_none_planted_it_is_compute(tmp_path, arguments):
    options, *words = arguments.partition(" by-layer")[:2]
    findings = profile(tmp_path, *options.split(), SLOW, *"".join(words).split())
    assert findings["bottleneck"] == "compute"
    assert findings["processes"][0]["phases"]["forward"] > 3 * findings["processes"][0]["phases"]["other"]


@pytest.mark.trials
@pytest.mark.parametrize(
    "example", ["--set backend=fsdp char_lm.py", "digits.py", "contrastive.py", "--set backend=ddp gan.py"]
)
def test_the_examples_get_a_report_of_one_screen(tmp_path, example):
    *options, name = example.split()
    lines = run(*ACCEL, "profile", "--nproc", 2, *options, ROOT / "examples" / name, cwd=tmp_path)[0].splitlines()
    print(*lines, sep="\n")
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 80
    assert sum(line.startswith("The bottleneck is") for line in lines) == 1
    assert "?" not in "".join(lines)
