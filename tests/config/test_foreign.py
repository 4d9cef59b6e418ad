"""Accelerate's and DeepSpeed's settings are read, or stopped."""

import json
import re

import pytest
import yaml
from omegaconf import OmegaConf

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
MEANING = {"precision": "bf16", "accumulation_steps": 4, "clip_grad_norm": 1.0}
both = pytest.mark.parametrize("cfg", [DEEPSPEED, ACCELERATE], ids=["DeepSpeed", "Accelerate"])


def given(cfg, **keywords):
    config = read(cfg, strict=False, overrides=keywords)
    return {key: value for key, value in config if value != getattr(Config(), key)}


@both
def test_every_way_to_pass_it_is_read_once_its_accumulation_is_settled(tmp_path, cfg):
    path = saved(tmp_path, "other.json", json.dumps(cfg))
    for source in (cfg, path, OmegaConf.create(cfg), cfg | {"accelerator": {}}):
        assert "pass accumulation_steps=4 to get_accelerator" in refusal(source, strict=False)
        assert given(source, accumulation_steps=4) == MEANING
    environ = {"ACCEL_CONFIG": str(path)}
    assert "other.json" in refusal(None, environ, strict=False)
    assert read(None, environ, strict=False, overrides={"accumulation_steps": 4}) == Config(**MEANING)
    assert read(cfg | {"accelerator": {"accumulation_steps": 4}}) == Config(**MEANING)


@both
def test_the_strict_error_says_whose_it_is(cfg):
    pattern = rf"Unknown key '{next(iter(cfg))}' .* looks like (DeepSpeed|Accelerate)'s config. Pass strict=False"
    assert re.match(pattern, refusal(cfg))


@pytest.mark.parametrize(
    ("cfg", "meaning"),
    [
        (
            {"fp16": {"enabled": "true", "loss_scale": 0, "loss_scale_window": 500, "min_loss_scale": 1}},
            {"precision": "fp16", "loss_scale_growth_interval": 500},
        ),
        (
            {
                "zero_optimization": {
                    "stage": 2,
                    "offload_optimizer": {"device": "cpu"},
                    "offload_param": {"device": "none"},
                }
            },
            {"backend": "fsdp", "offload": "optimizer"},
        ),
        ({"offload": True, "seed": 1}, {"seed": 1}),
        ({"offload": "all", "lr": 1}, {"offload": "all"}),
        ({"bf16": {"enabled": True}, "max_grad_norm": 2}, {"precision": "bf16", "clip_grad_norm": 2}),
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
def test_other_settings_of_theirs(cfg, meaning):
    assert given(cfg) == meaning


def test_the_deepspeed_file_that_accelerates_names(tmp_path):
    cfg = {"deepspeed_config": {"deepspeed_config_file": str(tmp_path / "ds.json")}}
    assert "Cannot read the config file" in refusal(cfg, strict=False)
    saved(tmp_path, "ds.json", json.dumps(DEEPSPEED))
    assert given(cfg, accumulation_steps=4) == MEANING


def test_what_accel_lacks_or_cannot_read_is_stopped():
    for cfg, message in [
        (ACCELERATE | {"mixed_precision": "fp8"}, "mixed_precision: 'fp8'"),
        (OmegaConf.create(DEEPSPEED | {"gradient_clipping": "${missing}"}), "Cannot read 'gradient_clipping'"),
        (DEEPSPEED | {"gradient_clipping": cyclic()}, "gradient_clipping in the config is not valid"),
    ]:
        assert message in refusal(cfg, strict=False, overrides={"accumulation_steps": 1})
    assert "global_batch_size=64" in refusal(
        {"train_batch_size": 64, "train_micro_batch_size_per_gpu": 4}, strict=False
    )


@both
def test_a_key_that_is_set_in_another_way_wins(cfg):
    assert given(cfg, precision="fp32", accumulation_steps=1, clip_grad_norm=0) == {}


@pytest.mark.parametrize("off", ["auto", False, "no", None, 0])
def test_what_is_off_asks_for_nothing(off):
    deepspeed = {"bf16": {"enabled": off}, "gradient_clipping": off, "gradient_accumulation_steps": 1}
    assert given(DEEPSPEED | deepspeed) == given(ACCELERATE | {"mixed_precision": off, "deepspeed_config": {}}) == {}
