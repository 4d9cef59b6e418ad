"""The xla backend, on real torch_xla with CPU devices: one, and four under SPMD. Run by `make test-xla`."""

import importlib.util
import itertools
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

from accel import AccelError, ConfigError, Runner
from accel.runner import Hook, Metrics, Progress
from tests.runner.test_runner import classify
from tests.support.jobs import ACCEL, run, script
from tests.support.pool import on
from tests.support.toys import feed, gap, mlp, near, samples, toy, train, train_plainly

pytestmark = [
    pytest.mark.xla,
    pytest.mark.skipif(not importlib.util.find_spec("torch_xla"), reason="needs torch_xla: make test-xla"),
]
on_xla = on(1, backends=["xla", "xla-spmd"])


def count(name):
    import torch_xla.debug.metrics as metrics

    return (metrics.counter_value(name) or 0) if name.endswith("Compile") else (metrics.metric_data(name) or [0])[0]


@pytest.mark.parametrize("on_nonfinite", ["skip", "ignore"])
@on_xla
def test_matches_plain_pytorch_with_batches_that_do_not_divide(make, on_nonfinite):
    plain, model = mlp(), mlp()
    history = train_plainly(plain, torch.optim.AdamW(plain.parameters(), lr=0.01), samples(44), 14, clip=0.3)
    acc = make(global_batch_size=14, clip_grad_norm=0.3, on_nonfinite=on_nonfinite)
    acc.set_up(model, torch.optim.AdamW(model.parameters(), lr=0.01, fused=True))
    steps = train(acc, model, acc.set_up_loader(DataLoader(samples(44), batch_size=7)))
    assert model[0].weight.device.type == "xla"
    assert gap(model, plain) < 1e-5
    torch.testing.assert_close([(step.loss.item(), float(step)) for step in steps if step], history, atol=1e-5, rtol=0)


@on(1, backends=["xla"])
def test_an_offloaded_optimizer_steps_on_the_host(make):
    plain, model = mlp(), mlp()
    train_plainly(plain, torch.optim.AdamW(plain.parameters(), lr=0.01), samples(28), 14, clip=0.3)
    acc = make(global_batch_size=14, clip_grad_norm=0.3, offload="optimizer")
    acc.set_up(model, optimizer := torch.optim.AdamW(model.parameters(), lr=0.01))
    train(acc, model, acc.set_up_loader(DataLoader(samples(28), batch_size=7)))
    assert {state["exp_avg"].device.type for state in optimizer.state.values()} == {"cpu"}
    assert gap(model, plain) < 1e-5


@on(1, backends=["xla"])
def test_wide_layers_multiply_by_their_latest_weights(make):
    def run(**config):
        torch.manual_seed(0)
        acc, model = make(**config), nn.Sequential(nn.Linear(1024, 1024), nn.GELU(), nn.Linear(1024, 1024))
        acc.set_up(model, torch.optim.SGD(model.parameters(), lr=0.1))
        x, y = acc.to_device((torch.randn(64, 1024), torch.randint(1024, (64,))))
        for _ in range(5):
            acc.backward_step(F.cross_entropy(model(x), y))
            acc.finish_gradients()  # so that backward has a graph of its own, which only reads the weights
            acc.optimizer_step()
        return model

    assert gap(run(), run(backend="cpu")) < 1e-5


@on(1, backends=["xla-spmd"])
def test_spmd_splits_each_batch_over_the_devices(make):
    import torch_xla

    acc = make()
    (x,) = acc.set_up_loader(DataLoader(torch.arange(8.0), batch_size=8))
    shards = torch_xla.distributed.spmd.XLAShardedTensor(x).local_shards
    assert [shard.data.tolist() for shard in shards] == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert (acc.world_size, torch.distributed.is_initialized()) == (1, False)


@pytest.mark.parametrize("weight_on_device", [False, True])
@pytest.mark.parametrize("on_nonfinite", ["skip", "raise", "ignore"])
@on_xla
def test_no_recompiles_as_the_rate_and_the_token_counts_change(make, on_nonfinite, weight_on_device):
    acc = make(accumulation_steps=3, clip_grad_norm=0.9, on_nonfinite=on_nonfinite, seed=0)
    model = mlp(dropout=0.1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    _, _, scheduler = acc.set_up(model, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100))
    loader = acc.set_up_loader(DataLoader(samples(120), batch_size=4, shuffle=True))

    def epoch():
        for number, (x, y) in enumerate(loader):
            acc.backward_step(F.cross_entropy(model(x), y), weight=y.sum() + 1 if weight_on_device else 1 + number % 7)
            acc.optimizer_step()
            scheduler.step()

    epoch()
    compiles, runs = count("UncachedCompile"), count("CachedCompile")
    epoch()
    assert count("UncachedCompile") == compiles
    assert count("CachedCompile") - runs == 3 * loader.updates_per_epoch  # no graph runs twice


@on(1, backends=["xla"])
def test_changing_shapes_draw_one_warning(make):
    acc = make(on_nonfinite="ignore")
    model, _ = toy(acc)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        feed(acc, model, *[[1.0] * 50] * 30)
        assert not caught
        feed(acc, model, *([1.0] * length for length in range(100, 130)))
    assert ["shapes that change" in str(warning.message) for warning in caught] == [True]


@on_xla
def test_xla_barrier_off_leaves_the_syncs_to_the_script(make):
    import torch_xla

    acc = make(xla_barrier=False, on_nonfinite="ignore", accumulation_steps=2)
    model, _ = toy(acc)
    runs = count("UncachedCompile") + count("CachedCompile")
    feed(acc, model, 1, 3, 5, 7)
    assert count("UncachedCompile") + count("CachedCompile") == runs
    torch_xla.sync()
    assert model.w.item() == near(-8)


@on_xla
def test_precisions(make):
    for precision in ("fp16", "fp16-true"):
        with pytest.raises(ConfigError, match="Use bf16 or mixed"):
            make(precision=precision)
    for config, weights in [({"precision": "bf16"}, torch.float32), ({"opt_level": "O3"}, torch.bfloat16)]:
        acc = make(**config)
        model, _, _ = acc.set_up(mlp())
        x = acc.to_device(torch.ones(4, 6))
        with acc.autocast():
            assert (model[0](x).dtype, model(x).dtype, model[0].weight.dtype) == (
                torch.bfloat16,
                torch.float32,
                weights,
            )


@on_xla
def test_the_next_batch_leaves_early_and_its_error_comes_in_turn(make):
    class Failing(Dataset):
        def __len__(self):
            return 9

        def __getitem__(self, index):
            loaded.append(index)
            return torch.tensor(1 / (3 - index))

    loaded = []
    batches = iter(make().set_up_loader(DataLoader(Failing())))
    make().to_device(torch.ones(1))
    transfers = count("TransferToDeviceTime")
    next(batches)
    assert (loaded, count("TransferToDeviceTime") - transfers) == ([0, 1], 2)
    assert [next(batches).item() for _ in range(2)] == [0.5, 1]
    with pytest.raises(ZeroDivisionError):
        next(batches)


@on_xla
def test_dropout_does_not_depend_on_the_window(make):
    def masks(**config):
        acc, found = make(seed=3, **config), []
        model, _ = toy(acc)
        for x in acc.set_up_loader(DataLoader(torch.ones(32), batch_size=8)):
            found.append(F.dropout(x))
            feed(acc, model, found[-1])
        return [mask.tolist() for mask in found]

    first = masks()
    assert first == masks(accumulation_steps=3)
    assert len(set(map(tuple, first))) == 4


@on(1, backends=["xla"])
def test_torchs_own_gru_and_clipping_stay_in_place(make):
    acc = make()
    assert (nn.GRU.__module__, nn.utils.clip_grad_norm_.__module__) == (
        "torch.nn.modules.rnn",
        "torch.nn.utils.clip_grad",
    )
    plain, x = nn.GRU(2, 2), torch.ones(3, 1, 2)
    expected = plain(x)[0]
    with pytest.raises(AccelError, match="Delete that output"):
        acc.set_up(plain)
    expected = expected.detach()
    torch.testing.assert_close(acc.set_up(plain)[0](acc.to_device(x))[0].cpu(), expected)


@on(1, backends=["xla"])
def test_a_parameter_outside_the_model_moves_too(make):
    acc, model, gain = make(), mlp(), nn.Parameter(torch.zeros(()))
    acc.set_up(model, torch.optim.SGD([*model.parameters(), gain], lr=1))
    feed(acc, lambda x: gain * x, 3)
    assert (gain.device, gain.item()) == (acc.device, -3)


def test_a_launcher_whose_processes_xla_does_not_join_is_refused(tmp_path):
    train = script(tmp_path, "import accel; accel.get_accelerator('xla')")
    _, err = run(*ACCEL, "run", "--nproc", 2, train, status=1)
    assert "The launcher started 2 processes, but XLA on CPU counts 1 replica(s)" in err


def test_collectives_between_two_real_replicas(tmp_path):
    # On the CPU, replicas are threads, and a collective needs a graph to itself that rank 0 starts first.
    replicas = """
        import threading, torch, torch_xla, torch_xla.runtime as xr, accel
        from accel.backends.xla import replicas

        turn = threading.Barrier(2, timeout=60)

        def in_order(action):
            for rank in (0, 1):
                if rank == xr.global_ordinal():
                    action()
                turn.wait()

        def work(_):
            rank = xr.global_ordinal()
            total = torch.tensor([(10.0, -2.0)[rank]]).to(torch_xla.device())
            sent = torch.tensor([(float("nan"), 7.0)[rank]]).to(torch_xla.device())
            in_order(torch_xla.sync)
            replicas.all_reduce([total])
            total.clamp_(max=9)  # as a clip does, before the sync
            in_order(torch_xla.sync)
            turn.wait(), total.cpu(), turn.wait()
            replicas.broadcast([sent], is_source=rank == 1)
            in_order(torch_xla.sync)
            assert (total.item(), sent.item()) == (8, 7), (total, sent)
            try:
                accel.get_accelerator("xla")
            except accel.BackendUnavailableError as error:
                print(error, flush=True)

        if __name__ == "__main__":
            torch_xla.launch(work)
    """
    out, _ = run(sys.executable, script(tmp_path, replicas), env={"CPU_NUM_DEVICES": "2"})
    assert out.count("These replicas are threads of one process") == 2


@on(1, backends=["xla"])
def test_metrics_read_nothing_from_the_device_between_reports(make):
    class Reads(Hook):
        def on_update(self, runner):
            reads.append(count("TransferFromDeviceTime"))

    reads, model = [], mlp()
    hooks = [Metrics(4, callback=id), Progress(enabled=False), Reads()]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    runner = Runner(make(on_nonfinite="ignore"), model, optimizer, step=classify, hooks=hooks)
    next(model.parameters()).cpu()  # so that the counter exists
    runner.fit(DataLoader(samples(32), batch_size=4), epochs=1)
    assert [later > earlier for earlier, later in itertools.pairwise(reads)] == [0, 0, 1, 0, 0, 0, 1]


def test_logging_is_left_as_found_and_a_backward_before_the_accelerator_is_explained(tmp_path):
    path = script(
        tmp_path,
        """
        import logging, torch, accel
        torch.ones((), requires_grad=True).backward()
        acc, model = accel.get_accelerator("xla"), torch.nn.Linear(1, 1)
        assert not logging.root.handlers
        acc.set_up(model, torch.optim.SGD(model.parameters()))
        acc.backward_step(model(torch.ones(1, device=acc.device)))
        """,
    )
    _, err = run(sys.executable, path, status=1)
    assert "accel: backend xla, 1 process" in err
    assert "Call get_accelerator() before the first one" in err
