"""The apex backend, on real Apex if it is importable and else on tests/support/apex_double."""

import copy
import importlib.util
import inspect
import logging
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import accel
from accel import AccelError
from tests.support.pool import on
from tests.support.toys import Scalar, feed, gap, mlp, near, samples, toy, train, train_plainly

on_apex = on(1, 2, backends=["apex"])
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HALF_LEVELS = ["O1", "O2", "O3"]


def linear(acc, start=0.0, optimizer_class=torch.optim.SGD):
    """A toy whose arithmetic amp does cast."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, start)
    _, optimizer, _ = acc.set_up(model, optimizer_class(model.parameters(), lr=1))
    return model, optimizer, lambda x: model(torch.tensor([[float(x)]], device=acc.device)).mean()


@pytest.mark.parametrize("loss_scale", ["dynamic", 128])
@pytest.mark.parametrize(("level", "tolerance"), [("O0", 1e-5), ("O1", 2e-3), ("O2", 2e-3), ("O3", 5e-3)])
@on_apex
def test_every_level_matches_a_plain_loop(make, level, tolerance, loss_scale):
    plain, model = mlp(), mlp()
    train_plainly(plain, torch.optim.AdamW(plain.parameters(), lr=0.01, eps=1e-3), samples(50), 24, clip=0.3)
    scales = {"loss_scale": loss_scale, "max_loss_scale": 1024}
    acc = make(device=DEVICE, opt_level=level, global_batch_size=24, clip_grad_norm=0.3, **scales)
    acc.set_up(model, torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3))
    train(acc, model, acc.set_up_loader(DataLoader(samples(50), batch_size=4)))
    assert gap(model, plain) < tolerance
    assert model[0].weight.dtype == (torch.float16 if level in ("O2", "O3") else torch.float32)
    assert model[0](torch.ones(6).to(model[0].weight)).dtype == (torch.float32 if level == "O0" else torch.float16)
    acc.close()
    assert F.linear(torch.ones(1), torch.ones(1, 1)).dtype == torch.float32  # O1's patches are gone


@pytest.mark.parametrize("level", HALF_LEVELS)
@on_apex
def test_an_overflow_skips_its_own_update_and_no_other(make, level):
    for loss_scale, updated in [
        ("dynamic", [False, True, True, False, True]),
        (2**12, [True, True, True, False, True]),
    ]:
        acc = make(device=DEVICE, opt_level=level, loss_scale=loss_scale, max_loss_scale=2**14, accumulation_steps=2)
        model, _, loss_of = linear(acc)
        x = 2 / acc.world_size  # so that a window's gradients sum to 4 times the scale, and fp16 ends at 65504
        overflow = 1e4 if acc.is_main else x
        steps = feed(acc, loss_of, *[x] * 6, overflow, x, x, x)[1::2]
        expected = updated if level != "O1" else [True, True, True, False, True]  # O1 sums in fp32
        assert [step.updated for step in steps] == expected
        assert model.weight.item() == near(-x * sum(expected))
        acc.close()


@pytest.mark.parametrize("level", HALF_LEVELS)
@on_apex
def test_a_gans_two_set_ups_share_one_initialize(make, level):
    from apex import amp

    with mock.patch.object(amp, "initialize", wraps=amp.initialize) as initialize:
        acc = make(device=DEVICE, opt_level=level, loss_scale=8)
        (generator, first, generate), (critic, second, _) = linear(acc, 1), linear(acc, 2)
        fake = generate(acc.rank + 1).view(1, 1)
        acc.backward_step(critic(fake).mean(), first)
        acc.backward_step((critic(fake.detach()) + critic(fake.detach())).mean(), second)  # a layer used twice
        acc.flush()
        with pytest.raises(AccelError, match=r"Make every set_up\(\) call before the first forward"):
            linear(acc)
    mean = (acc.world_size + 1) / 2
    assert (initialize.call_count, generator.weight.item(), critic.weight.item()) == (1, 1 - 2 * mean, 2 - 2 * mean)


@on_apex
def test_o2_steps_and_clips_master_weights(make):
    acc = make(device=DEVICE, opt_level="O2", loss_scale=1024, clip_grad_norm=2**-13)
    model, optimizer, loss_of = linear(acc, 1)
    for _ in range(8):  # each step alone is too small for an fp16 weight of 1
        optimizer.zero_grad(set_to_none=True)
        (step,) = feed(acc, loss_of, 4)
        with torch.no_grad():
            model.weight.clamp_(-2, 2)
    assert (model.weight.item(), float(step)) == (1 - 2**-10, 4)


@on_apex
def test_o2_keeps_weights_that_are_loaded_or_edited_later(make):
    acc = make(device=DEVICE, opt_level="O2", loss_scale=8)
    model, _, loss_of = linear(acc)
    feed(acc, loss_of, 1)
    model.load_state_dict({"weight": torch.tensor([[10.0]])})
    acc.backward_step(loss_of(3))
    assert acc.finish_gradients()
    assert model.weight.grad.item() == 3
    model.weight.grad.mul_(2)
    acc.optimizer_step()
    assert model.weight.item() == 4
    model.weight.data.clamp_(-1, 1)
    feed(acc, loss_of, 1)
    assert model.weight.item() == 0


@on_apex
def test_o2_with_parameters_that_join_later(make):
    acc = make(device=DEVICE, opt_level="O2", loss_scale=8)
    model = nn.ModuleList([Scalar(), Scalar().requires_grad_(False), Scalar().requires_grad_(False)])
    _, optimizer, _ = acc.set_up(model, torch.optim.Adam(model[:2].parameters(), lr=1))
    feed(acc, model[0], 1)
    model.requires_grad_(True)
    optimizer.add_param_group({"params": model[2].parameters()})
    feed(acc, lambda x: sum(part(x) for part in model), 2**-12 * (acc.rank + 1))
    assert [part.w.item() for part in model[1:]] == pytest.approx([-1, -1], abs=1e-3)


@on_apex
def test_o2_leaves_the_model_an_ordinary_one(make):
    acc = make(device=DEVICE, opt_level="O2", loss_scale=8)
    model, optimizer = toy(acc, Scalar)
    with pytest.raises(AccelError, match=r"with acc\.autocast"):
        acc.backward_step(model.loss(1))
    with acc.autocast():
        acc.backward_step(model.loss(1))
    optimizer.step()
    clone = copy.deepcopy(model)
    nn.init.constant_(clone.w, 5)
    assert (model(1).item(), clone(1).item(), list(inspect.signature(model.forward).parameters)) == (-1, 5, ["x"])


@on(2, backends=["apex"])
def test_sync_batchnorm_trains_under_o2(make):
    acc = make(device=DEVICE, opt_level="O2", loss_scale=8, sync_batchnorm=True)
    layer = nn.BatchNorm1d(1, momentum=1)
    acc.set_up(layer, torch.optim.SGD(layer.parameters(), lr=1))
    acc.backward_step(layer(torch.tensor([[0.0], [2.0]], device=acc.device) + 4 * acc.rank).mean())
    acc.optimizer_step()
    assert (layer.running_mean.item(), layer.bias.item(), layer.weight.dtype) == (3, -1, torch.float32)


@on(2, backends=["apex"])
def test_bf16_parameters_are_reduced(make):
    acc = make(device=DEVICE, precision="bf16-true")
    model, _ = toy(acc, Scalar)
    feed(acc, model, (1, 3)[acc.rank])
    assert model.w.item() == -2


@pytest.mark.parametrize("has_amp", [True, False])
@pytest.mark.parametrize("name", ["FusedAdam", "FusedLAMB"])
@on_apex
def test_apexs_optimizers(make, name, has_amp):
    import apex.optimizers

    if not (hasattr(apex, "IS_DOUBLE") or importlib.util.find_spec("amp_C")):
        pytest.skip("this Apex was built without its CUDA kernels")
    plain, model = mlp().to(DEVICE), mlp()
    dataset = torch.utils.data.TensorDataset(*(tensor.to(DEVICE) for tensor in samples(50).tensors))
    train_plainly(plain, getattr(apex.optimizers, name)(plain.parameters(), lr=0.01), dataset, 24)
    parts = {"optimizers", "amp", "parallel"} if has_amp else {"optimizers"}
    with mock.patch("accel.backends.apex.installed_parts", return_value=parts):
        acc = make(device=DEVICE, opt_level="O0", global_batch_size=24)
    acc.set_up(model, getattr(apex.optimizers, name)(model.parameters(), lr=0.01))
    train(acc, model, acc.set_up_loader(DataLoader(samples(50), batch_size=4)))
    assert gap(model, plain) < 1e-5


@pytest.mark.parametrize(
    ("folders", "outcome"),
    [
        (None, "not installed. Use backend: ddp"),
        (["views", "lib"], "PyPI's is a web toolkit.*Use backend: ddp"),
        (["optimizers", "amp", "parallel"], "does not load: never imported. Use backend: ddp"),
        (["optimizers", "normalization"], None),
    ],
)
def test_what_is_installed_is_told_by_its_folders(tmp_path, monkeypatch, caplog, folders, outcome):
    for folder in ["", *folders] if folders else []:
        (tmp_path / "apex" / folder).mkdir(exist_ok=True)
        (tmp_path / "apex" / folder / "__init__.py").write_text("raise ImportError('never imported')")
    for name in [name for name in sys.modules if name.startswith(("apex", "accel.backends.apex."))]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    if outcome:
        with pytest.raises(accel.BackendUnavailableError, match=outcome):
            accel.get_accelerator("ApexDDP", device="cpu")
    else:
        with caplog.at_level(logging.INFO):
            accel.get_accelerator("ApexDDP", device="cpu", opt_level="O2").close()
        assert "torch's DDP and AMP (this Apex has only its fused optimizers), precision fp16" in caplog.text
