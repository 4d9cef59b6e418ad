"""accel on a simulated device that is not CUDA, and that it knows only through `torch.accelerator`."""

import argparse
import copy
import logging
import os
import types
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import accel
from accel import torch_private
from accel.backends import gpu
from accel.runner import EmptyCache
from accel.tools.check import run_scenario
from accel.tools.scenarios import SCENARIOS
from tests.support.pool import CHIP_BACKENDS, on
from tests.support.simulated_cuda import meter
from tests.support.toys import gap, mlp, samples, train, train_plainly

on_every_layout = on(1, 2, backends=CHIP_BACKENDS)
alone, on_two = on(1, backends=["ddp-chip"]), on(2, backends=["ddp-chip"])


@alone
def test_the_device_is_strict(make):
    as_accel = {"__name__": "accel.backends", "torch": torch}
    for call in ("cuda.is_available()", "chip.set_device(0)", "chip.synchronize()", "chip.get_rng_state()"):
        with pytest.raises(pytest.fail.Exception):
            eval(f"torch.{call}", as_accel)
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="chip") + torch.ones(2)


@on_every_layout
def test_conformance(make):
    failed = [str(result) for scenario in SCENARIOS if not (result := run_scenario(scenario, make)).passed]
    assert not failed, "\n".join(failed)


@on(1, 2, backends=["ddp-chip"])
def test_auto_takes_it_with_its_own_process_group(make):
    logger = mock.Mock(logging.Logger)
    with accel.get_accelerator(None, logger, precision="mixed", timeout=60) as acc:
        assert (acc.backend, acc.device) == ("ddp", torch.device("chip", acc.local_rank))
        assert torch.accelerator.current_device_index() == acc.local_rank
        if acc.is_main:
            over = "over chip_dist, " if acc.world_size > 1 else ""
            assert logger.info.call_args.args[0].endswith(f"device chip:0, {over}precision bf16")
    counts = [
        accel.NativeDDPAccelerator.device_count(accel.Config(device=backend)) for backend in ("auto", "chip", "chip:1")
    ]
    assert counts == [8, 8, None]


@alone
def test_naming_a_device(make):
    with accel.get_accelerator(argparse.Namespace(device=torch.device("chip", 3), lr=1)) as acc:
        assert acc.to_device(torch.ones(1)).device == torch.device("chip", 3)
    with pytest.raises(accel.ConfigError, match=r"one of cuda, .*, chip,"):
        make(device="chpi")
    for config, message in [
        ({"device": "chip:8"}, "shows 8 .* Choose an index below 8"),
        ({"device": "cuda"}, "accelerator here is chip"),
        ({"backend": "apex"}, "need CUDA"),
    ]:
        with pytest.raises(accel.BackendUnavailableError, match=message):
            make(**config)


@alone
def test_an_accelerator_that_is_absent_does_not_hide_the_gpus_in_silence(make):
    with mock.patch.object(torch.chip, "is_available", return_value=False):
        assert make(device="auto").device.type == "cpu"
        with pytest.raises(accel.BackendUnavailableError, match="sees no such device"):
            make()
        with_gpus = mock.Mock(accelerator=torch.accelerator, chip=torch.chip)  # its torch.cuda says yes to all
        with mock.patch.object(gpu, "torch", with_gpus), pytest.raises(accel.BackendUnavailableError, match="GPUs"):
            make(device="auto")


@on_two
def test_a_runtime_that_binds_each_process_to_a_device(make):
    torch.accelerator.set_device_index(bound := 5)
    with mock.patch.object(torch.accelerator, "set_device_index", side_effect=ValueError("bound")):
        with pytest.raises(accel.BackendUnavailableError, match=r"cannot use chip:[01] \(bound\)"):
            make(device=f"chip:{os.environ['RANK']}")
        with pytest.warns(UserWarning, match="takes chip:5"):
            assert make().device.index == bound


@on_two
def test_a_device_with_no_process_group_is_for_one_process(make):
    """As Apple's GPU is, for which torch names gloo."""
    with mock.patch.dict(dist.Backend.default_device_backend_map, chip="gloo"):
        assert accel.NativeDDPAccelerator.device_count(accel.Config()) == 1
        with pytest.raises(accel.BackendUnavailableError, match="Start one process"):
            make()
        with pytest.warns(UserWarning, match="train on the CPU"):
            assert make(device="auto").device.type == "cpu"
    with pytest.raises(accel.BackendUnavailableError, match="no process group here"):
        make()  # the one that is open now is gloo


@on(2, backends=CHIP_BACKENDS)
def test_a_process_that_fails_aborts_its_process_group(make):
    abort = mock.patch.object(torch_private, "abort_process_groups", wraps=torch_private.abort_process_groups)
    with abort as aborted, pytest.raises(KeyError), make():
        raise KeyError
    assert (aborted.called, dist.is_initialized()) == (True, False)


@pytest.mark.parametrize(("name", "fused"), [("AdamW", {"_fused_adamw_"}), ("Adam", {"_fused_adam_"}), ("SGD", set())])
@on(1, 2, backends=["ddp-chip"])
def test_only_a_fused_kernel_that_scales_is_used_and_an_update_waits_once(make, name, fused):
    plain, model, optimizer = mlp(), mlp(), getattr(torch.optim, name)
    train_plainly(plain, optimizer(plain.parameters(), lr=0.01), samples(96), 24, epochs=2, clip=0.1)
    acc = make(global_batch_size=24, clip_grad_norm=0.1)
    acc.set_up(model, optimizer(model.parameters(), lr=0.01))
    loader = acc.set_up_loader(DataLoader(samples(96), batch_size=4))
    train(acc, model, loader, epochs=1)
    with meter.measure() as reading:
        for x, y in loader:
            acc.backward_step(nn.functional.cross_entropy(model(x), y))
            acc.optimizer_step()
    assert {op for op in reading.launches if op.startswith("_fused")} == fused
    assert len(reading.waits) == loader.updates_per_epoch, reading.waits
    assert gap(model, plain) < 1e-5


@pytest.mark.parametrize("moved_by_the_script", [False, True])
@on_every_layout
def test_parameters_stay_the_optimizers_wherever_they_start(make, moved_by_the_script):
    acc = make(seed=0)
    model = nn.ModuleList([nn.RNN(3, 3), nn.Linear(3, 3), nn.Linear(3, 3)])
    plain, x = copy.deepcopy(model), torch.randn(4, 3)
    model.to(acc.device if moved_by_the_script else "cpu")
    for module in (model, plain):
        module[2].weight = module[1].weight
    plain[2](plain[1](plain[0](x)[0])).square().mean().backward()
    torch.optim.SGD(plain.parameters(), lr=1).step()
    acc.set_up(model, torch.optim.SGD(model.parameters(), lr=1))
    acc.backward_step(model[2](model[1](model[0](acc.to_device(x))[0])).square().mean())
    acc.optimizer_step()
    assert gap(acc.state_dict(model), plain) < 1e-5


@alone
def test_precision_follows_what_the_device_has(make):
    def dtype_of_a_matmul(precision):
        with make(precision=precision) as acc, acc.autocast():
            return (torch.ones(2, 2, device=acc.device) @ torch.ones(2, 2, device=acc.device)).dtype

    assert [*map(dtype_of_a_matmul, ("mixed", "fp16", "fp32"))] == [torch.bfloat16, torch.float16, torch.float32]
    only_emulated, none = (lambda including_emulation: including_emulation), (lambda: False)
    with mock.patch.object(torch.chip, "is_bf16_supported", only_emulated, create=True):
        assert [*map(dtype_of_a_matmul, ("mixed", "bf16"))] == [torch.float16, torch.bfloat16]
    with (
        mock.patch.object(torch.chip, "is_bf16_supported", none, create=True),
        pytest.raises(accel.BackendUnavailableError, match="has no bf16-true"),
    ):
        make(precision="bf16-true")
    with mock.patch.object(torch.chip, "get_amp_supported_dtype", return_value=[torch.float16]):
        assert dtype_of_a_matmul("mixed") == torch.float16
        with pytest.raises(accel.BackendUnavailableError, match=r"no autocast to bf16. Use precision: fp16 or fp32"):
            make(precision="bf16")


@alone
def test_a_generator_that_only_the_modules_functions_reach(make):
    """As on Apple's GPU."""
    generators = torch.chip.default_generators
    functions = {
        "default_generators": (),
        "get_rng_state": lambda device: generators[device.index].get_state(),
        "manual_seed": lambda seed: generators[torch.accelerator.current_device_index()].manual_seed(seed),
    }
    with mock.patch.dict(vars(torch.chip), functions):
        for scenario in (
            scenario for scenario in SCENARIOS if scenario.name.startswith(("shuffle", "a stop and resume"))
        ):
            assert (result := run_scenario(scenario, lambda **config: make(device="chip:2", **config))).passed, result
        del torch.chip.manual_seed
        with pytest.raises(accel.BackendUnavailableError, match="neither default_generators nor manual_seed"):
            make()


@alone
def test_batches_are_pinned_where_the_device_can(make):
    for refusal, waits in [(nullcontext(), 0), (mock.patch("torch.Tensor.pin_memory", side_effect=RuntimeError), 1)]:
        with refusal, make() as acc:
            with meter.measure() as reading:
                moved = acc.to_device(torch.arange(3))
            assert (len(reading.waits), moved.tolist()) == (waits, [0, 1, 2])


@alone
def test_memory(make):
    acc = make()
    torch.empty(10**7, device=acc.device)
    assert 4e7 <= acc.peak_memory() < 4.1e7
    with mock.patch.object(torch.accelerator, "memory_stats", side_effect=RuntimeError):
        assert acc.peak_memory() is None
    with mock.patch.object(torch.accelerator, "empty_cache") as empty_cache:
        EmptyCache(every=1).on_update(types.SimpleNamespace(acc=acc, updates=1))
    empty_cache.assert_called_once()


@alone
def test_the_check_allows_for_rounding_only_where_matmuls_round(make):
    scenario = next(scenario for scenario in SCENARIOS if scenario.arithmetic == "matmul")
    assert run_scenario(scenario, make).tolerance == 1e-5
    with mock.patch("torch.Tensor.__matmul__", lambda a, b: torch.mm(a.bfloat16(), b.bfloat16()).float()):
        assert run_scenario(scenario, make).tolerance == 1e-2
