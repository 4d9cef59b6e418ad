"""Other libraries' names are read with their own meaning, and no advice points at another one."""

import pytest
import torch

from accel import Config, ConfigError
from tests.config.test_limits import read, refusal, saved

PRECISIONS = {
    "fp32": [32, "32", "32-true", "fp32-true", "float32", torch.float32, torch.float],
    "fp16": [16, "16", "16-mixed", "FP16-Mixed", "float16", torch.float16, torch.half],
    "bf16": ["bf16-mixed", "bfloat16", torch.bfloat16, "torch.bfloat16"],
    "fp16-true": ["16-true"],
}


@pytest.mark.parametrize("meaning", PRECISIONS)
def test_other_names_for_a_precision(meaning):
    for name in PRECISIONS[meaning]:
        assert Config(precision=name, mixed_precision=meaning).precision == meaning
        assert read(environ={"ACCEL_PRECISION": str(name)}).precision == meaning


def test_a_dtype_names_a_compression_too():
    assert Config(gradient_compression=torch.bfloat16).gradient_compression == "bf16"


@pytest.mark.parametrize("name", [64, "64-true", "fp64", "double", torch.float64])
def test_64_bits_are_refused_with_the_way_to_get_them(name):
    with pytest.raises(ConfigError, match=r"precision: .* no 64-bit precision\. Call model\.double\(\)"):
        Config(precision=name)


def test_lightnings_keys(tmp_path):
    path = saved(tmp_path, "run.yaml", "precision: 16\naccumulate_grad_batches: 4\ngradient_clip_val: 0.5")
    assert read(path) == Config(precision="fp16", accumulation_steps=4, clip_grad_norm=0.5)
    assert [Config(USE_AMP=value).precision for value in (True, False)] == ["mixed", "fp32"]


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("precision", ["fp8", "tf32", "bf32", "32-mixed", "half", "f16", "int16", "transformer-engine-float16"]),
        ("backend", ["gpu", "npu", "xpu", "cuda", "mps", "deepspeed"]),
        ("opt_level", ["O4", "02"]),
        ("gradient_compression", ["fp32", "fp8"]),
    ],
)
def test_a_value_that_only_looks_like_a_choice_is_shown_them_all(key, values):
    for value in values:
        assert "Choose from" in refusal({key: value})


def test_a_key_that_only_looks_like_one_is_not_sent_to_it():
    for key in ("gradient_clip_value", "grad_clip_value", "gradient_clip_algorithm"):
        assert "clip_grad_value to clip each element" in refusal({"gradient_clip_val": 1, key: "value"})
    for key in ("use_ema", "use_cpu", "batch_size", "local_batch_size"):
        assert "Did you mean" not in refusal({key: 1})
    assert "Did you mean 'global_batch_size'" in refusal({"gloabl_batch_size": 1})
