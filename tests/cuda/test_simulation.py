"""The simulated device is strict where CUDA is, and its counts are those that can be worked out on paper."""

import threading

import pytest
import torch

from tests.support.pool import on, simulated_only
from tests.support.simulated_cuda import meter

pytestmark = simulated_only
on_the_device = on(1, backends=["ddp-cuda"])


@on_the_device
def test_it_computes_and_refuses_to_mix_devices(make):
    values = torch.arange(6.0).view(2, 3)
    on_device = values.cuda()
    assert ((on_device @ on_device.T + torch.tensor(1.0)).cpu() == values @ values.T + 1).all()
    for other in (values, values.to("cuda:1")):
        with pytest.raises(RuntimeError, match="same device"):
            on_device + other


@on_the_device
def test_backward_runs_on_another_thread(make):
    threads, weight = [], torch.ones(2, device="cuda", requires_grad=True)
    weight.register_hook(lambda _: threads.append(threading.get_ident()))
    (3 * weight).sum().backward()
    assert (weight.grad.tolist(), threads == [threading.get_ident()]) == ([3, 3], False)


@on_the_device
def test_launches_and_waits(make):
    alike = [torch.ones(2, device="cuda") for _ in range(5)]
    unlike, pinned = [*alike[:2], alike[2].half()], torch.ones(2).pin_memory()
    with meter.measure() as reading:
        torch._foreach_mul_(alike, 2)
        torch._foreach_neg_(unlike)
        alike[0].view(1, 2).T.add_(pinned.to("cuda", non_blocking=True)[:, None])
    assert (reading.launches, reading.waits) == ({"_foreach_mul_": 1, "_foreach_neg_": 3, "copy_": 1, "add_": 1}, [])
    with meter.measure() as reading:
        alike[0].cpu(), alike[0][0].item(), torch.ones(2).to("cuda", non_blocking=True), torch.cuda.synchronize()
    assert [wait.partition(" at ")[2].partition(":")[0] for wait in reading.waits] == ["test_simulation.py"] * 4


@on_the_device
def test_peak_memory(make):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.max_memory_allocated()
    for _ in range(3):
        torch.ones(1000, device="cuda").neg()
    assert torch.cuda.max_memory_allocated() - before == 8000


@on_the_device
def test_each_device_has_a_generator_of_its_own(make):
    on_host, on_device = torch.get_rng_state(), torch.cuda.get_rng_state()
    first = torch.rand(3, device="cuda").tolist()
    torch.rand(3, device="cuda:1")
    assert torch.equal(torch.get_rng_state(), on_host)
    assert torch.rand(3, device="cuda").tolist() != first
    torch.cuda.set_rng_state(on_device)
    assert torch.rand(3, device="cuda").tolist() == first
