"""Meshes on four CUDA devices."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.backends.mesh.models import LAYOUTS, meshed, net
from tests.support.pool import on, simulated_only
from tests.support.simulated_cuda import meter
from tests.support.toys import gap, samples, train, train_plainly

on_four_devices = on(4, backends=["fsdp-cuda"])


@pytest.mark.parametrize("layout", LAYOUTS)
@on_four_devices
def test_matches_a_plain_loop_on_the_cpu(make, layout):
    for precision, tolerance in [("fp32", 1e-5), ("bf16", 2e-2)]:
        with meshed(make, layout, global_batch_size=16, clip_grad_norm=0.3, precision=precision) as acc:
            model, plain = net(), net()
            acc.set_up(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))
            train(acc, model, acc.set_up_loader(DataLoader(samples(37), 2)), 1)
            train_plainly(plain, torch.optim.SGD(plain.parameters(), 0.1, momentum=0.9), samples(37), 16, 1, clip=0.3)
            assert gap(acc.state_dict(model), plain) < tolerance < gap(net(), plain)


@on_four_devices
def test_synced_batch_norm_counts_a_sample_once(make):
    acc = meshed(make, "tensor and sharded", sync_batchnorm=True)
    model, plain = (nn.Sequential(nn.BatchNorm1d(6), net()) for _ in range(2))
    acc.set_up(model, torch.optim.SGD(model.parameters(), 0.1))
    train(acc, model, acc.set_up_loader(DataLoader(samples(16), 4)), 1)
    train_plainly(plain, torch.optim.SGD(plain.parameters(), 0.1), samples(16), 8, 1)
    assert gap(acc.state_dict(model), plain) < 1e-6


@on_four_devices
def test_peers_draw_alike_with_no_seed_and_no_loader(make):
    acc, model = meshed(make, "tensor and sharded"), net()
    torch.cuda.default_generators[acc.device.index].manual_seed(acc.rank)
    acc.set_up(model)
    draws = [None] * 4
    torch.distributed.all_gather_object(draws, torch.rand((), device=acc.device).item())
    assert draws[0] == draws[1] != draws[2] == draws[3]


@simulated_only
@pytest.mark.parametrize("layout", LAYOUTS)
@on_four_devices
def test_one_wait_per_update_and_none_per_micro_batch(make, layout):
    acc, model = meshed(make, layout, accumulation_steps=2, clip_grad_norm=1), net()
    acc.set_up(model, torch.optim.AdamW(model.parameters()))
    x, mask = acc.to_device((torch.ones(2, 6), torch.ones(2)))
    waits = []
    for _ in range(10):  # the first three updates compare the peers
        with meter.measure() as reading:
            acc.backward_step(model(x).square().mean(), weight=mask.sum())
            acc.optimizer_step()
        waits.append(reading.waits)
    assert [len(wait) for wait in waits[-2:]] == [0, 1], waits[-2:]
