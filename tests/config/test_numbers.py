"""A number that would overflow later either works, or is refused at once by its key."""

import time

import pytest
import torch

import accel
from accel import Config, ConfigError
from tests.support.pool import on


@on(2)
def test_a_timeout_that_stands_for_never(make):
    acc = make(timeout=1e10)
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters())
    acc.set_up(model, optimizer)
    time.sleep(0.05 * acc.rank)  # so that rank 0 has to wait
    acc.backward_step(model(torch.ones(1, 4)).mean(), optimizer)
    acc.optimizer_step(optimizer)
    assert acc.reduce(1, "sum") == 2


def test_which_timeouts_are_taken():
    assert [Config(timeout=value).timeout for value in (0.5, 1e9, "1e10", 2**64, "inf")] == [0.5, 1e9, 1e9, 1e9, 1e9]
    for value in (0, -1, "-inf", "nan"):
        with pytest.raises(ConfigError, match=r"timeout: .* greater than 0"):
            Config(timeout=value)


@pytest.mark.parametrize("key", ["clip_grad_norm", "clip_grad_value"])
def test_a_clipping_limit_above_fp32s_range_clips_nothing(key):
    weight = torch.nn.ParameterList([torch.zeros(1)])
    optimizer = torch.optim.SGD(weight.parameters(), lr=1)
    with accel.get_accelerator("cpu", **{key: 1e39}) as acc:
        acc.set_up(weight, optimizer)
        acc.backward_step(weight[0].sum() * 1000, optimizer)
        acc.optimizer_step(optimizer)
    assert weight[0].item() == -1000


@pytest.mark.parametrize(
    "settings",
    [
        {"global_batch_size": 10**400 + 1},
        {"clip_grad_norm": 1e-50},
        {"loss_scale": 1e39, "precision": "fp16"},
        {"loss_scale": 1e-50, "opt_level": "O1"},
        {"min_loss_scale": 1e39, "max_loss_scale": 1e40, "precision": "fp16-true"},
        {"max_loss_scale": 1e-50, "min_loss_scale": 1e-60, "precision": "fp16"},
        {"device": "cuda:" + "9" * 5000},
    ],
)
def test_a_number_that_cannot_work_is_refused_by_its_key(settings):
    with pytest.raises(ConfigError, match=f"^{next(iter(settings))}.{{,200}}$"):
        Config(**settings)


def test_wide_bounds_and_unused_scales_are_still_taken():
    assert Config(precision="fp16", min_loss_scale=1e-50, max_loss_scale=1e50).max_loss_scale == 1e50
    assert Config(loss_scale=1e39).loss_scale == 1e39
    assert Config(max_skipped_steps=10**30).max_skipped_steps == 10**30
