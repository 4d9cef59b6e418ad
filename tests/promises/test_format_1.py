"""Checkpoints that the release of format 1 wrote open whole, and their runs go on with the same data and draws."""

import json

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import DataLoader

import accel
from tests.promises import released_runs
from tests.support.jobs import ROOT
from tests.support.pool import on
from tests.support.toys import Scalar, feed, gap, near

pytestmark = pytest.mark.torch_version

DATA = ROOT / "tests" / "promises" / "checkpoints"
WRITTEN_ON = {"by_hand": "ddp", "on_the_runner": "fsdp"}


def folder_of(run):
    return DATA / f"version-1-{run.replace('_', '-')}"


@pytest.mark.parametrize("run", WRITTEN_ON)
@on(1, 2, 3, backends=["cpu", "ddp", "fsdp"])
def test_a_run_that_was_stopped_mid_epoch_goes_on_to_the_releases_weights(make, run):
    # With another seed, only what the checkpoint holds can lead to these weights.
    weights = getattr(released_runs, run)(lambda **config: make(**config | {"seed": 99}), folder_of(run))
    expected = safetensors.torch.load_file(folder_of(run) / "weights.safetensors")
    assert gap(weights, {key: expected.pop(key) for key in weights}) < 1e-5
    assert not expected


def structure(node):
    """A JSON value without its fractions and long lists, which are rounded results and generators' states."""
    if isinstance(node, dict):
        return {key: structure(value) for key, value in node.items()}
    if isinstance(node, list):
        return [structure(item) for item in node] if len(node) < 100 else len(node)
    return float if isinstance(node, float) else node


def without_newer_keys(state):
    """A release passes over these."""
    groups = [{"dict": [pair for pair in group["dict"] if pair[0] != "script"]} for group in state["groups"]]
    return {key: value for key, value in state.items() if key != "config"} | {"groups": groups}


def contents(checkpoint):
    files = {path.name: safetensors.torch.load_file(path) for path in checkpoint.glob("*.safetensors")}
    shapes = {file: {name: (tensor.shape, tensor.dtype) for name, tensor in files[file].items()} for file in files}
    state = json.loads((checkpoint / "state.json").read_text())
    for pair in dict(state["registered"]["dict"]).get("Metrics", {}).get("dict", ()):
        pair[1] = [] if pair[0] == "latest_rows" else pair[1]  # the release kept them also with no file to write to
    return shapes, structure(without_newer_keys(state))


def stop_half_way(make, run, directory):
    getattr(released_runs, run)(make, directory, stop_at=4)


@pytest.mark.parametrize("run", WRITTEN_ON)
def test_today_writes_what_the_release_wrote(pools, tmp_path, run):
    pools.run(2, __name__, "stop_half_way", WRITTEN_ON[run], {"run": run, "directory": tmp_path})
    assert contents(tmp_path / "checkpoint") == contents(folder_of(run) / "checkpoint")


def test_a_run_that_was_worked_out_on_paper():
    """tests/promises/checkpoints/version-1 holds this very run after its first update."""
    with accel.get_accelerator("cpu", seed=0) as acc:
        model = Scalar()
        _, optimizer, _ = acc.set_up(model, torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.5))
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        loader = acc.set_up_loader(DataLoader(torch.tensor([1.0, 2.0, 4.0])))
        acc.register("layer", layer := nn.Linear(1, 1, bias=False))
        assert acc.load(DATA / "version-1") == {"note": ("é", 1.5)}
        for x in loader:
            (step,) = feed(acc, model, x)
            scheduler.step()
    assert (step.index, model.w.item(), layer.weight.item()) == (3, near(-1 - 2.5 / 2 - 5.25 / 4), 7)
