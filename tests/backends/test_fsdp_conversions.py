"""Changes to a model that its shards cannot follow, and models that come to set_up sharded already."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import distribute_module

import accel
from accel import AccelError
from tests.backends.test_fsdp import Net, on_two
from tests.backends.test_fsdp_whole import fit, with_sgd
from tests.support.pool import on
from tests.support.toys import gap

pytestmark = pytest.mark.torch_version


class Resizable(Net):
    def resize_token_embeddings(self, count):
        if count != len(self.head.weight):
            self.head.weight.data = self.head.weight.data[:count]


@on_two
def test_a_change_is_refused_before_it_has_changed_anything(make):
    acc = make()
    (plain, plain_optimizer), (model, optimizer) = with_sgd(None, Net()), with_sgd(acc, Resizable())
    weight = model.head.weight
    for action, message in [
        (model.double, r"cast from torch\.float32 to torch\.float64.*before set_up"),
        (model.blocks[0].half, r"cast from torch\.float32 to torch\.float16"),
        (lambda: model.to("meta"), r"move from cpu to meta.*deepcopy"),
        (model.share_memory, "to shared memory"),
        (lambda: setattr(weight, "data", torch.ones(1, 7)), r"shape from \(3, 7\) to \(1, 7\).*before set_up"),
        (lambda: setattr(weight, "data", weight.data.half()), r"dtype from torch\.float32 to torch\.float16"),
        (lambda: torch.no_grad()(weight.unsqueeze_)(0), r"shape from \(3, 7\) to \(1, 3, 7\)"),
        (lambda: weight.set_(torch.ones(3, 7)), r"Use copy_\(\)"),
        (lambda: model.resize_token_embeddings(2), r"resize_token_embeddings\(\).*before set_up"),
    ]:
        with pytest.raises(AccelError, match=message):
            action()
    model.resize_token_embeddings(3)
    assert model.to(acc.device).float().cpu() is model
    fit(acc, model, optimizer)
    fit(None, plain, plain_optimizer)
    assert gap(model, plain) < 1e-6


@on_two
def test_a_memory_format_warns_and_training_goes_on(make):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Unflatten(0, (2, 2, 2)), nn.Conv2d(2, 3, 2))

    acc = make()
    (plain, plain_optimizer), (model, optimizer) = with_sgd(None, build()), with_sgd(acc, build())
    fit(acc, model, optimizer, 1)
    with pytest.warns(UserWarning, match="memory_format does not apply"):
        model.to(memory_format=torch.channels_last)
    fit(acc, model, optimizer, 2)
    fit(None, plain, plain_optimizer, 3)
    assert gap(model, plain) < 1e-6


@on(2, backends=["cpu", "ddp", "fsdp"])
def test_set_up_refuses_what_is_sharded_already(make):
    acc, ours = make(), nn.Linear(4, 4)
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")
    make(backend="fsdp").set_up(ours)
    split = distribute_module(nn.Linear(4, 4), mesh)
    for arguments in [
        [nn.Sequential(fully_shard(nn.Linear(4, 4), mesh=mesh))],
        [FullyShardedDataParallel(nn.Linear(4, 4), device_id=torch.device("cpu"))],
        [split],
        [nn.Linear(4, 4), torch.optim.SGD(split.parameters())],
        [ours],
    ]:
        with pytest.raises(AccelError, match=r"sharded already.*plain"):
            acc.set_up(*arguments)


def test_set_up_refuses_a_lazy_layer_that_has_only_buffers():
    model = nn.LazyBatchNorm1d(affine=False)
    with accel.get_accelerator("cpu") as acc:
        with pytest.raises(AccelError, match="Run one forward first"):
            acc.set_up(model)
        model(torch.randn(2, 3))
        acc.set_up(model)
