"""Change one key, get the same run."""

import random

import hypothesis
import numpy
import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, TensorDataset

from tests.support.pool import layouts, on
from tests.support.toys import gap, mlp, samples, train, train_plainly


@on(1, 2, 3)
def test_matches_a_plain_big_batch_loop(make):
    def build():
        model = mlp()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        return model, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)

    plain, optimizer, scheduler = build()
    history = train_plainly(plain, optimizer, samples(50), 24, epochs=3, scheduler=scheduler, clip=0.3)

    acc = make(global_batch_size=24, clip_grad_norm=0.3)
    model, _, scheduler = acc.set_up(*build())
    steps = train(acc, model, acc.set_up_loader(DataLoader(samples(50), batch_size=4)), 3, scheduler)

    assert gap(model, plain) < 1e-5
    reported = [(step.loss.item(), float(step)) for step in steps if step]
    torch.testing.assert_close(reported, history, atol=1e-5, rtol=0)
    assert [step.index for step in steps if step] == list(range(1, 10))


@on(1, 3)
def test_float64_matches_to_its_own_rounding(make):
    dataset = TensorDataset(samples(50).tensors[0].double(), samples(50).tensors[1])
    plain, model = mlp().double(), mlp().double()
    train_plainly(plain, torch.optim.AdamW(plain.parameters()), dataset, 21, clip=0.3)
    acc = make(global_batch_size=21, clip_grad_norm=0.3)
    acc.set_up(model, torch.optim.AdamW(model.parameters()))
    train(acc, model, acc.set_up_loader(DataLoader(dataset, batch_size=7)))
    assert gap(model, plain) < 1e-14


class Augmented(Dataset):
    def __init__(self):
        self.samples = samples(50)

    def __len__(self):
        return 50

    def __getitem__(self, index):
        x, y = self.samples[index]
        return x * random.uniform(0.5, 1.5) + float(numpy.random.normal()) + torch.randn(6), y


def random_run(make, seed, distributed_sampler, **loading):
    acc = make(seed=seed, global_batch_size=24)
    model = nn.Sequential(nn.Linear(6, 16), nn.Dropout(0.3), nn.Linear(16, 3))
    acc.set_up(model, torch.optim.AdamW(model.parameters(), lr=0.01))
    dataset = Augmented()
    order = (
        {"sampler": DistributedSampler(dataset, acc.world_size, acc.rank)} if distributed_sampler else {"shuffle": True}
    )
    loader = acc.set_up_loader(DataLoader(dataset, batch_size=4, **order, **loading))
    train(acc, model, loader, epochs=2)
    model[2].load_state_dict({"bias": acc.broadcast(torch.randn(3))}, strict=False)  # a draw between epochs
    train(acc, model, loader, epochs=3)
    return {key: value.tolist() for key, value in acc.state_dict(model).items()}


@pytest.mark.parametrize("distributed_sampler", [False, True])
def test_shuffle_augmentation_workers_and_dropout_do_not_depend_on_the_split(pools, distributed_sampler):
    def run(processes, backend, seed=7, **loading):
        arguments = {"seed": seed, "distributed_sampler": distributed_sampler, **loading}
        results = pools.run(processes, __name__, "random_run", backend, arguments)
        assert all(result == results[0] for result in results)
        return {key: torch.tensor(value) for key, value in results[0].items()}

    reference = run(1, "cpu")
    assert gap(run(1, "cpu", num_workers=2), reference) < 1e-5
    assert gap(run(3, "cpu"), reference) < 1e-5
    for backend in ("ddp", "fsdp") if distributed_sampler else ("cpu", "apex"):
        assert gap(run(2, backend, num_workers=1, persistent_workers=True), reference) < 1e-5
    assert gap(run(1, "cpu", seed=8), reference) > 0.01


def weighted_run(make, counts, batch_size, accumulation_steps, as_tensor):
    """Sample i has counts[i] tokens. Returns the distance from the plain loop."""
    x, y = samples(len(counts)).tensors
    counts = torch.tensor(counts, dtype=torch.float32)

    def loss_of(model, x, y, counts):
        return (F.cross_entropy(model(x), y, reduction="none") * counts).sum() / counts.sum()

    acc = make(accumulation_steps=accumulation_steps)
    plain, model = mlp(), mlp()
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)
    big = batch_size * accumulation_steps * acc.world_size
    for batch in 2 * list(zip(x.split(big), y.split(big), counts.split(big), strict=True)):
        if batch[2].sum():
            optimizer.zero_grad()
            loss_of(plain, *batch).backward()
            optimizer.step()

    acc.set_up(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1))
    loader = acc.set_up_loader(DataLoader(TensorDataset(x, y, counts), batch_size=batch_size))
    for _ in range(2):
        for batch in loader:
            weight = batch[2].sum()
            acc.backward_step(loss_of(model, *batch), weight=weight if as_tensor else int(weight))
            acc.optimizer_step()
    return gap(model, plain)


@pytest.mark.slow
@pytest.mark.parametrize(("processes", "backend"), [*layouts([1, 2]), *layouts([3], ["ddp"])])
@hypothesis.settings(max_examples=20, derandomize=True, deadline=None, database=None, phases=["generate"])
@hypothesis.given(
    counts=strategies.lists(strategies.sampled_from([0, 0, 1, 2, 7, 900]), min_size=1, max_size=40),
    batch_size=strategies.integers(1, 5),
    accumulation_steps=strategies.integers(1, 4),
    as_tensor=strategies.booleans(),
)
def test_any_size_batch_accumulation_and_weights(pools, processes, backend, **case):
    assert all(distance < 1e-5 for distance in pools.run(processes, __name__, "weighted_run", backend, case))


@pytest.mark.parametrize("reentrant", [False, True, "by the config key"])
@on(2)
def test_transformers_model_with_tied_weights_and_gradient_checkpointing(make, reentrant):
    import transformers

    def build():
        torch.manual_seed(0)
        no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
        sizes = {"vocab_size": 40, "n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2}
        model = transformers.GPT2LMHeadModel(
            transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes, **no_dropout)
        )
        if reentrant in (False, True):
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model.train(), torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9)

    tokens = torch.randint(1, 40, (22, 10), generator=torch.Generator().manual_seed(0))
    labels = tokens.masked_fill(torch.arange(10) >= 2 + torch.arange(22)[:, None] % 8, -100)
    plain, optimizer = build()
    for some_tokens, some_labels in zip(tokens.split(8), labels.split(8), strict=True):
        optimizer.zero_grad()
        plain(input_ids=some_tokens, labels=some_labels).loss.backward()
        optimizer.step()

    acc = make(global_batch_size=8, activation_checkpointing=reentrant not in (False, True))
    model, _, _ = acc.set_up(*build())
    assert model.is_gradient_checkpointing
    rows = [{"input_ids": row, "labels": wanted} for row, wanted in zip(tokens, labels, strict=True)]
    for batch in acc.set_up_loader(DataLoader(rows, batch_size=2)):
        acc.backward_step(model(**batch).loss, weight=(batch["labels"][:, 1:] != -100).sum())
        acc.optimizer_step()

    assert gap(model, plain) < 1e-5
    assert model.lm_head.weight is model.transformer.wte.weight
    padded = {"input_ids": tokens[:2, :4], "attention_mask": torch.tensor([[0, 0, 1, 1], [1, 1, 1, 1]])}
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    ours, theirs = (module.eval().generate(**padded, **options).logits for module in (model, plain))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)
