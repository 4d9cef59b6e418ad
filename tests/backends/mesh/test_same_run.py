"""A run on a mesh is that of one plain process."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import accel
from accel.runner import EMA, Progress
from accel.tools.check import run_scenario
from accel.tools.scenarios import SCENARIOS
from tests.backends import test_fsdp_whole as whole
from tests.backends.mesh.models import (
    LAYOUTS,
    SPLIT_LAYOUTS,
    causal_lm,
    meshed,
    net,
    on_each,
    on_four,
    sentences,
    token_loss,
)
from tests.support.pool import on
from tests.support.toys import forbid_warnings, gap, samples, told, train, train_plainly
from tests.tools.record.runs import finding

pytestmark = pytest.mark.torch_version
adamw = functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-3)


def assert_trains_as_plain(acc, model, tolerance=1e-5):
    """Three updates of 16 sentences and one of 3, with token weights and clipping."""
    plain, data = copy.deepcopy(model), sentences(51)
    acc.set_up(model, adamw([param for param in model.parameters() if param.requires_grad]))
    steps = []
    for tokens, labels in acc.set_up_loader(DataLoader(data, 2)):
        acc.backward_step(token_loss(model, tokens, labels), weight=(labels != -100).sum())
        steps += filter(None, [acc.optimizer_step()])
    start, optimizer = copy.deepcopy(plain), adamw(plain.parameters())
    for step, batch in zip(steps, DataLoader(data, 16), strict=True):
        optimizer.zero_grad()
        (loss := token_loss(plain, *batch)).backward()
        norm = nn.utils.clip_grad_norm_(plain.parameters(), 0.05)
        optimizer.step()
        assert norm > 0.05
        assert (step.loss.item(), step.grad_norm.item()) == pytest.approx((loss.item(), norm.item()), rel=tolerance)
    assert gap(acc.state_dict(model), plain) < tolerance < gap(start, plain)
    return plain


@on_each()
def test_a_llama(make, layout):
    forbid_warnings()
    acc, model = make(**LAYOUTS[layout], global_batch_size=16, clip_grad_norm=0.05), causal_lm()
    plain = assert_trains_as_plain(acc, model)
    parts = acc.config.tensor_parallel * (acc.config.shard_size or acc.data_size)
    assert model.model.layers[1].self_attn.o_proj.weight.to_local().numel() == 16 * 16 // parts
    assert (acc.is_sharded, acc.data_size * acc.config.tensor_parallel) == (True, 4)
    tokens = sentences(5).tensors[0]
    loader = acc.set_up_loader(DataLoader(tokens, 2), train=False)
    with torch.inference_mode():
        results = [model(batch).logits for batch in loader]
    torch.testing.assert_close(loader.gather(results), plain(tokens).logits, atol=1e-4, rtol=0)
    assert (
        acc.reduce(sum(map(len, results)), "sum") == len(acc.gather([row for result in results for row in result])) == 5
    )
    if acc.data_rank == 0:
        options = {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0, "attention_mask": torch.ones(1, 7)}
        assert torch.equal(model.generate(tokens[:1], **options), plain.generate(tokens[:1], **options))


def lora():
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(causal_lm(), peft.LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False))


VARIANTS = {
    "norms between split layers": (lambda: causal_lm("Qwen3", head_dim=8), {}),
    "biases and tied embeddings": (lambda: causal_lm("Qwen2", tie_word_embeddings=True), {}),
    "fused projections": (lambda: causal_lm("Phi3"), {}),
    "LoRA": (lora, {}),
    "recomputed, in lockstep": (causal_lm, {"activation_checkpointing": True, "find_unused_parameters": False}),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "variant"),
    [(layout, variant) for layout in SPLIT_LAYOUTS[::2] for variant in VARIANTS] + [("hybrid", [*VARIANTS][-1])],
)
@on_four
def test_other_models(make, layout, variant):
    build, config = VARIANTS[variant]
    assert_trains_as_plain(make(**LAYOUTS[layout], global_batch_size=16, clip_grad_norm=0.05, **config), build())


@pytest.mark.parametrize("name", [scenario.name for scenario in SCENARIOS if scenario.name.startswith("a mesh")])
@on_four
def test_accel_checks_scenarios(make, name):
    result = run_scenario(next(scenario for scenario in SCENARIOS if scenario.name == name), make)
    assert result.passed, result
    assert result.error is None


OPTIMIZERS = {
    "LAMB": functools.partial(accel.optim.LAMB, lr=0.01, eps=1e-3),
    "Adafactor": functools.partial(torch.optim.Adafactor, eps=(1e-6, 1e-3)),
    "SGD": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9),
}


@pytest.mark.slow
@on_each()
def test_optimizers_and_precisions(make, layout):
    runs = [(name, "fp32", 1e-5) for name in OPTIMIZERS] + [
        ("SGD", precision, 2e-2) for precision in ("bf16", "fp16", "bf16-true")
    ]
    for name, precision, tolerance in runs:
        with meshed(make, layout, global_batch_size=8, precision=precision, max_loss_scale=64) as acc:
            model, plain = net(), net()
            acc.set_up(model, OPTIMIZERS[name](model.parameters()))
            train(acc, model, acc.set_up_loader(DataLoader(samples(21), 2)), 1)
            train_plainly(plain, OPTIMIZERS[name](plain.parameters()), samples(21), 8, 1)
            assert gap(acc.state_dict(model), plain) < tolerance < gap(net(), plain), (name, precision)


@on_each()
def test_skips_drops_and_layers_that_only_some_batches_use(make, layout):
    """Batch 1 is skipped, 6 is a NaN of weight 0, 9 overflows, 15 drops its update, and 2 and 19 run all blocks."""
    acc, model, plain = meshed(make, layout, batches_per_update=4), net(), net()
    x, y = (tensor.split(2) for tensor in samples(48).tensors)

    def loss(model, number):
        features = model[1](model[0](x[number]))
        factor = {6: torch.nan, 9: torch.inf}.get(number, 1)
        return factor * F.cross_entropy(model[3](model[2](features) if number in (2, 19) else features), y[number])

    _, optimizer, _ = acc.set_up(model, OPTIMIZERS["SGD"](model.parameters()))
    for number in acc.set_up_loader(range(24)):
        if number == 1:
            acc.skip_batch()
        else:
            acc.backward_step(loss(model, number), weight=torch.tensor(float(number != 6)))
        if number == 15:
            optimizer.zero_grad()
        step = acc.optimizer_step()
    optimizer = OPTIMIZERS["SGD"](plain.parameters())
    for numbers in ((0, 2, 3), (4, 5, 7), range(16, 20), range(20, 24)):
        optimizer.zero_grad()
        (sum(loss(plain, number) for number in numbers) / len(numbers)).backward()
        optimizer.step()
    assert step.index == 4
    assert gap(acc.state_dict(model), plain) < 1e-6


@on_each()
def test_the_scripts_own_clipping_and_other_ops(make, layout):
    acc, model, plain = meshed(make, layout), net(), net()
    acc.set_up(model, torch.optim.SGD(model.parameters(), 1))
    acc.backward_step(model(whole.X).square().mean())
    acc.finish_gradients()
    plain(whole.X).square().mean().backward()
    norms = [nn.utils.clip_grad_norm_(module.parameters(), 0.1, foreach=True) for module in (model, plain)]
    torch.testing.assert_close(*norms)
    acc.optimizer_step()
    torch.optim.SGD(plain.parameters(), 1).step()
    for name in ("1.up.weight", "1.down.weight", "1.gate.bias", "1.down.bias"):
        ours, theirs = model.get_parameter(name), plain.get_parameter(name)
        other = torch.arange(float(theirs.numel())).view_as(theirs)
        with torch.no_grad():
            for read in (
                lambda w: (w + other, w.mean(), w.max(0).indices, w.flatten().cumsum(0), w.norm(dim=-1) + 0),  # noqa: B023
                lambda w: (w.abs().max(), w.std(), (w * 2).sum(0), w.t().reshape(-1), w.view(2, -1).sum(1)),
            ):
                got = [row.full_tensor() if hasattr(row, "full_tensor") else row for row in read(ours)]
                torch.testing.assert_close(got, list(read(theirs)), msg=lambda text, name=name: f"{name}: {text}")
            for weight in (ours, theirs):
                weight.data.mul_(other > 2).sub_(weight.mean(0))
    assert gap(acc.state_dict(model), plain) < 1e-6


@on_four
def test_a_checkpoint_and_the_record_go_from_layout_to_layout(make, tmp_path):
    def run(acc, epochs):
        model = nn.Sequential(nn.Dropout(0.2), net())
        acc.set_up(model, optimizer := adamw(model.parameters()))
        loader = acc.set_up_loader(DataLoader(samples(21), 2, shuffle=True))
        acc.load(tmp_path / "run")
        train(acc, model, loader, epochs)
        return acc.state_dict(model), acc.state_dict(optimizer)["state"]

    config = {"global_batch_size": 8, "seed": 1}
    with make(backend="cpu", record=tmp_path / "unbroken", **config) as acc:
        expected = run(acc, 5)
    for epochs, layout in enumerate([*LAYOUTS, "hybrid"], 1):
        with meshed(make, layout, record=tmp_path / "resumed", **config) as acc:
            got = run(acc, epochs)
            acc.save(tmp_path / "run")
    torch.testing.assert_close(got, expected, atol=1e-5, rtol=0)
    if acc.is_main:
        found = finding(tmp_path / "unbroken", tmp_path / "resumed")
        assert (found["verdict"], found["updates_compared"]) == ("rounding", 15), found


@on_each()
def test_the_runner(make, layout):
    def fit(acc):
        model, hooks = net(), [EMA(0.5), Progress(enabled=False)]
        runner = accel.Runner(acc, model, adamw(model.parameters()), step=step, hooks=hooks)
        history = runner.fit(DataLoader(samples(21), 2), DataLoader(samples(7), 3), epochs=2)
        return [(row["loss"], row["val_loss"]) for row in history], acc.state_dict(model)

    def step(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    with make(backend="cpu", global_batch_size=8) as acc:
        expected = fit(acc)
    torch.testing.assert_close(fit(meshed(make, layout, global_batch_size=8)), expected, atol=1e-5, rtol=0)


@on_each(SPLIT_LAYOUTS[:1])
def test_synced_batch_norm_counts_a_sample_once(make, layout):
    acc = meshed(make, layout, sync_batchnorm=True)
    model, plain = (nn.Sequential(nn.BatchNorm1d(6), net()) for _ in range(2))
    acc.set_up(model, torch.optim.SGD(model.parameters(), 0.1))
    train(acc, model, acc.set_up_loader(DataLoader(samples(16), 4)), 1)
    train_plainly(plain, torch.optim.SGD(plain.parameters(), 0.1), samples(16), 8, 1)
    assert gap(acc.state_dict(model), plain) < 1e-6


@on(2, backends=["fsdp"])
def test_a_fused_layer_that_the_plan_would_cut_wrongly(make):
    class Fused(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.gate_up, self.down = nn.Linear(6, 16), nn.Linear(8, 3)

        def forward(self, x):
            gate, up = self.gate_up(x).chunk(2, -1)
            return self.down(gate.sigmoid() * up)

    acc, model, plain = make(tensor_parallel=2, tp_plan={"gate_up": "colwise", "down": "rowwise"}), Fused(), Fused()
    with told("gate_up has more outputs.*gathered"):
        acc.set_up(model, torch.optim.SGD(model.parameters(), lr=0.1))
    train(acc, model, acc.set_up_loader(DataLoader(samples(8), batch_size=4)))
    train_plainly(plain, torch.optim.SGD(plain.parameters(), lr=0.1), samples(8), 4)
    assert gap(acc.state_dict(model), plain) < 1e-6
