"""`bitwise`: every split gives the bits of one process, and those are plain PyTorch's to rounding."""

import io

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import accel
from accel import AccelError, ConfigError
from tests.backends.exact import recipes
from tests.backends.exact.runs import EXACT, RUNS, assert_same_on, outcomes, run
from tests.support.pool import on
from tests.support.toys import gap, mlp, samples, train, train_plainly

# Processes, backend and further keys. An update's 5 batches divide among none of them.
SPLITS = [(2, "cpu", {}), (3, "ddp", {"shard_optimizer": True}), (3, "fsdp", {})]


@pytest.mark.torch_version
@pytest.mark.parametrize("name", RUNS)
def test_every_split_has_the_bits_of_one_process(pools, name):
    expected = assert_same_on(pools, SPLITS, name)
    if name == "fp16":
        assert 0 < expected["steps"][:, 1].sum() < len(expected["steps"]), "some updates are skipped"


def test_a_resume_on_other_backends_and_process_counts(pools, tmp_path):
    name = "fp16"
    (expected,) = outcomes(pools, 1, "cpu", name, {"epochs": 3})
    legs = [
        (2, "fsdp", 2, False),
        (3, "ddp", 4, True),
        (1, "cpu", 5, False),
        (2, "cpu", 7, True),
        (3, "fsdp", None, False),
    ]
    for count, backend, stop_at, shards in legs:
        arguments = {"epochs": 3, "directory": tmp_path, "stop_at": stop_at}
        got = outcomes(pools, count, backend, name, arguments, shard_optimizer=shards)[0]
    expected["steps"] = expected["steps"][-len(got["steps"]) :]
    assert len(got["steps"]) > 1
    assert not recipes.differences(got, expected)


def wide(make, precision, shards):
    """Large enough for the kernels to split it among threads, and for several rounds of each collective."""
    with make(**EXACT, threads=3, precision=precision, shard_optimizer=shards) as acc:
        model = nn.Sequential(nn.Linear(6, 1301), nn.Tanh(), nn.Linear(1301, 1303))
        acc.set_up(model, torch.optim.AdamW(model.parameters(), 0.01, fused=False if precision == "fp32" else None))
        train(acc, model, acc.set_up_loader(DataLoader(samples(20), 2)), epochs=1)
        assert torch.get_num_threads() == 3
        torch.save(acc.state_dict(model), file := io.BytesIO())
    assert (torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()) == (1, False)
    return file.getvalue()


@pytest.mark.parametrize("precision", ["fp32", "bf16-true"])
def test_large_tensors_on_several_threads(pools, precision):
    expected, *others = (
        torch.load(
            io.BytesIO(pools.run(count, __name__, "wide", backend, {"precision": precision, "shards": shards})[0])
        )
        for count, backend, shards in ((1, "cpu", False), (2, "cpu", True), (2, "fsdp", False))
    )
    assert [recipes.differences(other, expected) for other in others] == [[], []]


@on(1, 3, backends=["cpu", "fsdp"])
def test_the_run_is_plain_pytorchs_to_rounding(make):
    acc, model, plain = make(**EXACT), mlp(), mlp()
    acc.set_up(model, torch.optim.SGD(model.parameters(), 0.2, momentum=0.5))
    steps = train(acc, model, acc.set_up_loader(DataLoader(samples(33), 2)))
    history = train_plainly(plain, torch.optim.SGD(plain.parameters(), 0.2, momentum=0.5), samples(33), 10, clip=1.0)
    assert gap(model, plain) < 1e-6
    got = [(step.loss.item(), step.grad_norm.item()) for step in steps if step]
    torch.testing.assert_close(torch.tensor(got), torch.tensor(history))


@on(1, 3, backends=["cpu"])
def test_running_statistics_are_those_of_one_plain_process(make):
    def network():
        norms = nn.BatchNorm2d(5, momentum=0.3), nn.BatchNorm2d(5, momentum=None)
        return nn.Sequential(*norms, nn.Tanh(), norms[0], nn.InstanceNorm2d(5, track_running_stats=True))

    acc, model, plain = make(**EXACT), network(), network()
    acc.set_up(model, torch.optim.SGD(model.parameters(), 0.0))
    for x, _ in acc.set_up_loader(DataLoader(recipes.images(), 3)):
        acc.backward_step(model(x).mean())
        acc.optimizer_step()
    for x, _ in DataLoader(recipes.images(), 3):
        plain(x)
    assert gap(model, plain) < 1e-5  # on every process, and with the counts


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"batches_per_update": None}, "needs global_batch_size or batches_per_update"),
        ({"sync_batchnorm": True}, "sync_batchnorm, whose statistics"),
        ({"compile": True}, "compile, which picks"),
        ({"gradient_compression": "bf16"}, "gradient_compression, whose rounding"),
        ({"backend": "apex", "device": "cpu"}, "This backend has no bitwise"),
    ],
)
def test_a_key_that_would_break_it_is_refused(config, message):
    with pytest.raises(ConfigError, match=message):
        accel.get_accelerator({"backend": "cpu", **EXACT, **config})
    assert not torch.are_deterministic_algorithms_enabled()


def _loop(acc, model, before=lambda: None, after=lambda: None, loader=None, **options):
    acc.set_up(model, torch.optim.SGD(model.parameters(), 0.1))
    for x, _ in loader or acc.set_up_loader(DataLoader(samples(20), 2), **options):
        before()
        acc.backward_step(model(x).mean())
        acc.optimizer_step()
        after()


def _accumulate_by_hand(acc):
    model, _, _ = acc.set_up(model := mlp(), torch.optim.SGD(model.parameters(), 0.1))
    for x, _ in acc.set_up_loader(DataLoader(samples(20), 2)):
        acc.backward_step(model(x).mean())
    acc.optimizer_step()


def _try_again(acc):
    model, optimizer, _ = acc.set_up(model := mlp(), torch.optim.SGD(model.parameters(), 0.1))
    x, _ = next(iter(acc.set_up_loader(DataLoader(samples(20), 2))))
    for _ in range(2):
        acc.backward_step(model(x).mean())
        optimizer.zero_grad()


def _normed():
    return nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4))


BREACHES = {
    "set_num_threads": lambda acc: _loop(acc, mlp(), before=lambda: torch.set_num_threads(2)),
    "cudnn.benchmark": lambda acc: _loop(acc, mlp(), before=lambda: setattr(torch.backends.cudnn, "benchmark", True)),
    "use_deterministic": lambda acc: _loop(acc, mlp(), before=lambda: torch.use_deterministic_algorithms(False)),
    "splits the data by itself": lambda acc: _loop(acc, mlp(), sharded=True),
    "not from a training loader": lambda acc: _loop(acc, mlp(), loader=DataLoader(samples(4), 2)),
    "dropped the update": _try_again,
    "after its batch's optimizer_step": lambda acc: _loop(
        acc, model := mlp(), after=lambda: acc.backward_step(model(torch.ones(6)).mean())
    ),
    "Call model.eval": lambda acc: _loop(acc, model := _normed(), after=lambda: model(torch.eye(6))),
    "SyncBatchNorm": lambda acc: _loop(acc, nn.SyncBatchNorm.convert_sync_batchnorm(_normed())),
    "max_norm": lambda acc: _loop(acc, nn.Embedding(3, 3, max_norm=1.0)),
    "torch.compile": lambda acc: _loop(acc, torch.compile(mlp(), backend="eager")),
    "writes to parametrizations.weight.0._u": lambda acc: _loop(
        acc, nn.utils.parametrizations.spectral_norm(nn.Linear(6, 3))
    ),
}


@on(1, 2, backends=["cpu"])
def test_a_line_that_would_break_it_is_refused(make):
    for message, script in BREACHES.items():
        with make(**EXACT | {"batches_per_update": 4}) as acc, pytest.raises(AccelError, match=f"bitwise.*{message}"):
            script(acc)
    with make(**EXACT | {"batches_per_update": 4}) as acc, pytest.raises(AccelError, match="no optimizer step between"):
        _accumulate_by_hand(acc)


@on(2, backends=["fsdp"])
def test_what_only_fsdp_cannot_do_is_refused(make):
    for name, message in (("Adafactor", "Adafactor may sum"), ("channels_last", "contiguous"), ("two losses", "once")):
        with pytest.raises(AccelError, match=f"bitwise on fsdp.*{message}"):
            run(make, name)
