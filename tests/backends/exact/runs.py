"""The runs that `bitwise` is held to, and their comparison between splits."""

import functools
import io

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import accel
from accel.runner import Metrics, Progress
from tests.backends.exact import recipes
from tests.support.toys import forbid_warnings, mlp, samples

EXACT = {"bitwise": True, "batches_per_update": 5, "clip_grad_norm": 1.0, "seed": 0}


def optimizer_named(name, **options):
    return {"optimizer_for": functools.partial(getattr(torch.optim, name), **options)}


def sparse_rows(acc):
    """One table's gradient is sparse, and the other's is sparse in some batches and dense in others."""
    model = nn.ModuleList(nn.Embedding(11, 5, sparse=True) for _ in range(2))
    _, optimizer, _ = acc.set_up(model, torch.optim.SGD(model.parameters(), 0.3))
    for number in acc.set_up_loader(range(17)):
        rows = torch.randint(11, (9,), device=acc.device)
        penalty = model[1].weight.square().sum() if number % 3 == 0 else 0
        acc.backward_step((model[0](rows) * model[1](rows)).sin().mean() + penalty)
        acc.optimizer_step()
    return recipes.outcome(acc, model, optimizer)


def gan(acc):
    """Two update groups, of which one's loss has two forwards. Some batches are skipped, and one update dropped."""
    generator, critic = mlp(0.2), nn.Sequential(nn.Linear(3, 9), nn.Tanh(), nn.Linear(9, 1))
    optimizers = [acc.set_up(module, torch.optim.Adam(module.parameters(), 0.05))[1] for module in (generator, critic)]
    for number in acc.set_up_loader(range(28)):
        fake, real = generator(torch.randn(4, 6, device=acc.device)), torch.rand(4, 3, device=acc.device)
        losses = -critic(fake).mean(), F.softplus(critic(fake.detach()) - critic(real)).mean()
        for loss, optimizer in zip(losses, optimizers, strict=True):
            if number in (0, 5, 8):
                acc.skip_batch(optimizer)
            else:
                acc.backward_step(loss, optimizer)
            if number == 16:
                optimizer.zero_grad()
        for optimizer in optimizers:
            acc.optimizer_step(optimizer)
    return recipes.outcome(acc, generator, optimizers[0]) | {"critic": acc.state_dict(critic)["0.weight"]}


def two_losses(acc):
    """Each has its own backward pass, and the finished gradients are edited."""
    model = mlp(0.2)
    _, optimizer, _ = acc.set_up(model, torch.optim.Adam(model.parameters(), 0.05))
    for x, y in acc.set_up_loader(DataLoader(samples(37), 2)):
        acc.backward_step(F.cross_entropy(model(x), y), reduction="sum")
        acc.backward_step(model(x).square().sum(), reduction="sum")
        if acc.finish_gradients():
            model[0].weight.grad.mul_(model[0].weight.grad.norm())
        acc.optimizer_step()
    return recipes.outcome(acc, model, optimizer)


def on_the_runner(acc):
    """With the epochs' mean losses, which must leave the fillers out."""
    model = mlp(0.2)
    optimizer = accel.optim.build_optimizer(model, lr=0.05)

    def step(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    hooks = [Metrics(2, callback=id), Progress(enabled=False)]
    history = accel.Runner(acc, model, optimizer, step=step, hooks=hooks).fit(
        DataLoader(samples(23), 2, shuffle=True), epochs=2
    )
    return recipes.outcome(acc, model, optimizer) | {"losses": torch.tensor([row["loss"] for row in history])}


# By name: the run, its arguments, its config, and whether fsdp can make it.
RUNS = {
    "fp32": (recipes.language_model, {}, {}, True),
    "bf16": (recipes.language_model, {}, {"precision": "bf16"}, True),
    "fp16": (recipes.language_model, {"epochs": 2}, {"precision": "fp16", "loss_scale_growth_interval": 2}, True),
    "bf16-true": (recipes.language_model, {}, {"precision": "bf16-true"}, True),
    "fp16-true": (recipes.language_model, {}, {"precision": "fp16-true", "max_loss_scale": 64}, True),
    "workers": (recipes.language_model, {"workers": 2}, {"activation_checkpointing": True}, True),
    "RMSprop": (recipes.language_model, optimizer_named("RMSprop", momentum=0.5), {"clip_grad_value": 0.01}, True),
    "Adafactor": (recipes.language_model, optimizer_named("Adafactor"), {"batches_per_update": 1}, False),
    "BatchNorm": (recipes.classifier, {}, {}, True),
    "BatchNorm, recomputed": (recipes.classifier, {}, {"activation_checkpointing": True, "precision": "bf16"}, True),
    "channels_last": (recipes.classifier, {"layout": torch.channels_last}, {}, False),
    "sparse": (sparse_rows, {}, {}, True),
    "GAN": (gan, {}, {"precision": "bf16"}, True),
    "lockstep": (recipes.classifier, {}, {"find_unused_parameters": False}, True),
    "runner": (on_the_runner, {}, {}, True),
    "two losses": (two_losses, {}, {}, False),
}


def run(make, name, arguments=None, config=None):
    """Returns the outcome as bytes, since a tensor would cross the pool's pipe through shared memory."""
    recipe, own_arguments, own_config, _ = RUNS[name]
    forbid_warnings()
    with make(**EXACT | own_config | (config or {})) as acc:
        torch.save(recipe(acc, **own_arguments | (arguments or {})), file := io.BytesIO())
    return file.getvalue()


def outcomes(pools, count, backend, name, arguments=None, **config):
    """One for each process."""
    answers = pools.run(count, __name__, "run", backend, {"name": name, "arguments": arguments, "config": config})
    return [torch.load(io.BytesIO(result)) for result in answers]


def assert_same_on(pools, splits, name, arguments=None, reference="cpu", **config):
    (expected,) = outcomes(pools, 1, reference, name, arguments, **config)
    for count, backend, own in splits:
        if RUNS[name][3] or not backend.startswith("fsdp"):
            for got in outcomes(pools, count, backend, name, arguments, **config | own):
                assert not recipes.differences(got, expected), (count, backend, own)
    return expected
