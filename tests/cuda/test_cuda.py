"""accel on CUDA gives what plain PyTorch does on the CPU."""

import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from accel.tools.check import run_scenario
from accel.tools.scenarios import SCENARIOS
from tests.support.pool import CUDA_BACKENDS, GPUS, gpu_only, on
from tests.support.toys import gap, mlp, near, samples, train, train_plainly

on_gpus = on(1, 2, backends=["ddp-cuda"])
on_every_backend = on(1, 2, backends=CUDA_BACKENDS)


@pytest.mark.parametrize("name", [scenario.name for scenario in SCENARIOS])
@on_every_backend
def test_conformance(make, name):
    result = run_scenario(next(scenario for scenario in SCENARIOS if scenario.name == name), make)
    assert result.passed, result


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 0.01), ("mixed", 0.02)])
@on_every_backend
def test_matches_a_plain_loop_on_the_cpu(make, precision, tolerance):
    plain, model = mlp(), mlp()
    train_plainly(plain, torch.optim.SGD(plain.parameters(), lr=0.1, momentum=0.9), samples(50), 24, clip=0.3)
    acc = make(precision=precision, max_loss_scale=1024, global_batch_size=24, clip_grad_norm=0.3)
    assert acc.device == torch.device("cuda", acc.local_rank)
    assert acc.world_size == 1 or not GPUS or torch.distributed.get_backend() == "nccl"
    acc.set_up(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9))
    train(acc, model, acc.set_up_loader(DataLoader(samples(50), batch_size=4)))
    assert gap(model, plain) < tolerance


@pytest.mark.parametrize(("on_nonfinite", "reads_per_update"), [("skip", 1), ("ignore", 0)])
@on_every_backend
def test_host_reads_per_update(make, on_nonfinite, reads_per_update):
    acc = make(on_nonfinite=on_nonfinite, accumulation_steps=2, clip_grad_norm=1)
    model = mlp()
    acc.set_up(model, torch.optim.AdamW(model.parameters()))
    loader = acc.set_up_loader(DataLoader(samples(48), batch_size=4))

    def epoch():
        for x, y in loader:
            acc.backward_step(model(x).square().mean(), weight=(y >= 0).sum())
            acc.optimizer_step()

    epoch()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            epoch()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (
        sum("synchronizing" in str(warning.message) for warning in caught)
        == reads_per_update * loader.updates_per_epoch
    )


@on_gpus
def test_sync_batchnorm(make):
    acc = make(sync_batchnorm=True)
    layer, _, _ = acc.set_up(nn.BatchNorm1d(1, momentum=1))
    layer(acc.to_device(torch.tensor([[0.0], [2.0], [4.0], [6.0]]).chunk(acc.world_size)[acc.rank]))
    assert (layer.running_mean.item(), layer.running_var.item()) == near((3, 20 / 3))


@on_gpus
def test_optimizer_state_moves_between_the_fused_update_and_plain_pytorch(make):
    plain, model = mlp(), mlp()
    optimizer, ours = (torch.optim.AdamW(module.parameters()) for module in (plain, model))
    train_plainly(plain, optimizer, samples(48), 24, epochs=2)
    train_plainly(model, ours, samples(48), 24, epochs=1)
    acc = make(global_batch_size=24)
    acc.set_up(model, ours)
    train(acc, model, acc.set_up_loader(DataLoader(samples(48), batch_size=4)), epochs=1)
    assert gap(model, plain) < 1e-5
    optimizer.load_state_dict(acc.state_dict(ours))
    train_plainly(plain, optimizer, samples(48), 24, epochs=1)


@pytest.mark.parametrize(
    ("config", "tolerance"),
    [
        pytest.param({"compile": {"mode": "reduce-overhead"}}, 1e-5, marks=gpu_only),
        ({"gradient_compression": "bf16"}, 0.01),
    ],
)
@on_gpus
def test_cuda_graphs_and_compression_under_accumulation(make, config, tolerance):
    plain, model = mlp(), mlp()
    train_plainly(plain, torch.optim.SGD(plain.parameters(), lr=0.1), samples(96), 24)
    acc = make(global_batch_size=24, **config)
    acc.set_up(model, torch.optim.SGD(model.parameters(), lr=0.1))
    train(acc, model, acc.set_up_loader(DataLoader(samples(96), batch_size=4)))
    assert gap(model, plain) < tolerance
