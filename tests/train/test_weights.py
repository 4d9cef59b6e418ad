"""A loss with no `weight=` has the gradient of one plain process on the whole batch, wherever its graph tells how."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from accel import AccelError
from accel.model import losses
from tests.support.pool import ALL_BACKENDS, on
from tests.support.toys import forbid_warnings, gap

pytestmark = pytest.mark.torch_version

CLASSES = torch.tensor([0.2, 1.0, 3.0, 0.0, 1.5])


def token_data(samples=11):
    """Sequences of unlike lengths. One batch of two has no target at all, and another only those of no weight."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(5, (samples, 6), generator=generator)
    labels = tokens.roll(1, 1).masked_fill(torch.arange(6) > torch.arange(samples)[:, None] % 6, -100)
    labels[2:4], labels[4:6] = -100, labels[4:6].clamp(max=0) + 3 * (labels[4:6] >= 0)
    return tokens, labels


def tagger():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(5, 8), nn.Tanh(), nn.Linear(8, 5))


def flat(loss_fn, **options):
    return lambda logits, labels, **more: loss_fn(logits.flatten(0, 1), labels.flatten(), **options, **more)


def hot(labels):
    return F.one_hot(labels.clamp(min=0), 5).float()


def by_class(logits, labels, **options):
    return flat(F.cross_entropy, weight=CLASSES.to(logits.device), **options)(logits, labels)


CE = flat(F.cross_entropy)
LOSSES = {
    "tokens": CE,
    "2-D": lambda logits, labels: nn.CrossEntropyLoss()(logits.transpose(1, 2), labels),
    "NLL": lambda logits, labels: flat(F.nll_loss)(logits.log_softmax(-1), labels),
    "one label a sample": lambda logits, labels: F.cross_entropy(logits[:, 0], labels[:, 1]),
    "another ignore_index": lambda logits, labels: flat(F.cross_entropy, ignore_index=0)(logits, labels.clamp(min=0)),
    "class weights": by_class,
    "smoothed": flat(F.cross_entropy, label_smoothing=0.2),
    "scaled and cast": lambda logits, labels: (0.5 * CE(logits, labels).double() / 3 + 1).float().mean(),
    "two heads": lambda logits, labels: CE(logits, labels) + 0.3 * CE(2 * logits, labels),
    "recomputed": lambda logits, labels: checkpoint(CE, logits, labels, use_reentrant=False),
    "stacked": lambda logits, labels: torch.stack([CE(logits, labels), CE(2 * logits, labels)]).mean(),
    "masked": lambda logits, labels: (logits.square().sum(-1) * (labels >= 0)).sum() / (labels >= 0).sum(),
    "a sum over the tokens": lambda logits, labels: CE(logits, labels, reduction="sum") / (labels >= 0).sum(),
    "a sum times the samples' share": lambda logits, labels: 1 / len(labels) * CE(logits, labels, reduction="sum"),
    "summed": flat(F.cross_entropy, reduction="sum"),
    "summed and smoothed": lambda logits, labels: by_class(logits, labels, reduction="sum", label_smoothing=0.1),
    "summed MSE": lambda logits, labels: F.mse_loss(logits, hot(labels), reduction="sum"),
    "summed L1": lambda logits, labels: F.l1_loss(logits, hot(labels), reduction="sum"),
    "summed KL": lambda logits, labels: F.kl_div(logits.log_softmax(-1), hot(labels), reduction="sum"),
    "VAE": lambda logits, labels: (
        F.binary_cross_entropy(logits.sigmoid(), hot(labels), reduction="sum") + -0.5 * (1 - logits.square()).sum()
    ),
    "a sum over the samples": lambda logits, labels: F.mse_loss(logits, hot(labels), reduction="sum") / len(labels),
    "batchmean": lambda logits, labels: F.kl_div(logits.log_softmax(-1), hot(labels), reduction="batchmean"),
}


def train_plainly(model, loss_fn, tensors, size, steps_every=1):
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.01, momentum=0.5), []
    for number, (x, y) in enumerate(zip(*(tensor.split(size) for tensor in tensors), strict=True), 1):
        seen.append(loss_fn(model(x), y))
        seen[-1].backward()
        if number % steps_every == 0:
            optimizer.step()
            optimizer.zero_grad()
    return [loss.item() for loss in seen]


def set_up(acc, model, tensors):
    acc.set_up(model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.5))
    return acc.set_up_loader(DataLoader(TensorDataset(*tensors), 2))


def assert_matches(make, name, size=8):
    acc, model, plain, seen = make(global_batch_size=size), tagger(), tagger(), []
    for x, y in set_up(acc, model, token_data()):
        acc.backward_step(LOSSES[name](model(x), y))
        seen += [step.loss.item()] if (step := acc.optimizer_step()) else []
    expected = train_plainly(plain, LOSSES[name], token_data(), size)
    assert gap(model, plain) < 1e-6, name
    assert seen == pytest.approx(expected, rel=1e-5), name


@on(1, 2, backends=[backend for backend in ALL_BACKENDS if not backend.startswith("xla")])
def test_each_loss_has_the_big_batchs_gradient(make):
    forbid_warnings()
    for name in LOSSES:
        assert_matches(make, name)


@on(1, 2, backends=[backend for backend in ALL_BACKENDS if backend.startswith("xla")])
def test_on_xla(make):
    for name in ("tokens", "summed"):
        assert_matches(make, name)


@pytest.mark.parametrize("name", ["tokens", "class weights"])
@on(1, 2)
def test_an_update_whose_targets_are_all_ignored_steps_on_zeros(make, name):
    tokens, labels = token_data(12)
    labels[4:8] = -100
    acc, model, plain = make(global_batch_size=4), tagger(), tagger()
    for x, y in set_up(acc, model, (tokens, labels)):
        acc.backward_step(LOSSES[name](model(x), y))
        acc.optimizer_step()
    train_plainly(plain, LOSSES[name], (tokens, labels), 4)
    assert gap(model, plain) < 1e-6


def test_no_weight_is_taken_where_it_is_not_exact():
    logits, labels = torch.randn(4, 6, 5, requires_grad=True), token_data()[1][6:10]
    summed = flat(F.cross_entropy, reduction="sum")(logits, labels)
    for loss in (
        CE(logits, labels) + F.cross_entropy(logits[:, 0], labels[:, 0]),
        CE(logits, labels) + logits.square().mean(),
        CE(logits, labels) * (labels >= 0).sum(),  # the script's own weighting
        CE(logits, labels).exp(),
        summed / 4,
        summed + logits.square().mean(),
        (logits / logits.numel()).sum(),
        torch.ones((), requires_grad=True),
    ):
        assert losses.read(loss, None) is None, loss.grad_fn


@on(1, 2, backends=["cpu"])
def test_a_penalty_on_the_weights_goes_by_the_cross_entropys_count(make):
    def loss_of(model):
        return lambda logits, labels: CE(logits, labels) + 0.1 * sum(p.square().sum() for p in model.parameters())

    acc, model, plain = make(global_batch_size=8), tagger(), tagger()
    for x, y in set_up(acc, model, token_data()):
        acc.backward_step(loss_of(model)(model(x), y))
        acc.optimizer_step()
    train_plainly(plain, loss_of(plain), token_data(), 8)
    assert gap(model, plain) < 1e-6
    x, y = next(iter(acc.set_up_loader(DataLoader(TensorDataset(*token_data()), 4))))
    with pytest.raises(AccelError, match=r"times 0\.5, which may be a sum or a mean"):
        acc.backward_step(0.5 * LOSSES["summed MSE"](model(x), y))


@on(1, 2, backends=["cpu"])
def test_an_argument_wins(make):
    tensors = [tensor[6:10] for tensor in token_data()]
    for name, options in (("tokens", {"weight": 1}), ("summed", {"reduction": "mean"})):
        acc, model, plain = make(global_batch_size=4), tagger(), tagger()
        for x, y in set_up(acc, model, tensors):
            acc.backward_step(LOSSES[name](model(x), y), **options)
            acc.optimizer_step()
        train_plainly(plain, lambda *batch, name=name: LOSSES[name](*batch) / 2, tensors, 2, steps_every=2)
        assert gap(model, plain) < 1e-6


@on(2, backends=["cpu"])
def test_a_weight_of_0_leaves_a_batch_out_of_a_sum(make):
    tensors = [tensor[6:10] for tensor in token_data()]
    acc, model, plain = make(), tagger(), tagger()
    loader = set_up(acc, model, tensors)
    for is_stand_in in (False, True):
        for x, y in loader:
            loss = torch.zeros(()) if acc.rank and is_stand_in else LOSSES["summed"](model(x), y)
            acc.backward_step(loss, weight=0 if acc.rank else None)
            acc.optimizer_step()
    train_plainly(plain, LOSSES["summed"], [tensor[[0, 1, 0, 1]] for tensor in tensors], 2)
    assert gap(model, plain) < 1e-6


@on(1, 2)
def test_a_script_that_accumulates_by_itself_adds_its_turns_as_pytorch_does(make):
    forbid_warnings()
    tokens, labels = token_data(15)
    labels[:4], labels[4:6] = -100, 1  # the first turn has no weight
    for loss_fn in (CE, LOSSES["a sum over the samples"]):
        acc, model, plain = make(), tagger(), tagger()
        for number, (x, y) in enumerate(set_up(acc, model, (tokens, labels)), 1):
            acc.backward_step(loss_fn(model(x), y))
            if number % 4 == 0:
                acc.optimizer_step()
        train_plainly(plain, loss_fn, (tokens, labels), 2 * acc.world_size, steps_every=4)
        assert gap(model, plain) < 1e-6


@on(1, backends=["cpu"])
def test_two_losses_of_one_batch_add_up(make):
    tensors, other = [tensor[6:8] for tensor in token_data()], LOSSES["batchmean"]
    for first, second in ((CE, other), (other, CE)):
        acc, model, plain = make(accumulation_steps=3), tagger(), tagger()
        for x, y in set_up(acc, model, tensors):
            acc.backward_step(first(model(x), y))
            acc.backward_step(second(model(x), y))
            acc.optimizer_step()
        train_plainly(plain, lambda *batch: CE(*batch) + other(*batch), tensors, 2)
        assert gap(model, plain) < 1e-6


@on(1, 2, backends=["cpu"])
def test_an_update_may_not_weigh_tokens_against_samples(make):
    acc, model = make(global_batch_size=4), tagger()

    def train():
        for number, (x, y) in enumerate(set_up(acc, model, token_data())):
            acc.backward_step((CE if number + acc.rank else LOSSES["batchmean"])(model(x), y))
            acc.optimizer_step()

    with pytest.raises(AccelError, match=r"weighed by its targets.*weight="):
        train()
    assert gap(model, tagger()) == 0


def fine_tune(make, wrap=lambda model: model, **config):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=5, use_cache=False, **sizes))
    plain, (tokens, labels) = copy.deepcopy(model), token_data(16)
    acc = make(global_batch_size=8, **config)
    loader, run = set_up(acc, model, (tokens, labels)), wrap(model)
    for x, y in loader:
        acc.backward_step(run(input_ids=x, labels=y).loss)
        acc.optimizer_step()
    optimizer = torch.optim.SGD(plain.parameters(), 0.01, momentum=0.5)
    for x, y in zip(tokens.split(8), labels.split(8), strict=True):
        plain(input_ids=x, labels=y).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert gap(model, plain) < 1e-6


@on(1, 2)
def test_a_transformers_model_on_its_own_loss(make):
    fine_tune(make)


class WithLoss(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.tagger, self.name = tagger(), name

    def forward(self, x, y):
        return LOSSES[self.name](self.tagger(x), y)


@pytest.mark.slow
@on(1, 2, backends=["cpu"])
def test_a_loss_inside_compiled_code(make):
    warnings.simplefilter("ignore", DeprecationWarning)
    options = {"backend": "aot_eager", "fullgraph": True}
    for name, where in (("tokens", "key"), ("class weights", "before"), ("summed", "after"), ("tokens", "after")):
        torch.compiler.reset()
        acc, model, plain = make(global_batch_size=8, compile=where == "key" and options), WithLoss(name), tagger()
        given = torch.compile(model, **options) if where == "before" else model
        loader = set_up(acc, given, token_data())
        run = torch.compile(model, **options) if where == "after" else given
        for x, y in loader:
            acc.backward_step(run(x, y))
            acc.optimizer_step()
        train_plainly(plain, LOSSES[name], token_data(), 8)
        assert gap(model.tagger, plain) < 1e-6, (name, where)
    fine_tune(make, compile={"backend": "aot_eager"})
