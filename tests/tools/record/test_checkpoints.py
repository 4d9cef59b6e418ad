"""`accel diff` on checkpoints, and what `load` says of a changed config."""

import shutil
import warnings

import pytest
import safetensors.torch
from torch.utils.data import DataLoader

from tests.support.jobs import ROOT
from tests.support.pool import on
from tests.support.toys import gap, samples, toy
from tests.tools.record.runs import UPDATES, alone, diff, finding, is_main, run


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    run(alone, None, saves=(path := tmp_path_factory.mktemp("saves")), save_at=[2, UPDATES])
    return path


def weights_in(folder):
    return safetensors.torch.load_file(max(folder.glob("ckpt-*")) / "model.safetensors")


def test_equal_checkpoints(saves, tmp_path):
    run(alone, None, saves=tmp_path, save_at=[UPDATES])
    status, text = diff(saves, next(tmp_path.glob("ckpt-*")))
    assert (status, text.splitlines()[1]) == (0, "largest weight difference: 0")
    assert text.startswith("The checkpoints are the same to the last bit, after 6 updates.")


@on(3, backends=["ddp", "fsdp"])
def test_a_split_is_the_same_to_rounding(make, saves, tmp_path):
    run(make, None, saves=tmp_path, save_at=[UPDATES])
    if is_main():
        found = finding(saves, tmp_path)
        assert (found["verdict"], found["settings"]["processes"]) == ("rounding", [1, 3])
        assert found["largest_weight_difference"] == gap(weights_in(saves), weights_in(tmp_path)) > 0


def test_what_differs_is_named(saves, tmp_path):
    for fault, what in {"shuffle": "data", "rate": "learning rate", "weights": "weights"}.items():
        run(alone, None, saves=tmp_path / fault, save_at=[UPDATES], fault=fault)
        found = finding(saves, tmp_path / fault)
        assert (found["verdict"], found["what"]) == ("different", what)
    assert found["parameter"] == "0.weight"
    assert "A was saved after update 2, and B after update 6" in diff(min(saves.glob("ckpt-*")), saves)[1]
    released = ROOT / "tests" / "promises" / "checkpoints" / "version-1-by-hand"
    assert finding(released, saves)["what"] == "parameters"
    assert "settings were not compared" in finding(released, released)["notes"][-1]


def test_a_damaged_checkpoint_is_an_error(saves, tmp_path):
    assert diff(saves, tmp_path)[0] == 2
    (shutil.copytree(max(saves.glob("ckpt-*")), tmp_path / "ckpt-000001-step-6") / "state.json").write_text("{}")
    status, text = diff(saves, tmp_path)
    assert (status, "is damaged: state.json has 2 bytes" in text) == (2, True)


def warnings_of_load(make, folder, batch_size=None, **config):
    with make(**config) as acc, warnings.catch_warnings(record=True, action="always") as caught:
        toy(acc)
        _loader = batch_size and acc.set_up_loader(DataLoader(samples(24), batch_size=batch_size))
        assert acc.load(folder) == {}
    return [
        str(warning.message).partition("step-0: ")[2].partition(". Set")[0].partition(" (")[0] for warning in caught
    ]


@pytest.fixture(scope="module")
def before_training(tmp_path_factory):
    with alone(accumulation_steps=2, clip_grad_norm=1, seed=0) as acc:
        toy(acc)
        _loader = acc.set_up_loader(DataLoader(samples(24), batch_size=4))
        return acc.save(tmp_path_factory.mktemp("saves"))


@on(2, backends=["ddp", "fsdp"])
def test_load_warns_of_each_change_to_the_run_and_of_no_other(make, before_training, tmp_path):
    harmless = {"timeout": 50, "record": tmp_path / "record", "seed": 1, "fused": False, "loss_scale": 8}
    cases = [
        (4, harmless, []),
        (None, {}, []),
        (None, {"global_batch_size": 8}, []),
        (2, {"accumulation_steps": 2}, []),
        (4, {"accumulation_steps": 2}, []),  # on twice the processes, which then accumulate half as much
        (4, {"accumulation_steps": 3}, ["an update had 8 samples over all processes and has 24"]),
        (None, {"batches_per_update": 4}, ["an update had 2 batches over all processes and has 4"]),
        (
            4,
            {"precision": "mixed", "clip_grad_norm": 0},
            ["precision was 'fp32' and is 'bf16'", "clip_grad_norm was 1.0 and is None"],
        ),
    ]
    for batch_size, config, expected in cases:
        assert warnings_of_load(make, before_training, batch_size, **{"clip_grad_norm": 1} | config) == expected


def test_a_config_that_cannot_be_stored_still_saves(tmp_path):
    with alone(compile={"backend": lambda graph, inputs: graph, "options": {"a": {object(): float("nan")}}}) as acc:
        toy(acc)
        acc.save(tmp_path)
    assert warnings_of_load(alone, tmp_path) == []
