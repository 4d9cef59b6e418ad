"""The registry owns every method that accel replaces on a user's object."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR
from torch.utils.data import DataLoader, DistributedSampler

import accel
from accel.patching import MethodPatch, patches
from tests.support.pool import on
from tests.support.toys import Toy, feed, near

pytestmark = pytest.mark.torch_version


class Doubling(MethodPatch):
    method = "forward"

    def __call__(self, x):
        return self.original(x) * (2 if self.is_active else 1)


def test_install_suspend_and_undo():
    layer = nn.Identity()
    patch = patches.install(Doubling(layer))
    assert (layer(1), patches.find(layer, Doubling)) == (2, patch)
    with patches.suspended([layer], "forward"):
        assert layer(1) == 1
    with patches.uninstalled([layer], "forward"):
        assert "forward" not in vars(layer)
        layer.forward = library = lambda x: x + 10
    assert layer(1) == 22
    patches.undo(patch)
    assert (layer.forward, patches.find(layer, Doubling)) == (library, None)


def test_the_registry_keeps_nothing_alive():
    layer = nn.Identity()
    patches.install(Doubling(layer))
    reference = weakref.ref(layer)
    del layer
    gc.collect()
    assert reference() is None


def own_callables(objects):
    return {(id(member), name): value for member in objects for name, value in vars(member).items() if callable(value)}


@on(1, 2)
def test_every_replaced_method_is_registered(make):
    blocks = (nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)) for _ in range(2))
    model, sampler = nn.Sequential(*blocks), DistributedSampler(range(4), 1, 0)
    optimizer = torch.optim.SGD(model.parameters())
    scheduler = ExponentialLR(optimizer, 0.5)
    objects = [*model.modules(), optimizer, scheduler, sampler]
    before = own_callables(objects)
    acc = make(sync_batchnorm=True, activation_checkpointing=True)
    acc.set_up(model, optimizer, scheduler)
    acc.set_up_loader(DataLoader(range(4), sampler=sampler))
    replaced = {key for key, value in own_callables(objects).items() if before.get(key) is not value}
    assert replaced <= set(patches._latest)
    expected = {"forward", "step", "zero_grad", "add_param_group", "state_dict", "set_epoch", "__reduce_ex__"}
    on_shards = {"_apply", "__getstate__", "load_state_dict"}
    assert {name for _, name in replaced} == expected | (on_shards if acc.is_sharded else set())


def test_close_frees_an_optimizer_whose_step_the_script_has_wrapped():
    model = Toy()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    with accel.get_accelerator("cpu") as acc:
        acc.set_up(model, optimizer)
        patched = optimizer.step
        optimizer.step = lambda: patched()
        feed(acc, model, 1)
    model(2).backward()
    optimizer.step()
    assert model.w.item() == near(-3)


def test_a_later_accelerator_takes_over_from_one_that_was_never_closed():
    model = Toy()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    scheduler = ExponentialLR(optimizer, 0.5)
    earlier = accel.get_accelerator("cpu", accumulation_steps=9)
    earlier.set_up(model, optimizer, scheduler)
    with accel.get_accelerator("cpu", accumulation_steps=2) as acc:
        acc.set_up(model, optimizer, scheduler)
        earlier.close()
        for _ in range(4):
            acc.backward_step(model(1))
            optimizer.step()
            scheduler.step()
    assert model.w.item() == near(-1.5)


def test_a_scheduler_whose_step_the_script_wraps_or_replaces(tmp_path):
    model, calls = Toy(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    scheduler = ExponentialLR(optimizer, 0.5)
    with accel.get_accelerator("cpu", accumulation_steps=2) as acc:
        acc.set_up(model, optimizer, scheduler)
        patched = scheduler.step
        scheduler.step = lambda: calls.append(patched())
        for _ in range(4):
            feed(acc, model, 1)
            scheduler.step()
        acc.load(acc.save(tmp_path))
    optimizer.step()
    scheduler.step()
    assert (len(calls), scheduler.get_last_lr()) == (3, [0.125])

    with accel.get_accelerator("cpu") as acc:
        acc.set_up(model, optimizer, scheduler)
        feed(acc, model, 1)
        scheduler.step = print
        gc.collect()
        with pytest.raises(accel.AccelError, match=r"ExponentialLR\.step was replaced after set_up"):
            acc.save(tmp_path)


def test_a_forward_that_is_a_property_gets_its_precision():
    class Delegating(nn.Module):
        forward = property(lambda self: self.inner.forward, lambda self, new: setattr(self.inner, "forward", new))

    model, seen = Delegating(), []
    model.inner = nn.Sequential(nn.Linear(1, 1))
    model.inner[0].register_forward_hook(lambda *arguments: seen.append(arguments[2].dtype))
    with accel.get_accelerator("cpu", precision="bf16") as acc:
        acc.set_up(model)[0](torch.ones(1))
    assert seen == [torch.bfloat16]


@pytest.mark.parametrize(
    "config", [{}, {"precision": "bf16", "activation_checkpointing": True, "sync_batchnorm": True}]
)
@on(2, backends=["cpu", "ddp"])
def test_a_saved_or_copied_model_is_an_ordinary_one(make, config):
    def build():
        return nn.Sequential(*(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)) for _ in range(2)))

    acc, model, x = make(**config), build(), torch.randn(4, 2)
    acc.set_up(model, torch.optim.SGD(model.parameters(), lr=0.1))
    acc.backward_step(model(x).square().mean())
    acc.optimizer_step()
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    with torch.serialization.safe_globals([nn.Sequential, nn.Linear, nn.BatchNorm1d]):
        loaded = torch.load(file, weights_only=True)
    (plain := build()).load_state_dict(model.state_dict())
    for clone in (loaded, copy.deepcopy(model)):
        assert [vars(module).keys() for module in clone.modules()] == [
            vars(module).keys() for module in plain.modules()
        ]
        assert torch.equal(clone(x), plain(x))
    assert isinstance(model.forward, MethodPatch)


def test_a_copy_keeps_the_scripts_own_forward():
    layer = nn.Identity()
    layer.forward = abs
    patches.install(Doubling(layer))
    assert (layer(-1), vars(copy.deepcopy(layer))["forward"]) == (2, abs)


def test_copies_of_a_module_that_copies_its_attributes_itself_are_their_own():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(1, 1))
    patches.install(Doubling(layer))
    clone = copy.deepcopy(copy.deepcopy(layer))
    assert clone.forward.__self__ is clone.__reduce_ex__.__self__ is clone
