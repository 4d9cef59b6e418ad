"""A script's whole settings: what can mean only one thing is read, and its accumulation is never dropped."""

import logging
from argparse import Namespace

import pytest
import torch
from omegaconf import OmegaConf

import accel
from accel import Config
from tests.config.test_limits import read, refusal
from tests.support.toys import feed, toy

pytestmark = pytest.mark.filterwarnings("error")

NEWER = {"batches_per_update": 2, "bitwise": True, "threads": 3, "shard_optimizer": True, "record": "a.record"}
MESH = {"shard_size": 2, "tensor_parallel": 2, "tp_plan": {"up": "colwise"}, "trackers": {"jsonl": "log.jsonl"}}


def forms(settings):
    settings = {"epochs": 3, **settings}
    return [(Namespace(**settings), True), (settings, False), (OmegaConf.create(settings), False)]


@pytest.mark.parametrize(
    ("settings", "meaning"),
    [
        ({"mixed_precision": "bf16", "max_grad_norm": 0.5}, {"precision": "bf16", "clip_grad_norm": 0.5}),
        ({"USE_AMP": True, "sync_bn": True, "RNG_SEED": 3}, {"precision": "mixed", "sync_batchnorm": True, "seed": 3}),
        (NEWER, NEWER),
        (MESH, MESH),
        ({"fp16": False, "bf16": True, "mixed_precision": "no"}, {"precision": "bf16"}),
        ({"fp16": False, "fp16_opt_level": "O1"}, {}),
        ({"fp16": 1, "fp16_opt_level": "O2"}, {"precision": "fp16", "opt_level": "O2"}),
        ({"amp": True, "amp_dtype": "float16"}, {"precision": "fp16"}),
        ({"amp": False, "amp_dtype": "float16"}, {}),
        ({"use_amp": True, "mixed_precision": "fp16"}, {"precision": "fp16"}),
        ({"clip_grad": True, "max_grad_norm": 2}, {"clip_grad_norm": 2}),
        ({"gradient_clip_val": 2, "gradient_clip_algorithm": "value"}, {"clip_grad_value": 2}),
        ({"clip_grad": None, "clip_mode": "agc", "accelerator": "gpu"}, {}),
        ({"threads": 0, "tensor_parallel": False, "record": False, "loss_scale": 0, "accum_iter": 1}, {}),
        ({"global_batch_size": 64, "gradient_accumulation_steps": 4}, {"global_batch_size": 64}),
        ({"accumulation_steps": 4, "accelerator": "ddp"}, {"accumulation_steps": 4, "backend": "ddp"}),
        (
            {"lightning": {"trainer": {"precision": 16, "gradient_clip_val": 2, "timeout": 1}}},
            {"precision": "fp16", "clip_grad_norm": 2},
        ),
        ({"teacher": {"precision": "fp16"}, "data": {"seed": 1}, "amp": {"enabled": False}}, {}),
    ],
)
def test_what_is_read(settings, meaning):
    for cfg, strict in forms(settings):
        assert read(cfg, strict=strict).model_dump() == Config(**meaning).model_dump()


@pytest.mark.parametrize(
    ("settings", "message", "keywords"),
    [
        ({"gradient_accumulation_steps": 4}, "pass accumulation_steps=4 to", {"accumulation_steps": 4}),
        ({"accum_iter": "4", "accumulation_steps": 1}, "pass accumulation_steps=1.", {"accumulation_steps": 1}),
        ({"run": {"accumulate_grad_batches": 2}}, "run.accumulate_grad_batches is 2", {"global_batch_size": 8}),
        ({"fp16": True, "bf16": True}, "disagree", {"precision": "bf16"}),
        ({"precision": "fp32", "amp": True}, "disagree", {"precision": "bf16"}),
        ({"mixed_precision": "fp8"}, "A keyword of get_accelerator", {"opt_level": "O1"}),
        ({"grad_clip": {"max_norm": 35}}, "must be a number", {"clip_grad_norm": 35}),
        ({"clip_grad": 1, "clip_mode": "agc"}, "no clipping that accel has", {"clip_grad_norm": 0}),
        ({"record": True}, "A keyword of get_accelerator", {"record": False}),
    ],
)
def test_what_is_stopped_until_a_keyword_a_variable_or_a_section_settles_it(settings, message, keywords):
    expected, variables = Config(**keywords).model_dump(), {f"ACCEL_{key}": str(keywords[key]) for key in keywords}
    for cfg, strict in forms(settings):
        assert message in refusal(cfg, strict=strict)
        assert read(cfg, strict=strict, overrides=keywords).model_dump() == expected | _own(settings, keywords)
        assert read(cfg, variables, strict=strict).model_dump() == expected | _own(settings, keywords)
    assert read(settings | {"accelerator": keywords}).model_dump() == expected


def _own(settings, keywords):
    return {key: settings[key] for key in settings.keys() & Config.model_fields.keys() - keywords.keys()}


def test_a_limit_that_is_passed_on_as_another_key_is_not_read_twice():
    assert read(Namespace(grad_clip=5), overrides={"clip_grad_value": 5}) == Config(clip_grad_value=5)


def test_a_section_is_read_in_every_spelling_and_a_slip_there_is_stopped():
    section = {"accumulate_grad_batches": 4, "USE_AMP": True, "bitwise": True, "its_own": 1}
    expected = Config(accumulation_steps=4, precision="mixed", bitwise=True)
    assert read({"accelerator": section}, strict=False) == expected
    assert "Did you mean 'accumulation_steps'" in refusal({"accelerator": {"acumulation_steps": 4}}, strict=False)
    assert "value of precision" in refusal({"accelerator": {"bf16": True}}, strict=False)


def test_the_run_is_clipped_and_in_16_bits_and_the_start_line_says_so(caplog):
    args = Namespace(backend="cpu", mixed_precision="bf16", max_grad_norm=0.5, critic={"grad_clip": 1}, accum_num=2)
    with caplog.at_level(logging.INFO, "accel"), accel.get_accelerator(args) as acc:
        model, _ = toy(acc)
        feed(acc, model, 4)
        with acc.autocast():
            assert (torch.ones(1, 1) @ torch.ones(1, 1)).dtype == torch.bfloat16
    assert model.w.item() == pytest.approx(-0.5)
    assert caplog.messages[0].endswith(
        "settings: backend, mixed_precision, max_grad_norm; left to the script: critic.grad_clip, accum_num"
    )


def test_a_variable_that_is_like_a_key_is_never_ignored():
    for name in ("FP16", "CLIP", "ACCUM", "GRAD_ACCUM_STEP", "CONFIG_FILE"):
        assert f"Unknown key '{name}'" in refusal(None, {f"ACCEL_{name}": "1"})
    with pytest.warns(UserWarning, match="ACCEL_HOME is like no config key"):
        assert read(None, {"ACCEL_HOME": "/opt"}) == Config()
