"""Accelerate's and DeepSpeed's settings are never dropped in silence, and a script's own draw no warning."""

import argparse
import json
import re

import pytest
import yaml
from omegaconf import OmegaConf

import accel
from accel import Config
from tests.config.test_limits import cyclic, read, refusal, saved

pytestmark = pytest.mark.filterwarnings("error")

DEEPSPEED = {
    "train_batch_size": 64,
    "gradient_accumulation_steps": 4,
    "gradient_clipping": 1.0,
    "bf16": {"enabled": True},
    "fp16": {"enabled": False, "loss_scale_window": 1000},
    "zero_optimization": {"stage": 0},
}
ACCELERATE = yaml.safe_load("""
compute_environment: LOCAL_MACHINE
deepspeed_config: {gradient_accumulation_steps: 4, gradient_clipping: 1.0, zero_stage: 0}
distributed_type: DEEPSPEED
dynamo_config: {dynamo_backend: 'NO'}
mixed_precision: bf16
num_processes: 2
""")
FIXES = {"precision": "bf16", "accumulation_steps": 4, "clip_grad_norm": 1.0}
both = pytest.mark.parametrize("cfg", [DEEPSPEED, ACCELERATE], ids=["DeepSpeed", "Accelerate"])


def warning(cfg, **options):
    with pytest.warns(UserWarning, match="did not read") as caught:
        read(cfg, strict=False, **options)
    (only,) = caught
    return str(only.message)


def fixes_in(message):
    return {key: yaml.safe_load(value) for key, value in re.findall(r"\(set (\w+)=([^)]+)\)", message)}


@both
def test_the_warning_names_each_setting_and_a_fix_that_ends_it(tmp_path, cfg):
    path = saved(tmp_path, "other.json", json.dumps(cfg))
    with pytest.warns(UserWarning, match=r"other\.json.*gradient_accumulation_steps.*gradient_clipping") as caught:
        accel.get_accelerator(path, strict=False, backend="cpu").close()
    assert [(each.filename, fixes_in(str(each.message))) for each in caught] == [(__file__, FIXES)]
    assert read(path, strict=False, overrides=FIXES) == Config(**FIXES)


@both
def test_every_way_to_pass_it_warns_and_keeps_its_result(tmp_path, cfg):
    for source in (cfg, OmegaConf.create(cfg), cfg | {"accelerator": {}}):
        assert fixes_in(warning(source)) == FIXES
    path = saved(tmp_path, "other.yaml", yaml.safe_dump(cfg))
    assert fixes_in(warning(None, environ={"ACCEL_CONFIG": str(path)})) == FIXES
    with pytest.warns(UserWarning, match="did not read"):
        assert read(cfg, strict=False) == Config()


@both
def test_the_strict_error_gives_accels_keys_in_place_of_strict_off(cfg):
    message = refusal(cfg)
    assert re.match(rf"Unknown key '{next(iter(cfg))}' .* looks like (DeepSpeed|Accelerate)'s config", message)
    assert "pass strict=False" not in message
    assert fixes_in(message) == FIXES


def test_the_strict_error_says_what_strict_off_would_lose():
    assert "would not read mixed_precision (use precision)" in refusal({"epochs": 1, "mixed_precision": "bf16"})


@pytest.mark.parametrize(
    ("cfg", "fixes"),
    [
        (
            {"fp16": {"enabled": "true", "loss_scale": 0, "loss_scale_window": 500, "min_loss_scale": 1}},
            {"precision": "fp16", "loss_scale_growth_interval": 500},
        ),
        ({"train_batch_size": 64, "train_micro_batch_size_per_gpu": 4}, {"global_batch_size": 64}),
        ({"train_batch_size": 64, "gradient_accumulation_steps": 2}, {"accumulation_steps": 2}),
        ({"zero_optimization": {"stage": 3}, "amp": {"enabled": True}}, {"backend": "fsdp", "opt_level": "O1"}),
        (
            {
                "compute_environment": "LOCAL_MACHINE",
                "distributed_type": "FSDP",
                "fsdp_config": {"fsdp_activation_checkpointing": True},
                "dynamo_config": {"dynamo_backend": "INDUCTOR"},
            },
            {"backend": "fsdp", "activation_checkpointing": True, "compile": True},
        ),
    ],
)
def test_other_settings_of_theirs(cfg, fixes):
    assert fixes_in(warning(cfg)) == fixes


def test_the_deepspeed_file_that_accelerates_names(tmp_path):
    cfg = {"deepspeed_config": {"deepspeed_config_file": str(tmp_path / "ds.json")}}
    assert "deepspeed_config_file (copy its settings" in warning(cfg)
    saved(tmp_path, "ds.json", json.dumps(DEEPSPEED))
    assert fixes_in(warning(cfg)) == FIXES


def test_a_value_that_accel_lacks_or_cannot_read_does_not_fail_the_run():
    assert "mixed_precision (accel has no such value" in warning(ACCELERATE | {"mixed_precision": "fp8"})
    assert "gradient_clipping" not in warning(OmegaConf.create(DEEPSPEED | {"gradient_clipping": "${missing}"}))
    assert "gradient_clipping" not in warning(DEEPSPEED | {"gradient_clipping": cyclic()})


@both
def test_no_warning_for_a_key_that_is_set_in_another_way(cfg):
    read(cfg, strict=False, overrides={"precision": "fp32", "accumulation_steps": 1, "clip_grad_norm": 0})
    read(cfg | {"opt_level": "O1", "global_batch_size": 64}, strict=False, environ={"ACCEL_GRAD_CLIP": "2"})
    read(cfg | {"accelerator": FIXES})
    assert fixes_in(warning(cfg, overrides={"precision": "bf16"})) == {"accumulation_steps": 4, "clip_grad_norm": 1}


@pytest.mark.parametrize("off", ["auto", False, "no", None, 0])
def test_no_warning_for_what_is_off_or_in_force(off):
    deepspeed = {"bf16": {"enabled": off}, "gradient_clipping": off, "gradient_accumulation_steps": 1}
    read(DEEPSPEED | deepspeed, strict=False)
    read(ACCELERATE | {"mixed_precision": off, "deepspeed_config": {}}, strict=False)
    read({"fp16": {"enabled": True, "loss_scale": 128}}, strict=False, overrides={"precision": "bf16"})


def test_no_warning_for_a_scripts_own_settings(tmp_path):
    own = {"train_batch_size": 8, "gradient_accumulation_steps": 4, "mixed_precision": "bf16", "max_grad_norm": 1.0}
    own |= {"lr": 0.1, "fp16": True, "num_processes": 2, "deepspeed_config": "ds.json", "USE_AMP": True}
    own |= {"gradient_clipping": 1.0}
    for cfg in (own, saved(tmp_path, "run.json", json.dumps(own))):
        assert read(cfg, strict=False) == Config()
    assert read(argparse.Namespace(**own, distributed_type="ddp")) == Config()


def test_a_section_keeps_its_result_with_strict_off_and_is_told():
    cfg = {"accelerator": {"grad_clip": 1, "accumulate_grad_batches": 4, "USE_AMP": False, "gradient_clip_val": None}}
    with pytest.warns(UserWarning, match=r"them: accumulate_grad_batches \(set accumulation_steps=4\)\. "):
        assert read(cfg, strict=False) == Config(clip_grad_norm=1)
    assert read(cfg).accumulation_steps == 4
