"""A layout or a plan that cannot work, and a script that breaks a mesh's rules, get an error on all processes."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.torch_version import TorchVersion
from torch.utils.data import DataLoader, DistributedSampler

import accel
from accel import AccelError, ConfigError
from accel.tools.scenarios import TP_PLAN
from tests.backends.mesh.models import SPLIT_LAYOUTS, causal_lm, meshed, net, on_each, on_four
from tests.support.toys import gap, samples

X = samples(8).tensors[0]


def set_up(acc, model):
    return acc.set_up(model, torch.optim.SGD(model.parameters(), 0.1))[0]


@on_four
def test_a_layout_that_does_not_divide(make):
    for config, message in [
        ({"tensor_parallel": 3}, "tensor_parallel 3 does not divide the job's 4 .* set it to 1 or 2 or 4"),
        ({"shard_size": 8}, "shard_size 8 does not divide .* Start a multiple of 8"),
        ({"shard_size": 4, "tensor_parallel": 2}, "see 2 batch.* Start a multiple of 8, or set it to 1 or 2"),
        ({"shard_size": 2, "bitwise": True, "batches_per_update": 4}, "bitwise cannot work with shard_size"),
    ]:
        with pytest.raises(ConfigError, match=message):
            make(**config)
    with make(shard_size=1) as acc:
        assert not acc.is_sharded


def test_one_process_and_other_backends():
    with pytest.raises(ConfigError, match="tensor_parallel 2 does not divide the job's 1 "):
        accel.get_accelerator("fsdp", tensor_parallel=2)
    with pytest.warns(UserWarning, match="Only backend: fsdp"), accel.get_accelerator("cpu", shard_size=2) as acc:
        assert (acc.data_rank, acc.data_size, acc.is_sharded) == (0, 1, False)


def test_the_plan_as_text(monkeypatch):
    monkeypatch.setenv("ACCEL_TP_PLAN", "{'layers.*.up': Colwise, down: rowwise}")
    with accel.get_accelerator("cpu") as acc:
        assert acc.config.tp_plan == {"layers.*.up": "colwise", "down": "rowwise"}
    for plan, message in [("colwise", "must map"), ({}, "must map"), ({"up": "column"}, "'up' needs one of")]:
        with pytest.raises(ConfigError, match=message):
            accel.Config(tp_plan=plan)


def tied():
    model = net()
    model[2].up.weight = model[1].up.weight
    return model


@on_four
def test_a_plan_that_does_not_fit_leaves_the_model_as_it_was(make):
    for build, plan, message in [
        (net, None, r"no plan for this model.* \*\.gate, \*\.up, \*\.down"),
        (net, TP_PLAN | {"mlp.up": "colwise"}, "'mlp.up' matches no module"),
        (net, {"norm": "colwise"}, r"cannot split 1.norm \(LayerNorm\)"),
        (lambda: net(10), TP_PLAN, "4 does not divide the 10 outputs of 1.gate"),
        (tied, TP_PLAN, "1.up, a tied weight"),
        (lambda: causal_lm(num_key_value_heads=2), None, "the 2 attention heads of layers.0.self_attn.k_proj"),
    ]:
        with make(tensor_parallel=4, tp_plan=plan) as acc:
            with pytest.raises(AccelError, match=message):
                set_up(acc, model := build())
            assert gap(model.state_dict(), build()) == 0


class Between(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.gain, self.down = nn.Linear(6, 8), nn.PReLU(), nn.Linear(8, 3)

    def forward(self, x):
        return self.down(self.gain(self.up(x)))


@on_each(SPLIT_LAYOUTS[:2])
def test_a_plan_that_would_train_another_model(make, layout):
    pair = {"up": "colwise", "down": "rowwise"}
    for build, plan, message in [
        (Between, pair, "different gradients for gain.weight.*replicated_with_grad_allreduce"),
        (lambda: nn.Sequential(nn.Linear(6, 8)), {"0": "colwise"}, "different losses.*must follow each colwise"),
    ]:
        with meshed(make, layout, tp_plan=plan, seed=0) as acc:
            loss = set_up(acc, build())(X).square().mean()
            with pytest.raises(AccelError, match=message):
                acc.backward_step(loss)


@on_each(SPLIT_LAYOUTS[:2])
def test_peers_that_part_ways(make, layout):
    def alone(acc, model):
        if acc.is_main:
            model(X)
        acc.barrier()

    def one_skips(acc, model):
        loss = model(X).sum()
        acc.skip_batch() if acc.rank == 3 else acc.backward_step(loss)
        acc.optimizer_step()

    def inside_a_block(acc, model):
        model[1].forward = lambda x, whole=model[1].forward: whole(x) if acc.rank else x
        model(X)

    def other_batches(acc, model):
        acc.backward_step(model(X + acc.rank).square().mean())
        acc.optimizer_step()

    for action, message in [
        (alone, r"run each layer together.*no layer.*acc\.data_rank"),
        (one_skips, r"run each layer together.*backward_step"),
        (inside_a_block, "run each layer together"),
        (lambda acc, model: model(X[acc.rank :]), r"1.down on an input of shape \(7, "),
        (other_batches, r"different losses.*acc\.data_rank"),
    ]:
        with meshed(make, layout) as acc:
            model = set_up(acc, net())
            with pytest.raises(AccelError, match=message):
                action(acc, model)


@on_each(SPLIT_LAYOUTS[:1])
def test_a_loader_that_splits_by_rank(make, layout):
    acc, data = meshed(make, layout), samples(8)
    with pytest.raises(AccelError, match=r"num_replicas=acc\.data_size"):
        acc.set_up_loader(DataLoader(data, sampler=DistributedSampler(data)), sharded=True)
    loader = acc.set_up_loader(DataLoader(data, sampler=DistributedSampler(data, shuffle=False)))
    assert torch.equal(torch.cat([x for x, _ in loader]), X[acc.rank // 2 :: 2])


@on_each(["hybrid", "tensor and replicas"])
def test_copies_of_a_shard_that_drift_apart(make, layout):
    acc = meshed(make, layout)
    model = set_up(acc, net())
    nn.init.normal_(model[1].up.weight)  # each replica draws other numbers
    with pytest.raises(AccelError, match=r"drifted apart: '1.up.weight' on rank 2, 3"):
        acc.state_dict(model)


@on_each(["tensor"])
def test_the_scripts_own_backward(make, layout):
    acc = meshed(make, layout)
    model, plain = set_up(acc, net()), net()
    for own in (model, plain):
        own(X).square().mean().backward()
        own[1].down(own[1].up(X)).square().mean().backward()
    acc.optimizer_step()
    torch.optim.SGD(plain.parameters(), 0.1).step()
    assert gap(acc.state_dict(model), plain) < 1e-6


@pytest.mark.torch_version
@on_four
def test_an_old_torch_is_refused_the_mesh_that_it_gets_wrong(make):
    with mock.patch.object(torch, "__version__", TorchVersion("2.9.1")):
        with pytest.raises(accel.ConfigError, match=r"needs torch 2\.13 or later.*shard_size: 1"):
            accel.get_accelerator("fsdp", device="cpu", tensor_parallel=2, timeout=60)
        assert make(tensor_parallel=2, shard_size=1).data_size == 2
