"""Tensors are where the script had them, and a batch's way to the device neither wastes memory nor races."""

import os
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from accel import AccelError
from tests.support.pool import CUDA_BACKENDS, on, simulated_only
from tests.support.simulated_cuda import meter
from tests.support.toys import gap, mlp, near, samples, train, train_plainly


class Memory:
    def __init__(self, **tensors):
        self.tensors = tensors

    def state_dict(self):
        return self.tensors

    def load_state_dict(self, state):
        self.tensors = state


@pytest.mark.parametrize("sharded", [False, True])
@on(1, 2, backends=["ddp-cuda", "fsdp-cuda"])
def test_a_load_puts_tensors_where_they_were(make, tmp_path, sharded):
    with mock.patch.object(torch.Tensor, "__deepcopy__", lambda tensor, _: tensor.clone()):  # the simulation has none
        save_and_load(make, tmp_path, sharded)


def save_and_load(make, tmp_path, sharded):
    def start(**config):
        acc, model = make(**config), mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=torch.tensor(0.1, device=acc.device))
        acc.set_up(model, optimizer, scheduler := torch.optim.lr_scheduler.StepLR(optimizer, 1))
        return acc, model, optimizer, scheduler

    def places(tensors):
        return {name: (tensor.device.type, tensor.cpu().to_dense().tolist()) for name, tensor in tensors.items()}

    acc, *_ = start()
    own = torch.arange(3.0) + acc.rank
    tensors = {"near": own.to(acc.device), "far": own, "odd@device": own, "large": own.repeat(2**14).to(acc.device)}
    acc.register("early", Memory(**tensors))
    acc.register("late", Memory(**tensors))
    acc.save(tmp_path / "first", extra=tensors, sharded=sharded)

    acc, _, optimizer, scheduler = start()
    acc.register("early", early := Memory())
    assert places(acc.load(tmp_path / "first")) == acc.broadcast(places(tensors))
    assert (optimizer.param_groups[0]["lr"].device, scheduler.base_lrs[0].device) == (acc.device, acc.device)
    with pytest.warns(UserWarning, match="nothing is registered") if acc.is_main else torch.no_grad():
        acc.save(tmp_path / "second")
    acc.load(tmp_path / "second")
    acc.register("late", late := Memory())
    assert places(early.tensors) == places(late.tensors) == places(tensors)

    on_cpu, *_ = start(device="cpu")
    on_cpu.register("early", early := Memory())
    assert {tensor.device.type for tensor in (*on_cpu.load(tmp_path / "first").values(), *early.tensors.values())} == {
        "cpu"
    }
    on_cpu.register("late", Memory())
    on_cpu.save(tmp_path / "third")
    acc, _, optimizer, _ = start()
    acc.register("early", early := Memory(near=torch.zeros(3, device=acc.device)))
    acc.load(tmp_path / "third")
    assert (early.tensors["near"].device, optimizer.param_groups[0]["lr"].device) == (acc.device, acc.device)


@on(2, backends=["ddp-cuda"])
def test_a_broadcast_between_the_device_and_the_host(make):
    acc = make(timeout=20)
    for source, on_device in ((0, 0), (0, 1), (1, 0)):
        own = torch.full((3,), float(acc.rank), device=acc.device if acc.rank == on_device else "cpu")
        assert acc.broadcast(own, source) is own
        assert own.tolist() == [source] * 3
    layer = nn.Linear(1, 1).to(acc.device if acc.is_main else "cpu")
    nn.init.constant_(layer.weight, 5 + acc.rank)
    assert acc.broadcast(layer).weight.item() == 5


@pytest.mark.parametrize("precision", ["fp16", "bf16", "bf16-true"])
@on(2, backends=["ddp-cuda"])
def test_synced_batch_norm_in_16_bits_with_a_filler(make, precision):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))

    plain, model = build(), build()
    train_plainly(plain, torch.optim.SGD(plain.parameters(), lr=0.1), samples(24), 16)
    # The simulation borrows the CPU's fused SGD, which passes over most numbers of a bf16 tensor.
    acc = make(precision=precision, sync_batchnorm=True, max_loss_scale=128, fused=False, timeout=20)
    acc.set_up(model, torch.optim.SGD(model.parameters(), lr=0.1))
    train(acc, model, acc.set_up_loader(DataLoader(samples(24), batch_size=8)))
    assert gap(model, plain) < 0.03


@on(1, backends=["ddp-cuda"])
def test_a_batch_is_pinned_in_its_own_size_and_never_in_the_scripts_memory(make):
    def to(tensor, *arguments, own=torch.Tensor.to, **options):
        sources.append(tensor)
        return own(tensor, *arguments, **options)

    acc, sources = make(), []
    table, reused = torch.randn(512, 512), torch.ones(8).pin_memory()
    batch = [table[:, :2], table[::128, ::128], table[0].expand(3, -1), reused]
    with mock.patch.object(torch.Tensor, "to", to), meter.measure() as reading:
        moved = [acc.to_device(batch), *acc.set_up_loader([batch])]
    assert [source.untyped_storage().nbytes() for source in sources] == 2 * [tensor.nbytes for tensor in batch]
    assert all(source.is_pinned() and source.data_ptr() != reused.data_ptr() for source in sources)
    assert not reading.waits
    for copy in moved:
        torch.testing.assert_close([tensor.cpu() for tensor in copy], batch, atol=0, rtol=0)


@on(2, backends=["apex-cuda"])
def test_a_float64_model_on_apex(make):
    plain, model = nn.Linear(2, 1).double(), nn.Linear(2, 1).double()
    acc, x = make(), torch.arange(4.0).double().view(2, 2)
    acc.set_up(model, optimizer := torch.optim.SGD(model.parameters(), lr=0.1))
    plain.load_state_dict(acc.state_dict(model))
    model(acc.to_device(x[acc.rank])).square().mean().backward()
    optimizer.step()
    plain(x).square().mean().backward()
    assert model.weight.flatten().tolist() == near((plain.weight - 0.1 * plain.weight.grad).flatten().tolist())


@on(1, 2, backends=CUDA_BACKENDS)
def test_weights_on_the_meta_device_are_stopped(make):
    for build, message in [(nn.Linear, "still empty"), (nn.BatchNorm1d, "on the meta device")]:
        acc = make(precision="fp16")
        with torch.device("meta"):
            model = build(4, 4)
        with pytest.raises(AccelError, match=message):
            acc.set_up(model, torch.optim.SGD(model.parameters()))[0](torch.ones(2, 4, device=acc.device))
        acc.close()


@simulated_only
@on(1, backends=["ddp-cuda"])
def test_bitwise_is_stopped_where_torch_has_read_the_cublas_variable_too_early(make):
    def as_torch_2_9(*_):
        assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"
        raise RuntimeError("Deterministic behavior was enabled")

    with mock.patch("torch.mm", as_torch_2_9), pytest.raises(AccelError, match="Export that before the script starts"):
        make(bitwise=True, batches_per_update=2)
    assert not torch.are_deterministic_algorithms_enabled()
