"""The model that comes back is the one that went in; precision and BatchNorm."""

import copy
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from accel import AccelError
from tests.support.pool import REPLICATED, on
from tests.support.toys import Scalar, Toy, feed, gap, mlp, near, samples, toy, train, train_plainly, weights_of


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.module = nn.Linear(4, 4)
        self.tied = nn.Linear(4, 4)
        self.tied.weight = self.module.weight

    def forward(self, x, *, gain=1.0):
        hidden = self.tied(self.module(x))
        return {"out": (hidden * gain,), "inner type": hidden.dtype}


@on(1, 2, backends=REPLICATED)
def test_the_model_is_the_one_that_went_in(make):
    acc = make(precision="bf16", sync_batchnorm=True)
    model, plain = Net(), Net()
    optimizer = torch.optim.Adagrad(model.parameters())
    assert acc.set_up(model, optimizer) == (model, optimizer, None)
    assert (type(model), list(model.state_dict())) == (Net, list(plain.state_dict()))
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    assert model.tied.weight is model.module.weight

    x = torch.ones(2, 4, device=acc.device)
    output = model(x, gain=2)
    assert (output["inner type"], output["out"][0].dtype) == (torch.bfloat16, torch.float32)
    with acc.autocast():
        assert model.module(x).dtype == torch.bfloat16
    before = model.module.weight.clone()
    acc.backward_step(output["out"][0].mean())
    acc.optimizer_step()
    assert not torch.equal(model.module.weight, before)
    torch.optim.Adagrad(plain.parameters()).load_state_dict(optimizer.state_dict())

    assert b"accel" not in pickle.dumps(model)
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        for parameter in clone.parameters():
            nn.init.zeros_(parameter)
        assert clone(x)["inner type"] == torch.float32
        assert not clone(x)["out"][0].any()
        assert model(x)["out"][0].any()


@on(2)
def test_set_up_gives_all_rank_0s_weights_and_refuses_different_models(make):
    acc = make()
    model = mlp(seed=acc.rank)
    model.register_buffer("noise", torch.rand(3) < 0.5 + acc.rank, persistent=False)
    temperature = torch.tensor(1.0 + acc.rank, requires_grad=True)
    acc.set_up(model, torch.optim.SGD([*model.parameters(), temperature], lr=1))
    assert gap(model, mlp(seed=0)) == 0
    assert acc.gather([model.noise.tolist()])[0] == model.noise.tolist()
    assert temperature.item() == 1
    with pytest.raises(AccelError, match=r"different models \(rank 0: weight \(1, 2\).*rank 1: weight \(2, 2\)"):
        acc.set_up(nn.Linear(2, 1 + acc.rank))


@on(2)
def test_rank_0_may_run_the_model_alone(make):
    acc = make(sync_batchnorm=True)
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    acc.set_up(model, torch.optim.SGD(model.parameters(), lr=0.1))
    for _ in range(3):
        acc.backward_step(model(torch.randn(4, 2)).square().mean())
        if acc.is_main:
            with torch.no_grad():
                model(torch.randn(4, 2))
        acc.optimizer_step()
    weight = weights_of(model)["0.weight"]
    assert acc.reduce(weight, "max").equal(weight)


@pytest.mark.parametrize("optimizer_class", [torch.optim.SGD, torch.optim.AdamW])
@pytest.mark.parametrize("precision", ["mixed", "fp16", "bf16-true", "fp16-true"])  # on a CPU, mixed is bf16
@on(1, 2)
def test_every_precision_trains_as_fp32_does(make, precision, optimizer_class):
    rate = 0.3 if optimizer_class is torch.optim.SGD else 0.01
    plain, model = mlp(), mlp()
    history = train_plainly(plain, optimizer_class(plain.parameters(), lr=rate), samples(48), 24, epochs=5, clip=1)
    acc = make(precision=precision, global_batch_size=24, max_loss_scale=1024, clip_grad_norm=1)
    acc.set_up(model, optimizer_class(model.parameters(), lr=rate))
    steps = [step for step in train(acc, model, acc.set_up_loader(DataLoader(samples(48), batch_size=4)), 5) if step]
    assert history[-1][0] < history[1][0] - 0.05
    torch.testing.assert_close([(step.loss.item(), float(step)) for step in steps], history, atol=0.02, rtol=0)
    assert model[0].weight.dtype == {"bf16-true": torch.bfloat16, "fp16-true": torch.float16}.get(
        precision, torch.float32
    )


@on(1, backends=["cpu", "apex"])
def test_adams_state_stays_fp32_beside_fp16_weights(make):
    acc = make(precision="fp16-true", loss_scale=1024)
    model = Scalar()
    _, optimizer, _ = acc.set_up(model, torch.optim.Adam(model.parameters(), lr=1))
    feed(acc, model, 2**-14)
    optimizer.load_state_dict(acc.state_dict(optimizer))
    assert optimizer.state[model.w]["exp_avg_sq"].item() == pytest.approx(2**-28 / 1000)
    assert model.w.item() == pytest.approx(-1, abs=1e-3)


def half_precision_toy(acc):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    acc.set_up(model, torch.optim.SGD(model.parameters(), lr=1))
    return model, lambda x: model(torch.tensor([[x]], device=acc.device)).mean()


@on(1, 2)
def test_the_loss_scale_backs_off_and_grows(make):
    acc = make(precision="fp16", loss_scale_growth_interval=2, on_nonfinite="raise")
    model, loss_of = half_precision_toy(acc)
    # fp16 ends at 65504, so x = 4 fits from a scale of 2**13 down.
    assert [step.updated for step in feed(acc, loss_of, *[4.0] * 7)] == [False, False, False, True, True, False, True]
    assert weights_of(model)["weight"].item() == near(-12)

    acc = make(precision="fp16", min_loss_scale=2**15, on_nonfinite="raise")
    _, loss_of = half_precision_toy(acc)
    with pytest.raises(AccelError, match="inf or NaN gradient"):
        feed(acc, loss_of, 4.0, 4.0)


@on(1, 2)
def test_fp16_keeps_tiny_gradients_and_large_weights(make):
    acc = make(precision="fp16", loss_scale=2**15)
    model, loss_of = half_precision_toy(acc)
    acc.backward_step(loss_of(1.0) * 2**-30, weight=10**6 * (1 + acc.rank))
    assert acc.optimizer_step().updated
    assert weights_of(model)["weight"].item() == pytest.approx(-(2**-30))


@pytest.mark.parametrize("layer_class", [nn.BatchNorm1d, nn.SyncBatchNorm])
@on(2)
def test_sync_batchnorm_statistics(make, layer_class):
    acc = make(sync_batchnorm=layer_class is nn.BatchNorm1d)
    layer, _, _ = acc.set_up(layer_class(1, momentum=1, eps=1e-12))
    x = torch.tensor([[[0.0], [2.0]], [[4.0], [6.0]]][acc.rank])
    torch.testing.assert_close(layer(x), (x - 3) / 5**0.5)
    assert (layer.running_mean.item(), layer.running_var.item()) == near((3, 5 * 4 / 3))


@pytest.mark.parametrize("reentrant", [None, False, True])
@on(2, 3)
def test_sync_batchnorm_matches_one_big_batch(make, reentrant):
    class NormThenRelu(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x).relu()

    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(2, 3, 2), NormThenRelu(3, momentum=None), nn.Conv2d(3, 1, 2))
        return model, torch.optim.SGD(model.parameters(), lr=0.1)

    def loss_of(model, x):
        hidden = model[0](x)
        hidden = model[1](hidden) if reentrant is None else checkpoint(model[1], hidden, use_reentrant=reentrant)
        return F.softplus(model[2](hidden)).mean()

    acc = make(sync_batchnorm=True)
    (plain, optimizer), (model, _, _) = build(), acc.set_up(*build())
    for x in torch.randn(3, 6, 2, 4, 4, generator=torch.Generator().manual_seed(0)) + 5:
        optimizer.zero_grad()
        loss_of(plain, x).backward()
        optimizer.step()
        mine = x.tensor_split([1, 4][: acc.world_size - 1])[acc.rank]
        acc.backward_step(loss_of(model, mine), weight=len(mine))
        acc.optimizer_step()
    assert gap(model, plain) < 1e-5


@on(2)
def test_a_buffer_that_training_writes_follows_rank_0(make):
    acc = make()
    model = Toy()
    model.register_buffer("codebook", torch.zeros(2))
    acc.set_up(model, torch.optim.SGD(model.parameters(), lr=1))
    model.codebook += 1 + acc.rank
    feed(acc, model, 1)
    model(1)
    assert model.codebook.tolist() == [1, 1]


@pytest.mark.parametrize("nudge", [0.5, 2**-17])
@on(2)
def test_drift_is_reported_and_rounding_is_mended(make, nudge):
    acc = make()
    model, _ = toy(acc, Scalar)
    feed(acc, model, *[1] * 99)
    model.w.data += nudge * acc.rank
    if nudge == 0.5:
        with pytest.raises(AccelError, match="drifted apart: 'w' on rank 1"):
            feed(acc, model, 1)
    else:
        feed(acc, model, 1)
        assert model.w.item() == -100


@on(1, 2)
def test_state_dict_is_a_copy_on_the_cpu(make):
    acc = make()
    model, optimizer = toy(acc, momentum=0.5)
    feed(acc, model, 1)
    weights, state = acc.state_dict(model), acc.state_dict(optimizer)
    feed(acc, model, 1)
    assert (weights["table.weight"].is_cpu, state["state"][0]["momentum_buffer"].tolist()) == (True, [[0.5]] * 4)
    (plain := Toy()).load_state_dict(weights)
    assert plain.w.item() == -1


@on(2)
def test_a_filler_stays_out_of_sync_batchnorm(make):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 3))
        return model, torch.optim.SGD(model.parameters(), lr=0.1)

    plain, optimizer = build()
    train_plainly(plain, optimizer, samples(24), 16)
    acc = make(sync_batchnorm=True)
    model, _, _ = acc.set_up(*build())
    train(acc, model, acc.set_up_loader(DataLoader(samples(24), batch_size=8)))
    assert gap(model, plain) < 1e-5


@on(2)
def test_late_parameters_and_optimizer_state_come_from_rank_0(make):
    acc = make()
    model, head = Scalar(), Scalar()
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
    if acc.is_main:
        optimizer.state[model.w]["momentum_buffer"] = torch.tensor(4.0)
    acc.set_up(model, optimizer)
    nn.init.constant_(head.w, 5 + acc.rank)
    optimizer.add_param_group({"params": head.parameters()})
    feed(acc, lambda x: model(x) + head(x), 1)
    assert (model.w.item(), head.w.item()) == near((-3, 4))
    model.w.data += acc.rank
    with pytest.raises(AccelError, match="drifted apart"):
        acc.state_dict(model)


@on(1)
def test_a_forward_can_fill_a_cache_when_weights_are_cast(make):
    class Caching(nn.Linear):
        def forward(self, x, cache):
            cache.append(super().forward(x))

    acc, cache = make(precision="bf16-true"), []
    model, _, _ = acc.set_up(Caching(1, 1))
    for _ in range(2):
        model(torch.ones(1, device=acc.device), cache)
    assert len(cache) == 2


@on(2, backends=["ddp"])
def test_a_cast_during_training_never_stops_it_in_silence(make):
    for updates_before in (0, 2):
        acc = make(accumulation_steps=2)
        model, _ = toy(acc)
        feed(acc, model, *[1] * (2 * updates_before + 1))
        acc.flush()
        model.double().float()
        with pytest.raises(AccelError, match="moved or cast during training"):
            feed(acc, model, 1)
    acc = make()
    model, _ = toy(acc)
    for cast in (model.float, model.float, model.double, model.double, model.float):
        feed(acc, cast(), 1 + 2 * acc.rank)
    assert model.w.item() == near(-10)


@on(1)
def test_torchs_transformer_evaluates_in_mixed_precision(make):
    plain = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2).eval()
    model, _, _ = make(precision="bf16").set_up(copy.deepcopy(plain))
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False, False, True], [False] * 3])
    with torch.no_grad():
        ours, theirs = (module(x, src_key_padding_mask=padding)[~padding] for module in (model, plain))
    torch.testing.assert_close(ours, theirs, atol=0.1, rtol=0)
