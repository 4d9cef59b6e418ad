"""The runner and its hooks."""

import itertools
import json
import shutil
import signal
import warnings
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import accel
from accel import AccelError, Runner
from accel.runner import EMA, Checkpoint, EarlyStopping, EmptyCache, Hook, Metrics, Profiler, Progress, checkpointing
from tests.support.pool import ALL_BACKENDS, on
from tests.support.toys import Toy, gap, mlp, near, samples, train_plainly

on_cpu = on(1, 2, backends=["cpu"])


def classify(model, batch):
    logits = model(batch[0])
    return {
        "loss": F.cross_entropy(logits, batch[1]),
        "accuracy": (logits.argmax(1) == batch[1]).float().mean(),
        "logits": logits,
    }


def toy_runner(acc, *hooks, step=lambda model, x: model(x), **options):
    model = Toy()
    return Runner(acc, model, torch.optim.SGD(model.parameters(), lr=1), step=step, hooks=hooks, **options)


def ones(count):
    return DataLoader(torch.ones(count))


@on(1, 2, backends=ALL_BACKENDS)
def test_it_gives_the_plain_loops_weights_and_metrics(make):
    def build():
        model = mlp()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        return model, optimizer, accel.optim.warmup_schedule(optimizer, 8, warmup=2)

    plain, optimizer, scheduler = build()
    losses = [loss for loss, _ in train_plainly(plain, optimizer, samples(50), 16, 2, scheduler, clip=0.3)]
    runner = Runner(
        make(global_batch_size=16, clip_grad_norm=0.3), *build(), step=classify, hooks=[EMA(0), Metrics(3, callback=id)]
    )
    history = runner.fit(DataLoader(samples(50), batch_size=4), DataLoader(samples(11), batch_size=4), epochs=2)

    assert gap(runner.model, plain) < 1e-5
    expected = classify(plain, samples(11).tensors)
    assert history[1] == pytest.approx(
        {
            "step": 8,
            "epoch": 1,
            "loss": (16 * sum(losses[4:7]) + 2 * losses[7]) / 50,
            "accuracy": history[1]["accuracy"],
            "val_loss": expected["loss"].item(),
            "val_accuracy": expected["accuracy"].item(),
        },
        abs=1e-5,
    )
    assert runner.model.training


@on_cpu
def test_by_steps_over_a_stream_with_weights_and_evaluation_every_n(make):
    def step(model, x):
        return {"loss": model(x), "weight": x.sum(), "x": x.mean()}

    acc = make()
    runner = toy_runner(acc, step=step)
    endless = (torch.tensor([2.0]) for _ in itertools.count())
    history = runner.fit(endless, [torch.tensor([1.0]), torch.tensor([3.0])], max_steps=5, evaluate_every=2)
    assert [(row["step"], row["val_x"], row["val_loss"]) for row in history] == [
        (2, 2.5, -10),
        (4, 2.5, -20),
        (5, 2.5, -25),
    ]
    assert [row["epoch"] for row in toy_runner(make()).fit(ones(2 * acc.world_size), max_steps=5)] == [0, 1, 2]


@on_cpu
def test_keyed_models_run_in_order(make):
    models = {"frozen": Toy(), "a": Toy(), "b": Toy()}
    optimizers = {key: torch.optim.SGD(models[key].parameters(), lr=1) for key in "ab"}
    steps = {
        "b": lambda all, x: all["b"](x) + all["a"](x),
        "a": lambda all, x: all["a"](x) * all["b"].w + all["frozen"](x),
    }
    acc, halving = make(), {"b": lr_scheduler.ExponentialLR(optimizers["b"], 0.5)}
    runner = Runner(acc, models, optimizers, halving, step=steps, scheduler_interval="epoch")
    runner.fit(ones(2 * acc.world_size), epochs=2)
    assert [model.w.item() for model in models.values()] == near([0, 1 + 2 + 2.5 + 3, -3])
    assert runner.evaluate(ones(3)) == near({"loss": -20, "b/loss": 5.5, "a/loss": -25.5})
    with pytest.raises(AccelError, match="step must be a mapping with just those keys"):
        Runner(acc, models, optimizers, step={"a": id})


@on_cpu
def test_a_step_with_no_loss(make):
    acc = make(max_skipped_steps=3)
    runner = toy_runner(acc, step=lambda model, x: model(x) if x > 1 else None)
    warnings.simplefilter("ignore")
    runner.fit(DataLoader(torch.tensor([1.0, 4.0])), epochs=1)
    assert runner.model.w.item() == -4
    with pytest.warns(UserWarning, match="step returned no loss"), pytest.raises(AccelError, match="3 times in a row"):
        toy_runner(make(max_skipped_steps=3), step=lambda model, x: {"x": x}).fit(ones(4), max_steps=1)
    with pytest.raises(AccelError, match="no loss for any batch"):
        toy_runner(make(), step=lambda model, x: {"Loss": model(x)}).fit(ones(4), epochs=1)


@on_cpu
def test_metrics(make):
    acc, rows, model = make(precision="fp16", loss_scale=4), [], Toy()
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
    halving = lr_scheduler.ExponentialLR(optimizer, 0.5)
    batches = [
        torch.tensor(x) for x in ([1.0], [3.0] * 3, [torch.inf], [2.0], [2.0], [2.0]) for _ in range(acc.world_size)
    ]
    hooks = [Metrics(2, callback=rows.append)]
    Runner(acc, model, optimizer, halving, step=lambda model, x: {"loss": model(x), "x": x[0]}, hooks=hooks).fit(
        batches, epochs=1
    )
    assert [row["step"] for row in rows] == [2, 4, 5] * acc.is_main
    if acc.is_main:
        assert rows[0].pop("peak_memory_mb") > 50
        settings = {"lr/0": 0.5, "momentum/0": 0.5, "loss_scale": 4, "skipped": 0}
        assert rows[0] == near({"step": 2, "epoch": 0, "loss": -9 / 4, "x": 2.5, "grad_norm": 2, **settings})
        assert (rows[1]["skipped"], rows[1]["samples_per_second"] > 0) == (1, True)


class Crash(Hook):
    priority = 99

    def __init__(self, at, how):
        self.at, self.how = at, how

    def on_update_end(self, runner):
        if runner.updates == self.at:
            if self.how == "crash":
                raise KeyError
            if runner.acc.rank == runner.acc.world_size - 1:
                signal.raise_signal(signal.SIGTERM)


def whole_run(make, folder, stop=None):
    acc, model, average = make(seed=0, global_batch_size=12, handle_signals=True), mlp(dropout=0.1), EMA(0.5)
    optimizer = accel.optim.build_optimizer(model, lr=0.01)
    checkpoints = Checkpoint(folder, every=4, keep=2, best="val_loss", initial=True, blocking=False)
    hooks = [
        average,
        checkpoints,
        Metrics(3, jsonl=folder / "log.jsonl", tensorboard=folder),
        EarlyStopping(patience=9),
    ]
    schedulers = [
        lr_scheduler.ExponentialLR(optimizer, 0.9),
        lr_scheduler.ReduceLROnPlateau(optimizer, threshold=0.5, patience=1),
    ]
    runner = Runner(acc, model, optimizer, schedulers, step=classify, hooks=[*hooks, *([Crash(*stop)] if stop else [])])
    try:
        history = runner.fit(DataLoader(samples(46), 2, shuffle=True), DataLoader(samples(9), 2), epochs=4)
    except KeyError:
        history = None
    acc.close()
    return history, [parameter.tolist() for parameter in (*model.parameters(), *average.model.parameters())]


@pytest.mark.parametrize(("stop", "processes"), [((10, "crash"), 2), ((7, "signal"), 2), ((6, "crash"), 3)])
def test_a_resumed_run_has_the_same_weights_history_and_logs(pools, tmp_path, stop, processes):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def logs(folder):
        rows = [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]
        events = EventAccumulator(str(folder)).Reload()
        curves = {name: [(event.step, event.value) for event in events.Scalars(name)] for name in ("loss", "val_loss")}
        return [
            {key: row[key] for key in row if key not in ("samples_per_second", "peak_memory_mb")} for row in rows
        ], curves

    def run(processes, name, **arguments):
        return pools.run(processes, __name__, "whole_run", "ddp", {"folder": tmp_path / name, **arguments})[0]

    expected = run(2, "unbroken"), logs(tmp_path / "unbroken")
    history, _ = run(2, "broken", stop=stop)
    assert history is None or history[-1]["step"] < 16
    resumed = run(processes, "broken"), logs(tmp_path / "broken")
    torch.testing.assert_close(resumed, expected, atol=1e-5, rtol=0)
    assert [step for step, _ in resumed[1][1]["loss"]] == [3, 6, 9, 12, 15, 16]
    kept = sorted(path.name.split("-step-")[-1] for path in (tmp_path / "broken").iterdir() if path.is_dir())
    assert kept == ["16", "16", "best", "initial"]
    (tmp_path / "broken").rename(tmp_path / "finished")  # which these processes know nothing of, as after a restart
    assert run(processes, "finished")[0] == resumed[0][0]  # it has nothing left to do


@on_cpu
def test_the_best_snapshot_early_stopping_and_the_average(make, tmp_path):
    def step(model, x):
        return {"loss": model(x), "distance": (model.w + 2).abs()}

    for _ in range(2):  # the second run resumes, and stops at once
        acc = make()
        checkpointing._finished.clear()  # as in a new process
        hooks = [
            Checkpoint(tmp_path, best="val_distance"),
            EarlyStopping("val_distance", patience=2),
            average := EMA(0.5, evaluate=False),
        ]
        runner = toy_runner(acc, *hooks, step=step)
        assert [row["val_distance"] for row in runner.fit(ones(acc.world_size), ones(1), epochs=9)] == [1, 0, 1, 2]
        assert average.model.w.item() == -3.125
    acc.load_weights(runner.model, tmp_path / "best")
    assert runner.model.w.item() == -2
    with pytest.raises(AccelError, match=r"no metric 'val_loss' to go by\. Choose from step, epoch, loss"):
        toy_runner(make(), EarlyStopping()).fit(ones(2), epochs=1)


@pytest.mark.parametrize("sharded", [False, True])
@on(1, 2, backends=["cpu", "fsdp"])
def test_the_best_snapshot_has_the_average_that_was_scored_and_resumes_with_the_model(make, tmp_path, sharded):
    def step(model, x):
        return {"loss": model(x), "distance": (model([1.0]) + 2).abs()}

    def start(directory):
        return toy_runner(make(), EMA(0.5), Checkpoint(directory, best="val_distance", sharded=sharded), step=step)

    # The weight goes -1, -2, -3, -4, and its average -1, -1.5, -2.25, -3.125.
    runner, best = start(tmp_path / "first"), tmp_path / "first" / "best"
    count = runner.acc.world_size
    history = runner.fit(ones(count), ones(count), epochs=4)
    assert [row["val_distance"] for row in history] == [1, 0.5, 0.25, 1.125]
    runner.acc.load_weights(model := Toy(), best)
    assert model.w.item() == -2.25
    if not sharded:
        assert safetensors.torch.load_file(best / "model.safetensors")["table.weight"].tolist() == [[-2.25 / 2]] * 4
    runner = start(tmp_path / "second")
    runner.acc.load(best)
    assert runner.model.w.item() == -3
    assert runner.fit(ones(count), ones(count), epochs=4) == history
    with pytest.raises(AccelError, match="needs weights= to map parameters"):
        runner.save(tmp_path, weights=model.state_dict())


@on_cpu
def test_a_second_runner_does_not_return_the_first_ones_result(make, tmp_path):
    def fit(acc, epochs=2):
        runner = toy_runner(acc, Checkpoint(tmp_path / "run"))
        return len(runner.fit(ones(acc.world_size), epochs=epochs)), runner.model.w.item()

    first = make()
    assert fit(first) == (2, -2)
    for acc, epochs in [(make(), 2), (make(), 1), (first, 3)]:
        with pytest.raises(AccelError, match="An earlier Runner in this script has finished its run"):
            fit(acc, epochs)
    runner = toy_runner(make(), Checkpoint(tmp_path / "run"))
    runner.acc.load(tmp_path / "run")
    assert len(runner.fit(ones(first.world_size), epochs=2)) == 2
    assert fit(make(), 3) == (3, -3)
    with first.main_first():
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
    assert fit(make(), 1) == (1, -1)


@on_cpu
def test_a_signal_saves_and_still_ends_a_script_that_does_not_read_should_stop(make, tmp_path):
    before, acc = signal.getsignal(signal.SIGTERM), make()
    runner = toy_runner(acc, Checkpoint(tmp_path / "ended"), Crash(2, "signal"))
    with pytest.raises(SystemExit, match="143"):
        runner.fit(ones(10), epochs=9)
    assert [path.name for path in (tmp_path / "ended").iterdir()] == ["ckpt-000001-step-3"]
    assert signal.getsignal(signal.SIGTERM) == before

    seen = []
    toy_runner(make(), step=lambda model, x: seen.append(signal.getsignal(signal.SIGTERM)) or model(x)).fit(
        ones(4), max_steps=2
    )
    assert seen == [before] * 2  # with nowhere to save, there is nothing to wait for

    runner = toy_runner(acc := make(), Checkpoint(tmp_path / "returned"), Crash(2, "signal"))
    assert not acc.should_stop
    runner.fit(ones(10), epochs=9)
    assert (acc.should_stop, runner.updates) == (True, 3)


@on(1, backends=["cpu"])
def test_the_average_of_half_precision_weights_is_fp32(make):
    runner = toy_runner(make(precision="bf16-true"), EMA(0.999))
    runner.fit(ones(2), epochs=1)
    assert runner.evaluate(ones(1)) == near({"loss": -1.001})


@on(2, backends=["cpu"])
def test_checkpoints_by_the_main_processs_clock(make, tmp_path):
    acc = make()
    runner = toy_runner(acc, Checkpoint(tmp_path, minutes=1, keep=None))
    with mock.patch("accel.runner.checkpointing.time") as clock:
        clock.monotonic = lambda: runner.updates * (7 + 50 * acc.rank)
        runner.fit(ones(40), epochs=1)
    assert [path.name.split("-")[-1] for path in sorted(tmp_path.iterdir())] == ["9", "18", "20"]


@pytest.mark.parametrize(("updates", "traces"), [(1, 0), (3, 1), (12, 2)])
def test_the_profiler_also_stops_in_a_short_run(tmp_path, recwarn, updates, traces):
    with accel.get_accelerator("cpu") as acc:
        toy_runner(acc, Profiler(tmp_path, active=2, repeat=2)).fit(ones(updates), epochs=1)
    assert ["aten::mean" in path.read_text() for path in tmp_path.glob("rank0.*.json")] == [True] * traces
    assert any("ended before the profiler" in str(warning.message) for warning in recwarn) == (not traces)
    assert not torch.autograd._profiler_enabled()


def test_hooks_run_by_priority_and_close_after_an_error():
    class Noting(Hook):
        def __init__(self, priority):
            self.priority = priority

        def on_update(self, runner):
            events.append(self.priority)
            assert runner.updates < 4

        def close(self):
            events.append("closed")

    events = []
    emptying = mock.patch.object(torch.cpu, "empty_cache", create=True, side_effect=lambda: events.append("emptied"))
    with accel.get_accelerator("cpu") as acc, emptying, pytest.raises(AssertionError):
        toy_runner(acc, Noting(70), EmptyCache(2), Noting(5)).fit(ones(9), epochs=1)
    assert events == [5, 70, 5, "emptied", 70, 5, 70, 5, "closed", "closed"]


def test_progress_is_plain_lines_off_a_terminal(capsys):
    for hooks, expected in [((), 3), ((Progress(seconds=0),), 7), ((Progress(enabled=False),), 0)]:
        with accel.get_accelerator("cpu") as acc:
            toy_runner(acc, *hooks).fit(ones(6), ones(1), epochs=1)
        lines = capsys.readouterr().err.splitlines()
        assert len(lines) == expected
        assert not lines or lines[-2].startswith("epoch 0, update 6/6: loss -5, lr 1, ")
        assert not lines or (lines[-2].endswith(" samples/s"), lines[-1]) == (True, "epoch 0, update 6: val_loss -6")


def test_bad_arguments():
    with accel.get_accelerator("cpu") as acc:
        for call, message in [
            (lambda: toy_runner(acc).fit(ones(1)), "Pass epochs= or max_steps="),
            (lambda: toy_runner(acc).fit(ones(1), epochs=0), "epochs=0"),
            (lambda: toy_runner(acc, scheduler_interval="step"), "Use 'update' or 'epoch'"),
            (lambda: toy_runner(acc, Progress), "must be instances"),
            (lambda: toy_runner(acc, step=lambda model, x: (model(x), x)).fit(ones(1), epochs=1), "not a tuple"),
            (lambda: Runner(acc, nn.Linear(1, 1), None, step=id), "needs an optimizer"),
            (lambda: toy_runner(acc, Metrics()), "nowhere to report"),
            (lambda: Checkpoint("x", best="loss", mode="lowest"), "Use 'min' or 'max'"),
        ]:
            with pytest.raises(AccelError, match=message):
                call()


@on_cpu
def test_later_calls_to_fit_go_on(make):
    acc, model = make(), Toy()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    halving = lr_scheduler.ExponentialLR(optimizer, 0.5)
    runner = Runner(acc, model, optimizer, halving, step=lambda model, x: model(x), scheduler_interval="epoch")
    values = torch.tensor([1.0, 2.0, 3.0]).repeat_interleave(acc.world_size)
    loader = acc.set_up_loader(DataLoader(values))
    for max_steps in (2, 3, 4):
        runner.fit(loader, max_steps=max_steps)
    runner.fit(loader, epochs=2)
    runner.fit(DataLoader(values), epochs=3)
    assert (runner.updates, model.w.item()) == (9, -6 - 3 - 1.5)
    with pytest.raises(AccelError, match="Pass the plain loader"):
        runner.evaluate(loader)


@on(1, backends=["cpu"])
def test_modes_that_the_script_chose_stay(make):
    models = {"student": mlp(), "teacher": mlp().eval().requires_grad_(False), "pretrained": mlp().eval()}
    models["student"][2].eval()
    optimizer = torch.optim.SGD([*models["student"].parameters(), *models["pretrained"].parameters()])
    Runner(make(), models, optimizer, step=lambda all, batch: classify(all["student"], batch)).fit(
        DataLoader(samples(2)), epochs=1
    )
    assert [model[2].training for model in models.values()] == [False, False, True]


@on(1, backends=["cpu"])
def test_a_resume_keeps_what_a_hook_unfroze_and_a_skipped_nan_spoils_no_mean(make, tmp_path):
    class Unfreeze(Hook):
        def on_attach(self, runner):
            runner.model.other = nn.Parameter(torch.zeros(()), requires_grad=False)

        def on_update(self, runner):
            if runner.updates == 1:
                runner.model.other.requires_grad_(True)

    data = DataLoader(torch.tensor([torch.nan, 1.0, 1.0]))
    assert toy_runner(make(), Unfreeze(), Checkpoint(tmp_path)).fit(data, epochs=1)[0]["loss"] == -0.5
    runner = toy_runner(make(), Unfreeze(), Checkpoint(tmp_path))
    runner.fit(data, epochs=2)
    assert runner.model.other.requires_grad


@on(1, backends=["cpu"])
def test_the_average_is_evaluated_in_the_configs_precision(make):
    model = mlp()
    runner = Runner(
        make(precision="bf16-true"), model, torch.optim.SGD(model.parameters()), step=classify, hooks=[EMA()]
    )
    x, y = samples(8).tensors
    assert runner.evaluate([(x.bfloat16(), y)])["loss"] == pytest.approx(
        classify(mlp(), (x, y))["loss"].item(), abs=0.02
    )
