"""diffusers is the independent answer: its folders load, and it opens what accel saves."""

import shutil
from unittest import mock

import pytest
import safetensors.torch
import torch
from torch import nn

import accel
from accel import AccelError
from accel.weights import saving
from tests.support.pool import on
from tests.support.toys import forbid_warnings, gap
from tests.weights.models import built_empty

SINGLE = "diffusion_pytorch_model.safetensors"


@pytest.fixture
def acc():
    with accel.get_accelerator("cpu") as acc:
        yield acc


def unet(seed=0):
    import diffusers

    torch.manual_seed(seed)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    return diffusers.UNet2DModel(sample_size=4, layers_per_block=1, norm_num_groups=2, **blocks)


@on(1, 2)
def test_a_folder_is_tuned_in_place(make, tmp_path):
    acc = make()
    if acc.is_main:
        unet().save_pretrained(tmp_path / "unet", max_shard_size="20KB")
    forbid_warnings()
    model, _ = built_empty(acc, unet)
    assert acc.load_weights(model, tmp_path / "unet") == ([], [])
    assert gap(acc.state_dict(model), unet()) == 0
    acc.backward_step(model(torch.ones(1, 3, 4, 4).to(acc.device), 5).sample.square().mean())
    acc.optimizer_step()
    state = acc.state_dict(model)
    assert gap(state, unet()) > 0
    for name in ("unet", "new"):
        acc.save_weights(model, tmp_path / name)
        assert sorted(file.name for file in (tmp_path / name).iterdir()) == ["config.json", SINGLE]
        assert gap(type(unet()).from_pretrained(tmp_path / name), state) == 0


def test_every_kind_of_folder_loads_and_is_replaced(acc, tmp_path):
    sharded, pickled, half = {"max_shard_size": "20KB"}, {"safe_serialization": False}, {"variant": "fp16"}
    base, tuned = unet(), unet(1)
    for number, options in enumerate([{}, sharded, pickled, half, half | sharded, half | pickled]):
        base.save_pretrained(folder := tmp_path / str(number), **options)
        model = unet(2)
        assert acc.load_weights(model, folder) == ([], [])
        assert gap(model, base) == 0
        with mock.patch.object(saving, "FILE_BYTES", 20_000 if number < 2 else 10**9):
            acc.save_weights(tuned, folder)
        assert gap(type(base).from_pretrained(folder), tuned) == 0
        acc.load_weights(model, folder)
        assert gap(model, tuned) == 0

    base.save_pretrained(tmp_path / "two", **half)
    tuned.save_pretrained(tmp_path / "two", variant="non_ema", **sharded)
    with pytest.raises(AccelError, match=r"several variants.*non_ema"):
        acc.load_weights(base, tmp_path / "two")
    acc.load_weights(base, tmp_path / "two" / f"{SINGLE}.index.non_ema.json")
    assert gap(base, tuned) == 0


def test_a_model_of_the_scripts_own_class_takes_the_folders_names(acc, tmp_path):
    unet().save_pretrained(tmp_path)
    shutil.copy(tmp_path / SINGLE, tmp_path / "model.safetensors")
    acc.save_weights(nn.ModuleDict((tuned := unet(1)).named_children()), tmp_path)
    assert gap(type(tuned).from_pretrained(tmp_path), tuned) == 0
    assert not (tmp_path / "model.safetensors").exists()


def test_an_attention_layers_older_keys(acc, tmp_path):
    old = {
        key.replace("to_q", "query").replace("to_out.0", "proj_attn"): value
        for key, value in unet().state_dict().items()
    }
    assert old.keys() != unet().state_dict().keys()
    safetensors.torch.save_file(old, tmp_path / SINGLE)
    acc.load_weights(model := unet(1), tmp_path)
    assert gap(model, unet()) == 0


@on(1, 2, backends=["cpu", "fsdp"])
def test_a_pipelines_folder_stands_for_the_models_own(make, tmp_path):
    import diffusers

    acc = make()
    if acc.is_main:
        diffusers.DDPMPipeline(unet(), diffusers.DDPMScheduler()).save_pretrained(tmp_path)
    model, _ = built_empty(acc, unet)
    acc.load_weights(model, tmp_path)
    assert gap(acc.state_dict(model), unet()) == 0
    acc.save_weights(unet(1), tmp_path)
    assert gap(diffusers.DDPMPipeline.from_pretrained(tmp_path).unet, unet(1)) == 0
    for call in (acc.load_weights, acc.save_weights):
        with pytest.raises(AccelError, match=r"whole pipeline, with no Linear.*: scheduler, unet"):
            call(nn.Linear(1, 1), tmp_path)
