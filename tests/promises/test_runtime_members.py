"""Each member of a runtime that docs/new-backend.md lists is obeyed, whoever made the runtime."""

import logging
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import accel
from accel.tools.check import run_scenario
from accel.tools.scenarios import SCENARIOS
from tests.support.pool import on
from tests.support.toys import gap, mlp, samples, train, train_plainly

METHODS = ["resolve_precision", "place", "to_device", "sync", "seed_device", "rng_state", "set_rng_state"]
METHODS += ["all_sum", "broadcast", "peak_memory", "describe", "close"]
CLASSES = {"cpu": accel.CPUAccelerator, "ddp": accel.NativeDDPAccelerator, "fsdp": accel.FSDPAccelerator}


def noting(calls, name, method):
    def call(*arguments):
        calls.add(name)
        return method(*arguments)

    return call


def use_everything(acc, directory):
    """Returns the methods that must have been called."""
    plain, model = mlp(), mlp()
    model.register_parameter("whole", nn.Parameter(torch.zeros(())))  # fsdp sums and broadcasts a scalar too
    plain.register_parameter("whole", nn.Parameter(torch.zeros(())))
    for network in (plain, model):
        network.register_forward_hook(lambda module, _, output: output * (1 + module.whole))
    train_plainly(plain, torch.optim.SGD(plain.parameters(), lr=0.1), samples(16), 8)
    acc.set_up(model, torch.optim.SGD(model.parameters(), lr=0.1))
    train(acc, model, acc.set_up_loader(DataLoader(samples(16), batch_size=4)))
    acc.load(acc.save(directory))
    assert acc.peak_memory() > 0
    assert gap(acc.state_dict(model), plain) < 1e-5
    acc.close()
    return set(METHODS) - (set() if acc.is_main else {"describe"})  # only rank 0 logs the start line


@on(2, backends=["cpu"])
def test_a_subclass_overrides_each_method(make, tmp_path):
    calls = set()
    overrides = {name: noting(calls, name, getattr(accel.DistributedRuntime, name)) for name in METHODS}
    runtime_class = type("Noting", (accel.DistributedRuntime,), overrides)

    class Mine(accel.Accelerator):
        backend = "mine"

        def open_runtime(self, config, ranks):
            runtime = runtime_class(config, ranks)
            assert (runtime.config, runtime.ranks.world_size, runtime.ranks.local_rank) == (config, 2, ranks.rank)
            return runtime

    make()
    assert use_everything(Mine({"timeout": 60}), tmp_path) == calls


@on(2, backends=CLASSES)
def test_a_built_in_backends_runtime_can_be_read_and_changed(make, tmp_path):
    calls = set()

    class Mine(CLASSES[make().backend]):
        def open_runtime(self, config, ranks):
            runtime = super().open_runtime(config, ranks)
            assert isinstance(runtime, accel.DistributedRuntime)
            assert (runtime.device.type, runtime.transport, runtime.config) == ("cpu", "gloo", config)
            for name in METHODS:
                setattr(runtime, name, noting(calls, name, getattr(runtime, name)))
            return runtime

    assert use_everything(Mine({"timeout": 60, "device": "cpu"}), tmp_path) == calls


def test_a_subclass_is_free_to_use_any_other_name():
    documented = {*METHODS, "config", "ranks", "device", "transport", "fused_updates", "matmul_rounding"}
    with RoughAccelerator() as acc:
        others = set(dir(acc._runtime)) - documented
    assert [name for name in others if not name.startswith(("__", "accel_", "_accel_"))] == []


@on(2, backends=["cpu"])
def test_a_small_models_gradients_go_through_an_overridden_sum(make):
    summed = []

    class Counting(accel.DistributedRuntime):
        def all_sum(self, call, tensors):
            summed.extend(tensor.numel() for tensor in tensors)
            super().all_sum(call, tensors)

    class Mine(accel.CPUAccelerator):
        def open_runtime(self, config, ranks):
            return Counting(config, ranks)

    make()
    with Mine({"timeout": 60}) as acc:
        model = mlp()
        acc.set_up(model, torch.optim.SGD(model.parameters(), lr=0.1))
        train(acc, model, acc.set_up_loader(DataLoader(samples(8), batch_size=4)))
    assert sum(summed) >= sum(param.numel() for param in model.parameters())


class Rough(accel.DistributedRuntime):
    matmul_rounding = 0.25

    def place(self, model):
        self.fused_updates = False

    def resolve_precision(self, name):
        return "fp16" if name == "mixed" else name

    def describe(self):
        return [*super().describe(), "a rough chip"]

    def peak_memory(self):
        return 7


class RoughAccelerator(accel.Accelerator):
    backend = "rough"

    def open_runtime(self, config, ranks):
        return Rough(config, ranks)


def test_what_a_subclass_says_is_used(caplog):
    with caplog.at_level(logging.INFO), RoughAccelerator({"precision": "mixed"}) as acc:
        assert caplog.messages == ["accel: backend rough, 1 process, device cpu, a rough chip, precision fp16"]
        assert acc.peak_memory() == 7
    scenario = next(scenario for scenario in SCENARIOS if scenario.arithmetic == "matmul")
    with torch.profiler.profile() as profile:
        assert run_scenario(scenario, lambda **config: RoughAccelerator(config)).tolerance == 0.25
    assert not any("_fused_" in event.name for event in profile.events())


def test_a_runtime_is_closed_if_it_refuses_the_precision():
    refusing = mock.patch.object(Rough, "resolve_precision", side_effect=accel.ConfigError("no such precision"))
    with refusing, mock.patch.object(Rough, "close") as close, pytest.raises(accel.ConfigError, match="no such"):
        RoughAccelerator()
    close.assert_called_once()
