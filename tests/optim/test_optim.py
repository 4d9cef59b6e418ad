"""The optimizer recipes."""

import argparse
import copy
import math

import pytest
import torch
import yaml
from torch import nn
from torch.utils.data import DataLoader

from accel import ConfigError
from accel.optim import (
    LAMB,
    build_optimizer,
    build_scheduler,
    decouple_weight_decay,
    freeze,
    param_groups,
    warmup_schedule,
)
from tests.support.pool import on
from tests.support.toys import Toy, feed, gap, mlp, near, samples, train, train_plainly


class OwnRMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(4))


def network():
    layers = {"embed": nn.Embedding(5, 4), "conv": nn.Conv1d(1, 1, 1), "bn": nn.BatchNorm1d(4), "rms": OwnRMSNorm()}
    model = nn.ModuleDict(layers | {"rnn": nn.RNN(4, 4), "head": nn.Linear(4, 5, bias=False)})
    model["head"].weight = model["embed"].weight
    return model


@pytest.mark.parametrize(
    ("exempt", "decayed"),
    [
        (("bias", "norm"), ["embed.weight", "conv.weight", "rnn.weight_ih_l0", "rnn.weight_hh_l0"]),
        (("bias", "norm", "embedding", "*_hh_*"), ["conv.weight", "rnn.weight_ih_l0"]),
        (("head", "rnn", "b?", "conv.bias"), ["conv.weight", "rms.gain"]),
    ],
)
def test_param_groups(exempt, decayed):
    model = network()
    names = {parameter: name for name, parameter in model.named_parameters()}
    first, second = param_groups(model, 0.1, exempt)
    assert ([names[param] for param in first["params"]], first["weight_decay"], second["weight_decay"]) == (
        decayed,
        0.1,
        0,
    )
    assert len(first["params"]) + len(second["params"]) == len(names)


def test_freeze():
    model = network()
    with pytest.raises(ConfigError, match=r"'cnv' matches no parameter\. Did you mean 'conv'"):
        freeze(model, ["rnn", "cnv"])
    assert freeze(torch.compile(model), ["conv", "head.*"]) == ["conv.weight", "conv.bias", "head.weight"]
    assert [name for name, param in model.named_parameters() if not param.requires_grad] == [
        "embed.weight",
        "conv.weight",
        "conv.bias",
    ]


def test_lamb_matches_torch_optimizers():
    import torch_optimizer

    theirs, ours = mlp(), mlp()
    nn.init.zeros_(theirs[3].bias), nn.init.zeros_(ours[3].bias)
    train_plainly(theirs, torch_optimizer.Lamb(theirs.parameters(), lr=0.02, weight_decay=0.1), samples(50), 10)
    train_plainly(ours, LAMB(ours.parameters(), lr=0.02, weight_decay=0.1, bias_correction=False), samples(50), 10)
    assert gap(ours, theirs) < 1e-6 < 0.05 < gap(ours, mlp())


def test_lambs_first_step_on_paper():
    # Corrected, Adam's direction is (1, -1). With decay it is (2.5, 1), and it is scaled to 0.1 times |w| = 5.
    w = nn.Parameter(torch.tensor([3.0, 4.0]))
    w.grad = torch.tensor([2.0, -7.0])
    LAMB([w], lr=0.1, eps=0, weight_decay=0.5).step()
    assert w.tolist() == near([3 - 0.5 * 2.5 / math.hypot(2.5, 1), 4 - 0.5 / math.hypot(2.5, 1)])


@on(1, 2)
def test_decoupled_adam_is_adamw_also_across_a_resume(make, tmp_path):
    plain = mlp()
    train_plainly(plain, torch.optim.AdamW(param_groups(plain, 0.5), lr=0.01), samples(50), 8)
    for epochs in (1, 2):
        acc, model = make(global_batch_size=8), mlp()
        acc.set_up(model, decouple_weight_decay(torch.optim.Adam(param_groups(model, 0.5), lr=0.01)))
        loader = acc.set_up_loader(DataLoader(samples(50), batch_size=2))
        acc.load(tmp_path)
        train(acc, model, loader, epochs)
        acc.save(tmp_path)
    assert gap(model, plain) < 1e-5


@on(1)
def test_decoupled_decay_comes_only_with_an_update_and_spares_frozen_parameters(make):
    acc, model = make(accumulation_steps=2), nn.ModuleList([Toy(8), Toy(8)])
    optimizer = build_optimizer(model, name="torch.optim.Rprop", lr=0.5, weight_decay=1, decouple=True, freeze="1")
    acc.set_up(model, optimizer)
    feed(acc, lambda x: model[0](x) + model[1](x), 0, math.inf, 0, 0, 0)
    assert ([part.w.item() for part in model], optimizer.state_dict()["param_groups"][0]["weight_decay"]) == ([4, 8], 1)


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({"decay": "linear", "warmup": 2}, [0.5, 1, 1, 0.75, 0.5, 0.25, 0, 0]),
        ({"warmup": 0.5, "floor": 0.2}, [1 / 3, 2 / 3, 1, 1, 0.8, 0.4, 0.2, 0.2]),
        ({"decay": "polynomial", "warmup": 4, "power": 3, "floor": 0.2}, [0.25, 0.5, 0.75, 1, 1, 0.3, 0.2, 0.2]),
    ],
)
def test_schedules(options, rates):
    optimizer = torch.optim.SGD([{"params": Toy().parameters()}, {"params": Toy().parameters(), "lr": 10}], lr=1)
    scheduler = warmup_schedule(optimizer, 6, **options)
    for rate in rates:
        assert scheduler.get_last_lr() == near([rate, 10 * rate])
        optimizer.step()
        scheduler.step()
        scheduler.load_state_dict(copy.deepcopy(scheduler.state_dict()))


def test_building_from_a_config():
    cfg = yaml.safe_load("""
        Optimizer: {NAME: lamb, lr: 3e-4, betas: [0.8, 9e-1], weight-decay: 1e-1, exempt: embedding, freeze: [rnn]}
        scheduler: {name: Linear, warmup: 2e-1}
    """)
    model = network()
    optimizer = build_optimizer(model, cfg, eps=1e-3)
    scheduler = build_scheduler(optimizer, cfg, total_steps=10)
    first, second = optimizer.param_groups
    assert (type(optimizer), first["betas"], first["eps"], first["weight_decay"]) == (LAMB, (0.8, 0.9), 1e-3, 0.1)
    assert (len(second["params"]), model["rnn"].bias_hh_l0.requires_grad) == (1, False)
    assert scheduler.get_last_lr() == near([1.5e-4] * 2)
    flat = build_optimizer(model, argparse.Namespace(name="run 7", optimizer="SGD", lr=0.3, momentum=0.9, epochs=2))
    assert (type(flat), flat.defaults["lr"], flat.defaults["momentum"]) == (torch.optim.SGD, 0.3, 0.9)
    assert build_optimizer(model).param_groups[0]["weight_decay"] == 0.01
    assert type(build_optimizer(model, "fused_adam")).__module__.startswith("apex.optimizers")


ADAM = {"lr": 0.5, "weight_decay": 0.25, "betas": (0.8, 0.95), "eps": 1e-6}


@pytest.mark.parametrize(
    "cfg",
    [
        yaml.safe_load("""
            SOLVER:
              NAME: TrainValSolver
              OPTIMIZER: {NAME: Adam, LEARNING_RATE: 5e-1, BETAS: [0.8, 0.95], EPS: 1e-6, WEIGHT_DECAY: 0.25}
        """),
        {"optimizer": {"opt": "adam", **ADAM}, "epochs": 3},
        {"opt": "adam", **ADAM},
        {"opt": {"type": "Adam", "beta1": 0.8, "beta2": 0.95, "epsilon": 1e-6}, "learning_rate": 0.5, "wd": 0.25},
        {"optimizer": "Adam", "optim": ADAM},
        argparse.Namespace(optimizer="Adam", opt="options.yaml", base_lr=9, **ADAM),
        argparse.Namespace(opt="adam", learning_rate=0.5, wd=0.25, opt_betas=[0.8, 0.95], opt_eps=1e-6, type="ssl"),
        {"optimizer": "Adam", "learning_rate": 0.5, "adam_beta1": 0.8, "adam_beta2": 0.95, "wd": 0.25, "eps": 1e-6},
    ],
)
def test_other_libraries_spellings_of_an_optimizer(cfg):
    optimizer = build_optimizer(network(), cfg)
    assert (type(optimizer), {key: optimizer.param_groups[0][key] for key in ADAM}) == (torch.optim.Adam, ADAM)


def test_a_multiple_of_the_rate_for_some_parameters():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    model.init_params = ["1.weight", "1.bias"]
    for lr_mult in (2, {"1": "2"}):
        optimizer = build_optimizer(model, {"optimizer": {"opt": "adamW", "lr": "1e-1", "lr_mult": lr_mult}})
        found = {
            param: (group["lr"], group["weight_decay"]) for group in optimizer.param_groups for param in group["params"]
        }
        assert [found[param] for param in model.parameters()] == [(0.1, 0.01), (0.1, 0), (0.2, 0.01), (0.2, 0)]
    assert build_optimizer(model, {"vision_lr": 1, "lr": 2}, vision_lr=None, lr=None).defaults["lr"] == 2


@pytest.mark.parametrize(
    ("cfg", "rates"),
    [
        ({"schedular": {"sched": "linear", "lr": 2, "epochs": 5, "num_warmup_steps": 0.5}}, [1, 2, 2, 1, 0]),
        ({"LR_SCHEDULER": {"NAME": "CosineAnnealingLR", "T_MAX": 200.0, "ETA_MIN": 1}}, [2, 1.85355, 1.5, 1.14645, 1]),
        (
            argparse.Namespace(lr_scheduler_type="linear", warmup_steps=0, warmup_ratio=0.5, max_steps=-1),
            [1, 2, 2, 1, 0],
        ),
        (argparse.Namespace(sched="linear", epochs=10, warmup_epochs=5, min_lr=1, lr=7), [1, 2, 2, 1.5, 1]),
        (argparse.Namespace(lr_scheduler="constant_with_warmup", lr_warmup_steps=2), [1, 2, 2, 2, 2]),
    ],
)
def test_other_libraries_spellings_of_a_schedule(cfg, rates):
    optimizer = torch.optim.SGD(Toy().parameters(), lr=2)
    scheduler = build_scheduler(optimizer, cfg, total_steps=4)
    for rate in rates:
        assert scheduler.get_last_lr() == pytest.approx([rate], abs=1e-5)
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize(
    ("cfg", "message"),
    [
        ({"name": "AdamX"}, "no optimizer 'AdamX'. Did you mean 'AdamW'"),
        ({"name": "torch.optim.Adamm"}, "Cannot import the optimizer"),
        ({"name": "os.getpid"}, "not an optimizer"),
        ({"beta": 0.9}, "Unknown key 'beta'.*Did you mean 'betas'"),
        ({"lr": 1, "learning_rate": 2}, "lr is given twice"),
        ({"opt": "adamW", "lr": 1, "lr_mult": 2}, "does not say which parameters"),
        ({"opt": "adamW", "vision_lr": 1}, "Unknown key 'vision_lr'"),
        ({"scheduler": {"lr": 3}}, "is not the optimizer's"),
        ({"scheduler": {"warmup_epochs": 3}}, "needs epochs"),
        ({"lr": -1}, "Invalid learning rate"),
        ({"exempt": "norms"}, "Did you mean 'norm'"),
        ({"name": "torch.optim.Rprop", "weight_decay": 1}, "Set decouple: true"),
        ({"scheduler": "cosin"}, "Did you mean 'cosine'"),
        ({"scheduler": {"warmup": 11}}, "does not fit 10 updates"),
        ({"scheduler": {"flor": 0}}, "Did you mean 'floor'"),
    ],
)
def test_bad_settings(cfg, message):
    with pytest.raises(ConfigError, match=message):
        build_scheduler(build_optimizer(network(), {} if "scheduler" in cfg else cfg), cfg, total_steps=10)


@pytest.mark.parametrize(("use", "expected"), [("subclass", 0.9), ("closure", 0.9), ("skipped by a scaler", 1)])
def test_decoupled_decay_in_plain_pytorch(use, expected):
    class Subclass(torch.optim.Adam):
        def step(self, closure=None):
            return super().step(closure)

    w = nn.Parameter(torch.ones(()))
    optimizer = torch.optim.Adam([w], lr=0.1, weight_decay=1, fused=True)
    optimizer = decouple_weight_decay(Subclass([w], lr=0.1, weight_decay=1) if use == "subclass" else optimizer)
    if use == "closure":
        optimizer.step(lambda: (w * 0).backward())
    else:
        scaler = torch.amp.GradScaler("cpu", enabled=use != "subclass")
        scaler.scale(w * (0 if use == "subclass" else math.inf)).backward()
        scaler.step(optimizer)
    assert (w.item(), optimizer.param_groups[0]["weight_decay"]) == near((expected, 1))


@on(1, 2, backends=["cpu", "fsdp"])
def test_decoupled_decay_reaches_fp16_weights_that_are_stepped_in_fp32(make):
    acc, model = make(precision="fp16-true", loss_scale=1), Toy(2.0)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.5, weight_decay=0.5)
    acc.set_up(model, decouple_weight_decay(optimizer))
    feed(acc, model, 0.0)
    assert model.w.item() == 1.5
