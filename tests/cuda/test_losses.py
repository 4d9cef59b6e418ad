"""Joint losses, closures and logging on the device."""

import itertools
import json
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.support.pool import CUDA_BACKENDS, on, simulated_only
from tests.support.simulated_cuda import meter
from tests.support.toys import gap, samples, toy
from tests.train import test_buffers as buffers
from tests.train import test_closures as closures
from tests.train import test_contrastive as contrastive
from tests.train import test_weights as weights
from tests.train.towers import PAIRS, Towers, by_gather, by_joint, sgd


@on(1, 2, backends=CUDA_BACKENDS)
def test_the_plain_run(make):
    with make() as first:
        batch_size = 12 // first.world_size
    contrastive.assert_matches_plain(make, by_joint, 2)
    contrastive.assert_matches_plain(make, by_gather, batch_size)
    for name in ("L-BFGS", "SAM as a closure"):
        with make() as acc:
            assert gap(closures.run(name, acc)[0], closures.run(name)[0]) < 1e-3


@on(2, backends=["ddp-cuda", "fsdp-cuda"])
def test_the_devices_draws_are_repeated(make):
    def alone(**config):
        return make(backend="ddp", rank=0, world_size=1, **config)

    runs = [contrastive.noisy_run(maker, bitwise=True) for maker in (alone, make)]
    torch.testing.assert_close(*runs, atol=0, rtol=0)


@simulated_only
@pytest.mark.parametrize(("backward", "micro_batches"), [("by_joint", 2), ("by_gather", 1)])
@on(2, backends=["ddp-cuda", "fsdp-cuda"])
def test_one_wait_per_update(make, backward, micro_batches, tmp_path):
    acc, model = make(accumulation_steps=micro_batches, trackers={"jsonl": tmp_path / "log"}), Towers()
    acc.set_up(model, sgd(model))
    pair = acc.to_device(PAIRS[:2])
    for _ in range(5):  # the first three compare each forward's two runs
        with meter.measure() as reading:
            for _ in range(micro_batches):
                globals()[backward](acc, model, pair)
                acc.log({"loss": acc.optimizer_step().loss})
    assert len(reading.waits) == 1, reading.waits


@simulated_only
@on(1, backends=["ddp-cuda"])
def test_a_row_waits_for_its_tensors_and_keeps_their_values(make, tmp_path):
    with make(trackers={"jsonl": tmp_path / "log"}) as acc:
        toy(acc)
        total = torch.ones((), device=acc.device)
        with mock.patch.object(torch.cuda.Event, "query", return_value=False):
            acc.log({"total": total}, 1)
            total.zero_()
            acc.log({"rate": 0.5}, 2)
            assert not (tmp_path / "log").exists()
    rows = [*map(json.loads, (tmp_path / "log").read_text().splitlines())]
    assert rows == [{"step": 1, "total": 1}, {"step": 2, "rate": 0.5}]


@on(1, 2, backends=CUDA_BACKENDS)
def test_weights_from_the_graph(make):
    for name in ("tokens", "2-D", "one label a sample", "class weights", "smoothed", "summed", "masked"):
        weights.assert_matches(make, name)


@simulated_only
@on(1, 2, backends=["ddp-cuda"])
def test_what_a_weight_from_the_graph_and_running_statistics_cost(make):
    def cost(accumulation_steps, labels=lambda y: y, has_statistics=False, **options):
        """An update's launches. It has one wait, whatever they are."""
        acc = make(accumulation_steps=accumulation_steps)
        norms = (nn.BatchNorm1d(6, track_running_stats=has_statistics) for _ in range(5))
        acc.set_up(model := nn.Sequential(*norms), torch.optim.AdamW(model.parameters()))
        batches = iter(acc.set_up_loader(DataLoader(samples(100), 4)))
        for _ in range(4):
            with meter.measure() as reading:
                for x, y in itertools.islice(batches, accumulation_steps):
                    acc.backward_step(F.cross_entropy(model(x), labels(y)), **options)
                    acc.optimizer_step()
        assert len(reading.waits) == 1, reading.waits
        return reading.launches.total()

    has_others = make().world_size > 1
    for steps in (1, 2):
        by_number = cost(steps, weight=4)
        assert cost(steps) == by_number  # labels from the loader are counted on the host
        extra = cost(steps, torch.clone) - by_number - steps
        assert extra <= (10 * steps + 8 if has_others or steps > 1 else 0)
        counters = 5 * steps  # PyTorch's own
        assert cost(steps, has_statistics=True) - by_number - counters == (3 if has_others else 1)


@on(1, backends=["ddp-cuda"])
def test_labels_that_the_script_replaces_in_its_batch_are_not_counted_on_the_host(make):
    (tokens, labels), plain = weights.token_data(8), weights.tagger()
    acc, model = make(accumulation_steps=4), weights.tagger()
    acc.set_up(model, torch.optim.SGD(model.parameters(), 0.01))
    for batch in acc.set_up_loader(
        [{"y": y.clamp(min=0), "x": x} for x, y in zip(tokens.split(2), labels.split(2), strict=True)]
    ):
        batch["y"] = batch["y"].masked_fill(batch["y"] == 0, -100)
        acc.backward_step(weights.CE(model(batch["x"]), batch["y"]))
        acc.optimizer_step()
    weights.train_plainly(plain, weights.CE, (tokens, labels.masked_fill(labels == 0, -100)), 8)
    assert gap(model, plain) < 1e-6


@on(2, backends=["ddp-cuda"])
def test_a_write_through_data_on_the_device(make):
    acc, model = make(), buffers.Stateful("through data")
    acc.set_up(model, torch.optim.SGD(model.parameters(), 0.1))
    for x in acc.set_up_loader(list(torch.arange(1.0, 11).view(10, 1, 1))):
        acc.backward_step(model(x))
        acc.optimizer_step()
    assert model.found == [0, 0, 3, 8, 15]
