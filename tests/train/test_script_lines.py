"""Lines that existing scripts already have, and calls in the wrong order."""

import contextlib
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import accel
from accel import AccelError
from tests.support.pool import on
from tests.support.toys import Scalar, Toy, feed, gap, mlp, near, samples, toy, train_plainly

pytestmark = pytest.mark.torch_version


@pytest.mark.parametrize("also_optimizer_step", [False, True])
@on(1, 2)
def test_optimizer_step_and_zero_grad(make, also_optimizer_step):
    acc = make(accumulation_steps=2)
    model, optimizer = toy(acc, weight_decay=0.5)
    for x in (1, 3, 5, 7):
        optimizer.zero_grad()
        acc.backward_step(model(x))
        if also_optimizer_step:
            acc.optimizer_step()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    assert model.w.item() == near(-7)


SCHEDULERS = {
    "exponential": lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.5),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 1.0, total_steps=9),
    "restarts": lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 3),
    "sequential": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer, total_iters=2), lr_scheduler.StepLR(optimizer, 2)], [2]
    ),
}


@pytest.mark.parametrize("built", ["before", "after", "during training"])
@pytest.mark.parametrize("kind", SCHEDULERS)
@on(1)
def test_a_scheduler_advances_once_per_update(make, kind, built):
    warnings.simplefilter("error", UserWarning)
    plain = torch.optim.SGD(Toy().parameters(), lr=1)
    plain_scheduler = SCHEDULERS[kind](plain)
    acc = make(accumulation_steps=3)
    model = Toy()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    scheduler = SCHEDULERS[kind](optimizer) if built == "before" else None
    acc.set_up(model, optimizer, scheduler)
    if built == "during training":
        feed(acc, model, 1, 1, 1)
    scheduler = scheduler or SCHEDULERS[kind](optimizer)
    for _ in range(5):
        plain.step()
        plain_scheduler.step()
        for _ in range(3):
            feed(acc, model, 1)
            scheduler.step()
        assert optimizer.param_groups[0]["lr"] == plain.param_groups[0]["lr"]
    assert scheduler.state_dict() == plain_scheduler.state_dict()
    assert optimizer.state_dict()["param_groups"] == plain.state_dict()["param_groups"]


@on(1, 2)
def test_per_epoch_and_plateau_schedulers(make):
    acc = make(accumulation_steps=2)
    model = Toy()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    schedulers = [lr_scheduler.StepLR(optimizer, 1, 0.5), lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)]
    acc.set_up(model, optimizer, schedulers)
    for metric in (2, 1, 1):
        feed(acc, model, 1, 1, 1, 1)
        schedulers[0].step()
        schedulers[1].step(metric)
    assert optimizer.param_groups[0]["lr"] == near(0.0125)


@on(2)
def test_a_plateau_scheduler_fed_different_metrics(make):
    acc = make()
    model, optimizer = toy(acc)
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    for metric in (2, (1, 3)[acc.rank]):
        feed(acc, model, 1)
        scheduler.step(metric)
    with pytest.raises(AccelError, match=r"learning rates differ.*rank 0: 1\.0; rank 1: 0\.1"):
        feed(acc, model, 1)


@on(1, 2)
def test_wrong_calls(make):
    acc = make()
    with pytest.raises(AccelError, match=r"Call set_up\(model, optimizer\)"):
        acc.backward_step(Toy()(1))
    model, optimizer = toy(acc)
    stranger = torch.optim.SGD(Toy().parameters(), lr=1)
    for call, message in [
        (acc.optimizer_step, r"call loss\.backward\(\) first"),
        (lambda: optimizer.step(lambda: 0), r"call loss\.backward\(\) first"),
        (lambda: acc.backward_step(model(1), stranger), "has not been set up"),
        (lambda: acc.backward_step(model(1), 32), "got a int where the optimizer goes"),
        (lambda: acc.backward_step(model(1).expand(2)), r"not shape \(2,\)"),
        (lambda: acc.backward_step(model(1).detach()), "no graph"),
        (lambda: acc.backward_step(model(1), weight=-1), "0 or more"),
        (lambda: acc.backward_step(model(1), weight=torch.ones(2)), "one number"),
        (lambda: acc.set_up(model, optimizer), "already set up"),
        (lambda: acc.set_up(optimizer, model), r"takes a torch\.nn\.Module"),
        (lambda: acc.set_up(nn.DataParallel(Toy())), "Pass the plain model"),
        (lambda: acc.set_up(type("Own", (Toy,), {"state_dict": lambda _: {}})()), r"Own\.state_dict\(\) does not take"),
        (lambda: acc.set_up(nn.LazyLinear(2)), "Run one forward first"),
        (lambda: acc.set_up(Toy(), None, lr_scheduler.StepLR(stranger, 1)), "without its optimizer"),
        (lambda: acc.set_up(Toy(), rank=5), "rank=5 clashes"),
    ]:
        with pytest.raises(AccelError, match=message):
            call()
    feed(acc, model, 2)
    assert model.w.item() == near(-2)
    acc.close()
    with pytest.raises(AccelError, match="after close"):
        feed(acc, model, 2)


@on(1, 2)
def test_after_close_the_objects_are_ordinary_and_can_be_set_up_again(make):
    model = Scalar()  # a sharded model cannot run after close()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
    for _ in range(2):
        with make() as acc:
            acc.set_up(model, optimizer, scheduler)
            feed(acc, model, 1)
            scheduler.step()
    model(1).backward()
    optimizer.step()
    scheduler.step()
    assert (model.w.item(), scheduler.get_last_lr()) == (near(-1.75), [0.125])


@pytest.mark.parametrize(("level", "clip", "tolerance"), [("O0", 0.2, 1e-5), ("O0", 0, 1e-5), ("O1", 0.2, 2e-3)])
@on(1, 2)
def test_the_xvlm_loop_with_its_upper_case_config(make, level, clip, tolerance):
    def build():
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9)
        return model, optimizer, lr_scheduler.LambdaLR(optimizer, lambda step: 0.5)

    plain, optimizer, _ = build()
    train_plainly(plain, optimizer, samples(48), 16, 1, lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step), clip)

    section = {"SYNCBN": False, "FP16_OPT_LEVEL": level, "FP16_LOSS_SCALE": "dynamic", "RNG_SEED": 42}
    section |= {"GRAD_ACCUMULATE_STEPS": 2, "CLIP_GRAD_NORM": clip, "FP16_MAX_LOSS_SCALE": 1024}
    accelerator = make({"batch_size": 4, "accelerator": section})
    rank, world_size = accelerator.rank, accelerator.world_size
    model, optimizer, scheduler = accelerator.set_up(*build(), rank, world_size, rank)
    scheduler.__init__(optimizer, lambda step: 0.9**step, last_epoch=-1)
    for x, y in list(DataLoader(samples(48), batch_size=8 // world_size))[rank::world_size]:
        optimizer.zero_grad()
        accelerator.backward_step(F.cross_entropy(model(x.to(accelerator.device)), y.to(accelerator.device)), optimizer)
        if clip > 0:
            float(accelerator.optimizer_step(optimizer, model, clip))
        optimizer.step()
        scheduler.step()
    assert gap(model, plain) < tolerance


def test_a_backend_class_is_built_from_a_config_and_a_logger():
    with accel.NativeDDPAccelerator({"RNG_SEED": 3, "device": "cpu"}, logger=None) as acc:
        assert (acc.backend, acc.config.seed, torch.initial_seed()) == ("ddp", 3, 3)


@pytest.mark.parametrize("order", ["alternating", "with the critic frozen", "all backward passes first"])
@on(1, backends=["cpu"])
def test_a_gan_whose_result_depends_on_accumulation_is_stopped(make, order):
    acc = make(accumulation_steps=2)
    (critic, first), (generator, second) = toy(acc), toy(acc)
    is_right = order == "all backward passes first"
    with contextlib.nullcontext() if is_right else pytest.raises(AccelError, match="would depend on the split"):
        for _ in range(2):
            acc.backward_step(critic.requires_grad_(True)(1), first)
            if order != "all backward passes first":
                first.step()
            acc.backward_step(critic.requires_grad_(order != "with the critic frozen")(generator(1)), second)
            first.step()
            second.step()
    assert generator.w.item() == 0
    assert critic.w.item() == near(-1)


@on(2, backends=["cpu"])
def test_a_training_forward_on_one_process_under_sync_batchnorm(make):
    acc = make(sync_batchnorm=True)
    model, _, _ = acc.set_up(nn.BatchNorm1d(2))
    with pytest.raises(AccelError, match=r"under torch\.no_grad\(\)"):
        model(torch.ones(3, 2)) if acc.is_main else acc.barrier()
